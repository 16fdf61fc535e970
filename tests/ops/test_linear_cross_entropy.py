"""The head and the loss in one op, as users call it. Its family has the tests against float64."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from support import (
    HALVES,
    MODES,
    OpTest,
    also_on_gpu,
    forced_amp,
    needs_gpu,
    skipping_without_gpu_kernel,
)
from support.family_test import native_calls

import paddle_ext
from paddle_ext import functional, nn
from paddle_ext.check.arrays import to_array
from paddle_ext.ops import layers


def exact(x, weight, bias, labels, weights):
    """Each row's loss and the three gradients in float64, for a [K, N] weight."""
    x, weight, bias = (np.asarray(a, "float64") for a in (x, weight, bias))
    logits = x @ weight + bias
    return from_logits(logits, x, weight, labels, weights)


def from_logits(logits, x, weight, labels, weights, rounding=np.asarray):
    logits, is_kept = logits - logits.max(1, keepdims=True), labels != -100
    softmax = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    onehot = np.arange(weight.shape[1]) == labels[:, None]
    losses = -np.log(np.where(is_kept, (softmax * onehot).sum(1), 1))
    grad = rounding((softmax - onehot) * (weights * is_kept)[:, None]).astype("float64")
    return losses, *(rounding(g) for g in (grad @ weight.T, x.T @ grad, grad.sum(0)))


def error(result, expected):
    return np.linalg.norm(to_array(result).astype("float64") - expected) / np.linalg.norm(expected)


class Loss(paddle.nn.Layer):
    def __init__(self, transposed, reduction):
        super().__init__()
        self.options = {"transpose_weight": transposed, "reduction": reduction}

    def forward(self, x, weight, bias, labels):
        return functional.linear_cross_entropy(x, weight, labels, bias, **self.options)


class LossTest(OpTest):
    def setUp(self):
        super().setUp()
        self.switch_tf32_off()

    def inputs(self, rows=21, k=24, n=50, dtype="float32"):
        labels = self.rng.integers(0, n, rows)
        labels[1::4] = -100
        arrays = self.normal((rows, k)), self.normal((k, n), spread=k**-0.5), self.normal(n)
        return [array.astype(dtype) for array in arrays], labels


