"""Paddle's own functions with `enable()` on and off: their results, and who ran them."""

import contextlib
import inspect
import itertools
from collections import Counter

import numpy as np
import paddle
from paddle.nn import functional as F
from paddle.nn import quant
from support import (
    FLOATS,
    HALVES,
    MODES,
    PADDLE_3,
    OpTest,
    also_on_gpu,
    forward_weight,
    skipping_without_gpu_kernel,
    static_program,
    subsets,
    to_static,
)

import paddle_ext
from paddle_ext.builtin_kernels import kernel_report
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array
from paddle_ext.nn import build_rank_offset

AGREES = "it agrees with Paddle's kernel"
WIDE = ("float32", "float64")
FUSED_RMS_NORM = getattr(paddle.incubate.nn.functional, "fused_rms_norm_ext", None)


def both(name):
    return {name: 1, f"{name}_grad": 1}


class BuiltinTest(OpTest):
    def setUp(self):
        super().setUp()
        paddle_ext.enable()
        self.addCleanup(paddle_ext.disable)

    @contextlib.contextmanager
    def serving(self, expected):
        before = Counter(paddle_ext.kernel_calls())
        yield
        self.assertEqual(Counter(paddle_ext.kernel_calls()) - before, Counter(expected))

    @contextlib.contextmanager
    def disabled(self):
        paddle_ext.disable()
        with self.serving({}):
            yield
        paddle_ext.enable()

    def reason_for(self, kernel, dtype):
        key = (kernel, "gpu:0" if self.device == "gpu" else "cpu", dtype)
        return next(each.reason for each in kernel_report().outcomes if each[:3] == key)

    def need(self, feature):
        if not feature:
            self.skipTest("this Paddle has no such op")

    def cases(self, dtypes, graph_dtype="float32"):
        """Each dtype eagerly, and one in every mode where Paddle's other kernels run."""
        graphs = [(mode, graph_dtype) for mode in MODES[1:] if self.has_builtins]
        return [*(("dygraph", dtype) for dtype in dtypes), *graphs]

    def assert_gradients(self, gradients, exact, trainable):
        self.assert_all_close(
            gradients, [e if i in trainable else None for i, e in enumerate(exact)]
        )


def layer_norm(x, scale, bias):
    return F.layer_norm(x, x.shape[-1], scale, bias, 1e-3)


