"""The tools on Paddle's FusedLinear and on Fleet's parallel layers."""

import copy
import pickle

import numpy as np
import paddle
import pytest
from paddle.incubate.nn import FusedLinear
from paddle.nn import Linear, Sequential
from support import MODES, gloo, to_static
from support.models import BFLOAT16_STEPS, Gemma, adapt, assert_near, quantize, randomized

import paddle_ext
from paddle_ext import load_lora, merge_lora, nn, patch, save_lora, unpatch


@pytest.fixture
def x():
    paddle.set_device("cpu")
    paddle.seed(0)
    return paddle.randn([4, 64])


@pytest.mark.parametrize("size", [64, 48])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tools", [(patch, quantize, adapt), (adapt, quantize), (patch, adapt)])
def test_a_fused_linear_follows_a_linear(x, tmp_path, tools, transposed, size):
    def turned(weight):
        return weight.numpy().T.copy() if transposed else weight.numpy()

    def make():
        fused = FusedLinear(64, size, transpose_weight=transposed)
        fused.set_state_dict({"weight": turned(first.weight), "bias": first.bias})
        return Sequential(fused)

    first = randomized(Linear(64, size))
    model, twin = make(), Sequential(copy.deepcopy(first))
    for tool in (*tools, merge_lora):
        if tool is merge_lora:
            for each in (model, twin):
                each(x).square().sum().backward()
            assert_near(model[0].lora_a.grad, twin[0].lora_a.grad)
            for mode in MODES[2:]:
                assert_near(to_static(copy.deepcopy(model), full_graph=mode != "sot")(x), twin(x))
        for each in (model, twin):
            paddle.seed(0)
            assert len(tool(each).replaced) == 1
        assert isinstance(model[0], FusedLinear) and not isinstance(model[0], Linear)
        assert_near(model(x), twin(x))
        assert_near(model[0].weight, turned(twin[0].weight))
    unpatch(model)
    assert (type(model[0]) is FusedLinear) == (patch in tools)

    quantize(model := make())
    paddle_ext.save_quantized(model, tmp_path / "model")
    paddle_ext.load_quantized(fresh := make(), tmp_path / "model")
    np.testing.assert_array_equal(fresh(x), model(x))


def test_a_norm_that_scales_by_one_plus_its_weight(x):
    model = Sequential(randomized(Gemma(64)))
    twin = copy.deepcopy(model)
    assert patch(model, {Gemma: nn.ZeroCenteredRMSNorm}).replaced
    for each in (model, twin):
        (each(x) * x).sum().backward()
    assert_near(model(x), twin(x))
    assert_near(model[0].weight.grad, twin[0].weight.grad)
    assert_near(nn.ZeroCenteredRMSNorm(64)(x), nn.RMSNorm(64)(x))


def test_an_expert_of_one_rank_stays_out_of_fleets_broadcast(x):
    model = Sequential(Linear(64, 16, bias_attr=False), Linear(16, 4, bias_attr=False))
    model[0].weight.no_sync = model[0].weight.is_distributed = True
    for tool in (quantize, adapt, merge_lora):
        tool(model)
        model(x)
        assert all(p.dtype == paddle.float32 for p in model.parameters())
        for name, tensor in model.state_dict().items():
            marks = [bool(getattr(tensor, key, False)) for key in ("no_sync", "is_distributed")]
            assert marks == [name.startswith("0")] * 2, name


CASES = {
    "patched": [patch],
    "adapted": [paddle_ext.add_lora],
    "int4": [patch, lambda model: quantize(model, "weight_only_int4", 64), paddle_ext.add_lora],
    "int4 last": [paddle_ext.add_lora, lambda model: quantize(model, "weight_only_int4", 64)],
}
SHAPES = {"0.weight": (64, 256), "0.bias": (256,), "1.weight": (256, 64), "1.bias": (64,)}
SHAPES |= {"0.lora_a": (64, 8), "0.lora_b": (8, 256), "1.lora_a": (256, 8), "1.lora_b": (8, 64)}


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.2, shape).astype("float32")


def part(array, shape, rank):
    """The rank's half of an array, along the axis where `shape` is smaller, if there is one."""
    axes = [axis for axis, size in enumerate(shape) if size != array.shape[axis]]
    return np.split(array, 2, axes[0])[rank].copy() if axes else array


