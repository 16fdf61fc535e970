"""Loading and saving, against loading in float and then calling our tools."""

import shutil
import weakref

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from support import DATA, gloo
from support.models import BFLOAT16_STEPS, adapt, assert_near, quantize
from support.published_folders import publish
from support.tiny_models import CONFIGS, IDS, assert_same_state, logits, theirs, write

from paddle_ext import merge_lora, nn, separate_experts
from paddle_ext.checkpoint import Checkpoint
from paddle_ext.cli import main
from paddle_ext.models.layers.kinds import Kind
from paddle_ext.models.layers.walk import layers_of_kind
from paddle_ext.paddleformers import filling, from_pretrained, save_pretrained

pytestmark = pytest.mark.filterwarnings("error:(from_pretrained|patch|quantize)")
INT4 = ("weight_only_int4", 64)


def command(*arguments):
    return main(["quantize", *map(str, arguments)])


def trainable(model):
    return [name for name, parameter in model.named_parameters() if parameter.trainable]


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_what_loading_and_then_quantizing_gives(folders, name):
    assert_same_state(twin := from_pretrained(folders[name]), theirs(folders[name]))
    assert isinstance(twin.model.norm, nn.RMSNorm)
    quantize(twin, *INT4, exclude="o_proj")
    assert_same_state(model := from_pretrained(folders[name], *INT4, exclude="o_proj"), twin)
    np.testing.assert_array_equal(logits(model), logits(twin))


@pytest.mark.parametrize(("name", "include"), [("phi3", ["*", "lm_head"]), ("gemma3_text", "*")])
def test_calibration_brings_the_logits_closer(folders, name, include):
    exact = logits(from_pretrained(folders[name]))
    rounded, calibrated = (
        logits(from_pretrained(folders[name], *INT4, calibration=batches, include=include))
        for batches in (None, [paddle.to_tensor(IDS)])
    )
    assert (calibrated - exact).norm() < 0.8 * (rounded - exact).norm()


@pytest.mark.parametrize("name", CONFIGS)
def test_calibration_holds_one_float_weight_at_a_time(folders, name, monkeypatch):
    batches, twin = (
        [paddle.to_tensor(IDS), paddle.to_tensor(IDS[::-1, ::-1].copy())],
        from_pretrained(folders[name]),
    )
    twin.config.use_cache = False
    quantize(twin, *INT4, calibration=batches)
    read, alive, to_tensor = [], [], filling.to_tensor

    def watched(*args):
        alive.append(sum(each() is not None for each in read))
        read.append(weakref.ref(tensor := to_tensor(*args)))
        return tensor

    monkeypatch.setattr(filling, "to_tensor", watched)
    assert_same_state(from_pretrained(folders[name], *INT4, calibration=batches), twin)
    with separate_experts(twin):
        assert max(alive) == 0 and len(read) <= 2 * len(layers_of_kind(twin, Kind.QUANTIZED))


def test_a_layer_that_cannot_be_packed_is_named(folders):
    with pytest.warns(UserWarning, match="in float:\n  lm_head: skipped, its weight is tied"):
        from_pretrained(folders["ernie4_5"], *INT4, include=["*", "lm_head"])
    with pytest.warns(UserWarning, match="quantizes 0 layers"):
        from_pretrained(folders["llama"], *INT4, exclude="*")


def test_the_options(folders):
    options = {"include": ["*", "lm_head"], "zero_point": True, "grad_precision": "fp8"}
    model = from_pretrained(folders["llama"], *INT4, dtype="float16", use_cache=False, **options)
    twin = theirs(folders["llama"]).to(dtype="float16")
    quantize(twin, *INT4, **options)
    assert_same_state(model, twin)
    assert model.lm_head.grad_precision == "fp8" and model.config.use_cache is False


@pytest.mark.parametrize("name", CONFIGS)
def test_the_rotary_base_as_an_option(folders, tmp_path, name):
    expected = logits(from_pretrained(write(name, tmp_path / "flat", rope_theta=50.0)))
    assert_near(logits(model := from_pretrained(folders[name], rope_theta=50.0)), expected)
    assert model.config.rope_theta == 50.0  # ERNIE's fused GPU kernel reads this one.


@pytest.mark.parametrize("option", ["rope_scaling", "rope_parameters"])
def test_rotary_scaling_as_an_option(tmp_path, option):
    rope = {"type": "linear", "factor": 4.0}
    scaled = write("llama", tmp_path / "scaled", rope_theta=50.0, rope_scaling=rope)
    model = from_pretrained(write("llama", tmp_path / "plain", rope_theta=50.0), **{option: rope})
    assert_near(logits(model), logits(theirs(scaled)))
    save_pretrained(model, tmp_path / "saved")
    np.testing.assert_array_equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.parametrize("name", CONFIGS)
