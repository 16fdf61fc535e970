"""FastDeploy's names, layouts and checkpoints, and the layer that serves its experts."""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from support import ROOT, OpTest, also_on_gpu, skipping_without_gpu_kernel, to_static

from paddle_ext import fastdeploy, nn, ops
from paddle_ext.check import reference, samples
from paddle_ext.check.arrays import error_in_tolerances, to_array

SUFFIXES = ("quant_weight", "weight_scale", "code_scale", "code_zp", "super_scales")


def arrays_of(packed):
    return [None if tensor is None else to_array(tensor) for tensor in packed]


@also_on_gpu
class TestLayouts(OpTest):
    def test_the_interleave_follows_its_formula_and_is_undone(self):
        stack = samples.int2_experts(self.rng, 3, 192, 40, "float16")
        interleaved = fastdeploy.interleave(self.tensor(stack[0]))
        self.assert_same_bits(interleaved, samples.expert_arguments(stack, stack)[0])
        self.assert_same_bits(fastdeploy.deinterleave(interleaved), stack[0])
        self.assert_same_bits(
            fastdeploy.interleave(self.tensor(stack[0][1])), to_array(interleaved)[1]
        )
        self.assert_refused(
            r"is uint8 \[3, 48, 4\]", fastdeploy.interleave, self.tensor(stack[0][..., :4])
        )

    def test_the_row_shuffle(self):
        rows = self.tensor(np.arange(128, dtype="float16")[:, None])
        true = fastdeploy.unshuffle_rows(rows)
        first = [0, 1, 16, 17, 32, 33, 48, 49, 2, 3, 18, 19, 34, 35, 50, 51]
        self.assertEqual(true.numpy()[64:80, 0].tolist(), [64 + row for row in first])
        self.assert_same_bits(fastdeploy.shuffle_rows(true), rows)

    def test_splits_decode_to_parts_of_the_whole(self):
        makers = [samples.int2_weight, samples.int25_weight]
        for make, world_size in itertools.product(makers, [1, 2, 3, 7]):
            arrays = make(self.rng, 448, 896, "bfloat16")
            whole, packed = reference.unzip(*arrays), self.tensors(*arrays)

            def parts(split, packed=packed, world_size=world_size, **options):
                shards = [split(packed, rank, world_size, **options) for rank in range(world_size)]
                return [reference.unzip(*arrays_of(shard)) for shard in shards]

            self.assert_same_bits(np.vstack(parts(fastdeploy.split_rows)), whole)
            self.assert_same_bits(np.hstack(parts(fastdeploy.split_columns)), whole)
            halves = [np.hsplit(part, 2) for part in parts(fastdeploy.split_columns, gated=True)]
            self.assert_same_bits(np.hstack([h[i] for i in (0, 1) for h in halves]), whole)
        for rank, world_size in [(0, 8), (2, 2), (-1, 2)]:
            self.assert_refused(f"rank is {rank}", fastdeploy.split_rows, packed, rank, world_size)


