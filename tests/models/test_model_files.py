"""A file gives back what was saved, or an error."""

import json
import subprocess
import sys
import warnings

import numpy as np
import paddle
import pytest
from paddle.nn import Embedding, Layer, Linear
from safetensors.numpy import load_file, save_file
from support import ROOT
from support.models import adapt, quantize, randomized

import paddle_ext
from paddle_ext import add_lora, load_lora, load_quantized, merge_lora, save_lora, save_quantized
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.models import quantize_checkpoint


class Tied(Layer):
    def __init__(self, seed=0):
        super().__init__()
        self.embed, self.norm = Embedding(64, 64), paddle.nn.BatchNorm1D(64)
        self.hidden, self.head, self.classifier = Linear(64, 64), Linear(64, 64), Linear(64, 3)
        self.head.weight = self.embed.weight
        if seed is not None:
            randomized(self, seed)
            self.norm._variance.set_value(paddle.ones([64]))

    def forward(self):
        x = self.norm(self.embed(paddle.to_tensor([3, 1, 4, 1, 5])))
        return self.classifier(self.head(self.hidden(x)))


@pytest.fixture
def path(tmp_path):
    paddle.set_device("cpu")
    return tmp_path / "model.safetensors"


def assert_same_model(first, second):
    for model in (first, second):
        model.eval()
    np.testing.assert_array_equal(first(), second())


def test_a_head_that_fine_tuning_has_untied_loads_into_a_tied_model(path):
    model, fresh = Tied(), Tied(5)
    adapt(model)
    merge_lora(model)
    save_quantized(model, path)
    with pytest.warns(UserWarning, match=r"head\.weight differs from embed\.weight"):
        load_quantized(fresh, path)
    paddle_ext.patch(fresh)  # The merged layers are ours, and Paddle's round otherwise.
    assert_same_model(fresh, model)


def test_a_tie_stays_where_the_file_has_one(path):
    model, fresh = Tied(), Tied(5)
    quantize(model)
    save_quantized(model, path)
    load_quantized(fresh, path)
    assert fresh.head.weight is fresh.embed.weight
    assert_same_model(fresh, model)


@pytest.mark.parametrize("quantized", [False, True])
def test_two_different_layers_cannot_load_into_one(path, quantized):
    saved = paddle.nn.Sequential(Linear(8, 8), Linear(8, 8))
    if quantized:
        quantize(saved)
    save_quantized(saved, path)
    shared = Linear(8, 8)
    with pytest.raises(ValueError, match="they must be equal, as the model holds them as one"):
        load_quantized(paddle.nn.Sequential(shared, shared), path)


def test_save_quantized_keeps_alpha(path):
    model, fresh = Tied(), Tied(5)
    quantize(model)
    adapt(model, 4, alpha=32)
    save_quantized(model, path)
    with pytest.raises(ValueError, match="call add_lora first"):
        load_quantized(fresh, path)
    add_lora(fresh, 4)
    load_quantized(fresh, path)
    assert_same_model(fresh, model)


def test_save_lora_keeps_all_that_training_changed(path):
    model = Tied()
    add_lora(model, include="hidden")
    for parameter in model.classifier.parameters():
        parameter.trainable = True
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    for _ in range(2):
        model().square().mean().backward()
        optimizer.step()
    for _ in range(2):  # What has been loaded must also be saved again.
        save_lora(model, path)
        add_lora(fresh := Tied(), include="hidden")
        load_lora(fresh, path)
        assert_same_model(fresh, model)
        model = fresh
    assert "embed.weight" not in Checkpoint(path).specs
    del fresh.classifier
    with pytest.raises(ValueError, match=r"classifier\.bias, which the model lacks"):
        load_lora(fresh, path)


def test_a_lazy_model_loads(path):
    model = Tied()
    quantize(model)
    save_quantized(model, path)
    with paddle.LazyGuard():
        lazy = Tied(None)
    for tool in (quantize, lambda model: save_quantized(model, path)):
        with pytest.raises(ValueError, match="was made under LazyGuard and has no values"):
            tool(lazy)
    paddle_ext.patch(lazy)
    load_quantized(lazy, path)
    assert_same_model(lazy, model)
    lazy().sum().backward()
    assert np.any(lazy.embed.weight.grad.numpy())


LOAD_LAZILY = """
import sys, paddle, paddle_ext
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
paddle.set_device("cpu")
with paddle.LazyGuard():
    model = paddle.nn.Sequential(*(paddle.nn.Linear(2048, 2048) for _ in range(16)))
load, before = paddle_ext.load_quantized, peak()
load(model, sys.argv[1])
print(peak() - before)
"""