@also_on_gpu
class TestLayerNorm(BuiltinTest):
    def arrays(self, dtype="float32", shape=(3, 5, 40)):
        scale, bias = self.normal(shape[-1], dtype, 1), self.normal(shape[-1], dtype)
        return self.normal(shape, dtype, 0.1, 0.05), scale, bias, self.normal(shape, dtype)

    def exact(self, x, scale, bias, dy):
        epsilon = float(np.float32(1e-3))
        out = reference.layer_norm(x, scale, bias, epsilon)[0]
        return out, reference.layer_norm_grad(x, scale, dy, epsilon)

    def test_every_dtype_mode_and_optional_input(self):
        for (mode, dtype), absent in itertools.product(self.cases(FLOATS), subsets([1, 2])):
            *inputs, dy = self.arrays(dtype)
            inputs = [None if i in absent else array for i, array in enumerate(inputs)]
            present = [i for i in range(3) if i not in absent]
            with self.subTest(mode=mode, dtype=dtype, absent=absent):
                with self.serving(both("layer_norm")):
                    out, gradients = self.differentiate(mode, layer_norm, inputs, present, dy)
                exact_out, exact = self.exact(*inputs, dy)
                self.assert_close(out, exact_out, dtype)
                self.assert_gradients(gradients, exact, present)

    def test_any_gradient_may_be_unwanted_and_a_frozen_scale_counts(self):
        *inputs, dy = self.arrays()
        for trainable in subsets([0, 1, 2])[1:]:
            with self.subTest(trainable=trainable), self.serving(both("layer_norm")):
                gradients = self.differentiate("dygraph", layer_norm, inputs, trainable, dy)[1]
                self.assert_gradients(gradients, self.exact(*inputs, dy)[1], trainable)

    def test_float32_parameters_get_float32_gradients(self):
        for dtype in HALVES:
            (x, _, _, dy), (_, scale, bias, _) = self.arrays(dtype), self.arrays()
            with self.serving(both("layer_norm")):
                gradients = self.differentiate(
                    "dygraph", layer_norm, [x, scale, bias], [0, 1, 2], dy
                )[1]
            self.assertEqual([to_array(g).dtype for g in gradients], [dtype, "float32", "float32"])
            self.assert_all_close(gradients, self.exact(x, scale, bias, dy)[1])

    def test_a_forward_and_its_backward_may_have_different_owners(self):
        self.need_builtins()
        for dtype, ours in itertools.product(WIDE, subsets(["layer_norm", "layer_norm_grad"])):
            *inputs, dy = self.arrays(dtype)
            tensors = self.tensors(*inputs, trainable=True)
            with self.subTest(dtype=dtype, ours=ours), self.serving(ours):
                (paddle_ext.enable if "layer_norm" in ours else paddle_ext.disable)()
                out = layer_norm(*tensors)
                (paddle_ext.enable if "layer_norm_grad" in ours else paddle_ext.disable)()
                out.backward(self.tensor(dy))
                exact_out, exact = self.exact(*inputs, dy)
                for result, expected in zip(
                    [out, *(t.grad for t in tensors)], [exact_out, *exact], strict=True
                ):
                    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-4, atol=1e-3)

    def test_a_program_that_has_run_switches_both_ways(self):
        self.need_builtins()
        x = self.arrays()[0]
        with static_program() as program:
            out = layer_norm(paddle.static.data("x", x.shape), None, None)
            executor = paddle.static.Executor()
            for _ in range(2):
                with self.serving({"layer_norm": 1}):
                    (ours,) = executor.run(program, {"x": x}, [out])
                with self.disabled():
                    (theirs,) = executor.run(program, {"x": x}, [out])
                np.testing.assert_allclose(ours, theirs, atol=1e-5)

    def test_empty_tensors(self):
        self.need(PADDLE_3)
        *inputs, dy = self.arrays(shape=(0, 40))
        with self.serving(both("layer_norm")):
            out, gradients = self.differentiate("dygraph", layer_norm, inputs, [0, 1, 2], dy)
        self.assert_all_close([out, *gradients], [dy, dy, np.zeros(40), np.zeros(40)])

    def test_strided_and_misaligned_views(self):
        self.need_strided_views()
        x = self.normal((41, 41))
        for view in [lambda a: a.T, lambda a: a[1:], lambda a: a[:, 1:]]:
            with self.serving({"layer_norm": 1}):
                out = layer_norm(view(self.tensor(x)), None, None)
            self.assert_close(out, reference.layer_norm(view(x), None, None, 1e-3)[0])

    def test_arguments_that_we_refuse_go_to_paddle(self):
        self.need_builtins()
        x, scale = self.tensors(self.normal((2, 8)), self.normal(8, "float64"))

        def outcome():
            try:
                return layer_norm(x, scale, None).tolist()
            except ValueError as error:
                return str(error)

        with self.disabled():
            theirs = outcome()
        with self.serving({}):
            self.assertEqual(outcome(), theirs)

    def test_a_live_kernel_is_compared_with_ours_and_then_replaced(self):
        self.need_builtins()
        for dtype in FLOATS if self.device == "gpu" else WIDE:
            *inputs, dy = self.arrays(dtype)
            with self.disabled():
                theirs = self.differentiate("dygraph", layer_norm, inputs, [0, 1, 2], dy)[0]
            with self.serving(both("layer_norm")):
                ours = self.differentiate("dygraph", layer_norm, inputs, [0, 1, 2], dy)[0]
            self.assertEqual(ours.dtype, theirs.dtype)
            for name in both("layer_norm"):
                self.assertEqual(self.reason_for(name, dtype), AGREES)

    def test_a_flag_that_asks_for_paddles_kernels_gets_them(self):
        self.need_builtins()
        flag = "FLAGS_use_accuracy_compatible_kernel"
        self.need(flag in paddle.base.core.globals())
        paddle.set_flags({flag: True})
        self.addCleanup(paddle.set_flags, {flag: False})
        with self.serving({}):
            layer_norm(*self.tensors(*self.arrays()[:3]))


