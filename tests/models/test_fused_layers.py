"""`nn.GatedMLP` and `nn.project` in a model, against the same layers called one by one."""

import copy
import functools
import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.distributed.fleet import utils
from support import HALVES, MODES, OpTest, also_on_gpu, forced_amp, to_static
from support.family_test import native_calls
from support.fused import fused_calls, modes, names

import paddle_ext
from paddle_ext import nn
from paddle_ext._runtime import norm_outputs
from paddle_ext.check.arrays import to_array
from paddle_ext.library import H100

WIDTH, INNER = 64, 128
recompute = functools.partial(utils.recompute, preserve_rng_state=False)  # 2.6 cannot on a CPU.


class TheirMlp(paddle.nn.Layer):
    def __init__(self, activation=F.silu, joined=False):
        super().__init__()
        for name in ["gate_up_proj"] if joined else ["gate_proj", "up_proj"]:
            setattr(self, name, paddle.nn.Linear(WIDTH, INNER * (1 + joined)))
        self.down_proj, self.activation = paddle.nn.Linear(INNER, WIDTH), activation

    def forward(self, x):
        if hasattr(self, "gate_up_proj"):
            gate, up = self.gate_up_proj(x).chunk(2, -1)
        else:
            gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(self.activation(gate) * up)


class Block(paddle.nn.Layer):
    def __init__(self, joined=False):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = paddle.nn.LayerList([paddle.nn.Linear(WIDTH, WIDTH) for _ in range(3)])
        theirs = TheirMlp(joined=joined)
        first = (theirs.gate_up_proj, None) if joined else (theirs.gate_proj, theirs.up_proj)
        self.mlp = nn.GatedMLP(*first, theirs.down_proj)

    def attend(self, x):
        q, k, v = nn.project(self.first(x), self.qkv)
        return x + q * k + v

    def forward(self, x):
        x = self.attend(x)
        return x + self.mlp(self.second(x))


def separately(model):
    """A copy whose linear layers have hooks, and so are called one by one."""
    twin = copy.deepcopy(model)
    for layer in twin.sublayers():
        if isinstance(layer, paddle.nn.Linear | nn.QuantizedLinear | nn.LoRALinear):
            layer.register_forward_pre_hook(lambda *_: None) if not is_base(twin, layer) else None
    return twin


def is_base(model, layer):
    return any(layer is each.base for each in model.sublayers() if isinstance(each, nn.LoRALinear))


class FusedTest(OpTest):
    def setUp(self):
        super().setUp()
        self.need_builtins()
        self.switch_tf32_off()
        self.x = self.normal((3, 11, WIDTH))

    def block(self, algo=None, rank=0, cls=Block, joined=False, **lora):
        paddle.seed(0)
        model = cls(joined=joined)
        if algo:
            paddle_ext.quantize(model, algo, progress=False)
        if rank:
            paddle_ext.add_lora(model, rank, **lora)
        for name, parameter in model.named_parameters():
            if name.endswith(("lora_b", "bias", "first.weight", "second.weight")):
                mean = name.endswith("weight")
                parameter.set_value(self.normal(parameter.shape, mean=mean, spread=0.1))
        return model

    def step(self, model, function=None):
        """The output, and the gradients of x and of the trained parameters."""
        x = self.tensor(self.x, True)
        for parameter in model.parameters():
            parameter.clear_gradient(False)
        out = (function or model)(x)
        out.backward(self.tensor(np.cos(self.x)).astype(out.dtype))
        trained = [p for p in model.parameters() if not p.stop_gradient]
        return [to_array(t).copy() for t in (out, x.grad, *(p.grad for p in trained))]

    def assert_near(self, results, others, share):
        for index, (result, other) in enumerate(zip(results, others, strict=True)):
            other = other.astype("float64")
            np.testing.assert_allclose(
                result.astype("float64"), other, 0, share * np.abs(other).max(), index
            )

    def assert_identical(self, results, others):
        for result, other in zip(results, others, strict=True):
            self.assert_same_bits(result, other)


