"""Layers with zero points or a permutation. families.py has the ops' own cases."""

import itertools
import tempfile

import numpy as np
import paddle
from support import HALVES, MODES, OpTest, also_as_sm80, also_on_gpu
from support.predictor import serve

from paddle_ext import functional, nn, ops
from paddle_ext._runtime.arrays import to_array
from paddle_ext.check import reference
from paddle_ext.check.families.asymmetric import dequantize_asymmetric
from paddle_ext.formats import INT4, INT8
from paddle_ext.ops.weight_only import permute_features

K, N, ROWS = 200, 40, 24


class LayerTest(OpTest):
    def layer(self, kind=INT4, dtype="float16", permuted=True):
        """A layer that pads both sizes, and its W."""
        half = 1 << kind.bits - 1
        levels, zeros = (self.rng.integers(-half, half, (k, 48), "int8") for k in (256, 4))
        scale = (self.rng.uniform(0.02, 0.2, zeros.shape) / half).astype(dtype)
        weight = (levels - zeros.repeat(64, 0).astype("float64")) * scale.repeat(64, 0)
        order = self.rng.permutation(K).astype("int32") if permuted else None
        layer = nn.WeightOnlyLinear(
            *self.tensors(kind.pack_levels(levels), scale, self.normal(N, dtype)),
            kind.algo,
            64,
            in_features=K,
            out_features=N,
            zero_point=self.tensor(zeros),
            permutation=self.tensor(order),
        )
        return layer, weight.astype(dtype)[np.argsort(order) if permuted else range(K), :N]


@also_on_gpu
@also_as_sm80
class TestOps(OpTest):
    def test_every_level_and_zero_point_decodes_exactly(self):
        for kind, dtype, rows in itertools.product((INT4, INT8), HALVES, (8, 64)):
            half = 1 << kind.bits - 1
            zeros = np.arange(-half, half).astype("int8")
            scale = self.rng.uniform(0.5, 2, len(zeros)).astype(dtype)
            levels = np.resize(zeros, 256)[:, None].repeat(len(zeros), 1)
            exact = ((levels - zeros.astype("float64")) * scale).astype(dtype)
            packed, scale, zeros = self.tensors(kind.pack_levels(levels), scale, zeros)
            options = {"weight_dtype": kind.weight_dtype, "zero_point": zeros}
            for first in range(0, 256, rows):
                x = self.tensor(np.eye(rows, 256, first, dtype))
                out = ops.weight_only_linear(x, packed, None, scale, **options)
                np.testing.assert_array_equal(to_array(out), exact[first : first + rows])
            x, dy = self.tensors(np.zeros((2 * half, 256), dtype), np.eye(2 * half, dtype=dtype))
            for precision in (None, "fp8"):
                grad = ops.weight_only_linear_grad(
                    x, packed, None, scale, dy, precision=precision, **options
                )
                np.testing.assert_array_equal(to_array(grad), exact.T)

    def test_an_index_out_of_range_gathers_nan(self):
        x, order = self.tensors(np.float32([[1, 2, 3]]), np.int32([2, -1, 3]))
        np.testing.assert_array_equal(permute_features(x, order).numpy(), [[3, np.nan, np.nan]])
        np.testing.assert_array_equal(permute_features(x, order, inverse=True).numpy(), [[0, 0, 1]])