@also_on_gpu
class TestLoss(LossTest):
    def test_each_reduction_and_layout_in_each_mode(self):
        arrays, labels = self.inputs()
        cases = itertools.product(MODES, ["mean", "sum", "none"], [(0,), (0, 1, 2), (2,)])
        for index, (mode, reduction, trained) in enumerate(cases):
            if mode != "dygraph":
                self.need_builtins()
            transposed, seed = index % 2 == 1, self.normal(21 if reduction == "none" else ())

            given = [arrays[0], arrays[1].T.copy() if transposed else arrays[1], arrays[2], labels]
            share = 1 / (labels != -100).sum() if reduction == "mean" else 1
            losses, *grads = exact(*arrays, labels, seed * share)
            grads[1] = grads[1].T if transposed else grads[1]
            case = self.subTest(mode=mode, reduction=reduction, trained=trained)
            with case, skipping_without_gpu_kernel():
                out, found = self.differentiate(
                    mode, Loss(transposed, reduction), given, trained, seed
                )
                self.assert_close(out, losses if reduction == "none" else share * losses.sum())
                wanted = [g if i in trained else None for i, g in enumerate(grads)]
                self.assert_all_close(found[:3], wanted)

    def test_as_accurate_as_the_fp32_loss_on_16_bit_logits(self):
        """With the loss scaled for fp16, and in four chunks."""
        for dtype, scale in zip(HALVES, (1024, 1), strict=True):
            arrays, labels = self.inputs(256, 64, 2000, dtype)
            weights = scale / (labels != -100).sum()
            _, *grads = exact(*arrays, labels, weights)
            x, weight, bias = (a.astype("float64") for a in arrays)
            logits = (x @ weight + bias).astype(dtype).astype("float64")
            theirs = from_logits(logits, x, weight, labels, weights, lambda a, t=dtype: a.astype(t))
            for count in (3, 1):
                leaves = [self.tensor(a, i < count) for i, a in enumerate(arrays)]
                head = layers.float_operands(*leaves[1:], False)
                loss = layers.linear_cross_entropy(
                    leaves[0], head, self.tensor(labels), chunk_rows=48
                )
                ours = paddle.grad(loss, leaves[:count], self.tensor(np.array(scale, "float32")))
                with self.subTest(dtype=dtype, count=count):
                    self.assertAlmostEqual(
                        float(loss), theirs[0].sum() * weights / scale, delta=1e-4
                    )
                    for own, other, grad in zip(ours, theirs[1:], grads, strict=False):
                        self.assertLess(error(own, grad), 1.25 * error(other, grad))

    def test_a_second_backward_gives_the_same(self):
        arrays, labels = self.inputs()
        leaves, seed = self.tensors(*arrays, trainable=True), self.tensor(np.array(3, "float32"))
        loss = functional.linear_cross_entropy(leaves[0], leaves[1], self.tensor(labels), leaves[2])
        grads = exact(*arrays, labels, 3 / (labels != -100).sum())[1:]
        for _ in range(3):
            self.assert_all_close(paddle.grad(loss, leaves, seed, retain_graph=True), grads)

    def test_an_ignored_row_is_never_read(self):
        (x, weight, bias), labels = self.inputs()
        losses, x_grad, *_ = exact(x, weight, bias, labels, 1)
        x[labels == -100], labels[labels == -100] = np.nan, 7777
        leaf, *rest = self.tensor(x, True), *self.tensors(weight, labels, bias)
        loss = functional.linear_cross_entropy(leaf, *rest, ignore_index=7777, reduction="sum")
        seed = self.tensor(np.ones((), "float32"))
        self.assert_all_close([loss, *paddle.grad(loss, leaf, seed)], [losses.sum(), x_grad])

    def test_nothing_but_ignored_labels_gives_zeros(self):
        arrays, labels = self.inputs()
        x, weight, _ = self.tensors(*arrays, trainable=True)
        loss = functional.linear_cross_entropy(x, weight, self.tensor(0 * labels - 100))
        results = [loss, *paddle.grad(loss, [x, weight], self.tensor(np.ones((), "float32")))]
        self.assertFalse(any(to_array(result).any() for result in results))

    def test_a_bias_of_minus_infinity_rules_a_class_out(self):
        (x, weight, bias), labels = self.inputs(n=96)
        labels[labels >= 0] %= 8
        bias[8:] = -np.inf
        loss = functional.linear_cross_entropy(
            *self.tensors(x, weight, labels, bias), reduction="none"
        )
        self.assert_close(loss, exact(x, weight[:, :8], bias[:8], labels, 1)[0])

    def test_a_label_out_of_range(self):
        (x, weight, _), labels = self.inputs()
        for labels[4] in (50, -1):
            leaf, *rest = self.tensor(x, True), *self.tensors(weight, labels)
            if self.device == "cpu":
                pattern = rf"labels\[4\] is {labels[4]}; it must be from 0 to 49"
                self.assert_refused(pattern, functional.linear_cross_entropy, leaf, *rest)
                continue
            losses = functional.linear_cross_entropy(leaf, *rest, reduction="none")
            (x_grad,) = paddle.grad(losses, leaf, self.tensor(np.ones(21, "float32")))
            for result in (losses, x_grad):
                is_nan = np.isnan(to_array(result)).reshape(21, -1)
                np.testing.assert_array_equal(
                    is_nan.T, np.tile(np.arange(21) == 4, (is_nan.shape[1], 1))
                )


