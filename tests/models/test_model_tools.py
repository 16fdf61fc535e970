"""A model tool never changes what a model means, or fails to change it, without saying so."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.nn import Embedding, Layer, LayerList, LayerNorm, Linear
from support import MODES, to_static
from support.models import BFLOAT16_STEPS, Gemma, TheirRms, adapt, assert_near, quantize, randomized

import paddle_ext
from paddle_ext import add_lora, merge_lora, nn, patch, unpatch

pytestmark = pytest.mark.filterwarnings("error:(patch|quantize|add_lora|merge_lora)")


class Steps(Layer):
    """Reaches its layers by references of its own."""

    def __init__(self):
        super().__init__()
        self.steps = [self.add_sublayer(name, Linear(64, 64)) for name in ("first", "lm_head")]
        randomized(self)

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x


@pytest.fixture
def x():
    paddle.set_device("cpu")
    paddle.seed(0)
    return paddle.randn([3, 64])


def by_name(model, x):
    return model.lm_head(model.first(x))


def test_a_reference_follows_each_change(x, tmp_path):
    model, fresh = Steps(), Steps()
    in_float = model(x)
    quantize(model, "weight_only_int4")
    assert type(model.steps[0]) is nn.WeightOnlyLinear and model.steps[0] is model.first
    assert not np.allclose(model(x), in_float, rtol=1e-2)
    paddle_ext.save_quantized(model, tmp_path / "model")
    paddle_ext.load_quantized(randomized(fresh, seed=5), tmp_path / "model")
    np.testing.assert_array_equal(fresh(x), model(x))

    adapt(model)
    model(x).square().mean().backward()
    assert all(np.any(step.lora_a.grad.numpy()) for step in model.steps)
    assert "first.base.quant_weight" in model.state_dict()
    adapted = model(x)
    merge_lora(model)
    assert type(model.steps[0]) is nn.Linear and list(model.state_dict()) == list(
        Steps().state_dict()
    )
    assert_near(model(x), adapted, BFLOAT16_STEPS)


def test_the_constructors_leave_their_argument_alone(x):
    linear = Linear(64, 16)
    before = dict(linear.state_dict()), linear(x)
    assert nn.LoRALinear(linear).base is linear
    nn.WeightOnlyLinear.from_linear(linear)
    assert type(linear) is Linear and list(linear.state_dict()) == list(before[0])
    np.testing.assert_array_equal(linear(x), before[1])


def test_the_model_itself_may_be_the_layer(x, tmp_path):
    layer, fresh = Linear(64, 5), Linear(64, 5)
    assert quantize(layer).replaced == {"": "weight_only_int8"}
    paddle_ext.save_quantized(layer, tmp_path / "layer")
    paddle_ext.load_quantized(fresh, tmp_path / "layer")
    np.testing.assert_array_equal(fresh(x), layer(x))


class Decorated(Steps):
    @paddle.jit.to_static(full_graph=True)
    def forward(self, x):
        return self.lm_head(self.first(x))


CALLED = {}  # Paddle 2.6 cannot translate a closure.


def calling(model):
    def function(x):
        return CALLED["model"](x)

    CALLED["model"] = model
    return function


def traced_ways():
    for mode in MODES[2:]:
        options = {"full_graph": mode == "to_static"}
        yield mode, lambda o=options: (model := Steps(), to_static(model, **o))
        yield (
            f"{mode}, function",
            lambda o=options: (model := Steps(), to_static(calling(model), **o)),
        )
        yield (
            f"{mode}, parent",
            lambda o=options: (
                model := Steps(),
                to_static(paddle.nn.Sequential(model), **o),
            ),
        )
    yield "decorated", lambda: (model := Decorated(), model)
    yield "one layer", lambda: (model := Steps(), (to_static(model.first), model)[1])


@pytest.mark.parametrize("make", [pytest.param(make, id=name) for name, make in traced_ways()])
def test_a_model_that_to_static_has_run_follows_each_change(x, make, tmp_path):
    (model, run), twin = make(), Steps()
    adapt(other := Steps(), alpha=30)
    quantize(other, "weight_only_int4")
    paddle_ext.save_lora(other, tmp_path / "lora")
    tools = [patch, unpatch, lambda m: quantize(m, "weight_only_int4"), adapt]
    for tool in [*tools, lambda m: paddle_ext.load_lora(m, tmp_path / "lora"), merge_lora]:
        run(x)
        for each in (model, twin):
            paddle.seed(0)
            report = tool(each)
            assert report is None or set(report.replaced) == {"first", "lm_head"}
        assert_near(run(x), twin(x))


def test_a_model_that_has_been_exported_can_be_changed(x, tmp_path):
    model = Steps()
    for tool in (patch, quantize, adapt, merge_lora):
        for _ in range(2):
            paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([-1, 64])])
        assert len(tool(model).replaced) == 2


def test_a_forward_that_the_user_has_set_is_respected(x):
    model = Steps()
    model.first.forward = lambda x: 2 * x
    to_static(model)(x)
    assert "own forward" in quantize(model).skipped["first"]


class Recomputed(Layer):
    def __init__(self, start):
        super().__init__()
        self.start, self.blocks = start, LayerList([Linear(64, 64), Linear(64, 64)])
        self.recomputes = True

    def forward(self, x, mask=None):
        x = x if self.start is None else self.start(x)
        if self.start is not None:
            x[0] = 0  # In place, as a model that merges image features into its text does.
        for block in self.blocks:
            x = recompute(block, x, preserve_rng_state=False) if self.recomputes else block(x)
        return x


class Lookup(Layer):
    def __init__(self):
        super().__init__()
        self.table = self.create_parameter([9, 64])

    def forward(self, ids):
        return paddle.gather(self.table, ids)


@pytest.mark.parametrize(
    "start", [lambda: Embedding(9, 64), Lookup, lambda: Linear(64, 64), lambda: None]
)
def test_adapters_inside_recompute_get_their_gradients(x, start):
    model = randomized(Recomputed(start()))
    inputs = paddle.to_tensor([3, 1, 4]) if isinstance(model.start, Embedding | Lookup) else x
    before = [p.trainable for p in model.parameters()]
    adapt(model, include="blocks.*")

    def gradients(model, recomputes):
        model.recomputes = recomputes
        model.clear_gradients()
        model(inputs).square().sum().backward()
        return [p.grad.numpy() for p in model.parameters() if p.trainable]

    expected = gradients(copy.deepcopy(model), False)
    assert len(expected) == 4 and all(map(np.any, expected)) and inputs.stop_gradient
    for result, exact in zip(gradients(model, True), expected, strict=True):
        assert_near(result, exact)
    for mode in MODES[2:]:
        model.recomputes = False
        assert_near(
            to_static(copy.deepcopy(model), full_graph=mode != "sot")(inputs), model(inputs)
        )
    merge_lora(model)
    assert [p.trainable for p in model.parameters()] == before
    for layer in model.sublayers(include_self=True):
        assert not layer._forward_pre_hooks and not layer._forward_post_hooks


@pytest.mark.parametrize("pattern", ["lm_head", "lm_head.base"])
def test_a_pattern_finds_a_layer_under_its_adapter(x, pattern):
    model, other = Steps(), Steps()
    add_lora(model)
    assert list(quantize(model, exclude=pattern).replaced) == ["first.base"]
    add_lora(other)
    assert list(quantize(other, include=pattern).replaced) == ["lm_head.base"]


def test_a_pattern_finds_a_layer_by_any_of_its_names(x):
    model = Steps()
    model.alias = model.first
    assert list(quantize(model, exclude="alias").replaced) == ["lm_head"]


@pytest.mark.parametrize("tool", [paddle_ext.quantize, add_lora])
def test_a_pattern_that_matches_nothing_is_named(x, tool):
    with pytest.warns(
        UserWarning, match="'lmhead' matches no .* nearest name is 'lm_head'"
    ) as caught:
        assert len(tool(Steps(), exclude="lmhead").replaced) == 2
    assert caught[0].filename == __file__


def test_a_second_call_with_other_settings_says_that_it_did_nothing(x):
    model = Steps()
    quantize(model, include="first")
    with pytest.warns(
        UserWarning, match="do not become weight_only_int4; first stays weight_only_int8"
    ):
        assert list(quantize(model, "weight_only_int4").replaced) == ["lm_head"]
    assert "already" in quantize(model, include="first").skipped["first"]
    add_lora(model, 4)
    model.first.bias.trainable = True
    assert "already" in add_lora(model, 4).skipped["first"] and model.first.bias.trainable
    for options in ({"rank": 8}, {"rank": 4, "alpha": 8}):
        with pytest.warns(UserWarning, match="first keeps rank 4 and alpha 4"):
            add_lora(model, **options)


def test_the_order_of_the_tools_does_not_matter(x):
    results = []
    for tools in [
        (patch, quantize, adapt),
        (adapt, quantize, patch),
        (patch, adapt, quantize, unpatch),
    ]:
        model = Steps()
        for tool in tools:
            paddle.seed(0)
            tool(model)
        results.append((model(x).numpy(), list(model.state_dict())))
    for out, keys in results[1:]:
        np.testing.assert_array_equal(out, results[0][0])
        assert keys == results[0][1]


class EpsilonOutside(TheirRms):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight


class Shifted(TheirRms):
    def __init__(self, size):
        super().__init__(size)
        self.shift = self.create_parameter([size], is_bias=True)

    def forward(self, x):
        return super().forward(x) + self.shift


class Dropping(TheirRms):
    def forward(self, x):
        return paddle.nn.functional.dropout(super().forward(x), 0.5, training=self.training)


class Paired(TheirRms):
    def forward(self, x):
        return super().forward(x), x


class Transposed(Layer):
    def __init__(self, size):
        super().__init__()
        self.weight = self.create_parameter([size, size])

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *(
            (cls, nn.RMSNorm)
            for cls in (Gemma, EpsilonOutside, Shifted, Dropping, Paired, LayerNorm)
        ),
        (TheirRms, nn.LayerNorm),
        (Transposed, nn.Linear),
    ],
)
def test_a_mapped_class_that_computes_something_else_is_left_alone(x, theirs, ours):
    model = paddle.nn.Sequential(theirs(64), Linear(64, 2))
    model[0].weight.set_value(paddle.zeros_like(model[0].weight))
    model.eval()
    paddle.seed(1)
    with pytest.warns(UserWarning, match=f"{theirs.__name__} computes something else"):
        report = patch(model, {theirs: ours})
    assert list(report.skipped) == ["0"] and type(model[0]) is theirs
    assert not np.any(model[0].weight.numpy()) and not model[0].training
    after = paddle.randn([4])
    paddle.seed(1)
    np.testing.assert_array_equal(after, paddle.randn([4]))


class Llama(TheirRms):
    """Takes a second input, and returns its weight's dtype."""

    def forward(self, hidden_states, gain=None):
        x = hidden_states.astype("float32")
        x = (
            x
            * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
            * self.weight.astype("float32")
        )
        return (x if gain is None else x * gain).astype(self.weight.dtype)


