"""Models made of our layers alone, in each way that Paddle trains and serves one."""

import itertools
import tempfile
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
from paddle.amp.auto_cast import amp_initialize
from support import (
    HALVES,
    MODES,
    OpTest,
    also_on_gpu,
    forced_amp,
    skipping_without_gpu_kernel,
    static_program,
    to_static,
)
from support.predictor import serve

from paddle_ext import functional, nn
from paddle_ext._runtime import amp
from paddle_ext._runtime.dispatch import dtype_name
from paddle_ext.check import samples
from paddle_ext.check.arrays import to_array, to_tensor

WIDTH, ROWS = 64, 24


class Ranker(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.RankAttention(WIDTH, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x, table):
        return self.head(self.attention(self.norm(x), table))


class Holder(paddle.nn.Layer):
    """Keeps its weight where Paddle does not look for one."""

    def __init__(self, weight):
        super().__init__()
        self.held = [weight]

    def forward(self, x):
        return functional.linear(x, self.held[0])


@also_on_gpu
class TestLayers(OpTest):
    def build(self, make, dtype="float32"):
        """On the CPU, and then moved: a GPU need have no initializers."""
        paddle.set_device("cpu")
        model = make()
        for name, parameter in model.named_parameters():
            mean = 1 if len(parameter.shape) == 1 and name.endswith("weight") else 0
            parameter.set_value(self.normal(parameter.shape, "float32", mean, WIDTH**-0.5))
        model.to(dtype=dtype)
        paddle.set_device(self.device)
        return model.to(self.device)

    def stack(self, dtype="float32", half=None, lora=False):
        """In one 16-bit dtype, it runs none of Paddle's own ops."""

        def make():
            weight, bias = (
                self.normal((WIDTH, WIDTH), half or dtype, 0, WIDTH**-0.5),
                paddle.create_parameter([WIDTH], "float32"),
            )
            packed = nn.WeightOnlyLinear.from_weight(
                to_tensor(weight, "cpu"), bias, "weight_only_int4", 64
            )
            packed = nn.LoRALinear(packed, alpha=16) if lora else packed
            layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH), packed
            return paddle.nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH))

        return self.build(make, dtype)

    def step(self, model, x, dy, call=None):
        """The result, and the gradients of x and of every parameter."""
        for parameter in model.parameters():
            parameter.clear_gradient(False)
        leaf = self.tensor(x, trainable=True)
        out = (call or model)(leaf)
        out.backward(self.tensor(dy.astype(dtype_name(out))))
        return [to_array(t) for t in (out, leaf.grad, *(p.grad for p in model.parameters()))]

    def assert_all_near(self, results, expected, dtype):
        """A value goes through five layers each way, and each rounds it by half a step or so."""
        for result, exact in zip(results, expected, strict=True):
            result, exact = result.astype("float64"), exact.astype("float64")
            allowed = 5 * float(ml_dtypes.finfo(dtype).eps) * np.abs(exact).max()
            np.testing.assert_allclose(result, exact, rtol=0, atol=allowed)

    def assert_all_same_bits(self, results, expected):
        for result, eager in zip(results, expected, strict=True):
            self.assert_same_bits(result, eager)

    def decorate(self, model, level, dtype):
        paddle.amp.decorate(model, level=level, dtype=dtype)
        if level == "O2" and self.device == "cpu":  # There it returns before this step.
            amp_initialize([model], dtype, None)

    def test_amp(self):
        for level, dtype, lora in itertools.product(("O1", "O2"), HALVES, (False, True)):
            with self.subTest(level=level, dtype=dtype, lora=lora):
                model, (x, dy) = self.stack(half=dtype, lora=lora), self.normal((2, ROWS, WIDTH))

                def in_float32(x, model=model, dtype=dtype):
                    """The packed layer multiplies in bf16 unless its input is fp16."""
                    (packed,) = amp.cast("float32", model[3](*amp.cast(dtype, model[:3](x))))
                    return model[4](packed)

                expected = self.step(model, x, dy, in_float32)
                self.decorate(model, level, dtype)
                self.assertEqual(dtype_name(model[1].weight), dtype if level == "O2" else "float32")

                def call(x, model=model, level=level, dtype=dtype):
                    with forced_amp(level, dtype):
                        return model(x)

                out, *grads = self.step(model, x, dy, call)
                self.assertEqual(out.dtype, dtype)
                self.assertEqual(
                    [g.dtype.name for g in grads], ["float32", *map(dtype_name, model.parameters())]
                )
                self.assert_all_near([out, *grads], expected, dtype)

    def test_rank_attention_stays_in_float32_under_amp(self):
        table = self.tensor(samples.page_views(self.rng, ROWS, 3, [2, 3]))
        for dtype in HALVES:
            model, x, dy = self.build(Ranker), self.normal((ROWS, WIDTH)), self.normal((ROWS, 4))
            expected = self.step(model, x, dy, partial(model, table=table))
            self.decorate(model, "O2", dtype)
            self.assertEqual(dtype_name(model.attention.rank_param), "float32")
            call = forced_amp("O2", dtype)(partial(model, table=table))
            self.assert_all_near(self.step(model, x, dy, call), expected, dtype)

    def test_recompute(self):
        recompute = paddle.distributed.fleet.utils.recompute
        for lora in (False, True):
            model, (x, dy) = (
                self.stack("bfloat16", lora=lora),
                self.normal((2, ROWS, WIDTH), "bfloat16"),
            )
            call = partial(recompute, model, preserve_rng_state=False)
            self.assert_all_same_bits(self.step(model, x, dy, call), self.step(model, x, dy))

    def test_gradient_accumulation(self):
        model, (x, dy) = self.stack(half="float16", lora=True), self.normal((2, ROWS, WIDTH))
        parts = [self.step(model, x[rows], dy[rows])[2:] for rows in (slice(8, None), slice(8))]
        model(self.tensor(x[8:], trainable=True)).backward(self.tensor(dy[8:]))
        grads = [to_array(parameter.grad) for parameter in model.parameters()]
        self.assert_all_same_bits(grads, map(np.add, *parts))
        self.assert_all_near(grads, self.step(model, x, dy)[2:], "float16")

    def check_to_static(self, dtype, lora):
        x, dy = self.normal((2, ROWS, WIDTH), dtype)
        for mode in MODES[2:]:
            model = self.stack(dtype, "float16", lora)
            expected = self.step(model, x, dy)
            static = to_static(model, full_graph=mode == "to_static")
            self.assert_all_same_bits(self.step(static, x, dy), expected)

    def test_to_static(self):
        self.check_to_static("float16", lora=False)

    def test_to_static_with_lora(self):
        self.check_to_static("float32", lora=True)

    def test_an_eager_tensor_joins_to_static_and_is_refused_by_a_program(self):
        x, weight = self.tensors(*self.normal((2, 8, 8)))
        self.assert_same_bits(to_static(Holder(weight))(x), functional.linear(x, weight))
        with static_program():
            x = paddle.static.data("x", [8, 8])
            self.assert_refused("weight is an eager tensor", functional.linear, x, weight)

    def static_twin(self, start):
        """A Ranker in the static graph that is being built, with these parameters."""
        values = [paddle.nn.initializer.Assign(array) for array in start]
        norm, head = (
            nn.LayerNorm(WIDTH, weight_attr=values[0], bias_attr=values[1]),
            nn.Linear(16, 4, *values[3:]),
        )
        attention = nn.RankAttention(WIDTH, 16, weight_attr=values[2])
        x, table = (
            paddle.static.data("x", [-1, WIDTH]),
            paddle.static.data("table", [-1, 7], "int32"),
        )
        parameters = [*norm.parameters(), attention.rank_param, *head.parameters()]
        return head(attention(norm(x), table)), parameters

    def test_static_gradients(self):
        model, table = self.build(Ranker), samples.page_views(self.rng, ROWS, 3, [2, 3])
        feed = {"x": self.normal((ROWS, WIDTH)), "table": table, "dy": self.normal((ROWS, 4))}
        out, _, *grads = self.step(
            model, feed["x"], feed["dy"], partial(model, table=self.tensor(table))
        )
        start = [parameter.numpy() for parameter in model.parameters()]
        with static_program() as program:
            result, parameters = self.static_twin(start)
            found = paddle.static.gradients(result, parameters, paddle.static.data("dy", [-1, 4]))
            self.run_program(paddle.static.default_startup_program(), {}, [])
            results = self.run_program(program, feed, [result, *found])
        self.assert_all_same_bits(results, [out, *grads])

    @skipping_without_gpu_kernel()
    def test_static_training(self):
        self.need_builtins()  # For the loss and the optimizer.
        model, table = self.build(Ranker), samples.page_views(self.rng, ROWS, 3, [2, 3])
        feed = {"x": self.normal((ROWS, WIDTH)), "table": table}
        start = [parameter.numpy() for parameter in model.parameters()]
        with static_program() as program:
            loss = paddle.mean(paddle.square(self.static_twin(start)[0]))
            paddle.optimizer.SGD(0.02).minimize(loss)
            self.run_program(paddle.static.default_startup_program(), {}, [])
            losses = [float(self.run_program(program, feed, [loss])[0]) for _ in range(10)]
        optimizer = paddle.optimizer.SGD(0.02, model.parameters())
        for expected in losses:
            loss = model(*self.tensors(*feed.values())).square().mean()
            self.assertAlmostEqual(float(loss) / expected, 1, delta=1e-5)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
        self.assertLess(losses[-1], losses[0] / 2)

    def test_a_quantized_layer_in_a_static_graph(self):
        model = self.stack("float16")
        layer, (x, dy) = model[3], self.normal((2, ROWS, WIDTH), "float16")

        def call(x, *tensors):
            return nn.WeightOnlyLinear(*tensors, "weight_only_int4", 64)(x)

        arrays = [x, *map(to_array, (layer.quant_weight, layer.weight_scale, layer.bias))]
        out, grads = self.differentiate("static", call, arrays, (0, 3), dy)
        self.assert_all_same_bits([out, grads[0], grads[3]], self.step(layer, x, dy))

    def test_a_predictor_in_a_new_process(self):
        x, table = self.normal((ROWS, WIDTH)), samples.page_views(self.rng, ROWS, 3, [2, 3])
        models = {
            "stack": (self.stack("float16"), {"x": x.astype("float16")}),
            "ranker": (self.build(Ranker), {"x": x, "table": table}),
        }
        models["lora"] = self.stack(half="bfloat16", lora=True), {"x": x}
        if not self.has_builtins:  # Paddle 2.6 ends a saved graph with a built-in that scales by 1.
            no_scale = mock.patch("paddle.scale", lambda x, *_, **__: x)
            no_scale.start()
            self.addCleanup(no_scale.stop)
        with tempfile.TemporaryDirectory() as folder:
            expected = {}
            for name, (model, feed) in models.items():
                expected[name] = to_array(model(*self.tensors(*feed.values())))
                specs = [
                    paddle.static.InputSpec([-1, a.shape[1]], a.dtype.name, k)
                    for k, a in feed.items()
                ]
                paddle.jit.save(model, f"{folder}/{name}", specs)
            served = serve(
                {f"{folder}/{name}": feed.values() for name, (_, feed) in models.items()},
                self.device,
            )
            for out, eager in zip(served.values(), expected.values(), strict=True):
                self.assert_same_bits(out, eager)