@also_on_gpu
class TestLayers(LayerTest):
    def test_the_function_has_a_gradient_in_every_mode(self):
        layer, _ = self.layer(permuted=False)
        codes, scale, zeros = map(to_array, layer.packed().values())
        weight = dequantize_asymmetric(codes, scale, zeros, 4, 64)
        x, bias, dy = (self.normal(shape, "float16") for shape in [(ROWS, 256), 48, (ROWS, 48)])

        def linear(x, bias, codes, scale, zeros):
            return functional.weight_only_linear(
                x, codes, bias, scale, "int4", group_size=64, zero_point=zeros
            )

        for mode in MODES if self.has_builtins else MODES[:1]:
            out, grads = self.differentiate(
                mode, linear, [x, bias, codes, scale, zeros], (0, 1), dy
            )
            self.assert_close(out, reference.linear(x, weight, bias))
            self.assert_all_close(grads[:2], reference.linear_grad(x, weight, dy)[::2])

    def test_forward_gradient_and_weight(self):
        for kind, dtype, permuted in itertools.product((INT4, INT8), HALVES, (False, True)):
            layer, weight = self.layer(kind, dtype, permuted)
            x, dy = self.normal((ROWS, K), dtype), self.normal((ROWS, N), dtype)
            out, (x_grad,) = self.differentiate("dygraph", layer, [x], (0,), dy)
            self.assert_close(out, reference.linear(x, weight, to_array(layer.bias)))
            self.assert_close(x_grad, reference.linear(dy, weight.T))
            if self.has_builtins:
                np.testing.assert_array_equal(to_array(layer.weight), weight)

    def test_an_adapter_sees_the_features_in_their_own_order(self):
        self.need_builtins()
        layer, _ = self.layer()
        order = layer.permutation.numpy()
        plain = nn.WeightOnlyLinear(
            layer.quant_weight,
            layer.weight_scale,
            layer.bias,
            layer.algo,
            64,
            in_features=K,
            out_features=N,
            zero_point=layer.zero_point,
        )
        x, dy = self.normal((ROWS, K), "float16"), self.normal((ROWS, N), "float16")
        a, b, results = self.normal((K, 8), spread=0.1), self.normal((8, N)), []
        for base, rows in [(layer, np.arange(K)), (plain, order)]:
            adapted = nn.LoRALinear(base)
            adapted.lora_a.set_value(a[rows])
            adapted.lora_b.set_value(b)
            out, (x_grad,) = self.differentiate("dygraph", adapted, [x[:, rows]], (0,), dy)
            back = np.argsort(rows)
            a_grad, b_grad = adapted.lora_a.grad.numpy(), adapted.lora_b.grad
            results.append([out, to_array(x_grad)[:, back], a_grad[back], b_grad])
        for result, expected in zip(*results, strict=True):
            self.assert_same_bits(result, expected)

    def test_shards_add_up(self):
        x = self.normal((ROWS, K), "float16")
        for permuted in (False, True):
            layer, weight = self.layer(permuted=permuted)
            parts = [to_array(shard(self.tensor(x))) for shard in layer.split(3, 1)]
            self.assert_close(np.hstack(parts), reference.linear(x, weight, to_array(layer.bias)))
        self.assert_refused("axis is 0; it must be 1 .* permutation", layer.split, 2, 0)
        layer, weight = self.layer(permuted=False)
        for shard, rows in zip(layer.split(2, 0), (slice(128), slice(128, K)), strict=True):
            bias = None if shard.bias is None else to_array(shard.bias)
            exact = reference.linear(x[:, rows], weight[rows], bias)
            self.assert_close(shard(self.tensor(x[:, rows])), exact)

    def test_rounding_spans_each_groups_range(self):
        weight = self.normal((256, 48), "float16", mean=3)
        weight[:64, 0], weight[:, 1] = 0, -weight[:, 1]
        for kind, group_size in itertools.product((INT4, INT8), (-1, 128)):
            layer = nn.WeightOnlyLinear.from_weight(
                self.tensor(weight), None, kind.algo, group_size, zero_point=True
            )
            arrays = list(map(to_array, layer.packed().values()))
            restored = dequantize_asymmetric(*arrays, kind.bits, group_size, rounded=False)
            groups = weight.astype("float64").reshape(-1, max(group_size, 0) or 256, 48)
            steps = (groups.max(1, initial=0) - groups.min(1, initial=0)) / (2**kind.bits - 1)
            errors = np.abs(restored.reshape(groups.shape) - groups).max(1)
            np.testing.assert_array_less(errors, (0.5 + 2 ** (kind.bits - 11)) * steps)

    def test_refusals(self):
        layer, _ = self.layer()
        packed, make = layer.packed(), nn.WeightOnlyLinear
        sizes = {"algo": layer.algo, "group_size": 64, "in_features": K, "out_features": N}
        for pattern, name, array in [
            ("permutation is without 1;", "permutation", np.zeros(K, "int32")),
            ("permutation has dtype int64", "permutation", np.arange(K)),
            (r"zero_point has shape \[48\]", "zero_point", np.zeros(48, "int8")),
            ("zero_point has dtype float16", "zero_point", np.zeros((4, 48), "float16")),
        ]:
            self.assert_refused(pattern, make, **packed | {name: self.tensor(array)}, **sizes)
        weight = self.tensor(np.full((64, 16), np.inf, "float16"))
        self.assert_refused(
            "NaN or Inf", make.from_weight, weight, None, INT4.algo, zero_point=True
        )
        two_bit = nn.WintxLinear.from_weight
        self.assert_refused(
            "must be False", two_bit, weight, None, "weight_only_int2", zero_point=True
        )


class TestExport(LayerTest):
    def test_the_default_predictor_in_a_new_process(self):
        layer, x = paddle.nn.Sequential(self.layer()[0]), self.normal((ROWS, K))
        with tempfile.TemporaryDirectory() as folder:
            expected = layer(self.tensor(x))
            paddle.jit.save(layer, f"{folder}/model", [paddle.static.InputSpec([-1, K])])
            (out,) = serve({f"{folder}/model": [x]}).values()
        self.assert_same_bits(out, expected)
