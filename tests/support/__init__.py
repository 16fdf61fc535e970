"""What the tests share: one class for each place, comparisons, and Paddle's three modes."""

import contextlib
import gc
import importlib.util
import itertools
import re
import sys
import unittest
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import numpy as np
import paddle

from paddle_ext._runtime.compat import builtins_work_on_gpu, has_gpu
from paddle_ext._runtime.loading import native
from paddle_ext.check import reference
from paddle_ext.check.arrays import error_in_tolerances, to_array, to_tensor
from paddle_ext.check.families import base

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
HAS_GPU = has_gpu()
PADDLE_3 = not paddle.__version__.startswith("2.")
HALVES, FLOATS = base.HALVES, base.FLOATS
MODES = ("dygraph", "static", "to_static", *(["sot"] if PADDLE_3 else []))
RUN_AN_OP = """
import paddle, paddle_ext
x = paddle.to_tensor([[1.0, 2.0]], place=paddle.CPUPlace())
print(paddle_ext.ops.linear_v2(x, x, None, True).numpy().item(), paddle_ext.library_path())
"""

# SOT asks for a full garbage collection after each function that it translates, which would take
# most of the time of the tests that trace.
if PADDLE_3:
    _sot = importlib.import_module("paddle.jit.sot.opcode_translator.executor.executor_cache")
    _sot.gc = SimpleNamespace(collect=lambda: gc.collect(0))

needs_gpu = unittest.skipUnless(HAS_GPU, "needs a GPU")


def skip_without(*packages):
    """It imports none of them, as some are only for a process without Paddle."""
    for name in packages:
        if importlib.util.find_spec(name) is None:
            raise unittest.SkipTest(f"needs {name}")


@contextlib.contextmanager
def skipping_without_gpu_kernel():
    """For a static graph of Paddle's own ops, where only some of those have a GPU kernel."""
    try:
        yield
    except RuntimeError as error:
        if not (found := re.search(r"kernel \((\w+)\) with key \(GPU.* is not found", str(error))):
            raise
        raise unittest.SkipTest(f"this Paddle has no GPU kernel for {found[1]}") from None


