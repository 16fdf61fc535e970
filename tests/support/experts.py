"""A mixture of experts in float64, and its gradients by differences."""

import numpy as np
import paddle

from paddle_ext import nn, ops
from paddle_ext._runtime.arrays import to_array
from paddle_ext.check import reference
from paddle_ext.formats.experts import encode_experts, ffn


def floats(rng, experts=3, hidden=128, inner=64, dtype="float16"):
    shapes = [(experts, hidden, 2 * inner), (experts, inner, hidden)]
    return [rng.normal(0, shape[1] ** -0.5, shape).astype(dtype) for shape in shapes]


def dense(experts):
    """The two stacks that a `fastdeploy.Experts` with one scale a channel stands for."""
    stacks = []
    for weight in experts[:2]:
        matrices = zip(*map(to_array, weight), strict=True)
        stack = np.stack([reference.dequantize(experts.algo, each) for each in matrices])
        stacks.append(reference.wide(reference.unshuffle(stack) if experts.shuffled else stack))
    return stacks


def mixture(x, ids, weights, up_gate, down):
    gate, up = np.split(np.einsum("th,tjhn->tjn", x, up_gate[ids]), 2, -1)
    return np.einsum("tj,tji,tjih->th", weights, gate / (1 + np.exp(-gate)) * up, down[ids])


def routed(x, logits, top_k, normalize, up_gate, down):
    ids = np.argsort(-logits.real, 1, kind="stable")[:, :top_k]
    powers = np.exp(logits)
    weights = np.take_along_axis(powers, ids, 1)
    return mixture(
        x, ids, weights / (weights if normalize else powers).sum(1, keepdims=True), up_gate, down
    )


def row_gradients(function, array, dy):
    """Where row t of the result depends on row t of `array` alone. A complex step is exact."""
    steps = 1e-30j * np.eye(array.shape[1])
    return np.stack([(function(array + step).imag * dy).sum(1) for step in steps], 1) / 1e-30


def assert_near(result, expected, tolerance=4e-3):
    """By default for a chain of fp16 steps."""
    result = to_array(result).astype("float64")
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_right_gradients(test, algo, normalize):
    """Through moe_dispatch, the experts' op and moe_combine."""
    experts = encode_experts(*test.tensors(*floats(test.rng, 5, 64)), algo=algo)
    x, dy, logits = (
        test.normal((7, 64), "float16"),
        test.normal((7, 64), "float16"),
        test.normal((7, 5)),
    )
    leaves = test.tensors(x, logits, trainable=True)
    by_expert, ends, weights, rows = ops.moe_dispatch(*leaves, 2, normalize=normalize)
    packed = nn.GroupedExperts(experts).state_dict()
    out = ops.moe_combine(ffn(algo, by_expert, ends, **packed), weights, rows)
    x_grad, logits_grad = paddle.grad(out, leaves, test.tensor(dy))
    x, logits, stacks = reference.wide(x), reference.wide(logits), dense(experts)
    assert_near(x_grad, row_gradients(lambda x: routed(x, logits, 2, normalize, *stacks), x, dy))
    assert_near(
        logits_grad, row_gradients(lambda z: routed(x, z, 2, normalize, *stacks), logits, dy)
    )
