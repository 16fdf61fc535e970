"""Our ops against Paddle's own GPU kernels, compiled from its headers by tools/upstream."""

import itertools
import sys

import numpy as np
import paddle
from support import ROOT, OpTest, needs_gpu

from paddle_ext import ops, quant
from paddle_ext.check.arrays import to_array, tolerance
from paddle_ext.check.samples import page_views

sys.path.append(str(ROOT / "tools"))
import upstream


@needs_gpu
class TestUpstreamKernelsOnGpu(OpTest):
    device = "gpu"

    def setUp(self):
        super().setUp()
        if not upstream.is_built():
            self.skipTest(upstream.HOW_TO_BUILD)

    def theirs(self, name, inputs, ours, sizes):
        """Paddle's results, in tensors like `ours`."""
        outputs = [self.tensor(np.full_like(to_array(tensor), np.nan)) for tensor in ours]
        workspace = paddle.empty([upstream.SPARE_BYTES + (512 << 20)], "uint8")
        paddle.device.synchronize()
        upstream.launch(name, 0, workspace, *inputs, *outputs, *sizes)
        paddle.device.synchronize()
        return outputs

    def assert_agree(self, ours, theirs):
        """Each side may be one tolerance away from the exact value."""
        for mine, other in zip(map(to_array, ours), map(to_array, theirs), strict=True):
            allowed = 2 * tolerance(np.abs(other.astype("float64")), other.dtype.name)
            errors = np.abs(mine.astype("float64") - other.astype("float64")) / allowed
            self.assertLessEqual(errors.max(), 1)

    def test_layer_norm_grad(self):
        """Paddle has one kernel for a width of 1024, one up to 2048 and one beyond."""
        shapes = [(300, 1024), (3000, 768), (70, 4096), (33, 200), (50, 1133)]
        for (rows, width), dtype in itertools.product(shapes, ["bfloat16", "float32"]):
            x, dy = self.tensors(*(self.normal((rows, width), dtype, 0.3, 2) for _ in range(2)))
            scale, bias = self.tensors(*self.normal((2, width), dtype, 1, 0.5))
            _, mean, variance = ops.layer_norm(x, scale, bias)
            ours = ops.layer_norm_grad(x, scale, bias, mean, variance, dy)
            inputs, sizes = (x, scale, mean, variance, dy), (rows, width, x.element_size())
            with self.subTest(rows=rows, width=width, dtype=dtype):
                self.assert_agree(ours, self.theirs("layer_norm_grad", inputs, ours, sizes))

    def test_weight_only_linear_grad(self):
        k, n = 1024, 1536
        for bits, m in itertools.product((8, 4), (1, 16, 300, 2048)):
            weight = self.tensor(self.normal((k, n), "bfloat16", spread=0.02))
            codes, scale = quant.weight_quantize(weight, f"weight_only_int{bits}")
            x, dy = self.tensors(self.normal((m, k), "bfloat16"), self.normal((m, n), "bfloat16"))
            ours = [ops.weight_only_linear_grad(x, codes, None, scale, dy, f"int{bits}")]
            inputs, sizes = (codes, scale, dy), (m, k, n, bits)
            with self.subTest(bits=bits, m=m):
                self.assert_agree(ours, self.theirs("weight_only_linear_grad", inputs, ours, sizes))

    def test_rank_attention_and_its_gradient(self):
        shapes = [(250, 3, 10, 15), (300, 3, 128, 128), (500, 2, 65, 130), (4500, 3, 40, 128)]
        for rows, ranks, d, c in shapes:
            table = page_views(self.rng, rows, ranks, [1, 2, 3, 4])
            inputs = self.tensors(self.normal((rows, d)), table, self.normal((ranks**2 * d, c)))
            dy, sizes = self.tensor(self.normal((rows, c))), (rows, ranks, d, c)
            with self.subTest(sizes=sizes):
                input_help, _, ins_rank = ours = ops.rank_attention(*inputs, ranks)
                self.assert_agree(ours, self.theirs("rank_attention", inputs, ours, sizes))
                saved = (input_help, ins_rank, dy)
                grad = [ops.rank_attention_grad(*inputs, *saved, ranks)]
                self.assert_agree(grad, self.theirs("rank_attention_grad", saved, grad, sizes))

                # Where slots are not ranks, only the forwards agree: see docs/differences.md.
                table[:, 1:] = table[:, 1:].reshape(rows, ranks, 2)[:, ::-1].reshape(rows, -1)
                inputs[1] = self.tensor(table)
                ours = ops.rank_attention(*inputs, ranks)
                self.assert_agree(ours, self.theirs("rank_attention", inputs, ours, sizes))
