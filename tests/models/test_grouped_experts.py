"""nn.GroupedExperts and nn.WintxMoE, alone and under the model tools."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import paddle
from support import MODES, OpTest, also_on_gpu, skipping_without_gpu_kernel
from support.experts import assert_near, dense, floats, mixture, routed, row_gradients
from support.models import adapt

import paddle_ext
from paddle_ext import nn
from paddle_ext._runtime.arrays import to_array
from paddle_ext.check import reference
from paddle_ext.fastdeploy import Experts, encode_experts
from paddle_ext.formats import INT2, INT4, INT8, QuantConfig
from paddle_ext.nn.quantized import quantize_weight

ALGOS = [kind.algo for kind in (INT4, INT8, INT2)]


def tuned(layer, stacks):
    """The float stacks with the layer's adapters folded in."""
    parts = [reference.wide(to_array(each)) for each in layer.adapters().values()]
    scaling = layer.adapter_settings["down_proj"][0]
    return [w + a @ b * scaling for w, a, b in zip(stacks, parts[::2], parts[1::2], strict=True)]


class ExpertsTest(OpTest):
    def setUp(self):
        super().setUp()
        self.addCleanup((folder := tempfile.TemporaryDirectory()).cleanup)
        self.folder = Path(folder.name)
        self.floats = floats(self.rng)
        self.x, self.dy = self.normal((2, 11, 128), "float16")
        self.ids, self.weights = (
            self.rng.integers(0, 2, (11, 2)),
            self.rng.random((11, 2), "float32"),
        )

    def encoded(self, algo=INT4.algo):
        return encode_experts(*self.tensors(*self.floats), algo=algo)

    def call(self, layer):
        return to_array(layer(*self.tensors(self.x, self.ids, self.weights)))

    def exact(self, stacks):
        return mixture(reference.wide(self.x), self.ids, self.weights, *stacks)


@also_on_gpu
class TestTheLayer(ExpertsTest):
    def test_from_float_rounds_each_expert_as_a_linear_layer(self):
        for algo, size, zero_point in [
            (INT4.algo, 32, True),
            (INT8.algo, 128, False),
            (INT2.algo, -1, False),
        ]:
            config, weights = QuantConfig(algo, size, zero_point), self.tensors(*self.floats)
            layer = nn.GroupedExperts.from_float(*weights, algo, size, zero_point=zero_point)
            kind = config.format
            stacks = [
                np.stack(
                    [
                        to_array(
                            kind.unpack(
                                kind.weight(quantize_weight(self.tensor(w), config).packed())
                            )
                        )
                        for w in each
                    ]
                )
                for each in self.floats
            ]
            assert_near(self.call(layer), self.exact(map(reference.wide, stacks)))

    def test_gradients_in_every_mode(self):
        for algo, mode in zip(ALGOS, [m for m in MODES if m != "static"], strict=False):
            layer, x = nn.GroupedExperts(experts := self.encoded(algo)), reference.wide(self.x)
            stacks = dense(experts)
            arrays = [self.x, self.ids, self.weights]
            with self.subTest(mode=mode), skipping_without_gpu_kernel():
                out, (dx, _, dw) = self.differentiate(mode, layer, arrays, (0, 2), self.dy)
                assert_near(out, self.exact(stacks))
                assert_near(
                    dx,
                    row_gradients(
                        lambda x, s=stacks: mixture(x, self.ids, self.weights, *s), x, self.dy
                    ),
                )
                assert_near(
                    dw,
                    row_gradients(
                        lambda w, s=stacks, x=x: mixture(x, self.ids, w, *s), self.weights, self.dy
                    ),
                )

    def test_a_second_backward_gives_the_same_bits(self):
        self.need_builtins()
        adapt(layer := nn.GroupedExperts(self.encoded()), 4, dropout=0.25)
        x, weights = self.tensors(self.x, self.weights, trainable=True)
        out, leaves = layer(x, self.tensor(self.ids), weights), [x, weights, *layer.parameters()]
        first, second = (paddle.grad(out, leaves, self.tensor(self.dy), True) for _ in range(2))
        for pair in zip(first, second, strict=True):
            self.assert_same_bits(*pair)
        for grad in first[2:]:  # The last expert has no tokens.
            self.assertEqual([each.any() for each in to_array(grad)], [True, True, False])

    def test_an_expert_that_does_not_exist(self):
        layer, good = nn.GroupedExperts(self.encoded()), self.ids.copy()
        for bad in (3, -1, 2**32):
            self.ids[4, 1] = bad
            if self.device == "cpu":
                self.assert_refused(
                    rf"expert_ids\[4, 1\] is {bad}; it must be from 0 to 2", self.call, layer
                )
            else:
                self.assertEqual(np.flatnonzero(np.isnan(self.call(layer)).any(1)).tolist(), [4])
        self.ids = good[:5]
        self.assert_refused(
            r"expert_ids has shape \[5, 2\]; it must be \[11, 2\]", self.call, layer
        )

    def test_bad_arguments(self):
        up_gate, down, _ = self.encoded()
        make, weights = nn.GroupedExperts, self.tensors(*self.floats)
        self.assert_refused("experts is a tuple", make, (up_gate, down))
        self.assert_refused(
            r"up_gate_proj_weight is int8 \[3, 64, 64\]; it must be", make, Experts(down, down)
        )
        self.assert_refused("activation is 'relu'", make, self.encoded(), activation="relu")
        self.assert_refused("only int2 is shuffled", make, Experts(up_gate, down, True))
        self.assert_refused(
            "algo is 'weight_only_int2.5'", make.from_float, *weights, "weight_only_int2.5"
        )
        narrow = self.tensors(*floats(self.rng, inner=48))
        self.assert_refused("multiples of 64", make.from_float, *narrow)

    def test_wintx_moe_gives_x_a_gradient_and_takes_adapters(self):
        self.need_builtins()
        gate, x = self.normal((128, 3), spread=0.1), reference.wide(self.x)
        plain_int2 = Experts(*(INT2.pack(each) for each in self.tensors(*self.floats)))
        for experts in [*map(self.encoded, ALGOS[::2]), plain_int2]:
            layer, stacks = nn.WintxMoE(self.tensor(gate), experts, 2), dense(experts)
            expected = row_gradients(
                lambda x, s=stacks: routed(x, x @ gate, 2, True, *s), x, self.dy
            )
            for _ in range(2):
                out, (dx,) = self.differentiate("dygraph", layer, [self.x], (0,), self.dy)
                assert_near(out, routed(x, x @ gate, 2, True, *stacks))
                assert_near(dx, expected)
                paddle_ext.add_lora(layer, 4)
            self.assertIn("down_proj_lora_b", layer.state_dict())


