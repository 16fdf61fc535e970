"""The 8-bit gradient. The family `Fp8Grad` checks its roundings element by element."""

import itertools

import numpy as np
import paddle
import pytest
from support import HALVES, MODES, also_on_gpu
from support.family_test import FamilyTest

import paddle_ext
from paddle_ext import functional, kernel_for, nn, ops, quant
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array
from paddle_ext.library import A100, H100, Gpu

ROWS, K, N = 2100, 2624, 400  # Large enough that a GPU of four SMs chooses fp8.


def relative_error(result, exact):
    return np.linalg.norm(to_array(result).astype("float64") - exact) / np.linalg.norm(exact)


@also_on_gpu
class TestFp8Gradient(FamilyTest):
    def quantized(self, dtype, bits=4, group=-1):
        weight = self.normal((K, N), "float32", 0, 0.02) * 2 ** self.rng.uniform(-2, 2, N)
        return quant.weight_quantize(
            self.tensor(weight.astype(dtype)), f"weight_only_int{bits}", None, group
        )

    def test_the_error_is_under_4_percent_in_rows_of_any_size(self):
        for dtype, bits, group in itertools.product(HALVES, (4, 8), (-1, 64)):
            (codes, scale), options = (
                self.quantized(dtype, bits, group),
                (f"int{bits}", None, group),
            )
            sizes = 2.0 ** self.rng.integers(-9, 10, (ROWS, 1))
            x, dy = np.zeros((ROWS, K), dtype), (self.normal((ROWS, N)) * sizes).astype(dtype)
            inputs = self.tensor(x), codes, None, scale, self.tensor(dy)
            grad = ops.weight_only_linear_grad(*inputs, *options, precision="fp8")
            dense = reference.weight_dequantize(to_array(codes), to_array(scale), bits, group)
            exact = reference.linear(dy, dense.T) / sizes
            with self.subTest(dtype=dtype, bits=bits, group=group):
                self.assertTrue(0.02 < relative_error(to_array(grad) / sizes, exact) < 0.04)

    def test_autograd_and_the_layer_reach_it_in_every_mode(self):
        codes, scale = self.quantized("float16")
        x, dy = self.normal((ROWS, K), "float16"), self.normal((ROWS, N), "float16")
        inputs = self.tensor(x), codes, None, scale
        out = ops.weight_only_linear(*inputs, "int4")
        grad = ops.weight_only_linear_grad(*inputs, self.tensor(dy), "int4", precision="fp8")

        def function(x, codes, scale):
            return functional.weight_only_linear(
                x, codes, None, scale, "int4", grad_precision="fp8"
            )

        def layer(x, codes, scale):
            return nn.WeightOnlyLinear(
                codes, scale, None, "weight_only_int4", grad_precision="fp8"
            )(x)

        for mode, call in [
            *itertools.product(MODES, [function]),
            ("dygraph", layer),
            ("static", layer),
        ]:
            with self.subTest(mode=mode, call=call.__name__):
                arrays = [x, to_array(codes), to_array(scale)]
                result, grads = self.differentiate(mode, call, arrays, (0,), dy)
                self.assert_all_same_bits([result, grads[0]], [out, grad])

    def test_an_adapter_adds_its_update_to_it(self):
        codes, scale = self.quantized("float16")
        x, dy = self.normal((ROWS, K), "float16"), self.normal((ROWS, N), "float16")
        a, b = self.normal((K, 8), spread=0.1), self.normal((8, N), spread=0.1)
        kind = paddle_ext.formats.INT4

        def layer(x, a, b):
            weight, adapter = kind.tensors(codes, scale), (a, b, None, 1.0, 0.0)
            return kind.linear(x, weight, None, (K, N), "fp8", adapter)

        grad = self.differentiate("dygraph", layer, [x, a, b], (0, 1, 2), dy)[1][0]
        base = reference.fp8_grad(dy, to_array(codes), to_array(scale), 4)[0]
        self.assertLess(relative_error(grad, base + reference.linear(dy, (a @ b).T)), 2e-3)


def test_quantize_gives_it_to_the_layers_and_they_keep_it(tmp_path):
    paddle.set_device("cpu")
    model = paddle.nn.Sequential(paddle.nn.Linear(64, 32), paddle.nn.Linear(32, 16))
    paddle_ext.quantize(
        model, "weight_only_int4", exclude="1", grad_precision="fp8", progress=False
    )
    paddle_ext.quantize(model, "weight_only_int4", progress=False)
    paddle_ext.save_quantized(model, tmp_path / "model")
    paddle_ext.load_quantized(model, tmp_path / "model")
    assert model[0].split(2, 1)[0].grad_precision == "fp8"
    paddle_ext.add_lora(model)
    assert [layer.base.grad_precision for layer in model] == ["fp8", None]
    paddle_ext.quantize(model, "weight_only_int4", grad_precision="fp8", progress=False)
    model[0].grad_precision = None
    assert [layer.base.grad_precision for layer in model] == [None, "fp8"]


@pytest.mark.parametrize(
    ("algo", "precision", "message"),
    [
        ("weight_only_int4", "int8", "grad_precision is 'int8'; it must be None or 'fp8'"),
        (
            "weight_only_int2",
            "fp8",
            "grad_precision is 'fp8'; it must be None for weight_only_int2",
        ),
    ],
)
def test_another_precision_is_refused_before_any_change(algo, precision, message):
    layer = paddle.nn.Linear(64, 16)
    with pytest.raises(ValueError, match=message):
        paddle_ext.quantize(layer, algo, grad_precision=precision)
    assert type(layer) is paddle.nn.Linear


@pytest.mark.parametrize("bits", [4, 8])
def test_the_sizes_above_reach_it_on_a_gpu(bits):
    tensors = {"x": ([ROWS, K], "float16"), "out_grad": ([ROWS, N], "float16")}
    tensors |= {"weight": ([N * bits // 8, K], "int8"), "weight_scale": ([N], "float16")}
    gpu = H100._replace(sm_count=TestFp8Gradient.sm_limit)
    kernel = kernel_for(
        "weight_only_linear_fp8_grad", gpu=gpu, weight_dtype=f"int{bits}", **tensors
    )
    assert "fp8" in kernel.name


def test_it_runs_only_where_it_exists_and_is_faster():
    def rounds(m, k, gpu):
        tensors = {"x": ([m, k], "bfloat16"), "weight": ([4096, k], "int8")}
        tensors |= {"weight_scale": ([4096], "bfloat16"), "out_grad": ([m, 4096], "bfloat16")}
        return "fp8" in kernel_for("weight_only_linear_fp8_grad", gpu=gpu, **tensors).name

    assert rounds(4096, 4096, H100)
    assert rounds(4096, 4096, Gpu(89, 128, 99 * 1024))
    assert not any([rounds(4096, 4096, A100), rounds(64, 4096, H100), rounds(4096, 512, H100)])
