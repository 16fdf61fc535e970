"""LoRALinear as a user meets it. The family `Lora` checks its op element by element."""

import copy
import itertools

import numpy as np
import paddle
import pytest
from support import MODES, also_on_gpu, static_program, subsets, to_static
from support.family_test import FamilyTest, native_calls

import paddle_ext
from paddle_ext import nn
from paddle_ext.check import reference
from paddle_ext.check.arrays import to_array
from paddle_ext.check.families import Lora
from paddle_ext.formats import FORMATS
from paddle_ext.library import H100, kernel_for
from paddle_ext.ops import lora


def adapted(algo=None, k=72, n=40, rank=4, **options):
    """On the CPU, with both adapters random."""
    paddle.set_device("cpu")
    paddle.seed(0)
    layer = paddle.nn.Linear(k, n, bias_attr=paddle.nn.initializer.Normal())
    if algo:
        paddle_ext.quantize(layer, algo, progress=False)
    paddle_ext.add_lora(layer, rank, 2 * rank, **options)
    layer.lora_b.set_value(paddle.randn(layer.lora_b.shape) / 4)
    return layer


def step(layer, x, call=None):
    """The result, and the gradients of x and of the adapters."""
    x = paddle.to_tensor(x, stop_gradient=False)
    for adapter in (layer.lora_a, layer.lora_b):
        adapter.clear_gradient(False)
    out = (call or layer)(x)
    out.square().sum().backward()
    return [t.numpy() for t in (out, x.grad, layer.lora_a.grad, layer.lora_b.grad)]


X = np.random.default_rng(0).normal(size=(2, 19, 72)).astype("float32")


@also_on_gpu
class TestOp(FamilyTest):
    def test_every_rank_up_to_256(self):
        for algo, rank in itertools.product([None, *FORMATS], [1, 15, 17, 64, 80, 256]):
            with self.subTest(algo=algo, rank=rank):
                self.check(Lora(rows=37, algo=algo, rank=rank, dtype="bfloat16", autograd=True))

    def test_any_set_of_gradients_in_every_mode(self):
        """Each gradient has the same bits, whichever others are wanted."""

        def on_float(x, bias, a, b, weight):
            return lora.ON_FLOAT.run((x, weight, bias), (False,), (a, b, None, 0.5, 0.0))

        def on_int8(x, bias, a, b, codes, scale):
            attrs = ("int8", -1, 104, 40, False)
            return lora.ON_WEIGHT_ONLY.run((x, codes, bias, scale), attrs, (a, b, None, 0.5, 0.0))

        for function, algo, count in [(on_float, None, 5), (on_int8, "weight_only_int8", 4)]:
            given = Lora(algo=algo, dtype="float16", autograd=True).inputs(self.rng)
            names = ["x", "bias", "lora_a", "lora_b", "weight", "quant_weight", "weight_scale"]
            arrays, dy = [given[name] for name in names if name in given], given["dy"]
            out, grads = self.differentiate("dygraph", function, arrays, range(count), dy)
            if algo is None:
                self.assert_close(grads[4], given["x"].T.astype("float64") @ dy.astype("float64"))
            cases = [*itertools.product(MODES[:2], subsets(range(count)))]
            for mode, wanted in cases + [(mode, (0, 2, 3)) for mode in MODES[2:]]:
                with self.subTest(algo=algo, mode=mode, wanted=wanted):
                    result, found = self.differentiate(mode, function, arrays, wanted, dy)
                    expected = [grad if i in wanted else None for i, grad in enumerate(grads)]
                    self.assert_all_same_bits([result, *found], [out, *expected])


@pytest.mark.parametrize("algo", [None, *FORMATS])
def test_a_layer_is_one_op_each_way_and_agrees_with_its_merged_weight(algo):
    layer = adapted(algo)
    with native_calls() as calls:
        results = step(layer, X)
    assert [call.form.endswith("lora_layer") for call in calls] == [True]
    expected = step(layer, X, lambda x: paddle.matmul(x, layer.weight) + layer.bias)
    for result, exact in zip(results, expected, strict=True):
        assert result.dtype == "float32"
        assert np.abs(result - exact).max() < (2**-6 if algo else 1e-5) * np.abs(exact).max()


def test_a_static_program_holds_only_our_ops():
    with static_program() as program:
        layer, x = nn.LoRALinear(paddle.nn.Linear(72, 40)), paddle.static.data("x", [-1, 72])
        dy = paddle.static.data("dy", [-1, 40])
        paddle.static.gradients(layer(x), [layer.lora_a, layer.lora_b], dy)
    names = [op.name() if hasattr(op, "name") else op.type for op in program.global_block().ops]
    assert sum("lora_layer" in name for name in names) == 2
    others = [name for name in names if "lora_layer" not in name]
    assert not [name for name in others if any(w in name for w in ("mul", "add", "cast", "scale"))]