def test_what_is_saved_comes_back(folders, name, tmp_path):
    model = from_pretrained(folders[name])
    steps = [
        lambda: None,
        lambda: quantize(model, *INT4),
        lambda: adapt(model, 4, 6, also_train="model.norm"),
        lambda: merge_lora(model, requantize=True),
    ]
    for index, step in enumerate(steps):
        step()
        (save_pretrained if index < 2 else type(model).save_pretrained)(model, tmp_path / "saved")
        assert_same_state(loaded := from_pretrained(tmp_path / "saved"), model)
        np.testing.assert_array_equal(logits(loaded), logits(model))
        assert trainable(loaded) == trainable(model)
        is_tied = model.config.tie_word_embeddings
        assert ("lm_head.weight" in Checkpoint(tmp_path / "saved").specs) != is_tied
        if index == 0:
            assert_same_state(
                *(from_pretrained(f, *INT4) for f in (tmp_path / "saved", folders[name]))
            )


def test_a_head_that_merging_has_untied_stays_so(folders, tmp_path):
    adapt(model := from_pretrained(folders["ernie4_5"]), include="lm_head")
    merge_lora(model)
    save_pretrained(model, tmp_path)
    np.testing.assert_array_equal(logits(from_pretrained(tmp_path)), logits(model))


def test_a_merged_model_saves_as_a_standard_checkpoint(folders, tmp_path):
    adapt(model := from_pretrained(folders["ernie4_5"], *INT4), alpha=1)
    merge_lora(model)
    model.save_pretrained(str(tmp_path))
    assert "model.layers.1.self_attn.q_proj.weight" in Checkpoint(tmp_path).specs
    assert_near(logits(theirs(tmp_path)), logits(model))


def test_the_models_own_save_pretrained(folders, tmp_path):
    model, untouched = theirs(folders["llama"]), theirs(folders["llama"])
    quantize(model.model)
    model.save_pretrained(str(tmp_path / "ours"))
    assert_same_state(from_pretrained(tmp_path / "ours"), model)
    with pytest.raises(ValueError, match=r"call paddle_ext\.paddleformers\.save_pretrained"):
        model.save_pretrained(str(tmp_path / "part"), state_dict={})
    untouched.save_pretrained(str(tmp_path / "theirs"))
    assert_same_state(theirs(tmp_path / "theirs"), untouched)
    assert_same_state(from_pretrained(tmp_path / "theirs"), untouched)
    for folder in (tmp_path / "theirs", folders["llama"]):
        with pytest.raises(ValueError, match="it must hold no other checkpoint"):
            model.save_pretrained(str(folder))


@pytest.mark.parametrize(
    ("name", "algo", "group_size"),
    [*((name, *INT4) for name in CONFIGS), ("ernie4_5", "weight_only_int2.5", -1)],
)
def test_the_commands_folder_is_ready_to_load(folders, tmp_path, name, algo, group_size):
    options = ["--folder", "--algo", algo, "--group-size", group_size]
    assert command(folders[name], tmp_path / "out", *options) == 0
    model, twin = (
        from_pretrained(tmp_path / "out"),
        from_pretrained(folders[name], algo, group_size),
    )
    assert_same_state(model, twin)
    np.testing.assert_array_equal(logits(model), logits(twin))


def test_a_router_that_the_file_has_quantized_is_held_in_float(folders, tmp_path):
    shutil.copy(folders["ernie4_5_moe"] / "config.json", tmp_path)
    assert command(folders["ernie4_5_moe"], tmp_path / "model.safetensors") == 0
    with pytest.warns(UserWarning, match="cannot hold 1 .* model.layers.1.mlp.gate.weight"):
        model = from_pretrained(tmp_path)
    twin = from_pretrained(folders["ernie4_5_moe"])
    assert_near(*(each.model.layers[1].mlp.gate.weight for each in (model, twin)), 0.01)
    assert isinstance(model.lm_head, nn.WeightOnlyLinear)


@pytest.mark.parametrize("name", ["llama", "ernie4_5", "phi3"])
@pytest.mark.parametrize(
    ("method", "act_order"),
    [("gptq", False), ("gptq", True), ("awq", False), ("compressed-tensors", False)],
)
def test_published_quantized_folders(folders, tmp_path, name, method, act_order):
    def order_of(k):
        return np.random.default_rng(k).permutation(k) if act_order else np.arange(k)

    publish(folders[name], tmp_path, method, order_of)
    model, twin = from_pretrained(tmp_path / method), theirs(tmp_path / "float")
    for key, layer in model.named_sublayers():
        if key.endswith("proj"):
            assert ("permutation" in layer.packed()) == act_order
            np.testing.assert_array_equal(layer.weight, twin.state_dict()[f"{key}.weight"])
    assert_near(logits(model), logits(twin), BFLOAT16_STEPS)
    save_pretrained(model, tmp_path / "saved")
    assert command(tmp_path / method, tmp_path / "repacked", "--folder") == 0
    for folder in ("saved", "repacked"):
        assert_same_state(from_pretrained(tmp_path / folder), model)
    with pytest.raises(ValueError, match=r"it must be None, as .* is already quantized"):
        from_pretrained(tmp_path / method, *INT4)