def rms_norm(sizes):
    def function(x, scale):
        return F.rms_norm(x, sizes, scale, 2**-12)

    return function


@also_on_gpu
class TestRmsNorm(BuiltinTest):
    def check(self, name, function, shape, axes=1, has_scale=True, dtypes=FLOATS):
        def out_of(x, scale):
            return function(x, scale)[0]

        for mode, dtype in self.cases(dtypes):
            if (
                mode == "sot" and axes > 1
            ):  # It makes the scale's sizes unknown, and Paddle objects.
                continue
            x, dy = self.normal(shape, dtype, 0.5), self.normal(shape, dtype)
            scale = self.normal(shape[-axes:], dtype, 1) if has_scale else None
            trainable = [0, 1] if has_scale else [0]
            with self.subTest(mode=mode, dtype=dtype):
                with self.serving(both(name)):
                    out, gradients = self.differentiate(mode, out_of, [x, scale], trainable, dy)
                rows = (-1, np.prod(shape[-axes:]))
                flat = x.reshape(rows), scale.ravel() if has_scale else None
                exact, _, variance = reference.layer_norm(*flat, None, 2**-12, centered=False)
                dx, dscale, _ = reference.layer_norm_grad(*flat, dy.reshape(rows), 2**-12, False)
                self.assert_close(out, exact.reshape(shape), dtype)
                self.assert_gradients(
                    gradients, [dx.reshape(shape), dscale.reshape(shape[-axes:])], trainable
                )
                saved = to_array(function(*self.tensors(x, scale))[1])
                self.assert_close(saved.ravel(), (variance + 2**-12) ** -0.5)

    def test_rms_norm(self):
        self.need(hasattr(F, "rms_norm"))
        for shape, axes, has_scale in [
            ((2, 3, 40), 1, True),
            ((2, 3, 40), 2, True),
            ((2, 3, 40), 1, False),
        ]:
            function = rms_norm(list(shape[-axes:]))
            with self.subTest(shape=shape, axes=axes):
                self.check("rms_norm", function, shape, axes, has_scale)

    def test_fused_rms_norm_ext(self):
        self.need(FUSED_RMS_NORM)

        def function(x, scale):
            return FUSED_RMS_NORM(x, scale, 2**-12)

        self.check("fused_rms_norm_ext", function, (2, 3, 40), dtypes=(*HALVES, "float32"))


