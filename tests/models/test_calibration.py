"""`quantize(..., calibration=batches)`."""

import copy
import itertools
import weakref
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from support import OpTest, also_on_gpu, forced_amp, skipping_without_gpu_kernel, to_static

import paddle_ext
from paddle_ext._runtime import compat
from paddle_ext._runtime.arrays import to_array
from paddle_ext.check import reference
from paddle_ext.formats import QuantConfig
from paddle_ext.models.quantization import calibration, gptq
from paddle_ext.models.quantization.hessians import Statistics

INT4, WIDTH = "weight_only_int4", 72


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 100), nn.Linear(WIDTH, 100)
        self.down, self.dropout = nn.Linear(100, WIDTH), nn.Dropout(0.5)

    def forward(self, x):
        return x + self.dropout(self.down(paddle.tanh(self.gate(x)) * self.up(x)))


class Recurrent(Block):
    def forward(self, x):
        return Block.forward(self, Block.forward(self, x))


class Stashing(Block):
    def forward(self, x):
        self.stash = {"x": x}
        return self.down(paddle.tanh(self.gate(x)) * self.up(self.stash["x"]))


class Experts(nn.Layer):
    """The third expert gets no token, and the others get none from some batches."""

    def __init__(self):
        super().__init__()
        self.first, self.experts = Block(), nn.LayerList(Block() for _ in range(3))
        self.last = nn.Linear(WIDTH, 8)

    def forward(self, x, scale=1.0):
        x = self.first(x * scale)
        out = paddle.zeros_like(x)
        for expert, mine in zip(self.experts, (x[:, 0] > 0, x[:, 0] <= 0), strict=False):
            if mine.any():
                rows = paddle.nonzero(mine).flatten()
                out = paddle.index_add(out, rows, 0, expert(x.index_select(rows)))
        return self.last.forward(input=out)


def distance(result, exact):
    result, exact = (to_array(each).astype("float64") for each in (result, exact))
    return np.linalg.norm(result - exact) / np.linalg.norm(exact)


def calibrate(model, batches, algo=INT4, group_size=64, **options):
    options = {"progress": False, **options}
    return paddle_ext.quantize(model, algo, group_size, calibration=batches, **options)


class CalibrationTest(OpTest):
    def setUp(self):
        super().setUp()
        self.need_builtins()
        paddle.seed(0)
        # Correlated features of very different sizes, as a real layer's inputs are.
        self.mixing = self.normal((WIDTH, WIDTH)) * 0.5 / np.arange(1, WIDTH + 1)[:, None]
        self.mixing = (self.mixing * self.rng.lognormal(0, 0.7, WIDTH)).astype("float32")

    def inputs(self, rows):
        return self.tensor(self.normal((rows, WIDTH)) @ self.mixing)

    def gain(self, model, batches, algo=INT4, group_size=64, **options):
        """The error on new inputs over that without calibration, and the report."""
        plain, x = copy.deepcopy(model), self.inputs(500)
        plain.eval()
        exact = plain(x)
        paddle_ext.quantize(plain, algo, group_size, progress=False, **options)
        report = calibrate(model, batches, algo, group_size, **options)
        model.eval()
        return distance(model(x), exact) / distance(plain(x), exact), report


