"""The checkpoint reader, and the quantize command."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from support import ROOT
from support.models import INDEX, save_shards

import paddle_ext
from paddle_ext.check.arrays import to_array
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main

IDS = np.array([3, 1, 4, 1, 5])


class Model(paddle.nn.Layer):
    def __init__(self, inner=130):
        super().__init__()
        self.embed_tokens, self.norm = paddle.nn.Embedding(9, 40), paddle.nn.LayerNorm(40)
        self.up, self.down = (
            paddle.nn.Linear(40, inner),
            paddle.nn.Linear(inner, 40, bias_attr=False),
        )
        self.square = paddle.nn.Linear(40, 40, bias_attr=False)

    def forward(self, ids):
        return self.square(self.down(self.up(self.norm(self.embed_tokens(paddle.to_tensor(ids))))))


@pytest.fixture
def model():
    paddle.set_device("cpu")
    paddle.seed(0)
    return Model()


def state_of(model, layout="KN"):
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    flipped = ["up.weight", "down.weight", "square.weight"] if layout == "NK" else []
    return state | {name: state[name].T.copy() for name in flipped}


def raw(path, header, size=0):
    """A file with this header, and `size` bytes of data that take no room on the disk."""
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)


def entry(shape, end, begin=0, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def quantize(*arguments):
    return main(["quantize", *map(str, arguments)])


@pytest.mark.parametrize("layout", ["KN", "NK"])
@pytest.mark.parametrize("source", ["part-0.safetensors", INDEX, ""])
@pytest.mark.parametrize(
    ("algo", "group_size"),
    [
        ("weight_only_int8", -1),
        ("weight_only_int4", 64),
        ("weight_only_int2", -1),
        ("weight_only_int2.5", 64),
    ],
)
def test_the_command_gives_what_quantize_gives(
    model, tmp_path, capsys, layout, source, algo, group_size
):
    if source.startswith("part"):
        save_file(state_of(model, layout), tmp_path / source)
    else:
        save_shards(state_of(model, layout), tmp_path)
    options = ["--algo", algo, "--group-size", group_size, "--exclude", "square"]
    assert quantize(tmp_path / source, tmp_path / "out", *options) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}

    weight, fresh = model.up.weight.numpy(), Model()
    paddle_ext.quantize(model, algo, group_size, exclude="square", progress=False)
    paddle_ext.load_quantized(fresh, tmp_path / "out")
    np.testing.assert_array_equal(fresh(IDS), model(IDS))
    error = np.linalg.norm(model.up.dequantized().numpy() - weight) / np.linalg.norm(weight)
    assert f"error {error:.2%}" in rows["up"] and "MiB" in rows["all"]
    assert "embedding" in rows["embed_tokens"] and "patterns" in rows["square"]
    name, codes = next(iter(model.up.packed().items()))
    np.testing.assert_array_equal(load_file(tmp_path / "out")[f"up.{name}"], codes)


def test_without_biases_the_user_gives_the_layout(model, tmp_path, capsys):
    state = {"down.weight": state_of(model)["down.weight"].astype("float16")}
    for metadata, options, layout in [
        (None, ["--layout", "KN"], "[K, N]"),
        ({"format": "pt"}, ["--layout", "NK"], "[N, K]"),
        ({"format": "pt"}, ["--layout", "KN"], "[K, N]"),
    ]:
        save_file(state, tmp_path / "in", metadata)
        assert quantize(tmp_path / "in", tmp_path / "out", *options) == 0
        assert layout in capsys.readouterr().out
    assert Checkpoint(tmp_path / "out").specs["down.weight_scale"] == ([48], "float16")


def test_a_command_that_fails_changes_no_file(model, tmp_path, capsys):
    source, target, state = tmp_path / "in", tmp_path / "out", state_of(model)
    state["square.weight"][3, 3] = np.inf
    save_file(state, source)
    paddle_ext.save_quantized(Model(), target)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for arguments, message in [
        ([target], f"square.weight in {source}: the weight holds NaN or Inf"),
        ([target, "--layout", "NK"], "up.weight has shape [40, 130], which with its bias cannot"),
        ([target, "--include", "nothing"], "include is ['nothing']"),
        ([target, "--algo", "int3"], "algo is 'int3'"),
        ([target, "--group-size", 16], "group_size is 16"),
        ([source], "is part of the input"),
        ([tmp_path], "must name a file"),
    ]:
        assert quantize(source, *arguments) == 2
        assert message in capsys.readouterr().err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_load_takes_one_name_of_a_tied_tensor_and_ignores_on_request(model, tmp_path):
    save_file(state_of(model) | {"attn.mask": np.ones(3, bool)}, tmp_path / "in")
    assert quantize(tmp_path / "in", tmp_path / "out") == 0
    fresh = Model()
    fresh.table = fresh.embed_tokens
    with pytest.raises(ValueError, match=r"attn\.mask, which the model lacks"):
        paddle_ext.load_quantized(fresh, tmp_path / "out")
    paddle_ext.load_quantized(fresh, tmp_path / "out", ignore="mask")
    np.testing.assert_array_equal(fresh.table.weight, model.embed_tokens.weight)


@pytest.mark.parametrize(
    ("tensors", "layers", "pattern"),
    [
        ({"up.quant_weight": np.ones((144, 64), "uint8")}, None, "up.quant_weight .* dtype uint8"),
        ({"up.weight_scale": np.ones(144, "float32")}, None, "up.weight_scale .* dtype float32"),
        ({"up.bias": np.ones(130, "int32")}, None, "up.bias .* dtype int32"),
        ({"up.bias": np.ones(131, "float32")}, None, r"up.bias .* shape \[131\]"),
        ({}, "[", "`layers` in .* is not JSON"),
        ({}, "[]", "`layers` in .* is a list"),
        ({}, '{"up": 3}', "describes up as 3"),
        ({}, '{"up": {"algo": []}}', r"up in .*: algo is \[\]"),
        ({}, '{"up": {"algo": "weight_only_int8", "group_size": 64.0}}', "group_size is 64.0"),
        (
            {},
            '{"up": {"algo": "weight_only_int8", "group_size": -1, "in_features": 41}}',
            r"up.weight in .* has shape \[41, 130\]",
        ),
        ({}, '{"norm": {}}', "quantized layer norm"),
    ],
)
def test_a_mismatched_file_changes_nothing(model, tmp_path, tensors, layers, pattern):
    path, other = tmp_path / "model", Model()
    paddle_ext.quantize(other, progress=False)
    paddle_ext.save_quantized(other, path)
    metadata = Checkpoint(path).metadata | ({"layers": layers} if layers else {})
    save_file(load_file(path) | tensors, path, metadata)
    before = model(IDS).numpy()
    with pytest.raises(ValueError, match=pattern):
        paddle_ext.load_quantized(model, path)
    np.testing.assert_array_equal(model(IDS), before)


def test_a_layer_need_not_state_its_sizes(model, tmp_path):
    path, fresh = tmp_path / "model", Model()
    paddle_ext.quantize(model, include="up", progress=False)
    layers = json.dumps({"up": {"algo": "weight_only_int8", "group_size": -1}})
    metadata = {"format": "paddle_ext.quantized", "format_version": "1", "layers": layers}
    save_file(
        {name: to_array(tensor) for name, tensor in model.state_dict().items()}, path, metadata
    )
    paddle_ext.load_quantized(fresh, path)
    np.testing.assert_array_equal(fresh(IDS), model(IDS))


@pytest.mark.parametrize("layers", ["{}", '{"up": {"scaling": NaN}}', '{"up": {"scaling": "1"}}'])
def test_adapters_need_a_scaling(model, tmp_path, layers):
    path = tmp_path / "lora"
    paddle_ext.add_lora(model, include="up")
    paddle_ext.save_lora(model, path)
    save_file(load_file(path), path, Checkpoint(path).metadata | {"layers": layers})
    with pytest.raises(ValueError, match=r"up in .* has scaling"):
        paddle_ext.load_lora(model, path)


@pytest.mark.parametrize("shard", ["../outside", "{}/outside", "..", "", "absent", "a\0", 3, []])
def test_a_shard_must_lie_beside_its_index(tmp_path, shard):
    save_file({"w": np.ones(1)}, tmp_path / "outside")
    (folder := tmp_path / "model").mkdir()
    shard = shard.format(tmp_path) if isinstance(shard, str) else shard
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(ValueError, match=r"puts w in .*; it must be a file in the same folder"):
        Checkpoint(folder)


def test_an_index_must_match_its_shards(tmp_path):
    with pytest.raises(ValueError, match=r"holds \[\]"):
        Checkpoint(tmp_path)
    save_file({"w": np.ones(1)}, tmp_path / "part")
    for index, pattern in [
        ({"weight_map": {"v": "part"}}, "lacks the tensor v"),
        ({}, "no weight_map"),
    ]:
        (tmp_path / INDEX).write_text(json.dumps(index))
        with pytest.raises(ValueError, match=pattern):
            Checkpoint(tmp_path)


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    path = tmp_path / "model"
    save_file({"v": np.ones(2), "w": np.ones(2)}, path)
    whole = path.read_bytes()
    for lost in range(1, len(whole) + 1):
        path.write_bytes(whole[:-lost])
        with pytest.raises(ValueError, match="is cut off"):
            Checkpoint(path)


READ_UNDER_A_CAP = """
import resource, sys
from paddle_ext.check.arrays import to_array
from paddle_ext.checkpoint import Checkpoint
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (256 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(Checkpoint(path).read("w"))
    except ValueError as error:
        print(error)
"""


def test_hostile_files_are_refused_quickly_and_in_little_memory(tmp_path):
    invalid = "is not a safetensors file"
    cases = [
        ({"w": entry([1 << 40], 1 << 42)}, 0, "is cut off"),
        ({"w": entry([1 << 34], 1 << 36)}, 1 << 36, "memory"),
        ({"w": entry([1 << 40, 1 << 40], 4)}, 4, invalid),
        ({"w": entry([0, 1 << 40, 1 << 40], 0)}, 0, "cannot be read"),
        ({"w": entry([-1], 4)}, 4, invalid),
        ({"w": entry([1] * 100, 4)}, 4, "cannot be read"),
        ({"w": []}, 0, invalid),
        ({"w": entry([1], 4, dtype="O")}, 4, invalid),
        ({"v": entry([2], 8), "w": entry([1], 8, 4)}, 8, "`w`"),
        ({"__metadata__": {"format": 1}}, 0, invalid),
        (b"[" * 100_000, 0, invalid),
        (b"\xff{", 0, invalid),
        (b'{"w":[' + b"{}," * 10_000_000 + b"0]}", 0, "is too large"),
    ]
    paths = [tmp_path / str(i) for i in range(len(cases) + 2)]
    for path, (header, size, _) in zip(paths, cases, strict=False):
        raw(path, header, size)
    with paths[-2].open("wb") as file:
        file.write((1 << 33).to_bytes(8, "little"))
        file.truncate(1 << 34)
    paths[-1].write_bytes(pickle.dumps({"w": np.ones(2)}))
    messages = [*(case[2] for case in cases), "is too large", invalid]

    command = [sys.executable, "-c", READ_UNDER_A_CAP, *paths]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=60)
    for line, message in zip(output.splitlines(), messages, strict=True):
        assert message in line


PEAK_OF_QUANTIZE = """
import sys
from paddle_ext.cli import main
for source in sys.argv[2:]:
    assert main(["quantize", source, sys.argv[1], "--layout", "KN"]) == 0
    print("peak", open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def test_the_commands_memory_does_not_grow_with_the_checkpoint(tmp_path):
    size = 4 << 20
    for count in (2, 32):  # Half are quantized, and half are copied.
        names = [f"{i}.{'weight' if i % 2 else 'table'}" for i in range(count)]
        header = {
            name: entry([1024, 1024], (i + 1) * size, i * size) for i, name in enumerate(names)
        }
        raw(tmp_path / str(count), header, count * size)
    command = [sys.executable, "-c", PEAK_OF_QUANTIZE, *(tmp_path / n for n in ("out", "2", "32"))]
    # Unless its threshold is fixed, glibc keeps freed tensors, and their number varies by the run.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(128 << 10)}
    lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    small, large = (int(line.split()[1]) << 10 for line in lines if line.startswith("peak"))
    assert large - small < 4 * size