@also_on_gpu
class TestAgainstSeparateLayers(FusedTest):
    def test_each_base_with_and_without_adapters(self):
        bases = [None, "weight_only_int4", "weight_only_int8", "weight_only_int2"]
        for algo, rank, joined in itertools.product(bases, (0, 8), (False, True)):
            model = self.block(algo, rank, joined=joined)
            with self.subTest(algo=algo, rank=rank, joined=joined), fused_calls() as spy:
                expected = self.step(separately(model))
                self.assertEqual(names(spy), [])
                self.assert_near(self.step(model), expected, 0.02 if algo else 1e-5)
                self.assertEqual(names(spy), ["project", "gated_mlp"])
                with paddle.no_grad():
                    out = to_array(model(self.tensor(self.x)))
                self.assert_near([out], expected[:1], 0.02 if algo else 1e-5)
                self.assertEqual(modes(spy), ["training", "inference"])

    def test_adapters_on_only_some_layers(self):
        for include in (["qkv.0", "qkv.2"], ["down_proj"], ["up_proj", "qkv.1"]):
            model = self.block("weight_only_int4", 8, include=include)
            with self.subTest(include=include), fused_calls() as spy:
                self.assert_near(self.step(model), self.step(separately(model)), 0.02)
                self.assertEqual(names(spy), ["project", "gated_mlp"])

    def test_one_parameter_trained_at_a_time(self):
        model = self.block(rank=4, also_train="*bias")
        parameters = model.parameters()
        for parameter in parameters:
            parameter.stop_gradient = False
        expected = self.step(separately(model))[2:]
        for parameter, grad in zip(parameters, expected, strict=True):
            for other in parameters:
                other.stop_gradient = other is not parameter
            out = model(self.tensor(self.x))
            (found,) = paddle.grad(out, parameter, self.tensor(np.cos(self.x)))
            self.assert_near([to_array(found)], [grad], 1e-5)

    def test_the_fp8_gradient(self):
        model = self.block("weight_only_int4", 8)
        exact = self.step(model)
        for layer in model.sublayers():
            if isinstance(layer, nn.QuantizedLinear):
                layer.grad_precision = "fp8"
        self.assert_near(self.step(model), exact, 0.1)

    def test_layers_that_multiply_in_different_dtypes_run_one_by_one(self):
        model = self.block()
        paddle_ext.quantize(
            model, "weight_only_int8", include=["qkv.1", "down_proj"], progress=False
        )
        with fused_calls() as spy:
            self.assert_identical(self.step(model), self.step(separately(model)))
        self.assertEqual(names(spy), [])

    def test_under_amp(self):
        for dtype, algo in itertools.product(HALVES, (None, "weight_only_int4")):
            model, results = self.block(algo, 8), []
            for each in (model, separately(model)):

                def run(x, each=each, dtype=dtype):
                    h = each.first(x)
                    with forced_amp("O1", dtype):
                        outs = [*nn.project(h, each.qkv), each.mlp(h)]
                    self.assertEqual(
                        {str(out.dtype) for out in outs}, {str(getattr(paddle, dtype))}
                    )
                    return sum(out.astype("float32") for out in outs)

                results.append(self.step(each, run))
            with self.subTest(dtype=dtype, algo=algo):
                self.assert_near(*results, 0.03)

    def test_a_second_backward_makes_gate_and_up_again(self):
        model, x = self.block("weight_only_int4", 8), self.tensor(self.x, True)
        out, leaves = model(x), [x, *(p for p in model.parameters() if not p.stop_gradient)]
        first, *others = (paddle.grad(out, leaves, retain_graph=True) for _ in range(3))
        for other in others:
            self.assert_identical(other, first)
        for _ in range(2):
            out.backward(retain_graph=True)
        self.assert_same_bits(x.grad, 2 * to_array(first[0]))

    def test_an_unused_output_counts_as_zeros(self):
        model = self.block(rank=4)
        x = self.tensor(self.x, True)
        k = nn.project(x, model.qkv)[1]
        self.assert_close(paddle.grad(k, x)[0], paddle.grad(model.qkv[1](x), x)[0])


