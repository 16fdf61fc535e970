"""Autograd, paddle.static and to_static reach the same kernels, whatever is frozen or absent."""

import gc
import itertools

import numpy as np
import paddle
from support import (
    MODES,
    OpTest,
    also_on_gpu,
    central_differences,
    forward_weight,
    static_program,
    subsets,
    to_static,
)

import paddle_ext
from paddle_ext import functional, ops, quant
from paddle_ext.check import reference, samples


def layer_norm(x, scale, bias):
    return ops.layer_norm(x, scale, bias)[0]


def add_layer_norm(x, residual, scale, bias):
    return functional.layer_norm(x, 8, scale, bias, residual=residual)[0]


def rms_norm(x, scale):
    return functional.rms_norm(x, 8, scale)


def linear(x, weight, bias):
    return ops.linear_v2(x, weight, bias)


def weight_only_linear(x, weight, bias, scale):
    return ops.weight_only_linear(x, weight, bias, scale, "int4", group_size=64)


def rank_attention(x, table, param):
    return ops.rank_attention(x, table, param, input_grad=True)[1]


@also_on_gpu
class TestModes(OpTest):
    def check(self, function, arrays, exact, optional=(), modes=MODES):
        """`exact(*arrays, out_grad)` gives out, and a gradient or None for each array."""
        for absent in subsets(optional):
            given = [None if i in absent else array for i, array in enumerate(arrays)]
            dy = self.normal(function(*self.tensors(*given)).shape, arrays[0].dtype)
            out, grads = exact(*given, dy)
            leaves = [i for i, grad in enumerate(grads) if grad is not None and i not in absent]
            for mode, trainable in itertools.product(modes, subsets(leaves)):
                with self.subTest(mode=mode, absent=absent, trainable=trainable):
                    result, found = self.differentiate(mode, function, given, trainable, dy)
                    self.assert_close(result, out, arrays[0].dtype)
                    self.assert_all_close(
                        found, [g if i in trainable else None for i, g in enumerate(grads)]
                    )

    def test_layer_norm(self):
        def exact(x, scale, bias, dy):
            return reference.layer_norm(x, scale, bias)[0], reference.layer_norm_grad(x, scale, dy)

        arrays = [self.normal((5, 8), "float16"), self.normal(8), self.normal(8)]
        self.check(layer_norm, arrays, exact, optional=(1, 2))

    def test_layer_norm_with_a_residual(self):
        def exact(x, residual, scale, bias, dy):
            x_grad, *others = reference.layer_norm_grad(x + residual, scale, dy)
            return reference.layer_norm(x + residual, scale, bias)[0], [x_grad, x_grad, *others]

        arrays = [*self.normal((2, 5, 8)), *self.normal((2, 8))]
        self.check(add_layer_norm, arrays, exact, (3,), MODES[:1])
        self.need_builtins()  # In a graph, one of them fills the unused sum's gradient with zeros.
        self.check(add_layer_norm, arrays, exact, (3,), MODES[1:])

    def test_rms_norm(self):
        def exact(x, scale, dy):
            out = reference.layer_norm(x, scale, None, centered=False)[0]
            return out, reference.layer_norm_grad(x, scale, dy, centered=False)[:2]

        self.check(rms_norm, [self.normal((5, 8)), self.normal(8)], exact, optional=(1,))

    def test_linear(self):
        def exact(x, weight, bias, dy):
            return reference.linear(x, weight, bias), reference.linear_grad(x, weight, dy)

        self.check(
            linear,
            [self.normal((2, 5, 8)), self.normal((8, 3)), self.normal(3)],
            exact,
            optional=(2,),
        )

    def test_weight_only_linear(self):
        def exact(x, packed, bias, scale, dy):
            weight = reference.weight_dequantize(packed, scale, 4, 64)
            x_grad, _, bias_grad = reference.linear_grad(x, weight, dy)
            out = reference.linear(x, forward_weight(x, packed, scale, 4, 64), bias)
            return out, [x_grad, None, bias_grad, None]

        arrays = [self.normal((5, 128), "float16"), self.rng.integers(-128, 128, (16, 128), "int8")]
        arrays += [self.normal(32, "float16"), self.normal((2, 32), "float16")]
        self.check(weight_only_linear, arrays, exact, optional=(2,))

    def test_rank_attention(self):
        def exact(x, table, param, dy):
            x_grad, param_grad = reference.rank_attention_grad(x, table, param, dy)
            return reference.rank_attention(x, table, param), [x_grad, None, param_grad]

        table = samples.page_views(self.rng, 9, 3, [2, 3])
        self.check(rank_attention, [self.normal((9, 4)), table, self.normal((36, 5))], exact)

    def test_rank_attention_gives_x_no_gradient_by_default(self):
        x, param = self.tensors(self.normal((3, 4)), self.normal((36, 5)), trainable=True)
        out = ops.rank_attention(x, self.tensor(samples.page_views(self.rng, 3, 3, [3])), param)[1]
        out.backward(self.tensor(self.normal((3, 5))))
        self.assertIsNone(x.grad)
        self.assertEqual(param.grad.shape, [36, 5])

    def test_ops_without_gradients(self):
        int2, int25 = (
            make(self.rng, 128, 16, "float16")
            for make in (samples.int2_weight, samples.int25_weight)
        )
        x, dy = self.normal((2, 4, 64), "float16")
        table, param = samples.page_views(self.rng, 4, 3, [3]), self.normal((576, 64))
        weight = self.normal((64, 64), "float16")
        for function, arrays in [
            (unzip_int2, int2),
            (unzip_int25, int25),
            (round_trip, [weight]),
            (called_layer_norm_grad, [x, None, x[0], dy]),
            (called_linear_grad, [x, weight, None, dy]),
            (called_weight_only_grad, [x, weight, dy]),
            (called_rank_attention_grad, [x.astype("float32"), table, param, dy.astype("float32")]),
        ]:
            expected = function(*self.tensors(*arrays))
            for mode in MODES[1:]:
                with self.subTest(function=function.__name__, mode=mode):
                    self.assert_same_bits(
                        self.differentiate(mode, function, arrays, (), None)[0], expected
                    )

    def test_unknown_batch_size(self):
        arrays = {"x": self.normal((9, 8)), "table": samples.page_views(self.rng, 9, 3, [3])}
        arrays |= {"weight": self.normal((8, 4)), "param": self.normal((36, 5))}

        def model(x, table, weight, param):
            return rank_attention(linear(layer_norm(x, None, None), weight, None), table, param)

        with static_program() as program:
            shapes = {"x": [-1, 8], "table": [-1, 7], "weight": [8, 4], "param": [36, 5]}
            out = model(
                *(paddle.static.data(k, shapes[k], a.dtype.name) for k, a in arrays.items())
            )
            self.assertEqual(tuple(out.shape), (-1, 5))
            (result,) = self.run_program(program, arrays, [out])
        self.assert_same_bits(result, model(*self.tensors(*arrays.values())))

    def test_static_graphs_are_checked_as_they_are_built(self):
        with static_program():
            x, scale = paddle.static.data("x", [-1, 8]), paddle.static.data("scale", [7])
            self.assert_refused(
                r"scale has shape \[7\]; it must be \[8\]", ops.layer_norm, x, scale
            )
            half = paddle.static.data("half", [8, 2], "float16")
            self.assert_refused("weight has dtype float16", ops.linear_v2, x, half)

    def differentiable_calls(self):
        def normal(*shape):
            return self.normal(shape, "float64")

        table = samples.page_views(self.rng, 5, 3, [2, 3])
        return [
            (layer_norm, [normal(3, 8), normal(8), normal(8)]),
            (add_layer_norm, [normal(3, 8), normal(3, 8), normal(8), normal(8)]),
            (rms_norm, [normal(3, 8), normal(8)]),
            (linear, [normal(3, 4), normal(4, 2), normal()]),
            (lambda x, p: rank_attention(x, self.tensor(table), p), [normal(5, 2), normal(18, 3)]),
        ]

    def test_finite_differences(self):
        for function, arrays in self.differentiable_calls():
            dy = self.normal(function(*self.tensors(*arrays)).shape, "float64")
            _, grads = self.differentiate("dygraph", function, arrays, range(len(arrays)), dy)
            for i, grad in enumerate(grads):

                def loss(value, i=i, function=function, arrays=arrays, dy=dy):
                    return (
                        function(*self.tensors(*arrays[:i], value, *arrays[i + 1 :])).numpy() * dy
                    ).sum()

                np.testing.assert_allclose(
                    grad.numpy(), central_differences(loss, arrays[i]), atol=1e-7
                )

    def test_a_second_derivative_raises(self):
        packed, scale = quant.weight_quantize(self.tensor(self.normal((64, 16), "float16")))
        weight_only = (
            lambda x: ops.weight_only_linear(x, packed, None, scale),
            [self.normal((2, 64), "float16")],
        )
        for function, arrays in [*self.differentiable_calls(), weight_only]:
            leaves = self.tensors(*arrays, trainable=True)
            out = function(*leaves)
            dy = self.tensor(self.normal(out.shape, arrays[0].dtype), trainable=True)
            x_grad = paddle.grad(out, leaves, dy, create_graph=True)[0]
            with self.assertRaisesRegex(RuntimeError, "second derivatives are not supported"):
                x_grad.backward(self.tensor(arrays[0]))

    def test_differentiating_a_gradient_op_raises(self):
        x, weight, dy = self.tensors(*self.normal((3, 4, 4)), trainable=True)
        x_grad = ops.linear_v2_grad(x, weight, None, dy)[0]
        with self.assertRaisesRegex(RuntimeError, "second derivatives are not supported"):
            x_grad.backward(self.tensor(self.normal((4, 4))))


