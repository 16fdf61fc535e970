"""Runs the cases of families.py, and finds out which native ops and kernels they reach."""

import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle

from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext._runtime.loading import native
from paddle_ext.check.arrays import to_array, tolerance
from support import OpTest
from support.families import FAMILIES, FEW_SMS


class FamilyTest(OpTest):
    sm_limit = FEW_SMS

    def run_case(self, case, arrays, layout=None):
        tensors = {k: None if a is None else (layout or self.tensor)(a) for k, a in arrays.items()}
        return case.run(**tensors)

    def check(self, case, layout=None):
        arrays = case.inputs(self.rng)
        self.assert_right(case, case.expected(arrays), self.run_case(case, arrays, layout))

    def assert_right(self, case, exact, results):
        """Finite just where float64 is, and within the tolerance there."""
        for index, (result, expected) in enumerate(zip(results, exact, strict=True)):
            where = f"output {index} of {case}"
            self.assertEqual(result is None, expected is None, where)
            if result is None:
                continue
            result, finite = to_array(result), np.isfinite(expected)
            self.assertEqual(result.shape, expected.shape, where)
            self.assertTrue(np.array_equal(np.isfinite(result), finite), f"NaN or Inf in {where}")
            allowed = tolerance(np.append(np.abs(expected[finite]), case.term), result.dtype.name)
            allowed = allowed[:-1] + np.broadcast_to(exact.slack[index], finite.shape)[finite]
            errors = np.abs(result[finite].astype("float64") - expected[finite]) / allowed
            self.assertLessEqual(errors.max(initial=0), 1, where)

    def assert_all_same_bits(self, results, expected):
        for result, other in zip(results, expected, strict=True):
            self.assertEqual(result is None, other is None)
            if result is not None:
                self.assert_same_bits(result, other)

    def shifted(self, array):
        """A tensor that starts one element into its buffer."""
        if array.size == 0:
            return self.tensor(array)
        tensor = self.tensor(np.append(array.flat[:1], array))._slice(1, array.size + 1)
        tensor.get_tensor()._set_dims(array.shape)
        self.assertEqual(tensor.data_ptr() % 16, array.itemsize)
        return tensor

    def strided(self, array):
        return self.tensor(np.repeat(array, 2, -1))[..., ::2] if array.size else self.tensor(array)

    def transposed(self, array):
        axes = list(range(array.ndim))[::-1]
        return self.tensor(array.T).transpose(axes) if array.size else self.tensor(array)


def for_each_family(test_case):
    """Turns each method `each_x(self, kind)` into one test for each family."""
    for name, method in list(vars(test_case).items()):
        for kind in FAMILIES if name.startswith("each_") else []:
            setattr(
                test_case, f"test{name[4:]}_{kind.__name__}", lambda s, m=method, k=kind: m(s, k)
            )
    return test_case


def declare(shapes, arrays, prefix=""):
    """The static graph's inputs for `arrays`."""
    return {
        name: None if a is None else paddle.static.data(prefix + name, shapes[name], a.dtype.name)
        for name, a in arrays.items()
    }


class NativeCall(NamedTuple):
    form: str
    specs: list
    attrs: tuple
    tensors: tuple | None  # None in a static graph.

    def kernels(self, gpu):
        launched = native().find_op(self.form).kernels(self.specs, self.attrs, native().Gpu(*gpu))
        return [name for name, _ in launched]


@contextlib.contextmanager
def native_calls():
    """Yields a list that grows by each call that `paddle_ext` makes."""
    calls = []

    module = native()
    forms = {module.find_op(form): form for form in module.op_names()}
    run_eagerly, check = module.Op.run_eagerly, module.Op.check

    def spy_on_run(op, tensors, attrs, records):
        specs = [None if t is None else (t.shape, dtype_name(t)) for t in tensors]
        calls.append(NativeCall(forms[op], specs, attrs, tensors))
        return run_eagerly(op, tensors, attrs, records)

    def spy_on_check(op, specs, attrs):
        calls.append(NativeCall(forms[op], specs, attrs, None))
        check(op, specs, attrs)

    with mock.patch.multiple(module.Op, run_eagerly=spy_on_run, check=spy_on_check):
        yield calls