class TestInAProgram(FusedTest):
    def test_dropout_has_the_masks_of_the_separate_layers(self):
        model, results = self.block(rank=8, dropout=0.5), []
        for each in (model, separately(model)):
            paddle.seed(7)
            results.append(self.step(each))
        self.assert_near(*results, 1e-5)

    def test_to_static(self):
        kinds = [(None, 0), ("weight_only_int4", 8), ("weight_only_int8", 0)]
        for mode, (algo, rank) in itertools.product(MODES[2:], kinds):
            model = self.block(algo, rank, joined=not algo)
            expected = self.step(model)
            with self.subTest(mode=mode, algo=algo), fused_calls() as spy:
                static = to_static(model, full_graph=mode == "to_static")
                for _ in range(2):
                    self.assert_near(self.step(static), expected, 1e-5)
                self.assertEqual(set(names(spy)), {"project", "gated_mlp"})

    def test_saved_tensor_hooks_keep_their_tensors_whole(self):
        model, x = self.block(rank=4), self.tensor(self.x, True)
        (expected,) = paddle.grad(model.mlp(x), x)
        with paddle.autograd.saved_tensors_hooks(to_array, self.tensor):
            out = model.mlp(x)
        self.assert_same_bits(paddle.grad(out, x)[0], expected)

    def test_a_norms_output_is_made_again_unless_it_has_changed(self):
        model = self.block(rank=4)
        for change in (lambda h: h, lambda h: h.scale_(2)):

            def run(x, model, change=change):
                return model.mlp(change(model.second(x)))

            with fused_calls() as spy:
                found = self.step(model, lambda x: run(x, model))
            twin = separately(model)
            self.assert_near(found, self.step(twin, lambda x, twin=twin: run(x, twin)), 1e-5)
            x, kept = spy.call_args.args[1][:2]
            self.assertEqual(kept.data_ptr() == x.data_ptr(), x.inplace_version > 0)

    def test_no_note_outlives_its_tensor(self):
        model = self.block(rank=4)
        before = len(norm_outputs._ORIGINS)
        out = model(self.tensor(self.x, True))
        self.assertEqual(len(norm_outputs._ORIGINS), before, out.shape)

    def test_adapters_off(self):
        model = self.block("weight_only_int4")
        expected = model(self.tensor(self.x))
        paddle_ext.add_lora(model, 4)
        model.mlp.up_proj.lora_b.set_value(self.normal((4, INNER)))
        with paddle_ext.adapters_off(model):
            self.assert_same_bits(model(self.tensor(self.x)), expected)

    def test_any_number_of_siblings(self):
        x, layers = self.tensor(self.x), [paddle.nn.Linear(WIDTH, n) for n in (8, 3, 5, 16, 1)]
        for count in (0, 1, 5):
            outs = nn.project(x, iter(layers[:count]))
            self.assert_all_close(outs, [layer(x) for layer in layers[:count]])

    def test_in_inference_the_activation_has_no_kernel_of_its_own(self):
        for joined in (False, True):
            mlp = self.block("weight_only_int4", joined=joined).mlp
            mlp.to(dtype="bfloat16")
            with paddle.no_grad(), native_calls() as calls:
                mlp(self.tensor(self.x.astype("bfloat16")))
            self.assertEqual([name[:5] for name in calls[0].kernels(H100)], ["fused"] * 3)

    def test_bad_arguments(self):
        x, layer = self.tensor(self.x), paddle.nn.Linear(WIDTH, 8)
        self.assert_refused("layers is a Linear; it must be a list", nn.project, x, layer)
        self.assert_refused("an item of layers is None", nn.project, x, [layer, None])
        self.assert_refused("x is a ndarray", nn.project, self.x, [layer])
        self.assert_refused("down_proj is None", nn.GatedMLP, layer, layer, None)
        self.assert_refused(
            "activation is 'relu'", nn.GatedMLP, layer, layer, layer, activation="relu"
        )
        pattern = "gate_weight has N = 8; it must have 64, as down_weight has K = 64"
        self.assert_refused(pattern, nn.GatedMLP(layer, layer, layer), x)


