"""Every op under views, mixed places, threads, side streams and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
from support import OpTest, also_on_gpu, needs_gpu

from paddle_ext import ops, quant
from paddle_ext.check import reference, samples
from paddle_ext.check.arrays import to_array, to_tensor


def layer_norm(x, scale, bias, dy):
    results = ops.layer_norm(x, scale, bias)
    return [*results, *ops.layer_norm_grad(x, scale, bias, *results[1:], dy)]


def linear(x, weight, bias, dy):
    return [ops.linear_v2(x, weight, bias), *ops.linear_v2_grad(x, weight, bias, dy)]


def param_grad_add(x, dy):
    return ops.linear_param_grad_add(x, dy, *ops.linear_param_grad_add(x, dy))


def weight_only(x, weight, bias, dy):
    packed, scale = quant.weight_quantize(weight)
    inputs = (x, packed, bias, scale)
    return [ops.weight_only_linear(*inputs), ops.weight_only_linear_grad(*inputs, dy)]


def rank_attention(x, table, param, dy):
    input_help, out, ins_rank = ops.rank_attention(x, table, param)
    return [
        out,
        *ops.rank_attention_grad(x, table, param, input_help, ins_rank, dy, input_grad=True),
    ]


def unzip(*tensors):
    return [ops.winx_unzip(*tensors, "weight_only_int2")]


class EveryOp(OpTest):
    def calls(self):
        """Each family's forward and gradient as one function, with fresh inputs for it."""

        def halves(*shapes):
            return [self.normal(shape, "float16") for shape in shapes]

        table = samples.page_views(self.rng, 300, 3, [2, 3])
        return [
            (layer_norm, halves((300, 128), 128, 128, (300, 128))),
            (layer_norm, halves((5, 20000), 20000, 20000, (5, 20000))),
            (linear, halves((300, 128), (128, 64), 64, (300, 64))),
            (param_grad_add, halves((300, 128), (300, 64))),
            (linear, halves((40, 520), (520, 264), 264, (40, 264))),
            (weight_only, halves((9, 1024), (1024, 512), 512, (9, 512))),
            (weight_only, halves((130, 256), (256, 128), 128, (130, 128))),
            (weight_only, halves((3000, 128), (128, 64), 64, (3000, 64))),
            (
                rank_attention,
                [self.normal((300, 8)), table, self.normal((72, 12)), self.normal((300, 12))],
            ),
            (unzip, samples.int2_weight(self.rng, 128, 64, "float16")),
        ]

    def assert_results_of(self, function, arrays, results):
        for result, expected in zip(results, function(*self.tensors(*arrays)), strict=True):
            self.assert_same_bits(result, expected)


@also_on_gpu
class TestInputs(EveryOp):
    def test_strided_views(self):
        self.need_builtins()
        for function, arrays in self.calls():
            views = [self.tensor(np.repeat(a, 2, -1))[..., ::2] for a in arrays]
            self.assert_results_of(function, arrays, function(*views))
            views = [self.tensor(a.T).transpose(list(range(a.ndim))[::-1]) for a in arrays]
            self.assert_results_of(function, arrays, function(*views))

    def test_tensors_that_start_inside_a_vector(self):
        def shifted(array):
            tensor = self.tensor(np.append(array.flat[:1], array))._slice(1, array.size + 1)
            tensor.get_tensor()._set_dims(array.shape)
            self.assertEqual(tensor.data_ptr() % 16, array.itemsize)
            return tensor

        for function, arrays in self.calls():
            self.assert_results_of(function, arrays, function(*map(shifted, arrays)))

    def test_a_broadcast_out_grad(self):
        self.need_builtins()
        x, weight = self.normal((5, 4)), self.normal((4, 3))
        leaves = self.tensors(x, weight, trainable=True)
        ops.linear_v2(*leaves).sum().backward()
        self.assert_all_close(
            [leaf.grad for leaf in leaves], reference.linear_grad(x, weight, np.ones((5, 3)))[:2]
        )

    def test_threads(self):
        for function, arrays in self.calls():
            with ThreadPoolExecutor(4) as pool:
                runs = [pool.submit(function, *self.tensors(*arrays)) for _ in range(8)]
            for run in runs:
                self.assert_results_of(function, arrays, run.result())


@needs_gpu
class TestOnGpuAlone(EveryOp):
    device = "gpu"

    def test_a_cpu_tensor_among_gpu_ones(self):
        x, scale = self.tensor(self.normal((2, 8))), to_tensor(self.normal(8), "cpu")
        self.assert_refused(
            r"scale is on Place\(cpu\); it must be on Place\(gpu:0\)", ops.layer_norm, x, scale
        )

    def test_the_fast_variant_refuses_a_row_that_does_not_fit(self):
        x = self.tensor(self.normal((1, 2**18)))
        self.assert_refused(
            "variant is 'fast', and a row of 262144", ops.layer_norm, x, variant="fast"
        )

    def test_a_side_stream_behind_a_slow_producer(self):
        large = self.tensor(self.normal((4096, 4096)))
        for function, arrays in self.calls():
            sources, inputs = self.tensors(*arrays), self.tensors(*(0 * a for a in arrays))
            paddle.device.synchronize()
            with paddle.device.stream_guard(paddle.device.Stream()):
                for _ in range(4):
                    ops.linear_v2(large, large)
                for tensor, source in zip(inputs, sources, strict=True):
                    tensor.copy_(source, False)
                results = function(*inputs)
                paddle.device.synchronize()
            self.assert_results_of(function, arrays, results)

    def test_a_graph_replays_on_new_inputs(self):
        from paddle.device.cuda.graphs import CUDAGraph

        for index, (function, arrays) in enumerate(self.calls()):
            inputs, graph = self.tensors(*arrays), CUDAGraph()
            graph.capture_begin()
            results = function(*inputs)
            graph.capture_end()
            for _ in range(2):
                arrays = self.calls()[index][1]
                for tensor, source in zip(inputs, self.tensors(*arrays), strict=True):
                    tensor.copy_(source, True)
                graph.replay()
                self.assert_results_of(function, arrays, results)
            del results
            graph.reset()

    def test_more_than_2_to_the_32_elements(self):
        if paddle.device.cuda.get_device_properties().total_memory < 60 << 30:
            self.skipTest("needs 60 GiB of GPU memory")
        self.addCleanup(paddle.device.cuda.empty_cache)
        rows, width = 2**20 + 64, 4096
        # The decoder makes a large random input without a large copy from the host.
        zipped, *_, scale = samples.int25_weight(self.rng, rows, 64, "float16")
        tensors = self.tensors(
            np.tile(zipped, width // 64), None, None, None, np.tile(scale, width // 64)
        )
        x = ops.winx_unzip(*tensors, "weight_only_int2.5")

        def tail(tensor):
            return to_array(tensor._slice(rows - 64, rows))

        last = np.tile(reference.unzip_int25(zipped[-10:], scale), width // 64)
        self.assert_same_bits(tail(x), last)
        gain = self.normal(width, "float32", 1)
        for variant in ("fast", "generic"):
            out, *statistics = ops.layer_norm(x, self.tensor(gain), variant=variant)
            self.assert_close(tail(out), reference.layer_norm(last, gain, None)[0])
            x_grad = ops.layer_norm_grad(
                x, self.tensor(gain), None, *statistics, out, variant=variant
            )[0]
            self.assert_close(tail(x_grad), reference.layer_norm_grad(last, gain, tail(out))[0])
            del out, x_grad
