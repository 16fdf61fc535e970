"""The layers and the model tools, on the CPU, against Paddle's own layers."""

import copy
import gc
import os
import weakref

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from support import PADDLE_3, to_static
from support.models import BFLOAT16_STEPS, TheirRms, assert_near

import paddle_ext
from paddle_ext import nn
from paddle_ext.check import reference, samples


class Doubled(paddle.nn.Linear):
    def forward(self, x):
        return 2 * paddle.nn.functional.linear(x, self.weight, self.bias)


class Model(paddle.nn.Layer):
    def __init__(self, seed=0):
        super().__init__()
        self.norm, self.rms = paddle.nn.LayerNorm(40), TheirRms(40)
        self.mlp = paddle.nn.Sequential(
            paddle.nn.Linear(40, 128), paddle.nn.Tanh(), paddle.nn.Linear(128, 40, bias_attr=False)
        )
        self.odd, self.head = Doubled(40, 40), paddle.nn.Linear(40, 7)
        rng = np.random.default_rng(seed)
        for parameter in self.parameters():
            parameter.set_value(rng.normal(0.02, 0.2, parameter.shape).astype("float32"))

    def forward(self, x):
        return self.head(self.odd(self.rms(x + self.mlp(self.norm(x)))))


@pytest.fixture
def x():
    paddle.set_device("cpu")
    paddle.seed(0)
    return paddle.to_tensor(np.random.default_rng(1).normal(size=(3, 5, 40)).astype("float32"))


def train(model, x, steps=3, optimizer=None):
    optimizer = optimizer or paddle.optimizer.SGD(0.05, parameters=model.parameters())
    losses = []
    for _ in range(steps):
        loss = (model(x) - x[..., :7]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return losses


def test_a_patched_model_trains_as_before_with_its_old_optimizer(x):
    model, twin, calls = Model(), Model(), []
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    model.head.register_forward_post_hook(lambda *_: calls.append(1))
    state = dict(model.state_dict())
    report = paddle_ext.patch(model, {TheirRms: nn.RMSNorm})

    assert set(report.replaced) == {"norm", "rms", "mlp.0", "mlp.2", "head"}
    assert "odd: skipped, Doubled has its own forward" in str(report)
    assert isinstance(model.rms, TheirRms) and isinstance(model.rms, nn.RMSNorm)
    assert [(k, id(v)) for k, v in model.state_dict().items()] == [
        (k, id(v)) for k, v in state.items()
    ]
    assert_near(train(model, x, optimizer=optimizer), train(twin, x))
    assert len(calls) == 3
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours, theirs)


def test_unpatch_restores_every_class(x):
    model = Model()
    before = [(type(layer), set(vars(layer))) for layer in model.sublayers()]
    paddle_ext.patch(model, {TheirRms: nn.RMSNorm})
    assert not paddle_ext.patch(model).replaced
    paddle_ext.unpatch(model)
    assert [(type(layer), set(vars(layer))) for layer in model.sublayers()] == before


def test_patch_refuses_or_skips_what_it_cannot_serve(x):
    assert "epsilon is 0.1" in str(paddle_ext.patch(paddle.nn.LayerNorm(4, 0.1)))
    assert "no `weight`" in str(paddle_ext.patch(paddle.nn.Tanh(), {paddle.nn.Tanh: nn.RMSNorm}))
    with pytest.raises(ValueError, match="mapping takes"):
        paddle_ext.patch(Model(), {TheirRms: TheirRms})
    with pytest.raises(TypeError, match="model is a dict"):
        paddle_ext.patch({})


def test_our_layers_under_to_static_and_recompute(x):
    def grads(call):
        model = Model()
        paddle_ext.patch(model, {TheirRms: nn.RMSNorm})
        paddle_ext.quantize(model, include="mlp.*", progress=False)
        leaf = x.detach()
        leaf.stop_gradient = False
        call(model, leaf).square().sum().backward()
        return [leaf.grad, *(p.grad for p in model.parameters())]

    recompute = paddle.distributed.fleet.utils.recompute
    expected = grads(lambda model, x: model(x))
    for call in [
        lambda model, x: to_static(model)(x),
        lambda model, x: recompute(model, x, preserve_rng_state=False),
    ]:
        for result, eager in zip(grads(call), expected, strict=True):
            assert_near(result, eager)