@also_on_gpu
class TestRecompute(FusedTest):
    def check(self, model, function, last_mode, **options):
        expected = self.step(model, function)
        with fused_calls() as spy:
            found = self.step(model, lambda x: recompute(function, x, **options))
        self.assertEqual(modes(spy)[-1], last_mode)
        self.assert_identical(found, expected)

    def test_a_last_product_is_left_out_of_the_replay(self):
        for algo, joined in [(None, False), ("weight_only_int4", True)]:
            model = self.block(algo, 8, joined=joined)
            self.check(model, model, "replay")
            self.check(model, lambda x, model=model: model(model(x)), "replay")

    def test_a_block_that_is_only_the_mlp(self):
        model = self.block(rank=8)
        model.qkv = None
        self.check(model, model.mlp, "replay")

    def test_a_product_that_a_gradient_may_need_is_repeated(self):
        model = self.block(rank=8)
        model.qkv = None

        def in_place(y):
            return y.tanh_()

        endings = [
            lambda x, y: x + model.first(y),
            lambda x, y: model.first(x + y),
            lambda x, y: y + y.tanh(),
            lambda x, y: x * y.detach() + y,
            lambda x, y: x + in_place(y),
            lambda x, y: in_place(x + y),
        ]
        for index, ending in enumerate(endings):
            with self.subTest(ending=index):
                self.check(model, lambda x, f=ending: f(x, model.mlp(model.second(x))), "training")

    def test_a_hook_on_the_block_sees_true_values(self):
        model, seen = self.block(rank=8), []
        model.register_forward_post_hook(
            lambda layer, inputs, out: seen.append(to_array(out).copy())
        )
        self.check(model, model, "training")
        self.assert_identical(seen[1:], [seen[0]] * 2)

    def test_a_replay_that_ends_otherwise_raises(self):
        model = self.block(rank=8)

        def block(x):
            y = model.mlp(x)
            return x + y if to_array(y).any() else x * y

        with self.assertRaisesRegex(Exception, "replay ends otherwise"):
            self.step(model, lambda x: recompute(block, x))

    def test_without_reentry(self):
        model = self.block(rank=8)
        self.check(model, model, "training", use_reentrant=False)


class TestPatch(FusedTest):
    def test_a_mapped_class_is_tried_and_keeps_its_state(self):
        activations = [F.silu, paddle.nn.GELU(True)]
        for activation, joined in itertools.product(activations, (False, True)):
            model = paddle.nn.Sequential(TheirMlp(activation, joined))
            keys, expected = list(model.state_dict()), self.step(model)
            report = paddle_ext.patch(model, {TheirMlp: nn.GatedMLP})
            self.assertEqual(report.replaced["0"], "paddle_ext.nn.GatedMLP")
            self.assertEqual(list(model.state_dict()), keys)
            for each in (model, copy.deepcopy(model)):
                with fused_calls() as spy:
                    self.assert_near(self.step(each), expected, 1e-5)
                self.assertEqual(names(spy), ["gated_mlp"])
            self.assert_near(self.step(separately(model)), expected, 1e-5)
            paddle_ext.unpatch(model)
            self.assertIs(type(model[0]), TheirMlp)

    def test_a_class_that_computes_something_else_is_left_alone(self):
        others = [F.gelu, F.relu, lambda g: F.silu(g.clip(max=7)), lambda g: F.silu(g).detach() + 1]
        for activation in [*others, paddle.nn.Sequential(paddle.nn.Silu(), paddle.nn.Dropout(0.1))]:
            model = paddle.nn.Sequential(TheirMlp(activation))
            model.eval()
            with self.assertWarnsRegex(UserWarning, "TheirMlp computes something else"):
                report = paddle_ext.patch(model, {TheirMlp: nn.GatedMLP})
            self.assertIn("0", report.skipped)
            self.assertFalse(any(layer.training for layer in model.sublayers()))

    def test_a_patched_class_under_to_static(self):
        for mode in MODES[2:]:
            model = paddle.nn.Sequential(TheirMlp())
            expected = self.step(model)
            paddle_ext.patch(model, {TheirMlp: nn.GatedMLP})
            static = to_static(model, full_graph=mode == "to_static")
            self.assert_near(self.step(static), expected, 1e-5)