class OpTest(unittest.TestCase):
    device = "cpu"
    arch_limit = sm_limit = shared_limit = 0
    # conftest.py sets these from the command line.
    example_count, example_seed, poison = 30, 0, True

    def setUp(self):
        self.rng = np.random.default_rng(20261225)
        paddle.set_device(self.device)
        self.cases_run, self.kernels_run = Counter(), Counter()
        for switch, value in [
            (native().limit_arch, self.arch_limit),
            (native().limit_sms, self.sm_limit),
            (native().limit_shared_memory, self.shared_limit),
            (native().poison, self.poison),
            (native().poison_gemms, not self.poison),
        ]:
            switch(value)
            self.addCleanup(switch, False)

    @property
    def has_builtins(self):
        return self.device == "cpu" or builtins_work_on_gpu()

    def need_builtins(self):
        if not self.has_builtins:
            self.skipTest("this Paddle has no built-ins for this GPU")

    def switch_tf32_off(self):
        """For Paddle's own GEMMs, and for our layers, which follow them."""
        core, flag = paddle.base.core, "FLAGS_cublas_allow_tf32"
        if self.device == "gpu" and flag in core.globals():
            self.addCleanup(paddle.set_flags, paddle.get_flags(flag))
            paddle.set_flags({flag: False})
        elif self.device == "gpu":
            self.addCleanup(core.set_cublas_switch, core.get_cublas_switch())
            core.set_cublas_switch(False)

    def need_strided_views(self):
        self.need_builtins()
        if not paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]:
            self.skipTest("this Paddle's strided views are switched off")

    def search(self, test, **strategies):
        """Runs `test` on drawn arguments: the same ones each time, for one test and seed."""
        settings = hypothesis.settings(
            max_examples=self.example_count,
            deadline=None,
            database=None,
            # Shrinking can take minutes, and after a fault on a GPU every later call fails too.
            phases=["generate", "shrink"] if self.device == "cpu" else ["generate"],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        seed = hypothesis.seed(f"{self.id()} {self.example_seed}")
        seed(settings(hypothesis.given(**strategies)(test)))()

    def normal(self, shape, dtype="float32", mean=0.0, spread=1.0):
        return np.asarray(self.rng.normal(mean, spread, shape)).astype(dtype)

    def tensor(self, array, trainable=False):
        return to_tensor(array, self.device, trainable)

    def tensors(self, *arrays, trainable=False):
        return [self.tensor(array, trainable) for array in arrays]

    def assert_close(self, result, exact, dtype=None):
        result, exact = to_array(result), np.asarray(to_array(exact), np.float64)
        self.assertEqual(result.shape, exact.shape)
        if dtype:
            self.assertEqual(result.dtype, np.dtype(dtype))
        self.assertLessEqual(error_in_tolerances(result, exact), 1)

    def assert_all_close(self, results, exact):
        for index, (result, expected) in enumerate(zip(results, exact, strict=True)):
            with self.subTest(output=index):
                if expected is None:
                    self.assertIsNone(result)
                else:
                    self.assert_close(result, expected)

    def assert_same_bits(self, result, expected):
        result, expected = to_array(result), to_array(expected)
        self.assertEqual((result.shape, result.dtype), (expected.shape, expected.dtype))
        bits = f"u{result.itemsize}"
        if not np.array_equal(result.view(bits), expected.view(bits)):  # This is far quicker.
            np.testing.assert_array_equal(result.view(bits), expected.view(bits))

    def assert_refused(self, pattern, function, *args, **kwargs):
        with self.assertRaisesRegex((ValueError, TypeError), pattern):
            function(*args, **kwargs)

    def differentiate(self, mode, function, arrays, trainable, out_grad):
        """function(*arrays), and its gradient for each array: None where it is not trainable."""
        run = self._static if mode == "static" else self._dynamic
        if mode in ("to_static", "sot"):
            function = to_static(function, full_graph=mode == "to_static")
        return run(function, arrays, trainable, out_grad)

    def _dynamic(self, function, arrays, trainable, out_grad):
        inputs = [self.tensor(array, i in trainable) for i, array in enumerate(arrays)]
        out = function(*inputs)
        self.assertEqual(out.stop_gradient, not trainable)
        if trainable:
            out.backward(self.tensor(out_grad))
        return out, [None if tensor is None else tensor.grad for tensor in inputs]

    def _static(self, function, arrays, trainable, out_grad):
        feed = {f"in{i}": a for i, a in enumerate([*arrays, out_grad]) if a is not None}
        with static_program() as program:
            variables = {
                name: paddle.static.data(name, a.shape, a.dtype.name) for name, a in feed.items()
            }
            *inputs, seed = [variables.get(f"in{i}") for i in range(len(arrays) + 1)]
            leaves = [inputs[i] for i in trainable]
            for leaf in leaves:
                leaf.stop_gradient = False
            out = function(*inputs)
            gradients = paddle.static.gradients(out, leaves, seed) if leaves else []
            declared = [tuple(value.shape) for value in (out, *gradients)]
            out, *values = self.run_program(program, feed, [out, *gradients])
        self.assertEqual(declared, [value.shape for value in (out, *values)])
        found = dict(zip(trainable, values, strict=True))
        return out, [found.get(i) for i in range(len(arrays))]

    def run_program(self, program, feed, fetch):
        feed = {k: a.view("uint16") if a.dtype == "bfloat16" else a for k, a in feed.items()}
        place = paddle.CPUPlace() if self.device == "cpu" else paddle.CUDAPlace(0)
        return [to_array(a) for a in paddle.static.Executor(place).run(program, feed, fetch)]


def to_static(function, **options):
    return paddle.jit.to_static(function, **{"full_graph": True, "backend": None} | options)


@contextlib.contextmanager
def forced_amp(level, dtype, **options):
    """`auto_cast` turns itself off on a CPU, so its level and dtype are set by hand."""
    tracer = paddle.base.framework._dygraph_tracer()
    with paddle.amp.auto_cast(level=level, dtype=dtype, **options):
        tracer._amp_level, tracer._amp_dtype = getattr(paddle.base.core.AmpLevel, level), dtype
        yield


@contextlib.contextmanager
def static_program():
    device = paddle.get_device()
    paddle.enable_static()
    try:
        paddle.set_device(device)  # Paddle goes back to its default at each change of mode.
        program = paddle.static.Program()
        with paddle.static.program_guard(program, paddle.static.Program()):
            yield program
    finally:
        paddle.disable_static()
        paddle.set_device(device)


def _add_class(case, suffix, **attributes):
    name = case.__name__ + suffix
    subclass = type(name, (case,), {"__module__": case.__module__, **attributes})
    setattr(sys.modules[case.__module__], name, needs_gpu(subclass))
    return case


def also_on_gpu(case):
    return _add_class(case, "OnGpu", device="gpu")


def also_as_sm80(case):
    """Runs the cases on the GPU with the kernels and launches of an Ampere one."""
    return _add_class(case, "AsSm80", device="gpu", arch_limit=80)


def also_as_sm86(case):
    """The same with 99 KiB of shared memory, as sm_86, sm_89 and sm_120 have."""
    return _add_class(case, "AsSm86", device="gpu", arch_limit=86, shared_limit=99 * 1024)


def forward_weight(x, packed, scale, bits, group=-1):
    """The int8 or int4 weight by which a forward multiplies x: rounded, or for few rows not."""
    rounds = base.rounds_weights(f"weight_only_int{bits}", np.prod(x.shape[:-1]), scale.shape[-1])
    return reference.weight_dequantize(
        packed, scale if rounds else scale.astype("float64"), bits, group
    )


def subsets(items):
    return [s for size in range(len(items) + 1) for s in itertools.combinations(items, size)]


def central_differences(function, array, step=1e-6):
    """The gradient of a scalar function of one float64 array."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        nudge = np.zeros_like(array)
        nudge[index] = step
        gradient[index] = (function(array + nudge) - function(array - nudge)) / (2 * step)
    return gradient
