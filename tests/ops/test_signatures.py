"""Our functions take what Paddle's take."""

import inspect
import itertools

import numpy as np
import paddle
import pytest
from support import FLOATS, HALVES, MODES, OpTest, also_on_gpu

from paddle_ext import functional, nn, ops, quant
from paddle_ext._runtime.arrays import to_array
from paddle_ext.check import reference

TWINS = [(functional, paddle.nn.functional, name) for name in ("layer_norm", "rms_norm", "linear")]
TWINS += [(ours, paddle.nn.quant, "weight_only_linear") for ours in (functional, ops)]
TWINS += [(quant, paddle.nn.quant, name) for name in ("weight_quantize", "weight_dequantize")]
TWINS += [(nn, paddle.nn, name) for name in ("Linear", "LayerNorm")]
ALIASES = {"input": "x", "eps": "epsilon"}


@pytest.mark.parametrize(("ours", "theirs", "name"), TWINS, ids=[twin[2] for twin in TWINS])
def test_each_of_paddles_arguments_has_its_name_and_place(ours, theirs, name):
    if not hasattr(theirs, name):
        pytest.skip(f"this Paddle has no {name}")
    mine, paddles = (inspect.signature(getattr(home, name)).parameters for home in (ours, theirs))
    assert set(paddles) <= set(mine)
    assert [ALIASES.get(key, key) for key in paddles] == list(mine)[: len(paddles)]


def rms_norm_of_all(x, weight):
    return functional.rms_norm(x, [8], weight)


@also_on_gpu
class TestArguments(OpTest):
    def test_the_norms_take_paddles_aliases(self):
        x, scale = self.normal((3, 8), spread=0.03), self.normal(8)
        tensor, weight = self.tensors(x, scale)
        for norm, centered in [(functional.layer_norm, True), (functional.rms_norm, False)]:
            out = norm(input=tensor, normalized_shape=[8], weight=weight, eps=1e-3)
            self.assert_close(out, reference.layer_norm(x, scale, None, 1e-3, centered)[0])
            self.assert_refused("x is given, and so is input", norm, tensor, 8, input=tensor)
            self.assert_refused("and so is eps", norm, tensor, 8, epsilon=1e-4, eps=1e-3)
            self.assert_refused("x is None", norm, normalized_shape=8)

    def test_a_norm_widens_its_parameters_where_the_dtypes_differ(self):
        for dtype, narrow in itertools.product(FLOATS, (*HALVES, "float32")):
            x, scale, bias = self.normal((3, 24), dtype), self.normal(24, narrow), self.normal(24)
            tensors = self.tensors(x, scale, bias)
            out = functional.layer_norm(tensors[0], 24, *tensors[1:])
            self.assert_close(out, reference.layer_norm(x, scale, bias)[0], dtype)
            out = functional.rms_norm(tensors[0], 24, tensors[1])
            self.assert_close(out, reference.layer_norm(x, scale, None, centered=False)[0], dtype)

    def test_a_norm_of_a_whole_tensor(self):
        self.need_builtins()
        x, scale, dy = self.normal((3, 8))
        for mode in MODES:
            out, grads = self.differentiate(mode, rms_norm_of_all, [x, scale], (0, 1), dy)
            self.assert_close(out, reference.layer_norm(x, scale, None, centered=False)[0])
            self.assert_all_close(
                grads, reference.layer_norm_grad(x, scale, dy, centered=False)[:2]
            )

    def test_weight_dequantize_takes_an_out_dtype(self):
        weight, algo = self.tensor(self.normal((128, 16), "bfloat16")), "weight_only_int4"
        for group_size, args, options in [
            (-1, ["float16"], {}),
            (-1, [], {"out_dtype": paddle.bfloat16}),
            (64, ["float16", 64], {}),
            (64, [], {"group_size": 64}),
        ]:
            packed = quant.weight_quantize(weight, algo, None, group_size)
            exact = reference.weight_dequantize(*map(to_array, packed), 4, group_size)
            self.assert_same_bits(quant.weight_dequantize(*packed, algo, *args, **options), exact)
        self.assert_refused("out_dtype is 'int8'", quant.weight_dequantize, *packed, algo, "int8")
        for size in (64, np.int64(64)):
            self.assert_refused("64.*group_size=", quant.weight_dequantize, *packed, algo, size)

    def test_every_newer_arch_has_one_layout(self):
        x, weight = self.tensors(self.normal((2, 64), "float16"), self.normal((64, 16), "float16"))
        packed, scale = quant.weight_quantize(weight)
        for arch in (75, 80, 86, 87, 88, 89, 90, 92, 100, 101, 103, 110, 120, 121):
            self.assert_same_bits(quant.weight_quantize(weight, arch=arch)[0], packed)
            self.assert_same_bits(
                ops.weight_only_linear(x, packed, None, scale, arch=arch),
                ops.weight_only_linear(x, packed, None, scale),
            )
