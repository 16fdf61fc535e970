"""Every GPU kernel on a tensor of more than 2^32 elements. Run these one at a time.

A small case is cut in two, and zeros are put between the halves. Zeros add nothing to a sum, so the
ends of the large results, and their sums, must be the small case's.
"""

import gc
import itertools
import math
import re
from dataclasses import replace

import numpy as np
import paddle
import pytest
from support import FLOATS, needs_gpu, static_program
from support.families import LARGE
from support.family_test import (
    FamilyTest,
    declare,
    for_each_family,
    native_calls,
)

from paddle_ext import ops
from paddle_ext._runtime.loading import native
from paddle_ext.check.arrays import error_in_tolerances, to_array
from paddle_ext.check.families import Lora
from paddle_ext.library import H100


def grown_axis(small, large):
    return next((axis for axis, size in enumerate(small) if size != large[axis]), None)


def spread_apart(case, arrays, gap):
    """The inputs as they must read once `gap` rows stand between their two halves."""
    if "counts" in arrays:
        return arrays | {"counts": arrays["counts"] + gap * (arrays["counts"] > case.rows // 2)}
    if "table" in arrays:
        table = arrays["table"].copy()
        table[:, 2::2] += gap * (table[:, 2::2] >= case.rows // 2)
        return arrays | {"table": table}
    return arrays


class LargeTest(FamilyTest):
    sm_limit = 0

    def grown_shapes(self, case, size, length):
        """Each size of an input is either fixed or in proportion to the case's `size`."""
        was = getattr(case, size)
        small, doubled = case.inputs(self.rng), replace(case, **{size: 2 * was}).inputs(self.rng)
        return small, {
            name: [
                n if n == m else n * length // was
                for n, m in zip(a.shape, doubled[name].shape, strict=True)
            ]
            for name, a in small.items()
            if a is not None
        }

    def grown(self, array, shape):
        """`array`'s halves at the two ends of a tensor. A large one is made on the device."""
        axis, dtype = grown_axis(array.shape, shape), array.dtype.name
        if axis is None:
            return self.tensor(array)
        head, tail = np.split(array, 2, axis)
        if axis == 0 and dtype in FLOATS and array.ndim == 2:  # A product of no terms is zero.
            empty = [np.zeros(s, dtype) for s in [(shape[0], 0), (0, shape[1]), shape[1]]]
            tensor = ops.linear_v2(*self.tensors(*empty))
        elif axis == 0 and array.itemsize <= 2 and dtype not in FLOATS:
            tensor = paddle.empty(shape, dtype)  # Codes, which count for nothing at a scale of 0.
        else:
            gap = [*shape[:axis], shape[axis] - array.shape[axis], *shape[axis + 1 :]]
            return self.tensor(np.concatenate([head, np.zeros(gap, dtype), tail], axis))
        tensor._slice(0, len(head)).copy_(self.tensor(head), True)
        tensor._slice(shape[0] - len(tail), shape[0]).copy_(self.tensor(tail), True)
        return tensor

    def ends(self, tensor, shape):
        axis = grown_axis(shape, tensor.shape)
        if axis is None:
            return to_array(tensor)
        half, length = shape[axis] // 2, tensor.shape[axis]
        if axis > 0:
            return to_array(tensor).take([*range(half), *range(length - half, length)], axis)
        parts = tensor._slice(0, half), tensor._slice(length - half, length)
        return np.concatenate([to_array(part.cpu()) for part in parts])  # Or all of it is copied.

    def check_grown(self, case, size, length):
        """Returns the elements of the largest tensor."""
        arrays, shapes = self.grown_shapes(case, size, length)
        exact = case.expected(arrays)
        arrays = spread_apart(case, arrays, length - getattr(case, size))
        inputs = {k: None if a is None else self.grown(a, shapes[k]) for k, a in arrays.items()}
        results = replace(case, **{size: length}).run(**inputs)
        pairs = zip(results, exact, strict=True)
        self.assert_right(
            case, exact, [t if t is None else self.ends(t, e.shape) for t, e in pairs]
        )
        return max(math.prod(t.shape) for t in [*inputs.values(), *results] if t is not None)


@needs_gpu
@pytest.mark.xdist_group("large")
@for_each_family
class TestLargeOnGpu(LargeTest):
    device = "gpu"

    def each_past_2_to_the_32(self, kind):
        if paddle.device.cuda.get_device_properties().total_memory < 70 << 30:
            self.skipTest("needs 70 GiB of GPU memory")
        for case, size, length, arch in LARGE[kind]:
            native().limit_arch(arch)
            with self.subTest(case=case, arch=arch):
                self.assertGreater(self.check_grown(case, size, length), 2**32)
            gc.collect()
            paddle.device.synchronize()
            paddle.device.cuda.empty_cache()

    def test_dropouts_gradient_past_2_to_the_32(self):
        """Moving the seed on by some steps of its counter gives the mask of the later rows."""
        if paddle.device.cuda.get_device_properties().total_memory < 70 << 30:
            self.skipTest("needs 70 GiB of GPU memory")
        case, length = Lora(rows=18, k=4096, algo=None, dropout=0.25, autograd=True), 2**20 + 18
        arrays, shapes = self.grown_shapes(case, "rows", length)
        inputs = {k: None if a is None else self.grown(a, shapes[k]) for k, a in arrays.items()}
        x_grad = self.ends(replace(case, rows=length).run(**inputs)[1], arrays["x"].shape)
        steps = np.array([(length - case.rows) * case.k // 8], "uint64")
        later = arrays["seed"] + (steps * np.uint64(0x9E3779B97F4A7C15)).view("int64")
        for seed, rows in [(arrays["seed"], slice(9)), (later, slice(9, None))]:
            exact = case.expected(arrays | {"seed": seed})
            errors = error_in_tolerances(x_grad[rows], exact[1][rows], exact.slack[1][rows])
            self.assertLessEqual(errors, 1)


@for_each_family
class TestLargeCases(LargeTest):
    def each_in_miniature(self, kind):
        case, size, _, _ = LARGE[kind][0]
        self.check_grown(case, size, 3 * getattr(case, size))

    def test_they_reach_every_kernel(self):
        reached = set()
        for case, size, length, arch in itertools.chain(*LARGE.values()):
            arrays, shapes = self.grown_shapes(case, size, length)
            with static_program(), native_calls() as calls:
                outputs = replace(case, **{size: length}).run(**declare(shapes, arrays))
                shapes = [*shapes.values(), *(t.shape for t in outputs if t is not None)]
            self.assertGreater(max(map(math.prod, shapes)), 2**32, case)
            reached |= {name for call in calls for name in call.kernels(H100._replace(arch=arch))}
        # The first is only chosen for at most 2^30 elements. The others are for few blocks, or
        # for other GPUs or dtypes, and share their addressing with kernels that are reached.
        alike = r"bias epilogue|16 wide|(wgmma|sync).* wide|in a cluster"
        alike += r"|one pass, \d|64 x \d+(, fp64)?$"
        # The first has a value for each row, and the second a test of its own.
        alike += "|sum of the losses|masked update"
        alike += "|search scales|round with feedback"  # Their CPU code, with 64-bit indices.
        missed = set(native().kernel_names()) - reached
        self.assertEqual([name for name in missed if not re.search(alike, name)], [])
        self.assertTrue(any(re.search(r"one pass, \d", name) for name in reached))
