"""The tools on models that PaddleFormers has loaded, against its own layers."""

import contextlib
import copy

import numpy as np
import paddle
import pytest
from support.models import BFLOAT16_STEPS, adapt, assert_near, quantize
from support.tiny_models import CONFIGS, VOCABULARY, gradients, logits, theirs

from paddle_ext import merge_lora, nn, patch, quant, separate_experts, unpatch
from paddle_ext._runtime.arrays import to_array, to_tensor
from paddle_ext.check import reference

pytestmark = pytest.mark.filterwarnings("error:(patch|quantize|add_lora|merge_lora)")


@pytest.mark.parametrize("name", CONFIGS)
def test_patch_reaches_every_norm_and_linear_layer(folders, name):
    model, twin = theirs(folders[name]), theirs(folders[name])
    report = patch(model)
    wanted = {n for n, _ in model.named_sublayers() if n.endswith(("norm", "proj", "lm_head"))}
    blocks = ("MLP", "LLamaAttention", "SparseMoeBlock", "ForCausalLM")
    layers = model.named_sublayers(include_self=True)
    wanted |= {n for n, layer in layers if type(layer).__name__.endswith(blocks)}
    assert report.replaced.keys() == wanted
    assert all(key.endswith("mlp.gate") for key in report.skipped)
    assert_near(logits(model), logits(twin))
    found, expected = gradients(model), gradients(twin)
    assert found.keys() == expected.keys()
    for key in found:
        assert_near(found[key], expected[key])
    assert unpatch(model).replaced.keys() == wanted
    np.testing.assert_array_equal(logits(model), logits(twin))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "dtypes", [("bfloat16",) * 2, ("float32", "bfloat16"), ("float16", "float32")]
)
def test_the_norms_in_other_dtypes(folders, name, dtypes):
    patch(norm := theirs(folders[name]).model.norm)
    x = np.random.default_rng(0).normal(size=(3, 128)).astype(dtypes[0])
    weight = to_array(norm.to(dtype=dtypes[1]).weight).astype("float64") + (name != "llama")
    out = to_array(norm(to_tensor(x, "cpu")))
    assert out.dtype == dtypes[name == "llama"]
    exact = reference.layer_norm(x, weight, None, 1e-5, centered=False)[0]
    np.testing.assert_allclose(out.astype("float64"), exact, rtol=2.0**-8, atol=1e-7)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_quantized_and_adapted_model_against_its_weights_in_their_layers(folders, name, request):
    model, twin = theirs(folders[name]), theirs(folders[name])
    patch(model)
    (stack := contextlib.ExitStack()).enter_context(separate_experts(model))
    request.addfinalizer(stack.close)  # test_experts.py has them grouped.
    for report in (quantize(model, "weight_only_int4", 64), adapt(model, alpha=1)):
        assert report.replaced.keys() == {
            n for n, _ in model.named_sublayers() if n.endswith("proj")
        }
        assert "include does not name it" in report.skipped["lm_head"]
    adapted = {n: m for n, m in model.named_sublayers() if isinstance(m, nn.LoRALinear)}
    for key, layer in adapted.items():
        twin.state_dict()[f"{key}.weight"].set_value(layer.weight.numpy())
    assert_near(logits(model), logits(twin), BFLOAT16_STEPS)
    found, expected = gradients(model), gradients(twin)
    for key, layer in adapted.items():
        exact = layer.lora_a.numpy().T @ expected[f"{key}.weight"] * layer.scaling
        assert_near(found[f"{key}.lora_b"], exact, 2 * BFLOAT16_STEPS)
    merge_lora(model)
    assert_near(logits(model), logits(twin))


def test_the_head_when_it_is_named(folders):
    model = theirs(folders["llama"])
    head, x = model.lm_head, paddle.randn([2, 3, 128])
    before = head.weight.numpy()
    assert "lm_head" in quantize(model, include=["*", "lm_head"]).replaced
    assert_near(head.weight, before, 0.01)
    for tool in (adapt, merge_lora):
        tool(model, **({"include": "lm_head"} if tool is adapt else {}))
        assert_near(head(x), x.numpy() @ head.weight.numpy().T, BFLOAT16_STEPS)
        model.config.use_fused_head_and_loss_fn = True
        assert head(x)[1].shape == [VOCABULARY, 128]
        model.config.use_fused_head_and_loss_fn = False
    tied = theirs(folders["ernie4_5"])
    assert "tied" in quantize(tied, include=["*", "lm_head"]).skipped["lm_head"]


@pytest.mark.parametrize("algo", ["weight_only_int8", "weight_only_int4"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_their_qlora_runs_our_product_both_ways(algo, patch_first, monkeypatch):
    from paddleformers.peft.lora import LoRAConfig
    from paddleformers.peft.lora.lora_quantization_layers import QuantizationLoRALinear
    from paddleformers.quantization import quantization_linear
    from paddleformers.quantization.quantization_config import QuantizationConfig

    def theirs_ran(*_):
        raise NotImplementedError("their product ran")

    monkeypatch.setattr(quantization_linear.QuantizationLinearFunc, "apply", theirs_ran)
    rng, config = np.random.default_rng(0), QuantizationConfig(weight_quantize_algo=algo)
    w, x, dy, a, b = (rng.normal(size=s) for s in [(128, 48), (5, 128), (5, 48), (128, 8), (8, 48)])
    packed = quant.weight_quantize(to_tensor(w.astype("bfloat16"), "cpu"), algo)
    with paddle.LazyGuard():  # Paddle's CPU build cannot draw initial int8 values.
        layer = quantization_linear.QuantizationLinear(128, 48, config, algo, "float32", False)
    assert (
        "its scales are float32" in patch(paddle.nn.Sequential(layer, nn.RMSNorm(4))).skipped["0"]
    )
    layer.quant_weight, layer.weight_scale = map(paddle.nn.Parameter, packed, [False] * 2)
    other = copy.deepcopy(layer)
    if patch_first:
        assert patch(layer).replaced
    adapted = QuantizationLoRALinear(layer, LoRAConfig(r=8, lora_alpha=8))
    if not patch_first:
        assert patch(adapted).replaced
    adapted.set_state_dict({"lora_A": a.astype("float32") / 8, "lora_B": b.astype("float32")})
    inputs = to_tensor(x.astype("float32"), "cpu", trainable=True)
    out = adapted(inputs)
    out.backward(to_tensor(dy.astype("float32"), "cpu"))
    exact = to_array(quant.weight_dequantize(*packed, algo)).astype("float64") + a @ b / 8
    assert_near(out, x @ exact, BFLOAT16_STEPS / 3)
    assert_near(inputs.grad, dy @ exact.T, BFLOAT16_STEPS / 3)

    def rounded(array):  # The fused step multiplies in the base's dtype.
        return array.astype("float32").astype("bfloat16").astype("float64")

    assert_near(adapted.lora_B.grad, rounded(rounded(x) @ rounded(a / 8)).T @ rounded(dy))
    assert unpatch(adapted).replaced
    for each in (adapted, other):
        with pytest.raises(NotImplementedError, match="their product ran"):
            each(inputs)
