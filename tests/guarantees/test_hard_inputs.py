"""Inputs of the kinds that have broken other kernel libraries, for every op."""

import itertools
import subprocess
import sys
import tempfile
from dataclasses import replace

import numpy as np
import paddle
from support import FLOATS, ROOT, also_as_sm80, also_on_gpu, static_program
from support.families import TYPICAL, VARIANTS, of_kind
from support.family_test import FamilyTest, declare, for_each_family

from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.check.arrays import for_paddle, to_array


@also_on_gpu
@also_as_sm80
@for_each_family
class TestSizes(FamilyTest):
    sm_limit = 0

    def each_nothing_and_one(self, kind):
        """Each set of sizes is 0, or as small as it can be. The next op must still run."""
        steps = {name: field["step"] for name, field in kind.fields_of("size").items()}
        for counts in itertools.product([None, 0, 1], repeat=len(steps)):
            sizes = zip(steps.items(), counts, strict=True)
            case = kind(**{name: n * step for (name, step), n in sizes if n is not None})
            with self.subTest(case=case):
                self.check(case)
        self.check(kind())

    def each_past_the_limit_of_a_grids_side(self, kind):
        steps = {name: field["step"] for name, field in kind.fields_of("size").items()}
        small = kind(**{name: max(step, 3) for name, step in steps.items()})
        for name, step in steps.items():
            case = replace(small, **{name: 2**16 + step})
            with self.subTest(case=case):
                self.check(case)


@also_on_gpu
@also_as_sm80
@for_each_family
class TestNanAndInf(FamilyTest):
    def planted(self, kind, values):
        """Cases and their inputs, with one element of one input replaced: the first or the last."""
        cases = of_kind(kind, VARIANTS)
        for case in cases if self.device == "gpu" else cases[:2]:
            arrays = case.inputs(self.rng)
            for name, array in arrays.items():
                if array is None or array.dtype.name not in FLOATS or name in case.codes:
                    continue
                for position, value in zip([0, -1], values, strict=True):
                    changed = array.copy()
                    changed.flat[position] = value
                    yield case, name, position, arrays | {name: changed}

    def each_nan_reaches_what_depends_on_it_and_no_more(self, kind):
        for case, name, position, arrays in self.planted(kind, [np.nan, np.nan]):
            with self.subTest(case=case, input=name, position=position):
                self.assert_right(case, case.expected(arrays), self.run_case(case, arrays))

    def each_inf_shows_in_each_output_that_depends_on_it(self, kind):
        """It need not show in every element, since x / inf is 0."""
        for case, name, position, arrays in self.planted(kind, [np.inf, -np.inf]):
            results = self.run_case(case, arrays)
            arrays[name].flat[position] = np.nan
            exact = case.expected(arrays)
            with self.subTest(case=case, input=name, position=position):
                for index, expected in enumerate(exact):
                    if expected is not None:
                        result, depends = to_array(results[index]).copy(), np.isnan(expected)
                        self.assertEqual(np.isfinite(result).all(), not depends.any(), index)
                        result[depends] = np.nan
                        results[index] = result
                self.assert_right(case, exact, results)


LOAD = """
import sys, numpy, paddle, paddle_ext
paddle_ext.load()
paddle.enable_static()
executor, path = paddle.static.Executor(paddle.CPUPlace()), sys.argv[1]
program, _, fetch = paddle.static.load_inference_model(path, executor)
numpy.savez(path + "-out", *executor.run(program, dict(numpy.load(path + ".npz")), fetch))
"""


class StaticTest(FamilyTest):
    def build(self, case, arrays, prefix=""):
        """Inputs and outputs. A size that is the case's first, its batch, is left unknown."""
        batch = getattr(case, next(iter(case.fields_of("size"))))
        shapes = {
            name: [-1 if a.shape[0] == batch else a.shape[0], *a.shape[1:]]
            for name, a in arrays.items()
            if a is not None
        }
        inputs = declare(shapes, arrays, prefix)
        return inputs, present(case.run(**inputs))


def present(values):
    return [value for value in values if value is not None]


@also_on_gpu
class TestStaticAgainstEager(StaticTest):
    def test_an_unknown_batch_size(self):
        for case in TYPICAL:
            arrays = case.inputs(self.rng)
            with static_program() as program:
                _, outputs = self.build(case, arrays)
                declared = [(list(output.shape), dtype_name(output)) for output in outputs]
                feed = {name: a for name, a in arrays.items() if a is not None}
                results = self.run_program(program, feed, outputs)
            with self.subTest(case=case):
                self.assert_all_same_bits(results, present(self.run_case(case, arrays)))
                for (shape, dtype), result in zip(declared, results, strict=True):
                    self.assertIn(shape, [list(result.shape), [-1, *result.shape[1:]]])
                    self.assertEqual(dtype, result.dtype.name)


class TestSavedGraphs(StaticTest):
    def test_every_op_loads_in_a_new_process(self):
        cases = [(case, case.inputs(self.rng)) for case in TYPICAL]
        expected = [t for case, arrays in cases for t in present(self.run_case(case, arrays))]
        feed, inputs, outputs = {}, [], []
        with tempfile.TemporaryDirectory() as folder, static_program() as program:
            for case, arrays in cases:
                prefix = f"{type(case).__name__}_"
                variables, results = self.build(case, arrays, prefix)
                feed |= {prefix + k: for_paddle(a) for k, a in arrays.items() if a is not None}
                inputs, outputs = inputs + present(variables.values()), outputs + results
            path, executor = f"{folder}/model", paddle.static.Executor(paddle.CPUPlace())
            paddle.static.save_inference_model(path, inputs, outputs, executor, program=program)
            np.savez(path, **feed)
            command = [sys.executable, "-c", LOAD, path]
            subprocess.run(command, cwd=ROOT, check=True)
            for result, eager in zip(np.load(f"{path}-out.npz").values(), expected, strict=True):
                np.testing.assert_array_equal(result, eager.numpy(), strict=True)
