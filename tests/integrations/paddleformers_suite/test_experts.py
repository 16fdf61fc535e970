"""Mixtures of experts, whose quantized experts are grouped: ERNIE's lists, and float stacks."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from support import release_data, skip_without
from support.models import adapt, assert_near, quantize
from support.published_folders import publish
from support.tiny_models import (
    IDS,
    VOCABULARY,
    Texts,
    assert_same_state,
    gradients,
    logits,
    theirs,
    train,
    write,
)

import paddle_ext
from paddle_ext import add_lora, load_lora, nn, save_lora, separate_experts
from paddle_ext.paddleformers import from_pretrained, routing, save_pretrained

pytestmark = pytest.mark.xdist_group("experts")
INT4, INT8, NAME = "weight_only_int4", "weight_only_int8", "model.layers.1.mlp.experts"
ROUNDING = 0.03  # Our layers multiply in bf16, and the references in float32.
BATCHES = np.random.default_rng(4).integers(3, VOCABULARY, (4, 2, 48))


def experts_of(model):
    return dict(model.named_sublayers())[NAME]


def is_grouped(model):
    return isinstance(layer := experts_of(model), nn.GroupedExperts) and not list(layer.children())


@pytest.fixture
def source(folders):
    return folders["ernie4_5_moe"]


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory):
    """A tuned model from a GPTQ folder, and PEFT's results on the same weights in float."""
    skip_without("paddleformers", "peft")
    paddle.set_device("cpu")
    root = tmp_path_factory.mktemp("experts")
    publish(write("ernie4_5_moe", root / "source"), root, "gptq")
    (root / "float").rename(root / "model")
    adapt(model := from_pretrained(root / "gptq"), 4, 1, include=["experts", "o_proj"])
    save_lora(model, root / "ours", format="peft")
    np.save(root / "ids.npy", IDS)
    np.save(root / "dy.npy", np.random.default_rng(2).normal(size=(*IDS.shape, VOCABULARY)))
    script = Path(__file__).with_name("with_peft_on_experts.py")
    subprocess.run([sys.executable, script, root], check=True)
    return model, root


def test_logits_and_gradients_are_those_of_transformers(exchanged):
    model, root = exchanged
    expected, found = np.load(root / "ours.npz"), gradients(model)
    assert is_grouped(model)
    assert_near(logits(model), expected["logits"], ROUNDING)

    def of(name, key):
        return expected[f"base_model.model.{name}.lora_{key}.default.weight"]

    first = "model.layers.0.self_attn.o_proj"  # Its gradient has passed the experts and the router.
    assert_near(found[f"{first}.lora_b"], of(first, "B").T, ROUNDING)
    assert_near(
        found[f"{NAME}.down_proj_lora_a"], of(NAME, "A").reshape(4, 4, -1).swapaxes(1, 2), ROUNDING
    )
    assert_near(found[f"{NAME}.down_proj_lora_b"], of(NAME, "B").reshape(-1, 4, 4).T, ROUNDING)
    # There, the gates and their partners each have a copy of A.
    both = of(f"{NAME}.base_layer", "A").reshape(4, 2, 4, -1).sum(1)
    assert_near(found[f"{NAME}.up_gate_proj_lora_a"], both.swapaxes(1, 2), ROUNDING)


def test_pefts_stacked_adapters_here(exchanged):
    _, root = exchanged
    expected = np.load(root / "theirs.npy")
    for folder, tolerance in [("gptq", ROUNDING), ("model", 1e-5)]:
        model = from_pretrained(root / folder)
        assert np.abs(logits(model).numpy() - expected).max() > 0.2 * np.abs(expected).max()
        load_lora(model, root / "theirs")
        assert is_grouped(model) == (folder == "gptq")
        assert_near(logits(model), expected, tolerance)


def test_our_peft_folder_comes_back(exchanged):
    model, root = exchanged
    load_lora(again := from_pretrained(root / "gptq"), root / "ours")
    assert_same_state(again, model)


@pytest.mark.parametrize("method", ["awq", "compressed-tensors"])
def test_published_folders(source, tmp_path, method):
    publish(source, tmp_path, method)
    model = from_pretrained(tmp_path / method)
    assert is_grouped(model)
    assert_near(logits(model), logits(from_pretrained(tmp_path / "float")), ROUNDING)