@also_on_gpu
class TestOneLayer(CalibrationTest):
    def test_each_format_gains_and_reports_its_true_error(self):
        x = self.inputs(600)
        cases = [(INT4, size, zero, 0.5) for size in (-1, 32, 64, 128) for zero in (False, True)]
        cases += [("weight_only_int8", 64, zero, 0.8) for zero in (False, True)]
        cases += [(f"weight_only_int{bits}", -1, False, 0.95) for bits in ("2", "2.5")]
        for algo, size, zero, most in cases:
            layer = nn.Linear(WIDTH, 40)
            weight, inputs = layer.weight.numpy(), x.numpy().astype("float64")
            gain, report = self.gain(layer, x.split(3), algo, size, zero_point=zero)
            with self.subTest(algo=algo, size=size, zero=zero):
                self.assertLess(gain, most)
                error = distance(inputs @ layer.dequantized().numpy(), inputs @ weight)
                np.testing.assert_allclose(report.errors[""].calibrated, error, 1e-3)
                self.assertIn(f"output error {report.errors[''].calibrated:.2%}", str(report))
                self.assertEqual("zero_point" in layer.packed(), zero)

    def test_the_levels_are_those_of_gptq_in_float64(self):
        """The paper's form, with the inverse Hessian, on our scales. Ties may fall otherwise."""
        x, weight = self.normal((400, 200)) @ self.normal((200, 200)), self.normal((200, 48))
        statistics = Statistics()
        statistics.add(self.tensor(x))
        grid = QuantConfig(INT4, 64, zero_point=True).format
        levels, *found = gptq.choose_levels(
            self.tensor(weight), statistics.factors, grid, "float16"
        )
        scales, zeros = (each.repeat(64, 0) for each in found)
        hessian = reference.linear(x.T, x)
        order, hessian = np.argsort(-hessian.diagonal()), hessian / hessian.diagonal().mean()
        np.fill_diagonal(hessian, statistics.damped_energies())
        inverse, rest, expected = np.linalg.inv(hessian), weight.astype("float64"), 0 * levels
        for k in order:
            expected[k] = np.clip(np.rint(rest[k] / scales[k]) + zeros[k], -8, 7)
            error = rest[k] - (expected[k] - zeros[k]) * scales[k].astype("float64")
            rest -= np.outer(inverse[k], error) / inverse[k, k]
            inverse -= np.outer(inverse[k], inverse[k]) / inverse[k, k]
        self.assertGreaterEqual((levels == expected).all(0).sum(), 47)

    def test_too_little_to_go_on(self):
        dead = self.inputs(300) * self.tensor(np.float32(np.arange(WIDTH) > 2))
        for batch, note in [
            (self.inputs(1), "only 1 samples for 72 input features"),
            (self.inputs(20), "only 20 samples"),
            (dead, "3 of its 72 input features were always zero"),
            (0 * dead, "not calibrated, as its inputs were all zero"),
            (self.inputs(0), "not calibrated, as no batch reached it"),
        ]:
            for zero_point in (False, True):
                layer = paddle_ext.nn.Linear(WIDTH, 200)
                gain, report = self.gain(layer, [batch], zero_point=zero_point)
                with self.subTest(note=note, zero_point=zero_point):
                    self.assertLessEqual(gain, 1)
                    self.assertIn(note, str(report))

    def test_weights_that_rounding_keeps_exactly_stay_so(self):
        layer, weight = nn.Linear(WIDTH, 16), self.rng.integers(-7, 8, (WIDTH, 16)) / 8
        weight[0], weight[:, 3] = 7 / 8, 0
        layer.weight.set_value(weight.astype("float32"))
        report = calibrate(layer, [self.inputs(200)], group_size=-1)
        np.testing.assert_array_equal(layer.dequantized().numpy(), weight)
        self.assertIn("no better", report.notes[""])

    def test_sixteen_bit_models(self):
        for dtype in ("float16", "bfloat16"):
            layer = paddle_ext.nn.Linear(WIDTH, 40).to(dtype=dtype)
            report = calibrate(layer, [self.inputs(300).astype(dtype)])
            self.assertEqual(to_array(layer.weight_scale).dtype.name, dtype)
            self.assertLess(report.errors[""].calibrated, report.errors[""].uncalibrated / 2)


