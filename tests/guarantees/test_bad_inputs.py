"""Wrong ranks, sizes, dtypes, places and attributes give a right result or a clear exception."""

import itertools
import re
from dataclasses import replace

import numpy as np
import paddle
from hypothesis import strategies as st
from support import FLOATS, PADDLE_3, also_on_gpu, needs_gpu, static_program
from support.family_test import FamilyTest, for_each_family, native_calls

from paddle_ext import kernel_for, ops
from paddle_ext._runtime.loading import native, register_lazily
from paddle_ext.check.arrays import to_array
from paddle_ext.check.families import GatedMlp, HeadLoss, Siblings
from paddle_ext.library import Gpu

# Our errors; and Paddle's own two for a graph that lacks an input, which come before our code runs.
CLEAR = r"\w+: \w+(\[.*\])? (is|has) .*(must|needs)|Input \w+ not found|th input, got <<NULL TYPE>>"
DTYPES = [*FLOATS, "int8", "uint8", "int16", "int32", "int64", "bool", "complex64"]
INTS = [-(2**31), -2, -1, 0, 1, 2, 3, 7, 32, 64, 70, 128, 1025]
FLOAT_VALUES = [0.0, -1e-5, 1e-4, 0.5, float("inf"), float("nan")]
STRINGS = ["", "%s%n", "généric", "fast", "int4", "weight_only_int4", "weight_only_int2.5"]
OF_TYPE = {bool: [False, True], int: INTS, float: FLOAT_VALUES, str: STRINGS}
ANY_VALUE = [None, 2**31, 2**70, [1], *(value for values in OF_TYPE.values() for value in values)]


def wrong_shapes(shape):
    resized = [
        (*shape[:axis], size, *shape[axis + 1 :])
        for axis, was in enumerate(shape)
        for size in (0, 1, was - 1, was + 1, 2 * was)
    ]
    ranks = [(), shape[1:], shape[:-1], shape[::-1], (1, *shape), (*shape, 1), (np.prod(shape),)]
    return [*resized, *ranks, (0, 2**41), (2**41, 0), (2**30, 0, 2**20), (1,) * 8]


def wrong_arrays(array):
    """Another shape or dtype, or None."""
    if array is None:
        return st.sampled_from(DTYPES).map(lambda dtype: np.ones(3, dtype))
    return st.one_of(
        st.sampled_from(wrong_shapes(array.shape)).map(lambda shape: np.resize(array, shape)),
        st.sampled_from(DTYPES).map(lambda dtype: array.astype("float64").astype(dtype)),
        st.none(),
    )


def through_pybind(form, tensors, attrs):
    return native().find_op(form).run_eagerly(tuple(tensors), tuple(attrs), False)


def through_paddle(form, tensors, attrs):
    """Paddle's own entry to a custom op, eager or in a graph, with none of our Python checks."""
    op, name = native().find_op(form), native().OP_PREFIX + form
    register_lazily([name])
    values = op.paddle_attrs(tuple(attrs))
    if PADDLE_3:
        return paddle._C_ops._run_custom_op(name, *tensors, *values)
    if paddle.in_dynamic_mode():
        return paddle.base.core.eager._run_custom_op(name, *tensors, *values)
    block = paddle.static.default_main_program().global_block()
    places = map(op.in_place_of, range(len(op.outputs)))
    outputs = [block.create_var(dtype="float32") if i < 0 else tensors[i] for i in places]
    block.append_op(
        type=name,
        inputs={k: t for k, t in zip(op.inputs, tensors, strict=True) if t is not None},
        outputs=dict(zip(op.outputs, outputs, strict=True)),
        attrs=dict(zip(op.attrs, values, strict=True)),
    )
    return outputs


def aborts_in_a_graph(form, arrays):
    """Paddle 3 miscounts the outputs for a 0-D input that changes in place, whatever the op says.

    `paddle_ext.ops` refuses one before Paddle sees it.
    """
    op = native().find_op(form)
    in_place = [arrays[i] for i in map(op.in_place_of, range(len(op.outputs))) if i >= 0]
    return PADDLE_3 and any(array is not None and array.ndim == 0 for array in in_place)


class BadInputTest(FamilyTest):
    def outcome(self, function, *arguments):
        """The results, or None after an error that names an op, an argument and what is needed."""
        try:
            results = function(*arguments)
        except (ValueError, TypeError, AssertionError) as error:
            if not re.search(CLEAR, str(error)):
                raise
            results = None
        self.cases_run["bad, refused" if results is None else "bad, but usable"] += 1
        return results

    def in_a_graph(self, function, arrays):
        feed = {f"in{i}": array for i, array in enumerate(arrays) if array is not None}
        with static_program() as program:
            inputs = {k: paddle.static.data(k, a.shape, a.dtype.name) for k, a in feed.items()}
            outputs = function([inputs.get(f"in{i}") for i in range(len(arrays))])
            values = iter(self.run_program(program, feed, [o for o in outputs if o is not None]))
        return [None if output is None else next(values) for output in outputs]

    def good_calls(self, case):
        """(form, arrays, attributes) of each native call that the case makes."""
        with native_calls() as calls:
            self.run_case(case, case.inputs(self.rng))
        return [
            (call.form, [None if t is None else to_array(t) for t in call.tensors], call.attrs)
            for call in calls
        ]


