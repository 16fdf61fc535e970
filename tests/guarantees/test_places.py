"""Inputs in host memory join a call on the GPU, as they do for Paddle's built-in ops."""

import numpy as np
import paddle
from support import MODES, needs_gpu, to_static
from support.families import TYPICAL
from support.family_test import FamilyTest
from support.models import mlp, randomized

import paddle_ext
from paddle_ext import functional, ops
from paddle_ext._runtime.arrays import to_tensor
from paddle_ext.check import reference


class Rows(paddle.io.Dataset):
    def __init__(self, x):
        self.x = x

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], np.tanh(self.x[index, :7])


def project(x, weight):
    return functional.linear(x, weight)


@needs_gpu
class TestPlacesOnGpu(FamilyTest):
    device = "gpu"

    def host_places(self):
        return paddle.CPUPlace(), paddle.CUDAPinnedPlace()

    def test_any_one_input_may_be_in_host_memory(self):
        for case in TYPICAL:
            arrays = case.inputs(self.rng)
            expected = self.run_case(case, arrays)
            given = [name for name, array in arrays.items() if array is not None]
            for place in self.host_places():
                # A call whose only tensor is on the CPU runs there.
                for name in (
                    given if len(given) > 2 or place.__class__ is not paddle.CPUPlace else []
                ):
                    tensors = {key: self.tensor(array) for key, array in arrays.items()}
                    results = case.run(**tensors | {name: to_tensor(arrays[name], place)})
                    with self.subTest(case=case, input=name, place=place):
                        self.assert_all_same_bits(results, expected)
                        self.assertTrue(all(t is None or t.place.is_gpu_place() for t in results))

    def test_every_mode_with_a_gradient(self):
        x, weight, dy = self.normal((3, 8, 8), "float64")  # float32 may use TF32.
        for mode in (m for m in MODES if m != "static"):  # An executor moves its feed itself.
            linear = functional.linear
            if mode != "dygraph":
                linear = to_static(project, full_graph=mode != "sot")
            for place in self.host_places():
                leaf = self.tensor(weight, trainable=True)
                out = linear(to_tensor(x, place), leaf)
                out.backward(self.tensor(dy))
                self.assert_close(out, reference.linear(x, weight))
                self.assert_close(leaf.grad, reference.linear_grad(x, weight, dy)[1])

    def test_a_pinned_batch_may_be_overwritten_as_soon_as_the_call_returns(self):
        x, large = self.normal((64, 1024)), self.tensor(self.normal((4096, 4096)))
        pinned, zeros = to_tensor(x, paddle.CUDAPinnedPlace()), to_tensor(0 * x, "cpu")
        for _ in range(8):
            ops.linear_v2(large, large)
        out = functional.layer_norm(pinned, 1024)
        pinned.copy_(zeros, True)
        self.assert_close(out, reference.layer_norm(x, None, None)[0])

    def test_an_accumulator_must_be_on_the_gpu(self):
        x, dweight = self.tensor(self.normal((4, 4))), to_tensor(self.normal((4, 4)), "cpu")
        self.assert_refused("dweight is in host memory", ops.linear_param_grad_add, x, x, dweight)

    def test_a_patched_model_trains_from_a_data_loader(self):
        x = self.normal((64, 40))

        def losses(device, tools):
            paddle.set_device("cpu")  # A GPU need have no initializers.
            paddle.seed(0)
            model = randomized(mlp())
            for tool in tools:
                tool(model)
            paddle.set_device(device)
            optimizer = paddle.optimizer.SGD(0.1, model.to(device).parameters())
            found = []
            for _ in range(5):
                for rows, targets in paddle.io.DataLoader(Rows(x), batch_size=16):
                    self.assertEqual(rows.place.is_cuda_pinned_place(), device == "gpu")
                    loss = (model(rows) - targets).square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.clear_grad()
                    found.append(float(loss))
            return found

        on_gpu = losses("gpu", [paddle_ext.patch])
        np.testing.assert_allclose(on_gpu, losses("cpu", []), rtol=5e-3)  # It may use TF32.
        self.assertLess(np.mean(on_gpu[-4:]), 0.8 * np.mean(on_gpu[:4]))
        tools = [paddle_ext.patch, paddle_ext.quantize]
        np.testing.assert_allclose(losses("gpu", tools), losses("cpu", tools), rtol=2e-2)

    def test_a_second_gpu_gets_its_own_stream(self):
        if paddle.device.cuda.device_count() < 2:
            self.skipTest("needs two GPUs")
        x, weight = self.normal((2, 64, 64))
        there = [to_tensor(array, paddle.CUDAPlace(1)) for array in (x, weight)]
        out = ops.linear_v2(*there)
        self.assertEqual(out.place.gpu_device_id(), 1)
        self.assert_close(out, reference.linear(x, weight))
        pattern = r"weight is on Place\(gpu:0\); it must be on Place\(gpu:1\)"
        self.assert_refused(pattern, ops.linear_v2, there[0], self.tensor(weight))
