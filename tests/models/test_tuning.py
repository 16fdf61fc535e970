"""What fine-tuning has learned is neither lost nor ignored."""

import copy

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from support import to_static
from support.models import Tunable, adapt, assert_near, quantize, randomized

from paddle_ext import adapters_off, add_lora, load_lora, merge_lora, nn, save_lora, save_quantized
from paddle_ext.nn.quantized import QuantizedLinear


@pytest.fixture
def x():
    paddle.set_device("cpu")
    paddle.seed(0)
    return paddle.randn([5, 64])


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("algo", [None, "weight_only_int4"])
def test_with_adapters_off_the_model_is_as_before(x, algo, is_traced):
    model = Tunable()
    if algo:
        quantize(model, algo, exclude="head")
    before = model(x).numpy()
    adapt(model, exclude="head", also_train=["head", "norm"])
    for parameter in (model.head.weight, model.norm.bias):
        parameter.set_value(parameter + 1)
    call = to_static(model, full_graph=True) if is_traced else model
    tuned = call(x).numpy()
    assert np.abs(tuned - before).max() > 1
    with adapters_off(model), adapters_off(model):
        assert_near(call(x), before)
    with pytest.raises(KeyError), adapters_off(model):
        raise KeyError
    np.testing.assert_array_equal(call(x), tuned)


def test_with_adapters_off_nothing_is_trained_saved_or_merged(x, tmp_path):
    adapt(model := Tunable(), exclude="head", also_train="head")
    x.stop_gradient = False
    with adapters_off(model):
        out = model(x)
        for tool, *arguments in [(save_lora, tmp_path / "a"), (save_quantized, tmp_path / "b")]:
            with pytest.raises(ValueError, match="adapters_off"):
                tool(model, *arguments)
        with pytest.raises(ValueError, match="adapters_off"):
            merge_lora(model)
        out.sum().backward()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert x.grad.numpy().any() and not list(tmp_path.iterdir())
    assert model.head.weight.trainable and not model.head.weight.stop_gradient


def test_adapters_off_undoes_a_loaded_adapter_and_needs_the_old_values(x, tmp_path):
    adapt(model := Tunable(), exclude="head", also_train="head")
    model.head.weight.set_value(2 * model.head.weight)
    save_lora(model, tmp_path / "saved")
    load_lora(fresh := Tunable(), tmp_path / "saved")
    with adapters_off(fresh):
        assert_near(fresh(x), Tunable()(x))
    fresh.norm.weight.trainable = True
    with pytest.raises(ValueError, match=r"norm\.weight is trained"), adapters_off(fresh):
        pass


class Recomputed(paddle.nn.Layer):
    """The embedding's output does not reach the block, and the block's input is frozen."""

    def __init__(self):
        super().__init__()
        self.table, self.block = paddle.nn.Embedding(9, 64), Tunable()
        self.shift = self.create_parameter([64])
        randomized(self)

    def forward(self, x, call):
        return call(self.block, x + self.shift) + self.table(paddle.arange(5))


def test_an_adapter_inside_recompute_gets_its_gradient(x):
    gradients = []
    for call in (lambda block, x: block(x), recompute):
        paddle.seed(0)
        adapt(model := Recomputed())
        model(x, call).square().sum().backward()
        gradients.append([p.grad.numpy() for p in model.parameters() if p.trainable])
    assert len(gradients[0]) == 6
    for plain, recomputed in zip(*gradients, strict=True):
        np.testing.assert_array_equal(recomputed, plain)


@pytest.mark.parametrize(
    ("algo", "group_size", "zero_point"),
    [("int8", -1, False), ("int4", 64, False), ("int4", 128, True), ("int2.5", -1, False)],
)
def test_merging_can_quantize_again(x, algo, group_size, zero_point):
    model, algo = Tunable(), f"weight_only_{algo}"
    cls = nn.WintxLinear if "2" in algo else nn.WeightOnlyLinear
    for name in ("up", "down"):
        layer = cls.from_linear(getattr(model, name), algo, group_size, zero_point=zero_point)
        setattr(model, name, layer)
    adapt(model)
    merge_lora(twin := copy.deepcopy(model))
    report = merge_lora(model, requantize=True)
    assert report.replaced == {"up": algo, "down": algo, "head": "paddle_ext.nn.Linear"}
    for name in ("up", "down"):
        layer = cls.from_linear(getattr(twin, name), algo, group_size, zero_point=zero_point)
        setattr(twin, name, layer)
    assert isinstance(model.up, QuantizedLinear) and model.up.bias.trainable
    assert model.state_dict().keys() == twin.state_dict().keys()
    np.testing.assert_array_equal(model(x), twin(x))


def test_an_adapter_with_nan_stops_requantizing_before_any_change(x):
    quantize(model := Tunable())
    adapt(model)
    model.head.lora_b.set_value(paddle.full([8, 64], np.nan))
    with pytest.raises(ValueError, match="adapter of head holds NaN"):
        merge_lora(model, requantize=True)
    assert isinstance(model.up, nn.LoRALinear)


def normal(shape):
    """The same on every Paddle."""
    return paddle.to_tensor(np.random.default_rng(shape).normal(size=shape), "float32")


def slightly_tuned(size):
    """The update of each weight is about `size`, and int4's levels are 0.07 apart."""
    quantize(model := Tunable(), "weight_only_int4", 64)
    add_lora(model, 1)
    for layer in (model.up, model.down, model.head):
        layer.lora_a.set_value(normal(layer.lora_a.shape))
        layer.lora_b.set_value(normal(layer.lora_b.shape) * size / layer.scaling)
    return model


def test_a_merge_that_would_erase_the_update_changes_nothing(x):
    before = (model := slightly_tuned(0.003))(x).numpy()
    with pytest.raises(ValueError, match=r"would keep \d+% of the update.* give calibration="):
        merge_lora(model, requantize=True)
    np.testing.assert_array_equal(model(x), before)
    assert isinstance(model.up, nn.LoRALinear)


def test_calibration_keeps_such_an_update(x):
    """The inputs have few directions, as a real model's do."""
    basis = normal([4, 64]) / 3
    batches, x = (normal([900, 4]) @ basis).split(3), normal([200, 4]) @ basis
    tuned = (model := slightly_tuned(0.008).up)(x)
    with pytest.raises(ValueError, match="would keep"):
        merge_lora(model, requantize=True)
    with adapters_off(model):
        gain = (model(x) - tuned).square().sum()
    merge_lora(model, requantize=True, calibration=batches)
    assert isinstance(model, nn.WeightOnlyLinear)
    assert (model(x) - tuned).square().sum() < 0.1 * gain


def test_calibration_that_cannot_keep_it_raises_too(x):
    model = slightly_tuned(0.0003)
    with pytest.raises(ValueError, match="rounding with calibration would keep"):
        merge_lora(model, requantize=True, calibration=[normal([900, 64])])
    assert isinstance(model.up, nn.LoRALinear)


def test_a_merge_into_16_bit_weights_is_checked_too(x):
    add_lora(model := Tunable().to(dtype="bfloat16"))
    for layer in (model.up, model.down, model.head):
        layer.lora_b.set_value(paddle.full(layer.lora_b.shape, 1e-6).astype(layer.lora_b.dtype))
    with pytest.raises(ValueError, match="cast the model to float32 first"):
        merge_lora(model)
    assert isinstance(model.up, nn.LoRALinear)


def test_adapters_that_are_still_zero_leave_the_codes_as_they_were(x):
    before = (model := slightly_tuned(0))(x).numpy()
    merge_lora(model, requantize=True)
    np.testing.assert_array_equal(model(x), before)