@also_on_gpu
@for_each_family
class TestBadInputs(BadInputTest):
    def each_through_python(self, kind):
        case = kind()
        good = case.inputs(self.rng)
        attributes = list(kind.fields_of("attribute"))

        def test(data):
            bad, arrays, name = case, dict(good), data.draw(st.sampled_from([*good, *attributes]))
            if name in good:
                arrays[name] = data.draw(wrong_arrays(good[name]), name)
            else:
                bad = replace(case, **{name: data.draw(st.sampled_from(ANY_VALUE), name)})
            results = self.outcome(self.run_case, bad, arrays)
            if results is not None:
                self.assert_right(bad, bad.expected(arrays), results)
            if self.device == "cpu":

                def run(inputs):
                    return bad.run(**dict(zip(arrays, inputs, strict=True)))

                self.assert_agree(self.outcome(self.in_a_graph, run, [*arrays.values()]), results)

        self.search(test, data=st.data())

    def each_straight_at_the_native_ops(self, kind):
        calls = self.good_calls(kind())

        def test(data):
            form, arrays, attrs = calls[data.draw(st.integers(0, len(calls) - 1))]
            arrays, attrs = list(arrays), list(attrs)
            for index in data.draw(
                st.sets(st.integers(-len(attrs), len(arrays) - 1), min_size=1, max_size=2)
            ):
                if index < 0:
                    attrs[index] = data.draw(st.sampled_from(OF_TYPE[type(attrs[index])]))
                else:
                    arrays[index] = data.draw(wrong_arrays(arrays[index]))
            results = self.outcome(through_pybind, form, self.tensors(*arrays), attrs)
            self.assert_agree(
                self.outcome(through_paddle, form, self.tensors(*arrays), attrs), results
            )
            if self.device == "cpu" and not aborts_in_a_graph(form, arrays):
                in_graph = self.outcome(
                    self.in_a_graph, lambda inputs: through_paddle(form, inputs, attrs), arrays
                )
                self.assert_agree(in_graph, results)

        self.search(test, data=st.data())

    def assert_agree(self, results, others):
        self.assertEqual(results is None, others is None)
        self.assert_all_same_bits(results or [], others or [])

    def test_a_fused_op_without_one_of_a_weights_tensors(self):
        for family, kind in itertools.product((Siblings, GatedMlp, HeadLoss), ("int4", "int2")):
            case = family(kind=kind)
            good = case.inputs(self.rng)
            for name in (name for name in good if re.search("weight|scale|code_zp", name)):
                with self.subTest(case=case, name=name):
                    self.assertIsNone(self.outcome(self.run_case, case, good | {name: None}))

    def test_sizes_whose_product_overflows(self):
        tall, wide = self.tensors(np.zeros((2**32, 0), "float32"), np.zeros((0, 2**32), "float32"))
        self.assert_refused(r"out has shape \[4294967296, 4294967296\]", ops.linear_v2, tall, wide)
        self.assert_refused("dweight_out has shape", ops.linear_param_grad_add, wide, wide)

    def test_an_accumulator_that_is_also_an_input(self):
        x, dout, flat = self.tensors(*self.normal((3, 8, 8)))
        add = ops.linear_param_grad_add
        self.assert_refused("dweight shares memory with dout", add, x, dout, dout)
        row = flat._slice(7, 8)
        row.get_tensor()._set_dims([8])
        self.assert_refused("dweight shares memory with dbias", add, x, dout, flat, row)


@needs_gpu
class TestLimitsOnGpu(BadInputTest):
    device = "gpu"

    def test_the_fast_variant_refuses_a_row_that_does_not_fit(self):
        x = self.tensor(self.normal((1, 2**18)))
        self.assert_refused(
            "variant is 'fast', and a row of 262144", ops.layer_norm, x, variant="fast"
        )


class TestTheModule(BadInputTest):
    def test_a_scalar_accumulator_is_refused_before_paddle_sees_it(self):
        with static_program():
            x, scalar = paddle.static.data("x", [4, 4]), paddle.static.data("scalar", [])
            self.assert_refused(r"dweight has shape \[\]", ops.linear_param_grad_add, x, x, scalar)

    def test_a_graph_that_lacks_an_input_says_so(self):
        arrays = [None, self.normal((4, 4)), None]
        with self.assertRaisesRegex((ValueError, AssertionError), "input is None|input not found"):
            self.in_a_graph(lambda inputs: through_paddle("linear_v2", inputs, [0, 0]), arrays)

    def test_too_few_or_too_many_arguments(self):
        x = self.tensor(self.normal((4, 4)))
        for inputs, attrs in [([x], [0, 0]), ([x] * 4, [0, 0]), ([x, x, None], [0])]:
            self.assert_refused("came; there must be", through_pybind, "linear_v2", inputs, attrs)
        with self.assertRaises(IndexError):
            native().find_op("linear_param_add_weight_no_bias").in_place_of(5)

    def test_a_mistyped_name_in_an_ops_code_fails(self):
        op = native().find_op("rms_norm")
        self.assertEqual([op.has(name) for name in ("scale", "bias")], [True, False])
        for name in ("sacle", "rank_offset"):  # No norm has either.
            with self.assertRaisesRegex(RuntimeError, f"asks for '{name}', which no op"):
                op.has(name)

    def test_an_attribute_that_only_a_sibling_op_declares_fails(self):
        attrs = ("int8", 0, -1)
        sibling = native().find_op("weight_only_linear_fp8")
        self.assertTrue(sibling.flag((*attrs, True), "fp8_grad"))
        with self.assertRaisesRegex(RuntimeError, "'fp8_grad', which this op does not declare"):
            native().find_op("weight_only_linear").flag(attrs, "fp8_grad")

    def test_a_plan_needs_known_sizes_and_a_real_gpu(self):
        for pattern, shape, gpu in [
            (r"x has shape \[-1, 8\]", [-1, 8], None),
            (r"x has shape .* at most 2\^40", [2**32, 2**32], None),
            (r"gpu is \[90, 0, 0\]", [4, 8], Gpu(90, 0, 0)),
        ]:
            self.assert_refused(pattern, kernel_for, "layer_norm", x=(shape, "float32"), gpu=gpu)
