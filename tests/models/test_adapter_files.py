"""Adapters in PEFT's and PaddleFormers' formats, from files that are written here by hand.

tests/integrations/paddleformers_suite has the comparisons with those libraries themselves.
"""

import copy
import json

import numpy as np
import paddle
import pytest
from paddle.nn import Embedding, Linear
from safetensors.numpy import load_file, save_file
from support.models import Tunable, adapt, assert_near, quantize

from paddle_ext import add_lora, load_lora, save_lora

PREFIX = "base_model.model."
FORMATS = ["paddle_ext", "peft", "paddleformers"]


@pytest.fixture
def x():
    paddle.set_device("cpu")
    paddle.seed(0)
    return paddle.randn([5, 64])


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype("float32")


def write_peft(folder, tensors=None, **options):
    arrays = {"up.lora_A.weight": normal(4, 64), "up.lora_B.weight": normal(128, 4)} | (
        tensors or {}
    )
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "bias": "none", "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(config | options))
    save_file({PREFIX + n: a for n, a in arrays.items()}, folder / "adapter_model.safetensors")
    return arrays


def trainable(model):
    return {name for name, p in model.named_parameters() if not p.stop_gradient}


def test_a_peft_folder_gives_its_formula(x, tmp_path):
    more = {"down.lora_A.weight": normal(9, 128), "down.lora_B.weight": normal(64, 9)}
    more |= {"head.weight": normal(64, 64), "head.bias": normal(64)}
    options = {"rank_pattern": {"d.*n": 9}, "alpha_pattern": {"own": 1, "^down": 12, "down": 2}}
    arrays = write_peft(tmp_path, more, use_rslora=True, modules_to_save=["head"], **options)
    model, twin = Tunable(), Tunable()
    load_lora(model, tmp_path)
    for name, scaling in [("up", 6 / 2), ("down", 12 / 3)]:
        update = arrays[f"{name}.lora_B.weight"].astype("float64") @ arrays[f"{name}.lora_A.weight"]
        weight = getattr(twin, name).weight
        weight.set_value((weight.numpy() + scaling * update.T).astype("float32"))
    twin.head.set_state_dict({"weight": more["head.weight"].T.copy(), "bias": more["head.bias"]})
    assert_near(model(x), twin(x))
    adapters = {f"{name}.lora_{side}" for name in ("up", "down") for side in "ab"}
    assert trainable(model) == adapters | {"head.weight", "head.bias"}


@pytest.mark.parametrize("algo", [None, "weight_only_int4"])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_comes_back_into_a_model_without_adapters(x, tmp_path, format, algo):
    model = Tunable()
    if algo:
        quantize(model, algo, exclude="head")
    fresh = copy.deepcopy(model)
    adapt(model, 4, 8, include="up", also_train=["head", "norm"])
    adapt(model, 6, 3, include="down")
    for parameter in [*model.head.parameters(), model.norm.weight]:
        parameter.set_value(normal(*parameter.shape))
    save_lora(model, tmp_path / "saved", format=format)
    for _ in range(2):
        load_lora(fresh, tmp_path / "saved")
        assert_near(fresh(x), model(x))
        assert trainable(fresh) == trainable(model)


@pytest.mark.parametrize("format", ["paddle_ext", "paddleformers"])
def test_the_trained_bias_of_an_adapted_layer_comes_back(x, tmp_path, format):
    adapt(model := Tunable(), also_train="up.bias")
    model.up.bias.set_value(normal(128))
    save_lora(model, tmp_path / "saved", format=format)
    load_lora(fresh := Tunable(), tmp_path / "saved")
    assert_near(fresh(x), model(x))
    assert "up.base.bias" in trainable(fresh)


def test_what_is_written_for_peft(x, tmp_path):
    adapt(model := Tunable(), 4, 8, include=["up", "down"], also_train="head.weight")
    model.down.scaling = 0.3
    save_lora(model, tmp_path, format="peft")
    arrays = load_file(tmp_path / "adapter_model.safetensors")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    np.testing.assert_array_equal(arrays[f"{PREFIX}up.lora_A.weight"], model.up.lora_a.numpy().T)
    np.testing.assert_array_equal(arrays[f"{PREFIX}head.weight"], model.head.weight.numpy().T)
    assert len(arrays) == 6 and config["modules_to_save"] == ["head"]
    assert (config["r"], config["lora_alpha"], config["alpha_pattern"]) == (4, 8, {"^down": 1.2})


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "has use_dora True, which we lack"),
        ({"bias": "all"}, {}, "has bias 'all'"),
        ({"peft_type": "IA3"}, {}, "has peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "has init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 1]]}, {}, "has layer_replication"),
        ({"r": 8}, {}, "has rank 4; it must be 8"),
        ({"lora_alpha": "many"}, {}, "has scaling 'many'"),
        ({"rank_pattern": {"(": 4}}, {}, "rank_pattern in .* must map patterns"),
        ({}, {"up.lora_B.weight": normal(100, 4)}, r"up.lora_b in .* the model needs \[4, 128\]"),
        ({}, {"up.lora_B.weight": normal(128, 3)}, "has rank 3; it must be 4"),
        ({}, {"down.lora_A.weight": normal(4, 128)}, "lacks the tensor .*down.lora_B"),
        ({}, {"table.lora_embedding_A": normal(4, 9)}, "only linear layers may have adapters"),
        ({}, {"head.bias": normal(3)}, r"head.bias in .* the model needs \[64\]"),
        ({}, {"score.weight": normal(3, 64)}, "score.weight, which the model lacks"),
        ({"fan_in_fan_out": True}, {"head.weight": normal(64, 64)}, "either way round"),
        (
            {},
            {"norm.lora_A.weight": normal(4, 64), "norm.lora_B.weight": normal(64, 4)},
            "adapter for norm.*it is a LayerNorm",
        ),
    ],
)
def test_what_we_lack_is_refused_by_name_and_changes_nothing(
    x, tmp_path, options, tensors, message
):
    write_peft(tmp_path, {"norm.bias": normal(64)} | tensors, **options)
    with pytest.raises(ValueError, match=message):
        load_lora(model := Tunable(), tmp_path)
    assert type(model.up) is Linear
    np.testing.assert_array_equal(model(x), Tunable()(x))


