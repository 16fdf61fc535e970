"""The folders that we write for FastDeploy, read by the keys and shapes in its source."""

import numpy as np
import paddle
import pytest
from support import skip_without
from support.fastdeploy_loader import Server
from support.models import adapt, assert_near
from support.tiny_models import IDS, VOCABULARY, logits, write, write_tokenizer

from paddle_ext import fastdeploy, quantize
from paddle_ext.cli import main
from paddle_ext.paddleformers import from_pretrained, load_tokenizer, save_pretrained

INT2, INT4, INT8 = (f"weight_only_int{bits}" for bits in (2, 4, 8))
ROUNDING = 0.03  # Our layers multiply in bf16, and the reference in float64.
WIDE = {"num_hidden_layers": 3, "moe_intermediate_size": 256, "head_dim": 64, "rope_theta": 50.0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    skip_without("paddleformers")
    return write_tokenizer(write("ernie4_5_moe", tmp_path_factory.mktemp("moe") / "in", **WIDE))


def save(model, folder, ranks=1):
    save_pretrained(model, folder, format="fastdeploy", ranks=ranks)
    return folder


def command(source, out, *options):
    return main(["quantize", *map(str, [source, out, "--folder", "--format=fastdeploy", *options])])


def served(folder):
    return Server(folder).logits(IDS[0])


def quantized(source, first, second):
    model = from_pretrained(source, second, include="layers.2.mlp.experts.*")
    quantize(model, first, include="layers.1.mlp.experts.*")
    quantize(model, INT8, exclude="experts.*")
    return model


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("algos", [(INT4, INT4), (INT4, INT2), (INT2, INT2), (INT8, INT4)])
def test_the_server_computes_our_logits(source, tmp_path, algos, ranks):
    model = quantized(source, *algos)
    assert_near(logits(model)[0], served(save(model, tmp_path, ranks)), ROUNDING)
    assert load_tokenizer(tmp_path).encode("w5") == [5]


def test_a_dense_model_with_a_tied_head_in_int4(tmp_path):
    model = from_pretrained(write_tokenizer(write("ernie4_5", tmp_path / "in")), INT4)
    assert_near(logits(model)[0], served(save(model, tmp_path / "out", 2)), ROUNDING)


def test_paddleformers_reader_and_ours_open_the_file(source, tmp_path):
    from paddleformers.transformers.model_utils import load_state_dict

    save(quantized(source, INT4, INT2), tmp_path)
    state = load_state_dict(str(tmp_path / "model.safetensors"), return_numpy=True)
    assert state.keys() == Server(tmp_path).ranks[0].left.keys()
    assert fastdeploy.load_experts(tmp_path, "ernie.layers.2.mlp", shuffled=True).algo == INT2
    with pytest.raises(ValueError, match="is quantized for a FastDeploy server"):
        from_pretrained(tmp_path)


def test_the_command_gives_the_last_layers_two_bits(source, tmp_path):
    assert command(source, tmp_path / "out", "--algo", INT2, "--exclude=layers.1", "--ranks=2") == 0
    expected = save(quantized(source, INT4, INT2), tmp_path / "expected", 2)
    np.testing.assert_array_equal(served(tmp_path / "out"), served(expected))


@pytest.mark.parametrize("algo", [INT4, INT2])
def test_calibration_brings_the_server_nearer_to_the_float_model(source, tmp_path, algo):
    tokens = np.tile(IDS, (4, 1))
    tokens = np.r_[tokens.ravel(), np.random.default_rng(0).integers(3, VOCABULARY, 2400)]
    (text := tmp_path / "text").write_text(" ".join(f"w{token}" for token in tokens))
    options = ["--calibration", text, "--windows", 52, "--window-size", 48]
    assert command(source, tmp_path / "rounded", "--algo", algo) == 0
    assert command(source, tmp_path / "calibrated", "--algo", algo, *options) == 0
    exact = logits(from_pretrained(source))[0].numpy()
    rounded, calibrated = (served(tmp_path / name) - exact for name in ("rounded", "calibrated"))
    assert np.linalg.norm(calibrated) < np.linalg.norm(rounded)


def test_another_number_of_ranks_leaves_none_of_the_earlier_files(source, tmp_path):
    model = quantized(source, INT4, INT4)
    for ranks, names in [(4, 4), (2, 2), (1, 0), (2, 2)]:
        assert len(list(save(model, tmp_path, ranks).glob("rank*"))) == names
        assert len(list(tmp_path.rglob("*.safetensors"))) == ranks


def adapted(source):
    adapt(model := from_pretrained(source, INT8))
    return model


@pytest.mark.parametrize(
    ("load", "ranks", "message"),
    [
        (adapted, 1, "has adapters.*merge_lora"),
        (lambda s: from_pretrained(s, INT4, 64), 1, "q_proj is weight_only_int4, groups of 64"),
        (lambda s: from_pretrained(s, INT2), 1, "q_proj is weight_only_int2; "),
        (lambda s: from_pretrained(s, INT4, include="experts.*"), 1, r"q_proj\.weight is in float"),
        (lambda s: from_pretrained(s, INT8, include=["*", "lm_head"]), 1, "the head in float"),
        (lambda s: quantized(s, INT2, INT4), 1, "needs all experts in int2 from .* which is 1"),
        (lambda s: from_pretrained(s, INT8), 3, "ranks is 3; it must divide the 4 heads"),
        (lambda s: from_pretrained(s, INT8), 0, "ranks is 0"),
        (lambda s: from_pretrained(s, INT8, scoring_func="sigmoid"), 1, "scoring_func is"),
        (
            lambda s: from_pretrained(s, INT8, rope_scaling={"rope_type": "linear", "factor": 2.0}),
            1,
            "rope_scaling is",
        ),
    ],
)
def test_what_the_server_cannot_take_is_refused(source, tmp_path, load, ranks, message):
    with pytest.raises(ValueError, match=message):
        save(load(source), tmp_path / "out", ranks)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", [], "model_type is 'llama'"),
        ("ernie4_5", ["--algo", INT4], "the model has no experts"),
        ("ernie4_5_moe", ["--ranks=2"], "moe_intermediate_size is 64, and ranks is 2"),
        ("ernie4_5_moe", ["--algo", INT4, "--group-size=64"], "one scale a channel"),
        ("ernie4_5_moe", ["--algo", INT2, "--exclude=layers.1"], "that end with the last"),
    ],
)
def test_the_command_refuses_before_it_loads(
    folders, tmp_path, capsys, monkeypatch, name, options, message
):
    monkeypatch.delattr(paddle, "LazyGuard")
    assert command(folders[name], tmp_path / "out", *options) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