def test_a_mapped_class_keeps_the_calls_that_only_it_knows(x):
    norm = randomized(Llama(64))
    twin = copy.deepcopy(norm)
    patch(norm, {Llama: nn.RMSNorm})
    calls = [
        lambda n: n(hidden_states=x),
        lambda n: n(x, x),
        lambda n: n(x[0]),
        lambda n: n(x.astype("float16")),
    ]
    for call in calls:
        assert call(norm).dtype == paddle.float32
        assert_near(call(norm), call(twin))
    for layer in (norm, twin):
        layer.to(dtype="bfloat16")
    np.testing.assert_array_equal(norm(x), twin(x))


def test_a_mapped_class_prints(x):
    class Dense(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = self.create_parameter([64, 8]), None

        def forward(self, x):
            return x @ self.weight

    model = paddle.nn.Sequential(randomized(TheirRms(64)), Dense())
    assert len(patch(model, {Dense: nn.Linear, TheirRms: nn.RMSNorm}).replaced) == 2
    assert "Dense" in str(model) and "TheirRms" in str(model)


def test_a_mapped_norm_takes_our_residual_and_is_traced(x):
    model = paddle.nn.Sequential(randomized(TheirRms(64)))
    expected = model(2 * x)
    patch(model, {TheirRms: nn.RMSNorm})
    assert_near(model[0](x, residual=x)[0], expected)
    for mode in MODES[2:]:
        assert_near(to_static(copy.deepcopy(model), full_graph=mode != "sot")(2 * x), expected)


def test_what_is_passed_over_is_reported_by_class(x):
    others = [
        Embedding(9, 8),
        paddle.nn.Conv1D(3, 3, 3),
        paddle.nn.BatchNorm1D(3),
        paddle.nn.PReLU(),
    ]
    model = paddle.nn.Sequential(*(TheirRms(8) for _ in range(61)), Transposed(8), *others)
    with pytest.warns(UserWarning, match="patch replaced nothing"):
        report = patch(model)
    assert len(report.skipped) == 62 and len(str(report).splitlines()) == 3
    assert "61 layers, from 0 to 60: skipped, TheirRms looks like a norm" in str(report)
    assert "61: skipped, Transposed looks like a linear layer" in str(report)
    with pytest.warns(UserWarning, match="quantize replaced nothing"):
        assert list(quantize(model).skipped) == ["61"]
    with pytest.warns(UserWarning, match="mapping names Gemma, and the model has no such layer"):
        patch(model, {Gemma: nn.RMSNorm, TheirRms: nn.RMSNorm})


class Counted(Linear):
    def __init__(self):
        super().__init__(64, 7, weight_attr=paddle.ParamAttr(learning_rate=0.5))
        self.register_buffer("calls", paddle.zeros([1]))
        self.label = "head"

    def twice(self, x):
        return 2 * self(x)


class Parent(Layer):
    def __init__(self):
        super().__init__()
        self.out = Counted()

    def forward(self, x):
        x = x.astype(self.out.weight.dtype)
        return (
            self.out(input=x) - paddle.nn.functional.linear(x, self.out.weight, self.out.bias) / 2
        )


def test_what_worked_before_a_tool_works_afterwards(x):
    model, seen = randomized(Parent()), []
    model.eval()
    model.out.register_forward_post_hook(lambda layer, *_: seen.append(layer))
    for tool in (patch, quantize, adapt, merge_lora):
        tool(model)
        layer = model.out
        assert isinstance(layer, Counted) and layer.label == "head" and not layer.training
        assert layer.calls.shape == [1] and any(key.endswith("calls") for key in model.state_dict())
        assert (layer.weight.shape, layer.weight.dtype) == ([64, 7], paddle.float32)
        seen.clear()
        assert_near(layer.twice(x), 4 * model(x), 4 * BFLOAT16_STEPS)
        assert seen == [layer] * 2
        for mode in MODES[2:]:
            assert_near(to_static(copy.deepcopy(model), full_graph=mode != "sot")(x), model(x))
    assert model.out.weight.optimize_attr["learning_rate"] == 0.5 and model.out.weight.trainable


def test_a_changed_class_can_be_pickled(x):
    model = paddle.nn.Sequential(TheirRms(64))
    patch(model, {TheirRms: nn.RMSNorm})
    maker, arguments, _ = model[0].__reduce_ex__(4)
    assert type(pickle.loads(pickle.dumps(maker))(*pickle.loads(pickle.dumps(arguments)))) is type(
        model[0]
    )


def test_the_computed_weight_is_read_only_and_passes_gradients_to_the_adapters(x):
    layer = Linear(64, 7)
    for tool in (quantize, adapt):
        tool(layer)
        before, zeros = layer(x), paddle.zeros([64, 7])
        changes = [
            lambda zeros=zeros: setattr(layer, "weight", zeros),
            lambda zeros=zeros: layer.weight.set_value(zeros),
            lambda: layer.weight.__setitem__(0, 0.0),
            lambda: layer.weight.zero_(),
        ]
        for change in changes:
            with pytest.raises(AttributeError, match="weight is computed on demand"):
                change()
        np.testing.assert_array_equal(layer(x), before)
    (x @ layer.weight).sum().backward()
    assert np.any(layer.lora_a.grad.numpy())


def test_merge_leaves_what_it_cannot_fold(x):
    class Doubled(Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = paddle.nn.Sequential(nn.LoRALinear(Doubled(64, 4)))
    with pytest.warns(UserWarning, match="Doubled has its own forward"):
        assert not merge_lora(model).replaced