@also_on_gpu
class TestMoELayer(OpTest):
    def setUp(self):
        super().setUp()
        self.stacks = [
            samples.int2_experts(self.rng, 5, k, n, "float16") for k, n in [(128, 896), (448, 128)]
        ]
        self.gate, self.x = self.normal((128, 5), spread=0.1), self.normal((2, 9, 128), "float16")
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.path = Path(folder.name, "model.safetensors")
        self.checkpoint = {
            f"layers.3.mlp.experts.{e}.{layer}.{suffix}": array[e]
            for layer, stack in zip(["up_gate_proj", "down_proj"], self.stacks, strict=True)
            for (suffix, array), e in itertools.product(zip(SUFFIXES, stack, strict=True), range(5))
        }
        save_file(self.checkpoint, self.path)

    def layer(self, shuffled=True, score_bias=None, **part):
        experts = fastdeploy.load_experts(self.path, "layers.3.mlp", shuffled=shuffled, **part)
        return nn.WintxMoE(self.tensor(self.gate), experts, 2, score_bias=self.tensor(score_bias))

    def assert_layer(self, out, shuffled=True, score_bias=None, inner=slice(None)):
        x, dense = self.x.reshape(-1, 128), [reference.unzip(*stack) for stack in self.stacks]
        up_gate, down = map(reference.unshuffle, dense) if shuffled else dense
        up_gate = up_gate.reshape(5, 128, 2, -1)[..., inner].reshape(5, 128, -1)
        ends, weights, rows = reference.route(reference.linear(x, self.gate), 2, score_bias)
        parts = np.split(x[np.argsort(rows, None) // 2], ends[:-1])
        y, slack = map(
            np.vstack, zip(*map(reference.expert_ffn, parts, up_gate, down[:, inner]), strict=True)
        )
        slack += np.abs(y) * 2.0**-11  # Each expert's result is rounded before the sum.
        exact, slack = (
            reference.combine(a, weights, rows).reshape(self.x.shape) for a in (y, slack)
        )
        self.assertLessEqual(error_in_tolerances(to_array(out), exact, slack), 1)

    def test_a_checkpoint_with_and_without_the_shuffle(self):
        for shuffled, score_bias in [(True, None), (False, self.normal(5, spread=0.2))]:
            self.assert_layer(
                self.layer(shuffled, score_bias)(self.tensor(self.x)), shuffled, score_bias
            )

    def test_each_rank_of_a_split_with_odd_group_counts(self):
        for rank, inner in enumerate([slice(0, 192), slice(192, 320), slice(320, 448)]):
            out = self.layer(rank=rank, world_size=3)(self.tensor(self.x))
            self.assert_layer(out, inner=inner)

    @skipping_without_gpu_kernel()
    def test_to_static_with_unknown_sizes_and_a_cast_of_the_layer(self):
        self.need_builtins()
        layer = self.layer(False).to(dtype="bfloat16")
        static = to_static(layer, input_spec=[paddle.static.InputSpec([-1, -1, 128], "float16")])
        self.assert_layer(static(self.tensor(self.x)), False)

    def test_encoded_experts_approach_the_float_ones(self):
        weights = [self.normal(shape, "float16") for shape in [(2, 64, 128), (2, 64, 64)]]
        experts = fastdeploy.encode_experts(*self.tensors(*weights))
        for packed, weight in zip(experts[:2], weights, strict=True):
            decoded = fastdeploy.unshuffle_rows(ops.winx_unzip(*packed, "weight_only_int2"))
            self.assertLess(np.square(decoded.numpy() - weight).mean(dtype="float64"), 0.105)
        self.assert_refused(
            "they must be", fastdeploy.encode_experts, *self.tensors(*weights[::-1])
        )

    def test_bad_checkpoints_and_arguments(self):
        self.assert_refused(
            "its last size must be 128", self.layer(), self.tensor(self.x[..., :64])
        )
        self.assert_refused(r"score_bias has shape \[4\]", self.layer, score_bias=self.normal(4))
        self.assert_refused("shuffled is None", self.layer, None)
        self.assert_refused(
            "lacks the tensor mlp.experts.0",
            fastdeploy.load_experts,
            self.path,
            "mlp",
            shuffled=True,
        )
        name = "layers.3.mlp.experts.2.down_proj.weight_scale"
        save_file(self.checkpoint | {name: self.checkpoint[name][:3]}, self.path)
        self.assert_refused(
            rf"{name} in .* is uint8 \[3, 128\]; it must be uint8 \[4, 128\]", self.layer
        )
        save_file({k: v for k, v in self.checkpoint.items() if ".experts.1." not in k}, self.path)
        self.assert_refused("lacks the tensor layers.3.mlp.experts.1.up_gate_proj", self.layer)


OTHER_LIBRARY = """
#include "paddle/phi/api/ext/op_meta_info.h"
std::vector<paddle::Tensor> Same(const paddle::Tensor& x) { return {x}; }
PD_BUILD_OP(static_op_winx_unzip).Inputs({"x"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(Same));
"""

BY_NAME = """
import sys, numpy, paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op
from paddle_ext import fastdeploy
from paddle_ext._runtime.compat import run_custom_op as run
from paddle_ext.check import samples
paddle.set_device("cpu")
for other in sys.argv[1:]:
    load_op_meta_info_and_register_op(other)
fastdeploy.register_ops()
fastdeploy.register_ops()
rng = numpy.random.default_rng(0)
stacks = [samples.int2_experts(rng, 2, 64, n, "float16") for n in (128, 64)]
x = rng.normal(size=(3, 64)).astype("float16")
arrays = [x, numpy.int64([1, 3]), *samples.expert_arguments(*stacks)]
inputs = [None if a is None else paddle.to_tensor(a) for a in arrays]
(out,) = run("static_op_moe_expert_ffn_wint2", *inputs, False)
assert numpy.array_equal(out.numpy(), fastdeploy.moe_expert_ffn_wint2(*inputs, False).numpy())
packed = [*map(paddle.to_tensor, stacks[0]), "weight_only_int2"]
dense = fastdeploy.static_op_winx_unzip(*packed)
(named,) = run("static_op_winx_unzip", *([dense] if sys.argv[1:] else packed))
assert numpy.array_equal(named.numpy(), dense.numpy())
"""


@pytest.mark.parametrize("shared", [False, True])
def test_fastdeploys_names_alone_and_beside_a_library_that_has_one(shared, tmp_path):
    libraries = []
    if shared:
        (tmp_path / "other.cc").write_text(OTHER_LIBRARY)
        home, libraries = Path(paddle.__file__).parent, [tmp_path / "other.so"]
        command = [
            "g++",
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-w",
            f"-I{home}/include",
            tmp_path / "other.cc",
        ]
        command += [
            f"-I{home}/include/third_party",
            *home.glob("libs/libphi*.so"),
            "-o",
            *libraries,
        ]
        subprocess.run(command, check=True)
    subprocess.run([sys.executable, "-c", BY_NAME, *libraries], cwd=ROOT, check=True)
