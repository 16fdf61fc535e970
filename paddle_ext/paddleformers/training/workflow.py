"""Runs PaddleFormers' own SFT or DPO, with our loader in the place of theirs."""

from __future__ import annotations

import contextlib
import importlib
from collections import Counter
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.nn import Layer

from paddle_ext._runtime.replacing import replacing_item
from paddle_ext.formats import QuantConfig
from paddle_ext.models.layers.report import Report
from paddle_ext.models.layers.walk import named_layers
from paddle_ext.models.patching import patch
from paddle_ext.paddleformers import attention, fused_rotary
from paddle_ext.paddleformers.building import Blueprint
from paddle_ext.paddleformers.compat.modeling import ATTENTION
from paddle_ext.paddleformers.filling import fill
from paddle_ext.paddleformers.loading import layers_to_quantize, left_out_on_request
from paddle_ext.paddleformers.their_lora import packed_base
from paddle_ext.paddleformers.training.settings import PACKED, Run, Settings


def _say(*lines: str) -> None:
    if paddle.distributed.get_rank() == 0:
        print("\n".join(f"paddle_ext: {line}" for line in lines), flush=True)


def _listed(settings: Settings) -> str:
    return ", ".join(f"{key}: {value}" for key, value in settings.items())


def _counted(title: str, by_layer: dict[str, str]) -> list[str]:
    return [f"{title} {count:4} x {what}" for what, count in Counter(by_layer.values()).items()]


class _Loader:
    """Stands in for the workflow's `AutoConfig` and `AutoModelForCausalLM`."""

    def __init__(self, run: Run) -> None:
        assert run.source
        self.run, self.source, self.report = run, run.source, Report()
        self.blueprints: dict[int, Blueprint] = {}

    def config(self, name: str, dtype: str, **_: Any) -> Any:
        fusion = {k: v for k, v in self.run.settings.items() if k == "apply_rope_fusion"}
        blueprint = Blueprint(self.run.folder, self.source, None, dtype, fusion)
        blueprint.config.name_or_path = name
        self.blueprints[id(blueprint.config)] = blueprint
        return blueprint.config

    def from_our_folder(self, auto: Any) -> Any:
        """For the tokenizer, which we have already downloaded."""

        def from_pretrained(name: str, **options: Any) -> Any:
            is_model = name == self.run.settings["model_name_or_path"]
            return auto.from_pretrained(str(self.run.folder) if is_model else name, **options)

        return SimpleNamespace(from_pretrained=from_pretrained)

    def _configs(self, model: Layer) -> dict[str, QuantConfig]:
        """By name, the layers that `compute_type` quantizes."""
        from paddleformers.quantization.quantization_config import QuantizationConfig
        from paddleformers.quantization.quantization_utils import parse_weight_quantize_algo

        if self.run.compute_type not in PACKED or self.source.layers:
            return {}
        theirs = QuantizationConfig(weight_quantize_algo=PACKED[self.run.compute_type])
        algos = {n: parse_weight_quantize_algo(theirs, n) for n in layers_to_quantize(model)}
        configs = {name: QuantConfig(algo) for name, algo in algos.items() if algo}
        theirs.quantization_linear_list = list(configs)  # Their export reads it.
        model.config.quantization_config = theirs
        return configs

    def model(self, config: Any) -> Layer:
        wanted = getattr(config, ATTENTION)
        is_possible = wanted not in attention.FUSED or attention.works(wanted, config)
        model = self.blueprints[id(config)].build(wanted if is_possible else None)
        configs, self.report = self._configs(model), patch(model)
        fill(model, self.source, configs, left_out_on_request(model, self.source, {}), True)
        model.train()
        return model


def _describe(model: Layer, report: Report) -> Iterator[str]:
    """`report` is that of the model without a `LoRAModel` around it."""
    inner = model.model if hasattr(model, "lora_config") else model
    later, prefix = patch(model), "" if inner is model else "model."
    replaced = report.replaced | {n.removeprefix(prefix): r for n, r in later.replaced.items()}
    for name, layer in named_layers(inner):
        if base := packed_base(layer):
            is_adapted = base is not layer
            replaced[name] = ("fused LoRA step on " if is_adapted else "") + str(base.packed_spec())
    yield from _counted("replaced", replaced)
    yield from _counted("left    ", later.skipped)
    rotary = "Paddle's fused kernel" if fused_rotary.is_installed(inner) else "plain ops"
    yield f"attention is {getattr(inner.config, ATTENTION)}, and the rotary embedding {rotary}"


def _patching(trainer: Callable[..., Any], loader: _Loader | None) -> Callable[..., Any]:
    def make(*, model: Layer, **options: Any) -> Any:
        _say(*_describe(model, loader.report if loader else Report()))
        if options.get("ref_model") is not None:
            patch(options["ref_model"])
        # They give DPO's reference to Fleet, which a single process has not started.
        is_alone = loader and paddle.distributed.get_world_size() == 1
        distribute = (lambda model: model) if is_alone else fleet.distributed_model
        with replacing_item(vars(fleet), "distributed_model", distribute):
            return trainer(model=model, **options)

    return make


def run_workflow(run: Run) -> None:
    from paddleformers.cli.train.tuner import run_tuner

    if run.left:
        _say(f"PaddleFormers loads the model, and we patch it, because of {', '.join(run.left)}")
    elif run.source and run.source.layers:
        _say("the model keeps its own quantization, whatever compute_type says")
    if run.changed:
        _say(f"there is no GPU, so the run has {_listed(run.changed)}")
    loader = _Loader(run) if run.source else None
    with contextlib.ExitStack() as stack:
        for stage in ("sft", "dpo"):
            names = vars(importlib.import_module(f"paddleformers.cli.train.{stage}.workflow"))
            trainer = f"{stage.upper()}Trainer"
            ours: dict[str, Any] = {trainer: _patching(names[trainer], loader)}
            if loader:
                ours |= {
                    n: loader.from_our_folder(names[n]) for n in ("AutoTokenizer", "AutoProcessor")
                }
                ours["AutoConfig"] = SimpleNamespace(from_pretrained=loader.config)
                ours["AutoModelForCausalLM"] = SimpleNamespace(
                    from_pretrained=lambda name, config, **_: loader.model(config),
                    from_config=loader.model,  # DPO's reference.
                )
            for name, value in ours.items():
                stack.enter_context(replacing_item(names, name, value))
        run_tuner(dict(run.settings))