@also_on_gpu
class TestTheTools(ExpertsTest):
    def setUp(self):
        super().setUp()
        self.need_builtins()

    def test_adapters_are_stacks_that_train_and_switch_off(self):
        for algo in ALGOS:
            layer = nn.GroupedExperts(experts := self.encoded(algo))
            before, keys = self.call(layer), {k: to_array(t) for k, t in layer.state_dict().items()}
            adapt(layer, 4, 1)
            shapes = [[3, 128, 4], [3, 4, 128], [3, 64, 4], [3, 4, 128]]
            self.assertEqual([p.shape for p in layer.parameters() if p.trainable], shapes)
            for key, array in keys.items():
                self.assert_same_bits(layer.state_dict()[key], array)
            assert_near(self.call(layer), self.exact(tuned(layer, dense(experts))))
            with paddle_ext.adapters_off(layer):
                self.assert_same_bits(self.call(layer), before)
                self.assert_refused(
                    "inside adapters_off", paddle_ext.save_lora, layer, self.folder / "a"
                )

    def test_files_leave_the_parameters_and_the_random_state_alone(self):
        for algo in ALGOS[::2]:
            layer, twin, third = (nn.GroupedExperts(self.encoded(algo)) for _ in range(3))
            adapt(layer, 4), paddle_ext.add_lora(twin, 4), paddle_ext.add_lora(third, 4)
            held = [*layer.parameters(), *twin.parameters()]
            places = [p.data_ptr() for p in held]
            paddle.seed(1)
            paddle_ext.save_lora(layer, self.folder / f"{algo}.lora")
            paddle_ext.load_lora(twin, self.folder / f"{algo}.lora")
            paddle_ext.save_quantized(layer, self.folder / algo)
            paddle_ext.load_quantized(third, self.folder / algo)
            self.assertEqual(
                list(map(id, held)), list(map(id, [*layer.parameters(), *twin.parameters()]))
            )
            self.assertEqual([p.data_ptr() for p in held], places)
            drawn = to_array(paddle.randint(0, 2**31 - 1, [1]))
            paddle.seed(1)
            self.assert_same_bits(paddle.randint(0, 2**31 - 1, [1]), drawn)
            for other in (twin, third, copy.deepcopy(layer)):
                self.assert_same_bits(self.call(other), self.call(layer))

    def test_experts_that_differ_run_one_by_one(self):
        layer = nn.GroupedExperts(experts := self.encoded())
        report = adapt(layer, 4, include="1.down_proj")
        self.assertIn("differ in their formats or adapters", report.skipped[""])
        up_gate, down = dense(experts)
        down[1] = to_array(dict(layer.named_sublayers())["1.down_proj"].folded("float32"))
        assert_near(self.call(layer), self.exact([up_gate, down]))

    def test_merging(self):
        for requantize in (False, True):
            layer = nn.GroupedExperts(experts := self.encoded(INT8.algo))
            adapt(layer, 4)
            expected = self.exact(tuned(layer, dense(experts)))
            paddle_ext.merge_lora(layer, requantize=requantize)
            self.assertEqual((bool(layer.quant_configs), layer.adapters()), (requantize, {}))
            assert_near(self.call(layer), expected, 3e-2 if requantize else 4e-3)