def trained(model, tools, rank=0, rows=8):
    """The output and the gradients, and then the output after merging."""
    for name, parameter in model.named_parameters():
        parameter.set_value(part(normal(*SHAPES[name]), parameter.shape, rank))
    for tool in tools:
        assert len(tool(model).replaced) == 2
    for name, parameter in model.named_parameters():
        if "lora" in name:
            parameter.set_value(part(normal(*SHAPES[name]), parameter.shape, rank))
    x = paddle.to_tensor(part(normal(8, 64), [rows, 64], rank), stop_gradient=False)
    out = model(x)
    out.backward(paddle.to_tensor(part(normal(64, 8).T.copy(), out.shape, rank)))
    found = {"out": out, "x": x.grad} | {
        n: p.grad for n, p in model.named_parameters() if p.trainable
    }
    if paddle_ext.add_lora in tools:
        save_lora(model, f"lora{rank}")
        load_lora(model, f"lora{rank}")
        merge_lora(model)
        found["merged"] = model(x)
    return {name: tensor.numpy() for name, tensor in found.items()}


def test_two_ranks_give_the_results_of_one(x, tmp_path, monkeypatch):
    if not hasattr(paddle.distributed.fleet.DistributedStrategy(), "hybrid_configs"):
        pytest.skip("this Paddle's Fleet cannot start with the installed protobuf")
    monkeypatch.chdir(tmp_path)
    gloo.run_in_two_processes(__file__, tmp_path)
    ranks = [pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)]
    assert len(ranks[0]) == 3 * len(CASES)
    for style, case in ranks[0]:
        whole = trained(Sequential(Linear(64, 256), Linear(256, 64)), CASES[case])
        results = [each[style, case] for each in ranks]
        if style == "sequence" and "1.bias" in whole:  # Fleet's trainers add up these terms.
            results[0]["1.bias"] = results[1]["1.bias"] = sum(each["1.bias"] for each in results)
        for rank, found in enumerate(results):
            assert found.keys() == whole.keys()
            for name, array in found.items():
                share = BFLOAT16_STEPS if "int4" in case and name != "merged" else 1e-5
                assert_near(array, part(whole[name], array.shape, rank), share)


def check_what_ranks_share(model, rank):
    paddle.seed(rank)
    x = paddle.to_tensor(normal(8, 64))
    model[0].mp_async_allreduce = True
    assert "overlaps its product" in patch(model).skipped["0"]
    exact = x @ model[0].weight + model[0].bias
    quantize(model)
    assert_near(model[0](x), exact, BFLOAT16_STEPS)
    paddle_ext.add_lora(model)
    total = model[0].lora_a.detach().clone()
    paddle.distributed.all_reduce(total)
    np.testing.assert_array_equal(total, 2 * model[0].lora_a)
    shards = {n for n, t in model.state_dict().items() if getattr(t, "is_distributed", False)}
    packed = {f"{i}.base.{key}" for i in range(2) for key in ("quant_weight", "weight_scale")}
    assert shards == packed | {"0.base.bias", "0.lora_b", "1.lora_a"}
    if hasattr(paddle.nn.Layer, "sharded_state_dict"):
        state = model.sharded_state_dict()
        assert state["0.lora_b"].global_shape == (8, 256) == state["1.lora_a"].global_shape[::-1]
        assert f"1.base.quant_weight_{rank}_of_2" in state
    with pytest.raises(ValueError, match="0 is split across ranks"):
        save_lora(model, "peft", format="peft")


def main():
    from paddle.distributed.fleet import meta_parallel as tensor
    from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

    def make(style):
        column, row = tensor.ColumnParallelLinear, tensor.RowParallelLinear
        if style == "sequence":
            column, row = sequence.ColumnSequenceParallelLinear, sequence.RowSequenceParallelLinear
        return Sequential(
            column(64, 256, has_bias=True, gather_output=style == "gathered"),
            row(256, 64, has_bias=True, input_is_parallel=style != "gathered"),
        )

    rank, results = gloo.start_tensor_parallelism(), {}
    for style in ("split", "gathered", "sequence"):
        for case, tools in CASES.items():
            results[style, case] = trained(
                make(style), tools, rank, 4 if style == "sequence" else 8
            )
    check_what_ranks_share(make("split"), rank)
    with open(f"{rank}.pickle", "wb") as file:
        pickle.dump(results, file)
    paddle.distributed.barrier()


if __name__ == "__main__":
    main()