def test_an_8_bit_part_beside_4_bit_ones(folders, tmp_path):
    publish(folders["ernie4_5"], tmp_path, "gptq", np.arange)
    expected = from_pretrained(tmp_path / "gptq").model.layers[0].self_attn.qkv_proj.dequantized()
    tensors = load_file(path := tmp_path / "gptq/model.safetensors")
    for key, axes in [("qweight", (1, 0)), ("qzeros", (0, 1))]:  # The same codes, a byte each.
        octets = tensors[name := f"model.layers.0.self_attn.v_proj.{key}"].transpose(axes).copy()
        fields = np.stack([octets.view("uint8") & 15, octets.view("uint8") >> 4], -1)
        tensors[name] = fields.reshape(len(octets), -1).view("int32").transpose(axes).copy()
    save_file(tensors, path, {"format": "pt"})
    layer = from_pretrained(tmp_path / "gptq").model.layers[0].self_attn.qkv_proj
    assert layer.algo == "weight_only_int8"
    np.testing.assert_array_equal(layer.dequantized(), expected)


@pytest.mark.parametrize("name", ["command", "tuned"])
def test_a_folder_that_the_last_release_wrote(name):
    expected = np.load(DATA / "e937768/results.npz")[name]
    assert_near(logits(from_pretrained(DATA / "e937768" / name)), expected, BFLOAT16_STEPS / 3)


def test_parts_whose_rows_are_in_different_orders_are_refused(folders, tmp_path):
    rng = np.random.default_rng(0)
    publish(folders["ernie4_5"], tmp_path, "gptq", rng.permutation)
    with pytest.raises(ValueError, match=r"up_gate_proj.weight from .* in different orders"):
        from_pretrained(tmp_path / "gptq")


def test_what_does_not_fit_is_named_and_spoils_no_later_load(folders, tmp_path):
    folder = write("ernie4_5", tmp_path / "model")
    tensors, key = (
        load_file(folder / "model.safetensors"),
        "model.layers.1.self_attn.{}_proj.weight",
    )
    o, k = key.format("o"), key.format("k")
    for changed, message in [
        ({n: t for n, t in tensors.items() if n != k}, "does not fit .*layers.1.self_attn.k_proj"),
        ({n: t for n, t in tensors.items() if n != o}, f"lacks the tensor {o}"),
        (tensors | {o: tensors[o][:64]}, r"the shape \[128, 64\]; the model needs \[128, 128\]"),
        (tensors | {o: tensors[o] * np.nan}, f"{o} from .* holds NaN"),
        (tensors | {o: tensors[o].astype("int8")}, f"has the int8 tensor {o}"),
        (tensors | {"x.quant_weight": tensors[o]}, "no description of them"),
    ]:
        save_file(changed, folder / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            from_pretrained(folder, *INT4)
    save_file(tensors | {"model.extra.weight": tensors[o]}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"has the tensor model\.extra\.weight.* ignore="):
        from_pretrained(folder)
    assert_same_state(from_pretrained(folder, ignore="extra.*"), theirs(folders["ernie4_5"]))
    for error, message, arguments, options in [
        (TypeError, "the option 'hiden_size'", [folder], {"hiden_size": 3}),
        (ValueError, "dtype is 'int8'", [folder], {"dtype": "int8"}),
        (ValueError, "algo is 'int4'", [folder, "int4"], {}),
        (ValueError, "algo is None", [folder, None, 64], {}),
        (FileNotFoundError, "has no config.json", [tmp_path / "absent"], {}),
    ]:
        with pytest.raises(error, match=message):
            from_pretrained(*arguments, **options)


def sources(folder):
    for name in ("llama", "ernie4_5"):
        yield folder / name, ()
        yield folder / name, INT4
    yield folder / "packed", ()


def test_two_ranks_give_the_logits_of_one(folders, tmp_path):
    for name in ("llama", "ernie4_5"):
        shutil.copytree(folders[name], tmp_path / name)
    options = ["--folder", "--algo", INT4[0], "--group-size", INT4[1]]
    assert command(tmp_path / "ernie4_5", tmp_path / "packed", *options) == 0
    gloo.run_in_two_processes(__file__, tmp_path)
    for rank in range(2):
        found = np.load(tmp_path / f"{rank}.npz").values()
        for result, (folder, algo) in zip(found, sources(tmp_path), strict=True):
            is_float = not algo and folder.name != "packed"
            assert_near(
                result, logits(from_pretrained(folder, *algo)), 1e-5 if is_float else BFLOAT16_STEPS
            )


def _one_rank():
    from pathlib import Path

    rank, results = gloo.start_tensor_parallelism(), []
    options = {"tensor_model_parallel_size": 2, "tensor_parallel_rank": rank}
    for folder, algo in sources(Path()):
        model = from_pretrained(folder, *algo, tensor_parallel_output=False, **options)
        assert model.model.layers[0].mlp.down_proj.weight.shape == [128, 128]
        with paddle.no_grad():
            results.append(logits(model).numpy())
    with pytest.raises(ValueError, match="model is split across ranks"):
        model.save_pretrained("saved")
    np.savez(f"{rank}.npz", *results)
    paddle.distributed.barrier()


if __name__ == "__main__":
    _one_rank()