@also_on_gpu
class TestLinear(BuiltinTest):
    def setUp(self):
        super().setUp()
        self.need(hasattr(paddle._C_ops, "linear_v2"))
        self.switch_tf32_off()

    def check(self, mode, dtype, rows, transposed, bias_shape, trainable):
        x, weight = self.normal((*rows, 24), dtype), self.normal((24, 10), dtype)
        bias, dy = self.normal(bias_shape, dtype), self.normal((*rows, 10), dtype)
        dx, dw, db = reference.linear_grad(x, weight, dy)
        exact = (
            dx,
            dw.T if transposed else dw,
            db if bias.size > 1 else db.sum().reshape(bias_shape),
        )

        def function(x, weight, bias):
            return paddle._C_ops.linear_v2(x, weight, bias, transposed)

        inputs = [x, weight.T if transposed else weight, bias]
        with self.serving(both("linear_v2")):
            out, gradients = self.differentiate(mode, function, inputs, trainable, dy)
        self.assert_close(out, reference.linear(x, weight, bias), dtype)
        self.assert_gradients(gradients, exact, trainable)
        if dtype == "float64" and x.size:
            with self.disabled():
                theirs = self.differentiate(mode, function, inputs, trainable, dy)
            self.assert_all_close([out, *gradients], [theirs[0], *theirs[1]])

    def test_every_dtype_and_mode(self):
        for (mode, dtype), transposed in itertools.product(self.cases(FLOATS), (False, True)):
            if mode == "sot":  # It calls a private op eagerly.
                continue
            with self.subTest(mode=mode, dtype=dtype, transposed=transposed):
                self.check(mode, dtype, (2, 7), transposed, (10,), [0, 1, 2])

    def test_shapes_and_unwanted_gradients(self):
        for rows, bias_shape, trainable in itertools.product(
            [(), (5,), (0,)], [(10,), (1,), ()], subsets([0, 1, 2])[1:]
        ):
            with self.subTest(rows=rows, bias=bias_shape, trainable=trainable):
                self.check("dygraph", "float64", rows, False, bias_shape, trainable)

    def test_second_derivatives_still_work(self):
        x, weight, bias = self.normal((5, 6)), self.normal((6, 4)), self.normal(4)
        x_, weight_, bias_ = self.tensors(x, weight, bias, trainable=True)
        out = paddle._C_ops.linear_v2(x_, weight_, bias_, False)
        paddle.grad(out.sum(), x_, create_graph=True)[0].square().sum().backward()
        self.assert_close(weight_.grad, np.tile(10 * weight.sum(1, keepdims=True), 4))


def int8_linear(x, packed, bias, scale):
    return quant.weight_only_linear(x, packed, bias, scale)


def int4_linear(x, packed, bias, scale):
    return quant.weight_only_linear(x, packed, bias, scale, "int4")