@pytest.mark.parametrize(
    ("algo", "group_size", "levels"), [("weight_only_int8", -1, 127), ("weight_only_int4", 64, 7)]
)
@pytest.mark.parametrize(("k", "n"), [(32, 7), (96, 48), (128, 64), (7392, 20)])
def test_a_quantized_layer_of_any_size(x, k, n, algo, group_size, levels):
    linear = paddle.nn.Linear(k, n, bias_attr=paddle.nn.initializer.Normal())
    layer = nn.WeightOnlyLinear.from_linear(linear, algo, group_size)
    weight = layer.dequantized().numpy()
    assert_near(weight, linear.weight, 0.5 / levels + BFLOAT16_STEPS)

    inputs, dy = paddle.randn([2, 3, k]), paddle.randn([2, 3, n])
    inputs.stop_gradient = False
    out = layer(inputs)
    out.backward(dy)
    assert out.dtype == paddle.float32
    assert_near(out, reference.linear(inputs.numpy(), weight, linear.bias.numpy()), BFLOAT16_STEPS)
    x_grad, _, bias_grad = reference.linear_grad(inputs.numpy(), weight, dy.numpy())
    assert_near(inputs.grad, x_grad, BFLOAT16_STEPS)
    assert_near(linear.bias.grad, bias_grad, BFLOAT16_STEPS)
    with pytest.raises(ValueError, match=f"its last size must be {k}"):
        layer(paddle.randn([2, k - 1]))


def test_quantize_chooses_layers_and_lets_their_weights_go(x):
    model, calls = Model(), []
    model.tied = paddle.nn.Linear(40, 7)
    model.tied.weight = model.head.weight
    handle = model.mlp[0].register_forward_post_hook(lambda *_: calls.append(1))
    old = weakref.ref(model.mlp[0].weight)
    report = paddle_ext.quantize(model, exclude="2", progress=False)
    gc.collect()
    assert list(report.replaced) == ["mlp.0"] and old() is None
    assert "tied" in report.skipped["head"] and "patterns" in report.skipped["mlp.2"]
    model(x)
    handle.remove()
    model(x)
    assert calls == [1]
    with pytest.raises(ValueError, match="algo is 'int3'"):
        paddle_ext.quantize(model, "int3")


def test_a_quantized_model_saves_and_loads(x, tmp_path):
    model, path = Model(), tmp_path / "model.safetensors"
    model.again = model.head
    paddle_ext.quantize(model, "weight_only_int4", 64, progress=False)
    paddle_ext.save_quantized(model, path)
    fresh = Model(seed=5)
    fresh.again = fresh.head
    for _ in range(2):  # Into a float model, and then into a quantized one.
        paddle_ext.load_quantized(fresh, path)
        np.testing.assert_array_equal(fresh(x), model(x))
    assert fresh.again is fresh.head


def test_a_file_that_does_not_fit_changes_nothing(x, tmp_path):
    model, path = Model(), tmp_path / "model.safetensors"
    paddle_ext.quantize(model, progress=False)
    paddle_ext.save_quantized(model, path)
    other = Model(seed=5)
    other.head = paddle.nn.Linear(40, 9)
    before = other(x).numpy()

    def refused(pattern):
        with pytest.raises(ValueError, match=pattern):
            paddle_ext.load_quantized(other, path)
        np.testing.assert_array_equal(other(x), before)

    refused(r"head\.weight in .* has shape \[40, 7\]; the model needs \[40, 9\]")
    path.write_bytes(path.read_bytes()[:-10])
    refused("is cut off")
    save_file({"w": np.ones(1)}, path)
    refused("has format None")
    save_file({"w": np.ones(1)}, path, {"format": "paddle_ext.quantized", "format_version": "4"})
    refused("has format version 4")


def test_a_failed_save_keeps_the_old_file(x, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    paddle_ext.save_quantized(Model(seed=5), tmp_path / "model")
    old = (tmp_path / "model").read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        paddle_ext.save_quantized(Model(), tmp_path / "model")
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("model", old)]


def test_lora_trains_saves_and_merges(x, tmp_path):
    model = Model()
    paddle_ext.quantize(model, include="mlp.*", progress=False)
    paddle_ext.patch(model)  # An adapted layer runs our GEMM, whose last bits are not Paddle's.
    fresh, start = copy.deepcopy(model), model(x).numpy()
    paddle_ext.add_lora(model, rank=4, alpha=8)
    np.testing.assert_array_equal(model(x), start)
    assert {n.rpartition(".")[2] for n, p in model.named_parameters() if not p.stop_gradient} == {
        "lora_a",
        "lora_b",
    }
    losses = train(model, x, 20)
    assert losses[-1] < 0.9 * losses[0]

    paddle_ext.save_lora(model, tmp_path / "lora")
    paddle_ext.add_lora(fresh, rank=4)
    paddle_ext.load_lora(fresh, tmp_path / "lora")
    np.testing.assert_array_equal(fresh(x), model(x))
    paddle_ext.merge_lora(fresh)
    assert list(fresh.state_dict()) == list(Model().state_dict())
    assert_near(fresh(x), model(x), BFLOAT16_STEPS)
    with pytest.raises(ValueError, match="include is 'nothing'"):
        paddle_ext.add_lora(Model(), include="nothing")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_lora_in_each_dtype_merges_into_that_dtype(x, tmp_path, dtype):
    def make():
        return paddle.nn.Sequential(nn.Linear(40, 24, bias_attr=False), nn.Linear(24, 7)).to(
            dtype=dtype
        )

    saved, model, x = make(), make(), x.astype(dtype)
    paddle_ext.quantize(saved, progress=False)
    paddle_ext.save_quantized(saved, tmp_path / "model")
    paddle_ext.load_quantized(model, tmp_path / "model")
    paddle_ext.add_lora(model)
    model[0].lora_b.set_value(paddle.randn([8, 24]))
    expected, bias = model(x).astype("float32"), model[1].base.bias
    paddle_ext.merge_lora(model)
    assert [p.dtype for p in model.parameters()] == [x.dtype] * 3 and model[1].bias is bias
    assert_near(model(x).astype("float32"), expected, BFLOAT16_STEPS)