@also_on_gpu
class TestModels(CalibrationTest):
    def test_later_layers_make_up_for_earlier_ones(self):
        model, batches = nn.Sequential(Block(), Block(), Block()), self.inputs(1200).split(4)
        twin, out_of_step = copy.deepcopy(model), calibration._OutOfStep("of this test")
        gain, report = self.gain(model, iter(batches))
        with mock.patch.object(calibration._Calibration, "in_lock_step", side_effect=out_of_step):
            on_float_inputs, _ = self.gain(twin, batches)
        self.assertLess(gain, 0.95 * on_float_inputs)
        self.assertLess(on_float_inputs, 0.6)
        self.assertEqual((len(report.errors), report.notes), (9, {}))

    def test_a_data_loader_and_a_model_that_trains_on(self):
        model = nn.Sequential(nn.BatchNorm1D(WIDTH), Block())
        twin, x = copy.deepcopy(model), self.inputs(300)
        model[1].gate.eval()
        calibrate(model, paddle.io.DataLoader(paddle.io.TensorDataset([x.cpu()]), batch_size=100))
        twin.eval()
        calibrate(twin, [{"input": part} for part in x.split(3)])
        for ours, other in zip(
            model.state_dict().values(), twin.state_dict().values(), strict=True
        ):
            self.assert_same_bits(ours, other)
        self.assertEqual((model[1].dropout.training, model[1].gate.training), (True, False))
        self.assertFalse(any("forward" in vars(layer) for layer in model.sublayers()))
        self.assertTrue(paddle.is_grad_enabled())

    def test_experts(self):
        batches = [(self.inputs(rows), 1.0) for rows in (1, 1, 2, 300, 300)]
        gain, report = self.gain(Experts(), batches)
        self.assertLess(gain, 0.6)
        unreached = {f"experts.2.{name}" for name in ("gate", "up", "down")}
        self.assertEqual(report.notes, dict.fromkeys(unreached, mock.ANY))
        self.assertEqual(set(report.replaced) - set(report.errors), unreached)

    def test_models_that_cannot_run_in_lock_step(self):
        for cls, rows, note in [
            (Recurrent, [200, 200], "comes back to it"),
            (Stashing, [200, 200], "gives other results"),
            (Stashing, [200, 150], "when its forwards take turns"),
        ]:
            with mock.patch.object(calibration, "PASS_BYTES", 8 * WIDTH**2):
                gain, report = self.gain(cls(), list(map(self.inputs, rows)))
            with self.subTest(cls=cls.__name__, rows=rows):
                self.assertLess(gain, 0.6)
                self.assertEqual([note in each for each in report.notes.values()], [True] * 3)

    def test_forwards_that_are_rewound_hold_only_their_blocks_inputs(self):
        alive, most = weakref.WeakSet(), []

        class Counted(Block):
            def forward(self, x):
                alive.add(wide := paddle.tanh(self.gate(x)) * self.up(x))
                most[-1] = max(most[-1], len(alive))
                return x + self.down(wide)

        batches, reports = self.inputs(1600).split(8), []
        model = nn.Sequential(Counted(), Counted(), Experts(), nn.Linear(8, 16))
        for limit, twin in [(1 << 28, copy.deepcopy(model)), (0, model)]:
            most.append(0)
            with mock.patch.object(calibration, "HELD_VALUES", limit):
                reports.append(calibrate(twin, batches, INT4, 32))
        self.assertEqual(most, [16, 2])
        self.assertEqual(reports[0], reports[1])

    def test_one_layers_statistics_exist_at_a_time(self):
        alive, counts, add = weakref.WeakSet(), [], Statistics.add

        def counting(statistics, *inputs):
            alive.add(statistics)
            counts.append(len(alive))
            add(statistics, *inputs)

        with mock.patch.object(Statistics, "add", counting):
            calibrate(nn.Sequential(Block(), Block(), Block()), [self.inputs(100)])
        self.assertEqual(counts, [1] * 6)  # `gate` and `up` share theirs.

    @skipping_without_gpu_kernel()
    def test_after_to_static_patch_or_add_lora(self):
        x = self.inputs(400)
        for prepare in (to_static, paddle_ext.patch, paddle_ext.add_lora):
            model = nn.Sequential(Block())
            model.eval()
            exact = model(x)
            prepare(model)
            model(x)
            report = calibrate(model, [x])
            with self.subTest(prepare=prepare.__name__):
                self.assertEqual((len(report.errors), report.notes), (3, {}))
                self.assertLess(1e-3, distance(model(x), exact))
                self.assertLess(distance(model(x), exact), 0.03)

    def test_bad_batches_change_nothing(self):
        model, good = nn.Sequential(Block(), Block()), self.inputs(50)
        bad = self.tensor(np.where(np.eye(50, WIDTH), np.nan, 1).astype("float32"))
        huge = paddle.full_like(good, np.inf)
        for batches, pattern in [
            ([good, good, (bad,)], "batch 2 of calibration holds NaN"),
            ([good, huge], "batch 1 of calibration gives 0.gate an input with NaN or Inf"),
            ([], "calibration is empty"),
            (good, "calibration is a Tensor"),
            ([good, good[:, :5]], "."),
        ]:
            self.assert_refused(pattern, calibrate, model, batches)
        model[1].down.weight.set_value(np.full((100, WIDTH), np.nan, "float32"))
        self.assert_refused(r"1\.down\.weight: the weight holds NaN", calibrate, model, [good])
        for layer in itertools.chain(*(block.sublayers()[:3] for block in model)):
            self.assertIs(type(layer), nn.Linear)
            self.assertFalse(layer.weight.stop_gradient or "forward" in vars(layer))


