"""Data parallelism over two processes, and shards of a quantized weight."""

import numpy as np
import paddle
from support import OpTest, also_on_gpu, gloo

from paddle_ext import nn
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array, to_tensor, tolerance


def gradients(rows, wrap=lambda model: model):
    paddle.set_device("cpu")
    paddle.seed(0)
    packed = nn.WeightOnlyLinear.from_linear(paddle.nn.Linear(64, 16, bias_attr=False))
    adapted = nn.LoRALinear(packed)
    adapted.lora_b.set_value(paddle.randn([8, 16]))
    model = paddle.nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.RMSNorm(64), adapted)
    x = np.random.default_rng(0).normal(size=(8, 32)).astype("float32")
    parallel = wrap(model)
    # Halving is exact, so each row is rounded alike in a batch of 4 and of 8.
    parallel(paddle.to_tensor(x[rows])).square().mean().backward()
    return [parameter.grad.numpy() for parameter in model.parameters()]


def test_two_processes_give_the_gradients_of_one(tmp_path):
    gloo.run_in_two_processes(__file__, tmp_path)
    for rank in range(2):
        found = np.load(tmp_path / f"{rank}.npz").values()
        for result, expected in zip(found, gradients(slice(None)), strict=True):
            np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@also_on_gpu
class TestShards(OpTest):
    def layers(self):
        for k, n in [(448, 80), (400, 70)]:
            for algo, group_size in [("int8", -1), ("int4", -1), ("int4", 64), ("int8", 128)]:
                paddle.set_device("cpu")
                weight, bias = (
                    to_tensor(self.normal(shape, "bfloat16"), "cpu") for shape in [(k, n), n]
                )
                layer = nn.WeightOnlyLinear.from_weight(
                    weight, bias, f"weight_only_{algo}", group_size
                )
                x = self.normal((17, k), "bfloat16")  # Fewer rows would skip the weights' rounding.
                exact = reference.linear(x, layer.dequantized().numpy(), to_array(bias))
                paddle.set_device(self.device)
                yield layer.to(self.device), x, exact

    def test_column_shards_give_the_parts_of_the_result(self):
        for layer, x, exact in self.layers():
            parts = [to_array(shard(self.tensor(x))) for shard in layer.split(3, axis=1)]
            self.assert_close(np.concatenate(parts, 1), exact, "bfloat16")

    def test_row_shards_add_up_to_the_result(self):
        for layer, x, exact in self.layers():
            shards = layer.split(3, axis=0)
            inputs = np.split(x, np.cumsum([shard.in_features for shard in shards])[:-1], 1)
            parts = [
                to_array(shard(self.tensor(part)))
                for shard, part in zip(shards, inputs, strict=True)
            ]
            parts = np.array(parts, "float64")
            allowed = tolerance(np.abs(parts).sum(0), "bfloat16")  # Each part is rounded once.
            np.testing.assert_array_less(np.abs(parts.sum(0) - exact), allowed)

    def test_bad_splits(self):
        layer = next(self.layers())[0]
        self.assert_refused("count is 8; it must be from 1 to 7", layer.split, 8, 0)
        self.assert_refused("axis is 2", layer.split, 2, 2)


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    np.savez(f"{rank}.npz", *gradients(slice(4 * rank, 4 * rank + 4), paddle.DataParallel))
    paddle.distributed.barrier()