def test_an_unknown_option_and_a_pickle_are_refused(x, tmp_path):
    write_peft(tmp_path, use_new_idea=True)
    with pytest.raises(ValueError, match="sets use_new_idea, which we do not know"):
        load_lora(Tunable(), tmp_path)
    write_peft(tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    (tmp_path / "adapter_model.bin").write_bytes(b"PK\x03\x04" + b"\xff" * 30)
    with pytest.raises(ValueError, match="We never unpickle"):
        load_lora(Tunable(), tmp_path)


def test_a_pattern_that_never_ends_is_refused(x, tmp_path):
    name, model = "a_layer_with_a_name_as_long_as_those_in_a_transformer", Tunable()
    model.add_sublayer(name, Linear(64, 64))
    tensors = {f"{name}.lora_A.weight": normal(4, 64), f"{name}.lora_B.weight": normal(64, 4)}
    write_peft(tmp_path, tensors, rank_pattern={"(.*)*z": 4})
    with pytest.raises(ValueError, match=r"rank_pattern in .* must match within 2 seconds"):
        load_lora(model, tmp_path)


@pytest.mark.parametrize("key", ["modules_to_save", "modules_to_save.default"])
def test_the_keys_of_pefts_wrapper_around_a_trained_module(x, tmp_path, key):
    model, head = Tunable(), normal(64, 64)
    tensors = {"head.original_module.weight": model.head.weight.numpy().T.copy()}
    write_peft(tmp_path, tensors | {f"head.{key}.weight": head}, modules_to_save=["head"])
    load_lora(model, tmp_path)
    np.testing.assert_array_equal(model.head.weight, head.T)


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_adapter_takes_the_whole_place_of_the_first(x, tmp_path, format):
    first, second = Tunable(), Tunable()
    adapt(first, include="up", also_train="head")
    first.head.weight.set_value(normal(64, 64))
    adapt(second, include="up", alpha=3)
    for name, each in (("first", first), ("second", second)):
        save_lora(each, tmp_path / name, format=format)
    model = Tunable()
    for name, each in (("first", first), ("second", second), ("first", first)):
        load_lora(model, tmp_path / name)
        assert_near(model(x), each(x))
        assert trainable(model) == trainable(each)


def test_a_model_that_does_not_fit_is_named(x, tmp_path):
    write_peft(tmp_path, {"head.weight": normal(64, 64)})
    for prepare, message in [
        (lambda m: add_lora(m, 4, include=["up", "down"]), "lacks the tensor down.lora_a"),
        (lambda m: add_lora(m, 8, include="up"), r"the model needs \[64, 8\]"),
        (quantize, "head.weight, which the model lacks; that layer must stay in float"),
    ]:
        prepare(model := Tunable())
        with pytest.raises(ValueError, match=message):
            load_lora(model, tmp_path)


def test_a_head_that_peft_has_trained_is_untied(x, tmp_path):
    model = Tunable()
    model.table = Embedding(64, 64)
    model.table.weight = model.head.weight
    before = model.table.weight.numpy()
    write_peft(tmp_path, {"head.weight": normal(64, 64)}, modules_to_save=["head"])
    with pytest.warns(UserWarning, match="no longer ties"):
        load_lora(model, tmp_path)
    np.testing.assert_array_equal(model.table.weight, before)
    np.testing.assert_array_equal(model.head.weight, normal(64, 64).T)
    assert model.table.weight.stop_gradient and not model.head.weight.stop_gradient


def test_a_refused_save_leaves_nothing(x, tmp_path):
    adapt(model := Tunable(), include="up", also_train="up.bias")
    for options, message in [
        ({"format": "peft"}, "up has a trainable"),
        ({"format": "x"}, "is 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            save_lora(model, tmp_path / "saved", **options)
    with pytest.raises(ValueError, match="in a folder that exists"):
        save_lora(model, tmp_path / "absent" / "saved", format="paddleformers")
    assert not list(tmp_path.iterdir())


def test_paddleformers_options_that_we_lack(x, tmp_path):
    adapt(model := Tunable())
    save_lora(model, tmp_path, format="paddleformers")
    config = json.loads((tmp_path / "lora_config.json").read_text())
    (tmp_path / "lora_config.json").write_text(json.dumps(config | {"loraga": True}))
    with pytest.raises(ValueError, match="has loraga True, which we lack"):
        load_lora(Tunable(), tmp_path)
    save_lora(model, tmp_path, format="peft")
    with pytest.raises(ValueError, match="configs of peft and paddleformers"):
        load_lora(Tunable(), tmp_path)