class TestLossInPrograms(LossTest):
    def test_against_paddles_own_with_a_tied_embedding(self):
        table, ids = paddle.nn.Embedding(50, 24), paddle.randint(0, 50, [3, 7])
        for labels, reduction in itertools.product([ids, ids.unsqueeze(-1)], ["mean", "none"]):
            x = table(ids).tanh()
            logits = paddle.matmul(x, table.weight, transpose_y=True)
            theirs = F.cross_entropy(logits, labels, reduction=reduction)
            ours = functional.linear_cross_entropy(
                x, table.weight, labels, transpose_weight=True, reduction=reduction
            )
            self.assert_close(ours, theirs)
            self.assert_close(
                *(paddle.grad(y, table.weight, retain_graph=True)[0] for y in (ours, theirs))
            )

    def test_through_a_quantized_and_adapted_layer_with_and_without_a_hook(self):
        model = paddle.nn.Sequential(paddle.nn.Linear(100, 50))
        paddle_ext.quantize(model, "weight_only_int4", progress=False)
        paddle_ext.add_lora(model, 4)
        head, labels = model[0], paddle.randint(0, 50, [3, 7])
        head.lora_b.set_value(self.normal((4, 50), spread=0.1))
        x, found = self.tensor(self.normal((3, 7, 100)), True), []
        for expected in ("linear_cross_entropy", "weight_only_lora_layer"):
            with paddle.no_grad(), native_calls() as calls:
                nn.linear_cross_entropy(x, head, labels)
            self.assertEqual([call.form for call in calls], [expected])
            loss = nn.linear_cross_entropy(x, head, labels, reduction="none")
            found.append([loss, *paddle.grad(loss, [x, head.lora_a, head.lora_b])])
            head.register_forward_post_hook(lambda *_: None)
        for fused, separate in zip(*found, strict=True):
            self.assertEqual(fused.shape, separate.shape)
            self.assertLess(error(fused, to_array(separate)), 0.004)

    def test_amp_casts_as_for_matmul(self):
        for dtype in HALVES:
            arrays, labels = self.inputs(dtype=dtype)
            leaves = self.tensors(*(a.astype("float32") for a in arrays), trainable=True)
            with forced_amp("O1", dtype):
                loss = functional.linear_cross_entropy(*leaves[:2], self.tensor(labels), leaves[2])
            halves = self.tensors(*arrays, trainable=True)
            plain = functional.linear_cross_entropy(*halves[:2], self.tensor(labels), halves[2])
            self.assert_same_bits(loss, plain)
            for grad, half in zip(
                paddle.grad(loss, leaves), paddle.grad(plain, halves), strict=True
            ):
                self.assert_same_bits(grad, to_array(half).astype("float32"))

    def test_bad_arguments(self):
        (x, weight, bias), labels = self.inputs()
        x, weight, bias, labels = self.tensors(x, weight, bias, labels)
        loss = functional.linear_cross_entropy
        self.assert_refused(
            "reduction is 'max'; it must be 'mean'", loss, x, weight, labels, reduction="max"
        )
        self.assert_refused("labels is a list", loss, x, weight, [1])
        self.assert_refused(
            r"labels has shape \[50\]; it must be \[21\]", loss, x, weight, bias.astype("int64")
        )
        self.assert_refused("labels has dtype float32", loss, x, weight, bias)
        self.assert_refused("layer is a Tensor", nn.linear_cross_entropy, x, weight, labels)


@needs_gpu
@pytest.mark.xdist_group("large")
class TestLossMemory(OpTest):
    device, poison = "gpu", False

    def test_the_weights_gradient_is_made_once_and_the_logits_never(self):
        rows, k, n = 4096, 1024, 128256
        x, weight = (
            self.tensor(np.zeros(shape, "bfloat16"), True) for shape in [(rows, k), (n, k)]
        )
        labels, seed = self.tensors(np.zeros(rows, "int64"), np.array(0.5, "float32"))
        cuda = paddle.device.cuda
        # The peak cannot be reset, so memory is first filled up to it.
        ballast = paddle.empty([cuda.max_memory_allocated() - cuda.memory_allocated() + 1], "uint8")
        before = cuda.memory_allocated()
        loss = functional.linear_cross_entropy(x, weight, labels, transpose_weight=True)
        grads = paddle.grad(loss, [x, weight], seed)
        extra = cuda.max_memory_allocated() - before - sum(2 * np.prod(g.shape) for g in grads)
        del ballast
        self.assertLess(extra, 300 << 20)
