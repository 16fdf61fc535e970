"""Every suite, and the loop that measures them."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace

import paddle
import torch
import upstream

from benchmark import (
    block,
    decoding,
    experts,
    harness,
    linear,
    lora,
    loss,
    moe,
    norms,
    random_sizes,
    rank_attention,
    scaling,
    weight_only,
    wintx,
)
from benchmark.harness import Case
from benchmark.report import Result
from paddle_ext._runtime.compat import builtins_work_on_gpu

SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "layer_norm_grad": norms.backward,
    "layer_norm_grad_random": random_sizes.layer_norm,
    "layer_norm": norms.forward,
    "layer_norm_grad_sweep": norms.backward_sweep,
    "layer_norm_sweep": norms.forward_sweep,
    "fused_norms": norms.fused,
    "winx_unzip": wintx.unzip,
    "rank_attention_grad": rank_attention.param_grad,
    "rank_attention": rank_attention.products,
    "rank_attention_grad_random": partial(random_sizes.rank_attention, True),
    "rank_attention_random": partial(random_sizes.rank_attention, False),
    "rank_attention_hot_rows": rank_attention.hot_rows,
    "linear_v2_grad": linear.backward,
    "linear_v2_grad_random": random_sizes.linear,
    "linear_v2": linear.forward,
    "weight_only_linear_grad": weight_only.backward,
    "weight_only_linear": weight_only.forward,
    "weight_only_peers": weight_only.peers,
    "weight_only_older_gpus": weight_only.as_older_gpus,
    "weight_only_zero_point": weight_only.zero_point,
    "weight_only_groups_of_32": weight_only.groups_of_32,
    "weight_only_fp16_scales": weight_only.fp16_scales,
    "weight_only_fp8_grad": weight_only.fp8,
    **{
        f"weight_only_random_int{bits}{suffix}": partial(
            random_sizes.weight_only, bits, bool(suffix)
        )
        for bits in (4, 8)
        for suffix in ("", "_grad")
    },
    "decoding": decoding.cases,
    "decoding_products": decoding.single_products,
    "lora": lora.layers,
    "lora_ranks": lora.ranks,
    "linear_cross_entropy": loss.cases,
    "winx_zip": wintx.encoding,
    "wintx_linear": wintx.forward,
    "wintx_linear_grad": wintx.backward,
    "moe_expert_ffn": moe.weight_only,
    "moe_expert_ffn_wint2": moe.int2,
    "grouped_experts": experts.cases,
    "block": block.cases,
    "scaling": scaling.cases,
}


def measure(case: Case) -> dict[str, float]:
    eager = SimpleNamespace(replay=case.ours, reset=lambda: None)
    graphs = {
        "ours": eager if case.is_eager else harness.PaddleGraph(case.ours),
        "floor": harness.torch_graph(case.floor),
    }
    graphs |= {name: harness.torch_graph(call) for name, call in case.peers.items()}
    graphs |= {name: harness.PaddleGraph(call) for name, call in case.paddle_peers.items()}
    if case.builtin and builtins_work_on_gpu() and (builtin := case.builtin()):
        graphs["Paddle's op"] = harness.PaddleGraph(builtin)
    return harness.time_graphs(graphs)


def measure_suites(names: Sequence[str], seed: int = 0) -> tuple[list[Result], list[str]]:
    """The times, and a line for each result that misses the tolerance."""
    torch.manual_seed(seed)
    setup = (
        f"{torch.cuda.get_device_name()}, Paddle {paddle.__version__}, "
        f"PyTorch {torch.__version__}, {datetime.date.today()}"
    )
    if not upstream.is_built():
        print(upstream.HOW_TO_BUILD, file=sys.stderr)
    results, errors = [], []
    for suite in names:
        for case in SUITES[suite]():
            errors += [f"{suite} {line}" for line in harness.errors(case)]
            times = measure(case)
            results.append(Result(suite, case.shape, *case.kernel, times, setup, case.peak_bytes))
            listed = "  ".join(f"{name} {time:.1f}" for name, time in times.items())
            listed += "".join(f"  {n} {b / 2**20:.0f} MiB" for n, b in case.peak_bytes.items())
            print(
                f"{suite} {case.shape}: {results[-1].speed_up():.2f} vs the floor  {listed}",
                flush=True,
            )
    return results, errors