@pytest.mark.parametrize("options", [(INT8,), (INT4, 32), ("weight_only_int2",)])
def test_grouped_experts_compute_what_separate_ones_do(source, options):
    quantize(model := theirs(source), *options)
    assert is_grouped(model)
    assert_same_state(model, from_pretrained(source, *options))
    adapt(model, 4, 1)
    out, grads = logits(model), gradients(model)
    with separate_experts(model):
        assert_near(out, logits(model), ROUNDING)
        separate = gradients(model)
    for key in experts_of(model).adapters():
        layer, _, adapter = key.partition("_lora_")
        own = [separate[f"{NAME}.{e}.{layer}.lora_{adapter}"] for e in range(4)]
        assert_near(grads[f"{NAME}.{key}"], own, ROUNDING)
    paddle_ext.unpatch(model)
    assert_near(logits(copy.deepcopy(model)), out, ROUNDING)


def test_calibration(source):
    batches, exact = (
        list(map(paddle.to_tensor, BATCHES)),
        logits(from_pretrained(source), BATCHES[0]),
    )
    options = {"include": "experts", "zero_point": True}
    models = [from_pretrained(source, INT4, 32, calibration=b, **options) for b in (batches, None)]
    calibrated, rounded = (float((logits(each, BATCHES[0]) - exact).norm()) for each in models)
    assert is_grouped(models[0]) and calibrated < 0.9 * rounded


def test_files_have_a_layer_for_each_expert(source, tmp_path):
    adapt(model := from_pretrained(source, INT4, 64), 4)
    save_pretrained(model, tmp_path / "whole"), save_lora(model, tmp_path / "lora")
    assert f"{NAME}.3.down_proj.base.quant_weight" in load_file(
        tmp_path / "whole/paddle_ext.safetensors"
    )
    assert f"{NAME}.3.down_proj.lora_a" in load_file(tmp_path / "lora")
    assert_same_state(from_pretrained(tmp_path / "whole"), model)
    load_lora(again := from_pretrained(source, INT4, 64), tmp_path / "lora")
    assert_same_state(again, model)


def test_the_trainer_trains_with_recompute_and_resumes(source, tmp_path):
    def adapted():
        paddle.seed(0)
        settings = {"recompute_granularity": "full", "recompute_method": "uniform"}
        model = from_pretrained(source, INT4, 64, **settings, recompute_num_layers=1)
        add_lora(model, 4)
        return model

    batch = {key: paddle.to_tensor(ids[None]) for key, ids in Texts()[0].items()}
    before = float((model := adapted())(**batch, return_dict=True).loss)
    train(model, tmp_path / "first")
    assert is_grouped(model) and float(model(**batch, return_dict=True).loss) < 0.95 * before
    assert all(
        adapter.numpy().any((1, 2)).all() for adapter in experts_of(model).adapters().values()
    )
    train(resumed := adapted(), tmp_path / "second", str(tmp_path / "first/checkpoint-3"))
    assert_same_state(resumed, model)

    # An earlier release wrote the whole model and the optimizer's state, a layer for each expert.
    with (
        separate_experts(old := adapted()),
        mock.patch("paddle_ext.paddleformers.trainer._Adapters.serves", return_value=False),
    ):
        train(old, tmp_path / "old", **release_data.UNIFIED)
        expected = {name: tensor.numpy() for name, tensor in old.state_dict().items()}
    train(
        resumed := adapted(),
        tmp_path / "new",
        str(tmp_path / "old/checkpoint-3"),
        **release_data.UNIFIED,
    )
    for name, tensor in resumed.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy(), expected[name], name)


def test_lora_model_gets_a_layer_for_each_expert(source):
    from paddleformers.peft import LoRAConfig, LoRAModel

    before = logits(model := from_pretrained(source, INT4, 64))
    wrapped = LoRAModel(model, LoRAConfig(target_modules=[".*down_proj"], r=4))
    assert f"{NAME}.3.down_proj.lora_A" in model.state_dict()
    assert_near(logits(wrapped), before, ROUNDING)


def test_experts_that_stay_separate_are_reported(source, tmp_path):
    model = from_pretrained(source)
    report = quantize(model, INT4, exclude="experts.2.*")
    assert report.skipped[NAME].endswith("as not all of them are quantized")
    with mock.patch("paddle_ext.models.layers.parallel.is_split_across_ranks", return_value=True):
        report = quantize(model, INT4)
    assert report.skipped[NAME].endswith("as the model is split across ranks")
    assert not is_grouped(model)
    publish(source, tmp_path, "gptq", lambda k: np.random.default_rng(0).permutation(k))
    with pytest.warns(UserWarning, match="stay separate layers, as they have act-order"):
        model = from_pretrained(tmp_path / "gptq")
    assert_near(logits(model), logits(from_pretrained(tmp_path / "float")), ROUNDING)