@also_on_gpu
class TestWeightOnly(BuiltinTest):
    def packed(self, dtype, bits, group=-1):
        weight = self.tensor(self.normal((128, 64), dtype))
        pair = paddle_ext.quant.weight_quantize(weight, f"weight_only_int{bits}", group_size=group)
        return [to_array(tensor) for tensor in pair]

    def test_forward_and_gradient_with_the_default_arch(self):
        cases = itertools.product(self.cases(HALVES, "float16"), (8, 4), (False, True))
        for (mode, dtype), bits, has_bias in cases:
            if bits == 4 and mode != "dygraph" and not PADDLE_3:  # Paddle 2.6 itself refuses.
                continue
            packed, scale = self.packed(dtype, bits)
            x, dy = self.normal((2, 20, 128), dtype), self.normal((2, 20, 64), dtype)
            bias = self.normal(64, dtype) if has_bias else None

            function = int8_linear if bits == 8 else int4_linear
            with self.subTest(mode=mode, dtype=dtype, bits=bits, has_bias=has_bias):
                with self.serving(both("weight_only_linear")):
                    out, gradients = self.differentiate(
                        mode, function, [x, packed, bias, scale], [0], dy
                    )
                weight = reference.weight_dequantize(packed, scale, bits)
                self.assert_close(out, reference.linear(x, weight, bias), dtype)
                self.assert_close(gradients[0], reference.linear(dy, weight.T), dtype)

    def test_groups(self):
        self.need(PADDLE_3)
        x, (packed, scale) = self.normal((3, 128), "bfloat16"), self.packed("bfloat16", 4, 64)
        with self.serving({"weight_only_linear": 1, "weight_dequantize": 1}):
            out = quant.weight_only_linear(
                *self.tensors(x, packed, None, scale), "int4", group_size=64
            )
            weight = self.dequantize(packed, scale, 4, group_size=64)
        self.assert_close(out, reference.linear(x, forward_weight(x, packed, scale, 4, 64)))
        self.assert_same_bits(weight, reference.weight_dequantize(packed, scale, 4, 64))

    def dequantize(self, packed, scale, bits, **options):
        if "out_dtype" in inspect.signature(quant.weight_dequantize).parameters:
            options["out_dtype"] = scale.dtype.name
        tensors = self.tensors(packed, scale)
        return quant.weight_dequantize(*tensors, f"weight_only_int{bits}", **options)

    def test_dequantize(self):
        # The shape inference of Paddle 2.6 refuses int4.
        for dtype, bits in itertools.product(HALVES, (8, 4) if PADDLE_3 else [8]):
            packed, scale = self.packed(dtype, bits)
            with self.serving({"weight_dequantize": 1}):
                weight = self.dequantize(packed, scale, bits)
            self.assert_same_bits(weight, reference.weight_dequantize(packed, scale, bits))

    def test_paddles_quantizer_takes_the_default_arch_too(self):
        self.need_builtins()
        weight = self.normal((128, 64), "float16")
        packed, scale = quant.weight_quantize(self.tensor(weight))
        restored = self.dequantize(to_array(packed), to_array(scale), 8)
        np.testing.assert_allclose(to_array(restored), weight, atol=to_array(scale).max())

    def test_a_backward_pass_that_is_still_to_come_works_after_disable(self):
        packed, scale = self.packed("float16", 8)
        x, dy = (
            self.tensor(self.normal((20, 128), "float16"), True),
            self.normal((20, 64), "float16"),
        )
        out = quant.weight_only_linear(x, *self.tensors(packed, None, scale))
        paddle_ext.disable()
        out.backward(self.tensor(dy))
        weight = reference.weight_dequantize(packed, scale, 8)
        self.assert_close(x.grad, reference.linear(dy, weight.T))
        if self.device == "cpu":
            with self.assertRaisesRegex(ValueError, r"no CPU kernel .* paddle_ext.enable\(\)"):
                quant.weight_only_linear(x, *self.tensors(packed, None, scale), arch=80)

    def test_a_call_that_nobody_can_run_raises_in_every_mode(self):
        packed, scale = self.packed("float16", 8)
        inputs = [self.normal((2, 128), "float16"), packed, self.normal(63, "float16"), scale]
        int8_linear(*self.tensors(inputs[0], packed, None, scale))
        if self.reason_for("weight_only_linear", "float16") == AGREES:
            self.skipTest("Paddle's kernel gets the call")
        for mode, _ in self.cases(["float16"]):
            with (
                self.subTest(mode=mode),
                self.assertRaisesRegex(ValueError, r"bias has shape \[63\]"),
            ):
                self.differentiate(mode, int8_linear, inputs, [], None)


def rank_attention_out(max_size):
    def function(x, table, param):
        return paddle._C_ops.rank_attention(x, table, param, 3, max_size)[1]

    return function