def test_casting_a_quantized_model_keeps_its_packed_tensors(x):
    model = paddle.nn.Sequential(nn.Linear(40, 7))
    paddle_ext.quantize(model, progress=False)
    weight, expected = model[0].dequantized(), model(x)
    model.to(dtype="float16")
    np.testing.assert_array_equal(model[0].dequantized(), weight)
    assert model[0].bias.dtype == paddle.float16
    assert_near(model(x.astype("float16")).astype("float32"), expected, BFLOAT16_STEPS)


def test_quantize_refuses_nan_and_skips_a_computed_weight(x):
    model = Model()
    paddle.nn.utils.weight_norm(model.head)
    assert "computed" in paddle_ext.quantize(model, include="head").skipped["head"]
    model.mlp[2].weight.set_value(np.full((128, 40), np.nan, "float32"))
    with pytest.raises(ValueError, match=r"mlp\.2\.weight: the weight holds NaN or Inf"):
        paddle_ext.quantize(model, progress=False)


def test_a_layer_tied_to_a_quantized_one_keeps_its_float_weight(x, tmp_path):
    model, fresh = Model(), Model(seed=5)
    model.tied, fresh.tied = paddle.nn.Linear(40, 7), paddle.nn.Linear(40, 7)
    fresh.tied.weight = fresh.head.weight
    paddle_ext.quantize(model, include="head", progress=False)
    paddle_ext.save_quantized(model, tmp_path / "model")
    paddle_ext.load_quantized(fresh, tmp_path / "model")
    np.testing.assert_array_equal(fresh(x), model(x))
    np.testing.assert_array_equal(fresh.tied(x), model.tied(x))


@pytest.mark.skipif(not PADDLE_3, reason="Paddle 2.6 cannot quantize without a GPU")
@pytest.mark.parametrize("algo", ["weight_only_int8", "weight_only_int4"])
def test_a_layer_takes_the_results_of_paddles_quantizer(x, algo):
    weight, x = paddle.randn([128, 64]).astype("float16"), paddle.randn([3, 128])
    theirs = paddle.nn.quant.weight_quantize(weight, algo, arch=80)
    ours = nn.WeightOnlyLinear.from_weight(weight, None, algo)
    np.testing.assert_array_equal(nn.WeightOnlyLinear(*theirs, None, algo)(x), ours(x))


def test_a_patched_model_can_be_copied(x):
    model = Model()
    paddle_ext.patch(model, {TheirRms: nn.RMSNorm})
    twin = copy.deepcopy(model)
    np.testing.assert_array_equal(twin(x), model(x))
    assert paddle_ext.unpatch(twin).replaced["rms"] == "TheirRms"


def test_a_norms_weight_must_have_the_normalized_shape(x):
    with pytest.raises(ValueError, match=r"weight has shape \[40, 5\]; it must be \[5, 40\]"):
        paddle_ext.functional.layer_norm(x, [5, 40], paddle.ones([40, 5]))


def test_rank_offset_from_page_views():
    table = nn.build_rank_offset(["a", "b", "a", "a"], [2, 1, 1, 4])
    assert table.tolist() == [
        [2, 1, 2, 2, 0, -1, -1],
        [1, 1, 1, -1, -1, -1, -1],
        [1, 1, 2, 2, 0, -1, -1],
        [-1] * 7,
    ]
    assert nn.build_rank_offset([7, 7], [1, 1], 1).tolist() == [[1, 1, 1]] * 2
    assert nn.build_rank_offset([], []).shape == (0, 7)
    with pytest.raises(ValueError, match="they must be 1-D and of one length"):
        nn.build_rank_offset([1, 2], [1])


def test_the_rank_attention_layer_gives_x_a_gradient(x):
    layer, table = (
        nn.RankAttention(40, 6),
        samples.page_views(np.random.default_rng(0), 15, 3, [2, 3]),
    )
    rows, dy = (
        paddle.to_tensor(x.numpy().reshape(15, 40), stop_gradient=False),
        paddle.randn([15, 6]),
    )
    layer(rows, paddle.to_tensor(table)).backward(dy)
    exact = reference.rank_attention_grad(rows.numpy(), table, layer.rank_param.numpy(), dy.numpy())
    assert_near(rows.grad, exact[0])
    assert_near(layer.rank_param.grad, exact[1])