class Masked(Block):
    def forward(self, x, attention_mask=None):
        return Block.forward(self, x)


class TestOnTheCpu(CalibrationTest):
    def assert_calibrates_alike(self, batches, others):
        twin = copy.deepcopy(model := Masked())
        calibrate(model, batches)
        calibrate(twin, others)
        for name in ("gate", "up", "down"):
            np.testing.assert_array_equal(*(getattr(m, name).weight for m in (model, twin)))

    def test_a_generator_may_refill_one_tensor(self):
        batches, buffer = self.inputs(300).split(3), paddle.zeros([100, WIDTH])
        self.assert_calibrates_alike((paddle.assign(b, buffer) for b in batches), batches)

    def test_padding_does_not_count(self):
        x, mask = self.inputs(300).reshape([3, 100, WIDTH]), np.arange(100) < [[100], [60], [5]]
        padded = [paddle.where(self.tensor(mask[..., None]), x, x * 0 + fill) for fill in (0, 9)]
        mask = self.tensor(mask.astype("int64"))
        self.assert_calibrates_alike(
            [{"x": padded[0], "attention_mask": mask}], [(padded[1], mask)]
        )

    def test_a_weight_with_nan_stops_it_before_any_change(self):
        model = Block()
        model.down.weight.set_value(model.down.weight * np.nan)
        for batches in (None, [self.inputs(100)]):
            with self.assertRaisesRegex(ValueError, "down.* NaN"):
                calibrate(model, batches)
            self.assertIs(type(model.gate), nn.Linear)

    def test_each_forward_keeps_its_own_amp_state(self):
        seen = []

        class Mixed(Block):
            def forward(self, x):
                with forced_amp("O1", "bfloat16"):
                    gate = self.gate(x)
                    seen.append(compat.amp_settings() is not None)
                up = self.up(x)
                seen.append(compat.amp_settings() is None)
                return self.down(gate.astype("float32") * up)

        model = Mixed()
        paddle_ext.patch(model)
        report = calibrate(model, self.inputs(300).split(3))
        self.assertEqual((seen, report.notes), ([True] * 14, {}))
        self.assertFalse(compat.in_auto_cast())

    def test_the_result_is_in_paddles_own_format(self):
        layer = nn.Linear(128, 32)
        calibrate(layer, [self.tensor(self.normal((300, 128)))])
        plain = paddle_ext.quant.weight_quantize(paddle.ones([128, 32], "bfloat16"), INT4, None, 64)
        arrays = list(map(to_array, layer.packed().values()))
        self.assertEqual(
            *([(a.shape, a.dtype) for a in map(to_array, each)] for each in (arrays, plain))
        )
        exact = reference.weight_dequantize(*arrays, 4, 64)
        np.testing.assert_array_equal(layer.dequantized().numpy(), exact.astype("float32"))