def unzip_int2(zipped, local, code_scale, code_zp, scale):
    return ops.winx_unzip(zipped, local, code_scale, code_zp, scale, "weight_only_int2")


def unzip_int25(zipped, local, code_scale, code_zp, scale):
    return ops.winx_unzip(zipped, local, code_scale, code_zp, scale, "weight_only_int2.5")


def round_trip(weight):
    packed, scale = quant.weight_quantize(weight, "weight_only_int4", 70)
    return quant.weight_dequantize(
        quant.convert_arch70(packed, "weight_only_int4"), scale, "weight_only_int4"
    )


def called_layer_norm_grad(x, scale, bias, dy):
    _, mean, variance = ops.layer_norm(x, scale, bias)
    return ops.layer_norm_grad(x, scale, bias, mean, variance, dy)[2]


def called_linear_grad(x, weight, bias, dy):
    return ops.linear_v2_grad(x, weight, bias, dy)[1]


def called_weight_only_grad(x, weight, dy):
    packed, scale = quant.weight_quantize(weight)
    return ops.weight_only_linear_grad(x, packed, None, scale, dy)


def called_rank_attention_grad(x, table, param, dy):
    input_help, _, ins_rank = ops.rank_attention(x, table, param)
    return ops.rank_attention_grad(x, table, param, input_help, ins_rank, dy)


def test_a_tool_finds_a_traced_program_after_gc_freeze():
    paddle.set_device("cpu")
    model, x = paddle.nn.Sequential(paddle.nn.Linear(64, 16)), paddle.randn([2, 64])
    traced = to_static(paddle.nn.Sequential(model))
    before = traced(x).numpy()
    gc.freeze()
    paddle_ext.quantize(model, "weight_only_int4", progress=False)
    np.testing.assert_array_equal(traced(x).numpy(), model(x).numpy())
    assert not np.array_equal(traced(x).numpy(), before)