def test_a_lazy_model_never_holds_its_float_weights(path):
    quantize(layer := Linear(2048, 2048), "weight_only_int4")
    model = paddle.nn.Sequential(
        *(
            paddle_ext.nn.WeightOnlyLinear(*layer.packed().values(), layer.bias, layer.algo)
            for _ in range(16)
        )
    )
    save_quantized(model, path)
    command = [sys.executable, "-c", LOAD_LAZILY, path]
    # The float weights are eight times the file.
    assert int(subprocess.check_output(command, cwd=ROOT)) < 2 * path.stat().st_size


def transformer(layout, biased=(), **extra):
    """The tensors of a block with a hidden size of 64. Only the MLP's matrices are not square."""
    rng = np.random.default_rng(0)
    sizes = {"attn.q_proj": (64, 64), "attn.c_proj": (64, 64), "mlp.up_proj": (64, 128)}
    state = {
        f"{name}.weight": rng.normal(size=size if layout == "KN" else size[::-1])
        for name, size in sizes.items()
    }
    state |= {f"{name}.bias": np.ones(sizes[name][1]) for name in biased}
    return {name: a.astype("float32") for name, a in (state | extra).items()}


def layout_found(path, state, metadata=None, config=None, **options):
    save_file(state, path, metadata)
    path.with_name("config.json").write_text(json.dumps(config or {}))
    quantize_checkpoint(path, path.with_name("out"), **options)
    return Checkpoint(path.with_name("out")).metadata["linear_layout"]


@pytest.mark.parametrize("layout", ["KN", "NK"])
@pytest.mark.parametrize(
    "evidence",
    [
        {"biased": ["mlp.up_proj"]},
        {"norm.weight": np.ones(64)},
        {"embed_tokens.weight": np.ones((99, 64)), "lm_head.weight": np.ones((99, 64))},
        {"config": {"hidden_size": 64}},
    ],
    ids=lambda evidence: next(iter(evidence)),
)
def test_any_evidence_settles_the_layout_of_square_layers(path, layout, evidence):
    evidence, misleading = dict(evidence), {"format": "pt"} if layout == "KN" else None
    config = evidence.pop("config", None)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        state = transformer(layout, **evidence)
        assert layout_found(path, state, misleading, config, include="attn.c_proj") == layout


def test_gpt2_is_known_by_its_config(path):
    assert layout_found(path, transformer("KN"), {"format": "pt"}, {"model_type": "gpt2"}) == "KN"


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_without_evidence_the_user_must_give_the_layout(path, metadata):
    with pytest.raises(ValueError, match="give --layout KN or NK"):
        layout_found(path, transformer("NK"), metadata)
    assert layout_found(path, transformer("NK"), metadata, layout="NK") == "NK"


def test_evidence_that_conflicts_raises_until_the_user_decides(path):
    state = transformer(
        "KN", ["mlp.up_proj"], **{"score.weight": np.ones((2, 64)), "score.bias": np.ones(2)}
    )
    with pytest.raises(
        ValueError, match=r"up_proj.* means KN, and score.* means NK; give --layout"
    ):
        layout_found(path, state, exclude="score")
    assert layout_found(path, state, exclude="score", layout="KN") == "KN"


def test_bfloat16_that_is_stored_as_uint16(path):
    state = {name: a.astype("bfloat16") for name, a in transformer("KN", ["mlp.up_proj"]).items()}
    layout_found(path, state)
    expected = load_file(path.with_name("out"))
    layout_found(path, {name: array.view("uint16") for name, array in state.items()})
    found = load_file(path.with_name("out"))
    assert {k: (a.dtype, a.tobytes()) for k, a in found.items()} == {
        k: (a.dtype, a.tobytes()) for k, a in expected.items()
    }
    save_file({"ids": np.ones(2, "uint16")}, path, {"format": "pt"})  # PyTorch has a real uint16.
    assert Checkpoint(path).read("ids").dtype == "uint16"


def test_a_pdparams_file_is_named(path):
    paddle.save(Linear(4, 4).state_dict(), str(path.with_suffix(".pdparams")))
    for source in (path.with_suffix(".pdparams"), path.parent):
        with pytest.raises(ValueError, match=r"\.pdparams.*We never unpickle"):
            quantize_checkpoint(source, path)


@pytest.mark.parametrize(
    ("name", "dtype", "format"),
    [
        ("quant_weight", "int8", "Paddle's"),
        ("weight.quant_state.bitsandbytes__nf4", "uint8", "nf4"),
        ("absmax", "uint8", "bitsandbytes"),
        ("weight", "float8_e4m3fn", "fp8"),
        ("weight_blocks", "uint8", "MXFP4"),
        ("weight_scale_2", "float32", "NVFP4"),
        ("weight", "int8", "other tool"),
    ],
)
def test_another_quantized_format_is_refused_by_its_name(path, name, dtype, format):
    state = {f"proj.{name}": np.ones((8, 64), dtype), "lm_head.weight": np.ones((9, 64), "float16")}
    with pytest.raises(ValueError, match=rf"proj\.{name}.* {format}|{format}.*proj\.{name}"):
        layout_found(path, state)
