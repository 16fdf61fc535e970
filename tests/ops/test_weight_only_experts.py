"""The experts on int8 and int4 weights, from FastDeploy's shapes and checkpoints to the layer."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from support import HALVES, MODES, OpTest, also_as_sm80, also_on_gpu, to_static

from paddle_ext import fastdeploy, nn, ops
from paddle_ext._runtime.arrays import for_paddle, to_array
from paddle_ext.check import reference
from paddle_ext.check.arrays import error_in_tolerances

ALGOS = ("weight_only_int4", "weight_only_int8")
EXPERTS, HIDDEN, INNER = 5, 128, 448


def ffn(x, counts, w1, w2, s1, s2):
    return ops.moe_expert_ffn(x, counts, w1, w2, None, s1, s2)


@also_as_sm80
@also_on_gpu
class TestWeightOnlyExperts(OpTest):
    def encode(self, algo, dtype="bfloat16"):
        sizes = [(HIDDEN, 2 * INNER), (INNER, HIDDEN)]
        self.floats = [self.normal((EXPERTS, k, n), dtype, 0, k**-0.5) for k, n in sizes]
        experts = fastdeploy.encode_experts(*self.tensors(*self.floats), algo=algo)
        self.stacks = [list(map(to_array, stack)) for stack in experts[:2]]
        self.dense = [
            np.stack([reference.dequantize(algo, matrix) for matrix in zip(*stack, strict=True)])
            for stack in self.stacks
        ]
        return experts

    def exact(self, rows, ends, inner=slice(None)):
        up_gate = (
            self.dense[0].reshape(EXPERTS, HIDDEN, 2, -1)[..., inner].reshape(EXPERTS, HIDDEN, -1)
        )
        results = map(
            reference.expert_ffn, np.split(rows, ends[:-1]), up_gate, self.dense[1][:, inner]
        )
        return map(np.vstack, zip(*results, strict=True))

    def assert_layer(self, out, x, gate, bias, inner=slice(None)):
        ends, weights, rows = reference.route(reference.linear(x, gate), 2, bias)
        y, slack = self.exact(x[np.argsort(rows, None) // 2], ends, inner)
        slack += np.abs(y) * 2.0**-8  # Each expert's result is rounded before the sum.
        exact, slack = (reference.combine(a, weights, rows) for a in (y, slack))
        self.assertLessEqual(error_in_tolerances(to_array(out), exact, slack), 1)

    def test_fastdeploys_shapes_in_every_mode(self):
        for algo, dtype in zip(ALGOS, HALVES, strict=True):
            self.assertEqual(self.encode(algo, dtype).algo, algo)
            (w1, s1), (w2, s2), shrink = *self.stacks, 8 // int(algo[-1])
            self.assertEqual(w1.shape, (EXPERTS, 2 * INNER // shrink, HIDDEN))
            self.assertEqual(w2.shape, (EXPERTS, HIDDEN // shrink, INNER))
            error = np.abs(self.dense[0].astype("float32") - self.floats[0]).max()
            self.assertLess(error, 0.6 * s1.max() + 2.0**-8 * np.abs(self.floats[0]).max())
            x, ends = self.normal((60, HIDDEN), dtype), np.int64([1, 1, 20, 59, 60])
            for mode in MODES:
                out = self.differentiate(mode, ffn, [x, ends, w1, w2, s1, s2], (), None)[0]
                self.assertLessEqual(error_in_tolerances(to_array(out), *self.exact(x, ends)), 1)

    def test_a_checkpoint_whole_and_split(self):
        x, gate, bias = (
            self.normal((9, HIDDEN), "bfloat16"),
            self.normal((HIDDEN, EXPERTS), spread=0.1),
            self.normal((1, EXPERTS), spread=0.2),
        )
        parts = [
            (0, 1, slice(None)),
            (0, 3, slice(192)),
            (1, 3, slice(192, 320)),
            (2, 3, slice(320, 448)),
        ]
        for algo in ALGOS:
            self.encode(algo)
            tensors = {  # Paddle's tools store bfloat16 as uint16.
                f"mlp.experts.{e}.{layer}.{suffix}": for_paddle(array[e])
                for layer, stack in zip(["up_gate_proj", "down_proj"], self.stacks, strict=True)
                for (suffix, array), e in itertools.product(
                    zip(["quant_weight", "weight_scale"], stack, strict=True), range(EXPERTS)
                )
            }
            with tempfile.TemporaryDirectory() as folder:
                save_file(tensors, Path(folder, "model.safetensors"))
                for (rank, size, inner), shuffled in zip(
                    parts, [None, True, False, None], strict=True
                ):
                    experts = fastdeploy.load_experts(
                        folder, "mlp", shuffled=shuffled, rank=rank, world_size=size
                    )
                    layer = nn.WintxMoE(self.tensor(gate), experts, 2, score_bias=self.tensor(bias))
                    self.assert_layer(layer(self.tensor(x)), x, gate, bias[0], inner)

    def test_the_layer_under_to_static(self):
        self.need_builtins()
        x, gate = self.normal((9, HIDDEN), "bfloat16"), self.normal((HIDDEN, EXPERTS), spread=0.1)
        layer = nn.WintxMoE(self.tensor(gate), self.encode(ALGOS[0]), 2)
        self.assert_layer(to_static(layer)(self.tensor(x)), x, gate, None)

    def test_bad_arguments(self):
        experts = self.encode(ALGOS[0])
        (w1, s1), (w2, s2) = experts[:2]
        x, ends = self.tensors(self.normal((5, HIDDEN), "bfloat16"), np.arange(1, 6))
        good = (x, ends, w1, w2, None, s1, s2)
        for pattern, args, options in [
            ("quant_method is 'w4a8'", good, {"quant_method": "w4a8"}),
            ("up_gate_proj_weight has shape", good, {"quant_method": ALGOS[1]}),
            ("down_proj_in_scale is a str", (*good, ALGOS[0]), {}),
            ("down_proj_scale is None", good[:6], {}),
            (r"down_proj_weight has shape .*\[E, H / 2, I\]", (x, ends, w1, w1, *good[4:]), {}),
        ]:
            self.assert_refused(pattern, ops.moe_expert_ffn, *args, **options)
        gate = self.tensor(self.normal((HIDDEN, EXPERTS)))
        self.assert_refused(
            "shuffled is True", nn.WintxMoE, gate, experts._replace(shuffled=True), 2
        )