def test_a_router_that_trains_on_a_gpu_keeps_its_auxiliary_losses(source):
    settings = {"router_aux_loss_coef": 0.0, "moe_orthogonal_loss_lambda": 0.0}
    model = from_pretrained(source, INT4, **settings, router_z_loss_coef=0.5)
    block, x = model.model.layers[1].mlp, paddle.randn([1, 9, 128])
    with mock.patch.object(routing, "_is_on_cpu", return_value=False):
        _, _, loss, scores = block(x)
        assert_near(loss, 0.5 * scores.logsumexp(1).square().mean(keepdim=True))
        assert int(block.moe_statics.expert_usage.sum()) == 9 * 2
        add_lora(model)
        assert block(x)[2] is None


def test_a_grouped_model_exports(source, tmp_path):
    adapt(model := from_pretrained(source, INT4, 64), 4)
    block, x = model.model.layers[1].mlp, paddle.randn([2, 5, 128])
    model.eval()

    class Out(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.block = block

        def forward(self, x):
            return self.block(x)[0]

    expected = block(x)[0]
    paddle.jit.save(Out(), str(tmp_path / "block"), [paddle.static.InputSpec([2, None, 128])])
    np.testing.assert_array_equal(paddle.jit.load(str(tmp_path / "block"))(x), expected)


class TestFloatStacks:
    """PaddleFormers' `MoeExperts`, in a Qwen3-MoE. Without `fd_fallback` it has a list."""

    @pytest.fixture
    def folder(self, source, tmp_path, monkeypatch):
        """The model's module imports PaddleFleet, which needs a GPU, for its other classes."""
        for name, members in [
            ("nn.moe_deepep.moe_factory", {"QuickAccessMoEFactory": None}),
            ("transformers.gpt_provider", {"GPTModelProvider": object}),
        ]:
            monkeypatch.setitem(sys.modules, f"paddleformers.{name}", SimpleNamespace(**members))
        tensors = load_file(source / "model.safetensors")
        tensors = {k: a for k, a in tensors.items() if "shared" not in k and "statics" not in k}
        for index in range(2):
            for name in "qk":
                tensors[f"model.layers.{index}.self_attn.{name}_norm.weight"] = np.ones(
                    32, "float32"
                )
        tensors = {k: a for k, a in tensors.items() if "layers.0.mlp" not in k}
        tensors |= {
            k.replace("layers.1", "layers.0"): a for k, a in tensors.items() if ".mlp." in k
        }
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
        config = json.loads((source / "config.json").read_text())
        config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
        config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_group": None}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    def load(self, folder, *args, fd_fallback=True, **options):
        from paddleformers.transformers.qwen3_moe.modeling import Qwen3MoeForCausalLMDeprecated

        return from_pretrained(
            folder,
            *args,
            model_class=Qwen3MoeForCausalLMDeprecated,
            fd_fallback=fd_fallback,
            **options,
        )

    def test_in_float_they_stay_stacks(self, folder):
        model = self.load(folder)
        stacks = experts_of(model).parameters()
        assert [each.shape for each in stacks] == [[4, 128, 128], [4, 64, 128]]
        assert_near(logits(model), logits(self.load(folder, fd_fallback=False)))
        quantize(model, include="o_proj"), add_lora(model, include="o_proj")
        assert list(map(id, experts_of(model).parameters())) == list(map(id, stacks))
        assert not any(each.trainable for each in stacks)

    @pytest.mark.parametrize("calibration", [None, list(map(np.array, BATCHES))])
    def test_quantized_they_are_grouped(self, folder, calibration):
        options = {
            "include": "experts",
            "calibration": calibration and list(map(paddle.to_tensor, calibration)),
        }
        quantize(model := self.load(folder, use_cache=False), INT8, 32, **options)
        assert is_grouped(model)
        assert_same_state(self.load(folder, INT8, 32, **options), model)
        assert_near(logits(model), logits(self.load(folder)), ROUNDING)
        adapt(model, 4, 1, include="experts")
        assert all(grad.any() for grad in gradients(model).values())
        save_pretrained(model, folder / "saved")
        assert_same_state(self.load(folder / "saved"), model)

    def test_adapters_on_float_stacks(self, folder):
        adapt(model := self.load(folder), 4, 1, include="experts")
        save_lora(model, folder / "adapter", format="peft")
        load_lora(again := self.load(folder), folder / "adapter")
        assert_near(logits(again), expected := logits(model))
        paddle_ext.merge_lora(model)
        assert experts_of(model).gate_up_proj.trainable
        assert_near(logits(model), expected)