@also_on_gpu
class TestRankAttention(BuiltinTest):
    def arrays(self, dtype):
        table = build_rank_offset(np.arange(30) // 3, self.rng.integers(0, 5, 30))
        return (
            self.normal((30, 6), dtype),
            table,
            self.normal((54, 5), dtype),
            self.normal((30, 5), dtype),
        )

    def test_every_dtype_and_mode(self):
        self.need(hasattr(paddle._C_ops, "rank_attention"))
        for (mode, dtype), max_size in itertools.product(self.cases(WIDE), (0, 37)):
            if mode == "sot":
                continue
            *inputs, dy = self.arrays(dtype)
            function = rank_attention_out(max_size)
            with self.subTest(mode=mode, dtype=dtype, max_size=max_size):
                with self.serving(both("rank_attention")):
                    out, gradients = self.differentiate(mode, function, inputs, [2], dy)
                self.assert_close(out, reference.rank_attention(*inputs), dtype)
                self.assert_close(gradients[2], reference.rank_attention_grad(*inputs, dy)[1])

    def test_the_gradient_is_true_where_a_slot_is_not_its_rank(self):
        self.need(hasattr(paddle._C_ops, "rank_attention"))
        x, table = np.float32([[1]]), np.int32([[1, 2, 0, -1, -1]])
        param = self.tensor(np.float32([[10], [20], [30], [40]]), True)
        helper, out, ranks = paddle._C_ops.rank_attention(*self.tensors(x, table), param, 2, 2)
        out.backward(self.tensor(x))
        results = [tensor.tolist() for tensor in (out, helper, ranks, param.grad)]
        self.assertEqual(results, [[[20]], [[0, 1], [0, 0]], [[1], [-1]], [[0], [1], [0], [0]]])

    def test_a_table_with_shuffled_and_repeated_ranks(self):
        self.need(hasattr(paddle._C_ops, "rank_attention"))
        for mode, dtype in self.cases(WIDE):
            if mode == "sot":
                continue
            x, table, param, dy = self.arrays(dtype)
            table = self.rng.integers(0, 4, table.shape).astype("int32")
            table[:, 2::2] = self.rng.integers(0, 30, (30, 3))
            inputs = x, table, param
            with self.subTest(mode=mode, dtype=dtype):
                with self.serving(both("rank_attention")):
                    out, gradients = self.differentiate(
                        mode, rank_attention_out(37), inputs, [2], dy
                    )
                self.assert_close(out, reference.rank_attention(*inputs), dtype)
                self.assert_close(gradients[2], reference.rank_attention_grad(*inputs, dy)[1])

    @skipping_without_gpu_kernel()
    def test_the_static_layer_makes_and_trains_its_parameter(self):
        self.need_builtins()
        x, table, param, dy = self.arrays("float32")
        attr = paddle.ParamAttr("rank.w_0", paddle.nn.initializer.Assign(param))
        with static_program() as program:
            out = paddle_ext.static.rank_attention(
                input=paddle.static.data("x", [None, 6]),
                rank_offset=paddle.static.data("table", [None, 7], "int32"),
                rank_param_shape=[54, 5],
                rank_param_attr=attr,
                max_size=100,
            )
            paddle.optimizer.SGD(0.5).minimize((out * paddle.static.data("dy", [None, 5])).sum())
            executor = paddle.static.Executor()
            executor.run(paddle.static.default_startup_program())
            feed = {"x": x, "table": table, "dy": dy}
            before, after = (executor.run(program, feed, [out])[0] for _ in range(2))
        trained = param - 0.5 * reference.rank_attention_grad(x, table, param, dy)[1]
        self.assert_close(before, reference.rank_attention(x, table, param))
        self.assert_close(after, reference.rank_attention(x, table, trained))

    def test_the_static_layer_refuses_a_wrong_shape(self):
        x, table = self.tensors(*self.arrays("float32")[:2])
        layer = paddle_ext.static.rank_attention
        self.assert_refused(
            r"rank_param_shape is \[18, 5\].*\[54, C\]", layer, x, table, [18, 5], None
        )


@also_on_gpu
class TestModels(BuiltinTest):
    @skipping_without_gpu_kernel()
    def test_an_unchanged_transformer_trains_as_it_did(self):
        self.need_builtins()
        x, target = self.tensors(self.normal((2, 6, 32)), self.normal((2, 6, 32)))

        def losses(wrap):
            model = paddle.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0)
            rng = np.random.default_rng(0)
            for weight in (each for each in model.parameters() if each.ndim == 2):
                weight.set_value(rng.normal(0, 0.15, weight.shape).astype("float32"))
            optimizer, forward = paddle.optimizer.SGD(0.5, model.parameters()), wrap(model)
            for _ in range(4):
                loss = F.mse_loss(forward(x), target)
                loss.backward()
                optimizer.step()
                optimizer.clear_grad()
                yield float(loss)

        with self.disabled():
            theirs = list(losses(lambda model: model))
        for wrap in (lambda model: model, to_static):
            before = paddle_ext.kernel_calls()["layer_norm_grad"]
            np.testing.assert_allclose(list(losses(wrap)), theirs, rtol=1e-3)
            self.assertEqual(paddle_ext.kernel_calls()["layer_norm_grad"] - before, 8)
        self.assertLess(theirs[-1], theirs[0])
