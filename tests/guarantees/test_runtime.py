"""Every op under views, threads, side streams, CUDA graphs and long runs."""

import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import paddle
from support import also_as_sm80, also_on_gpu, needs_gpu
from support.families import TYPICAL, VARIANTS
from support.family_test import FamilyTest

from paddle_ext import ops
from paddle_ext._runtime.loading import native
from paddle_ext.check import reference

PLAIN = [case for case in VARIANTS if not case.uses_autograd]


class RuntimeTest(FamilyTest):
    def on_device(self, arrays):
        return {name: self.tensor(array) for name, array in arrays.items()}

    def assert_results_of(self, case, arrays, *runs):
        with self.subTest(case=case):
            expected = self.run_case(case, arrays)
            for results in runs:
                self.assert_all_same_bits(results, expected)


@also_on_gpu
class TestViews(RuntimeTest):
    def check_layouts(self, *layouts):
        for case in VARIANTS:
            arrays = case.inputs(self.rng)
            runs = [self.run_case(case, arrays, layout) for layout in layouts]
            self.assert_results_of(case, arrays, *runs)

    def test_strided_views(self):
        self.need_builtins()
        self.check_layouts(self.strided, self.transposed)

    def test_tensors_that_start_inside_a_vector(self):
        self.check_layouts(self.shifted)

    def test_broadcast_views(self):
        self.need_strided_views()

        def broadcast(array):
            first = self.tensor(array[:1])
            return first.as_strided(array.shape, [0, *first.strides[1:]])

        for case in TYPICAL:
            arrays = case.inputs(self.rng)
            repeated = {k: a if a is None else a[[0] * len(a)] for k, a in arrays.items()}
            self.assert_results_of(case, repeated, self.run_case(case, arrays, broadcast))

    def test_a_broadcast_out_grad(self):
        self.need_builtins()
        x, weight = self.normal((5, 4)), self.normal((4, 3))
        leaves = self.tensors(x, weight, trainable=True)
        ops.linear_v2(*leaves).sum().backward()
        self.assert_all_close(
            [leaf.grad for leaf in leaves], reference.linear_grad(x, weight, np.ones((5, 3)))[:2]
        )


@also_on_gpu
@also_as_sm80
class TestRepeats(RuntimeTest):
    def test_the_same_bits_whatever_new_memory_holds(self):
        for case in VARIANTS:
            tensors = self.on_device(case.inputs(self.rng))
            first = case.run(**tensors)
            for turn in range(20 if self.device == "gpu" else 2):
                native().poison(turn % 2 == 1)
                with self.subTest(case=case):
                    self.assert_all_same_bits(case.run(**tensors), first)

    def test_two_threads_at_once(self):
        together = threading.Barrier(2, timeout=60)

        def repeat(case, tensors):
            together.wait()
            return [case.run(**tensors) for _ in range(4)]

        with ThreadPoolExecutor(2) as pool:
            for case in PLAIN:
                inputs = [case.inputs(self.rng) for _ in range(2)]
                runs = list(pool.map(repeat, [case] * 2, [self.on_device(a) for a in inputs]))
                for arrays, results in zip(inputs, runs, strict=True):
                    self.assert_results_of(case, arrays, *results)


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_int * 10)]


def heap_bytes():
    """What malloc has handed out, modulo 2^32. Unlike the resident size, it shows any leak."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _MallocInfo
    counts = mallinfo().counts
    return counts[4] + counts[7]  # In mappings of their own, and in the arenas.


@also_on_gpu
class TestLongRuns(RuntimeTest):
    def memory_after(self, steps, calls):
        """Bytes of heap, Python's blocks, and bytes on the GPU."""
        for _ in range(steps):
            for case, tensors in calls:
                case.run(**tensors)
        gc.collect()
        if self.device == "cpu":
            return np.array([heap_bytes(), sys.getallocatedblocks(), 0])
        paddle.device.synchronize()
        on_gpu = paddle.device.cuda.memory_allocated()
        return np.array([heap_bytes(), sys.getallocatedblocks(), on_gpu])

    def test_memory_is_flat_over_10000_steps(self):
        native().poison(False)
        tiny = [
            replace(case, **{k: max(f["step"], 2) for k, f in case.fields_of("size").items()})
            for case in [*TYPICAL, next(case for case in VARIANTS if case.uses_autograd)]
        ]
        calls = [(case, self.on_device(case.inputs(self.rng))) for case in tiny]
        before = self.memory_after(500, calls)
        heap, blocks, on_gpu = self.memory_after(10_000, calls) - before
        # The least that one leak a step could come to is 32 bytes, a block, or 256 bytes.
        self.assertLess((heap + 2**31) % 2**32 - 2**31, 32 * 10_000)
        self.assertLess(blocks, 10_000 / 2)
        self.assertLess(on_gpu, 256 * 10_000)


@needs_gpu
class TestStreamsOnGpu(RuntimeTest):
    device = "gpu"

    def setUp(self):
        super().setUp()
        self.large = self.tensor(self.normal((4096, 4096)))

    def keep_the_stream_busy(self):
        for _ in range(4):
            ops.linear_v2(self.large, self.large)

    def copy(self, tensors, sources, blocking):
        for name, tensor in tensors.items():
            if tensor is not None:
                tensor.copy_(sources[name], blocking)

    def test_a_side_stream_behind_a_slow_producer(self):
        stream = paddle.device.Stream()
        for case in PLAIN:
            arrays = case.inputs(self.rng)
            sources, inputs = self.on_device(arrays), self.on_device(case.inputs(self.rng))
            paddle.device.synchronize()
            with paddle.device.stream_guard(stream):
                self.keep_the_stream_busy()
                self.copy(inputs, sources, False)
                results = case.run(**inputs)
                paddle.device.synchronize()
            self.assert_results_of(case, arrays, results)

    def test_two_streams_at_once(self):
        """Both queues fill behind a slow product, and then drain side by side."""
        streams = [paddle.device.Stream() for _ in range(2)]
        for case in PLAIN:
            inputs = [case.inputs(self.rng) for _ in streams]
            tensors, runs = [self.on_device(arrays) for arrays in inputs], []
            paddle.device.synchronize()
            for stream in streams:
                with paddle.device.stream_guard(stream):
                    self.keep_the_stream_busy()
            for turn in range(8):
                with paddle.device.stream_guard(streams[turn % 2]):
                    runs.append(case.run(**tensors[turn % 2]))
            paddle.device.synchronize()
            for turn, results in enumerate(runs):
                self.assert_results_of(case, inputs[turn % 2], results)

    def test_a_graph_replays_on_new_inputs(self):
        from paddle.device.cuda.graphs import CUDAGraph

        for case in PLAIN:
            inputs, graph = self.on_device(case.inputs(self.rng)), CUDAGraph()
            case.run(**inputs)  # cuBLAS sets itself up on its first call.
            graph.capture_begin()
            results = case.run(**inputs)
            graph.capture_end()
            for _ in range(2):
                arrays = case.inputs(self.rng)
                self.copy(inputs, self.on_device(arrays), True)
                graph.replay()
                self.assert_results_of(case, arrays, results)
            del results
            graph.reset()