def test_the_update_joins_the_fused_kernel():
    tensors = {"x": ([4096, 4096], "bfloat16"), "weight": ([2048, 4096], "int8")}
    tensors |= {"weight_scale": ([4096], "bfloat16")}
    tensors |= {"lora_a": ([4096, 16], "float32"), "lora_b": ([16, 4096], "float32")}
    options = {"weight_dtype": "int4", "in_features": 4096, "out_features": 4096}
    kernel = kernel_for("weight_only_lora_layer", gpu=H100, **tensors, **options)
    assert kernel.name.startswith("fused, wgmma")


@pytest.mark.parametrize("algo", [None, "weight_only_int4"])
def test_dropout_is_seeded_unbiased_and_off_in_evaluation(algo):
    layer, plain = adapted(algo, dropout=0.3), adapted(algo)
    paddle.seed(1)
    first, second = step(layer, X), step(layer, X)
    paddle.seed(1)
    recompute = paddle.distributed.fleet.utils.recompute
    np.testing.assert_equal(step(layer, X), first)
    assert not np.array_equal(first[0], second[0])
    expected = step(plain, X)
    with paddle.no_grad():
        mean = np.mean([layer(paddle.to_tensor(X)).numpy() for _ in range(400)], 0)
    assert np.linalg.norm(mean - expected[0]) < 0.1 * np.linalg.norm(first[0] - expected[0])
    layer.eval()
    np.testing.assert_equal(step(layer, X), expected)
    np.testing.assert_equal(
        step(layer, X, lambda x: recompute(layer, x, preserve_rng_state=False)), expected
    )


def test_the_masks_generator_gives_random123s_known_answer():
    (words,) = reference.philox(np.zeros(1, np.uint64), 7)
    assert words.tolist() == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]


def test_dropout_keeps_its_share_and_the_backward_has_the_same_mask():
    """With a zero base and identity adapters, the result is the mask."""
    layer = adapted(k=64, n=64, rank=64, dropout=0.25)
    for tensor, scale in [(layer.base.weight, 0), (layer.lora_a, 1), (layer.lora_b, 0.5)]:
        tensor.set_value(np.eye(64, dtype="float32") * scale)
    layer.bias = None
    for call in (layer, to_static(copy.deepcopy(layer))):
        x = paddle.ones([500, 64])
        x.stop_gradient = False
        out = call(x)
        out.sum().backward()
        np.testing.assert_allclose(np.unique(out.numpy()), [0, 1 / 0.75], rtol=1e-6)
        assert np.mean(out.numpy() == 0) == pytest.approx(0.25, abs=0.01)
        np.testing.assert_array_equal(x.grad.numpy(), out.numpy())
        assert not np.array_equal(call(x).numpy(), out.numpy())


@pytest.mark.parametrize("dropout", [-0.1, 1, float("nan"), "0.1", True])
def test_a_bad_dropout_is_refused_before_any_change(dropout):
    layer = paddle.nn.Linear(4, 4)
    with pytest.raises(ValueError, match=r"dropout is .*; it must be at least 0 and less than 1"):
        paddle_ext.add_lora(layer, dropout=dropout)
    assert type(layer) is paddle.nn.Linear


def test_a_base_with_a_hook_is_still_called():
    layer, x = adapted(dropout=0.5), paddle.to_tensor(X)
    layer.eval()
    before = layer(x).numpy()
    layer.base.register_forward_post_hook(lambda _, inputs, out: out + 1)
    np.testing.assert_allclose(layer(x).numpy(), before + 1, atol=1e-5)
    layer.train()
    assert np.abs(layer(x).numpy() - before - 1).max() > 0.1


def test_also_train_names_parameters_or_their_layers(tmp_path):
    def model():
        layers = {"body": (8, 8), "head": (8, 2)}
        named = [(name, paddle.nn.Linear(*sizes)) for name, sizes in layers.items()]
        return paddle.nn.Sequential(("norm", paddle.nn.LayerNorm(8)), *named)

    paddle.set_device("cpu")
    tuned, fresh = model(), model()
    report = paddle_ext.add_lora(tuned, also_train=["head", "body.bias"])
    assert report.skipped == {"head": "also_train names its weight"}
    trainable = {name for name, parameter in tuned.named_parameters() if parameter.trainable}
    assert trainable == {"body.lora_a", "body.lora_b", "body.base.bias", "head.weight", "head.bias"}
    paddle_ext.save_lora(tuned, tmp_path / "lora")
    paddle_ext.add_lora(fresh, exclude="head")
    paddle_ext.load_lora(fresh, tmp_path / "lora")
    np.testing.assert_array_equal(to_array(fresh.head.weight), to_array(tuned.head.weight))
    with pytest.warns(UserWarning, match="also_train pattern 'haed' matches no parameter"):
        paddle_ext.add_lora(model(), also_train="haed")
