"""`from_pretrained`: a PaddleFormers model with our layers, quantized as it loads."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext.checkpoint import Checkpoint, PathLike
from paddle_ext.formats import QuantConfig
from paddle_ext.models.io import model_files
from paddle_ext.models.io.hub import local_path
from paddle_ext.models.layers import experts, in_place, originals
from paddle_ext.models.layers.kinds import ROUTERS, Kind, kind_of
from paddle_ext.models.layers.patterns import LEFT_OUT, Patterns, listed, matches
from paddle_ext.models.layers.report import Report, warn
from paddle_ext.models.layers.selection import choose_linear_layers
from paddle_ext.models.layers.walk import join, layer_at, layers_of_kind
from paddle_ext.models.lora import freezing, load_lora
from paddle_ext.models.lora.state import read_pair, unadaptable_reason
from paddle_ext.models.patching import patch
from paddle_ext.models.quantization import load_quantized, quantize
from paddle_ext.models.quantization.forwards import listed_batches
from paddle_ext.paddleformers.building import Blueprint, require_paddleformers, without_cache
from paddle_ext.paddleformers.compat.modeling import ATTENTION
from paddle_ext.paddleformers.configs import FAMILIES
from paddle_ext.paddleformers.filling import fill
from paddle_ext.paddleformers.folders import adapter_beside
from paddle_ext.paddleformers.sources import HEAD, Source, open_source


class Choice(NamedTuple):
    """A format, and the layers that get it."""

    config: QuantConfig
    include: Patterns = "*"
    exclude: Patterns = ()


def layers_to_quantize(model: Layer, include: Patterns = "*", exclude: Patterns = ()) -> list[str]:
    """No report is returned, so a layer that unexpectedly stays in float gives a warning."""
    owners, report = Counter(map(id, model.state_dict().values())), Report()
    layers = choose_linear_layers("from_pretrained", model, include, exclude, report)
    passed_over = {
        name: why
        for name, why in report.skipped.items()
        if why != LEFT_OUT and not kind_of(layer_at(model, name)) and not matches(name, ROUTERS)
    }
    for name, layer in layers.items():
        if why := in_place.unchangeable_reason(layer):
            passed_over[name] = why
        elif owners[id(layer.weight)] > 1:
            passed_over[name] = "its weight is tied to another layer's"
    chosen = [name for name in layers if name not in passed_over]
    if passed_over or not chosen:
        report = Report(skipped=passed_over or report.skipped)
        lines = str(report).partition("\n")[2]
        warn(f"from_pretrained quantizes {len(chosen)} layers, and leaves these in float:\n{lines}")
    return chosen


def _load_with_adapters(model: Layer, file: Checkpoint, ignore: Patterns) -> None:
    for name in model_files.described_layers(file, "adapters"):
        if reason := unadaptable_reason(layer := layer_at(model, name)):
            raise ValueError(f"{file.path} has an adapter for {name}, which cannot be ({reason})")
        _, up = read_pair(file, join(name, "lora_a"), join(name, "lora_b"), False)
        in_place.become_adapted(layer, len(up), None, 0.0)
    load_quantized(model, file.path, ignore=ignore)
    freezing.freeze_all_but_adapters(model)
    trained = set(json.loads(file.metadata.get(model_files.TRAINED, "[]")))
    for name, tensor in model.state_dict().items():
        if name in trained and isinstance(tensor, compat.Parameter):
            tensor.trainable = True
    originals.mark_as_unknown(model, [p for p in model.parameters() if p.trainable])


def left_out_on_request(model: Layer, source: Source, settings: dict[str, Any]) -> list[str]:
    """Patterns for the tensors that the caller's class or options leave no place for."""
    has_no_head = HEAD not in model.state_dict()
    first = settings.get("num_hidden_layers", len(source.shapes))
    indices = {n.partition("layers.")[2].partition(".")[0] for n in source.shapes}
    later = [f"layers.{i}.*" for i in indices if i.isdigit() and int(i) >= first]
    return [*later, *([HEAD] if has_no_head else [])]


def _quantize_in_memory(
    model: Layer, choices: Sequence[Choice], batches: list[Any] | None, progress: bool
) -> Report:
    whole = Report()
    for config, include, exclude in choices:
        options: dict[str, Any] = {"include": include, "exclude": exclude, "progress": progress}
        options |= {"zero_point": config.zero_point, "calibration": batches}
        with without_cache(model):
            report = quantize(model, config.algo, config.group_size, **options)
        whole.replaced |= report.replaced
        whole.errors |= report.errors
        whole.notes |= report.notes
    return whole


def _fill(
    model: Layer,
    source: Source,
    choices: Sequence[Choice],
    batches: list[Any] | None,
    ignore: Patterns,
    progress: bool,
) -> Report:
    report = Report()
    has_adapters = "adapters" in source.file.metadata
    # A model that we do not know may read a weight without calling its layer.
    in_memory = has_adapters or (batches and model.config.model_type not in FAMILIES)
    configs = {
        name: config
        for config, *patterns in (() if in_memory else choices)
        for name in layers_to_quantize(model, *patterns)
    }
    patch(model)
    if has_adapters:
        _load_with_adapters(model, source.file, ignore)
    else:
        report = fill(model, source, configs, ignore, progress, batches)
    if in_memory:
        report = _quantize_in_memory(model, choices, batches, progress)
    if adapter := adapter_beside(source.file):
        load_lora(model, adapter)
    return report


def load(
    folder: Path,
    choices: Sequence[Choice],
    calibration: Iterable[Any] | None = None,
    settings: dict[str, Any] | None = None,
    *,
    dtype: Any = None,
    model_class: Any = None,
    progress: bool = True,
    attn_implementation: str | None = None,
    ignore: Patterns = (),
) -> tuple[Layer, Report]:
    """`from_pretrained`, with any number of formats, and a report of what has been quantized."""
    source, settings = open_source(folder, model_class is None), settings or {}
    if choices and source.layers:
        raise ValueError(
            f"algo is {choices[0].config.algo!r}; it must be None, as {folder} is already quantized"
        )
    batches = None if calibration is None else listed_batches(calibration)
    model = Blueprint(folder, source, model_class, dtype, settings).build(attn_implementation)
    ignore = [*listed(ignore), *left_out_on_request(model, source, settings)]
    if source.is_converted and model.config.tensor_model_parallel_size > 1:
        raise ValueError(
            f"{folder} has fused layers that were made for one rank; tensor parallelism needs a "
            "checkpoint with Hugging Face's layers"
        )
    stored = experts.stacks_with_layers_in(source.shapes)
    with experts.separated(
        model, stored if source.is_converted else experts.stacks_of_models, whole := Report()
    ):
        report = _fill(model, source, choices, batches, ignore, progress)
    report.skipped |= whole.skipped
    for reason in set(whole.skipped.values()):
        warn(f"from_pretrained: {reason}")
    return model, report


def from_pretrained(
    name_or_folder: PathLike,
    algo: str | None = None,
    group_size: int = -1,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    zero_point: bool = False,
    calibration: Iterable[Any] | None = None,
    grad_precision: str | None = None,
    dtype: Any = None,
    model_class: Any = None,
    progress: bool = True,
    revision: str | None = None,
    attn_implementation: str | None = None,
    ignore: Patterns = (),
    **config: Any,
) -> Layer:
    """A PaddleFormers model, patched, and with `algo` quantized one layer at a time.

    The folder, or the hub's model, holds float weights, GPTQ, AWQ or compressed-tensors, or what
    `save_pretrained` or the `quantize` command wrote. The options up to `grad_precision` are those
    of `quantize`. `dtype` is by default the config's on a GPU, and float32 on the CPU.
    `model_class` is by default `AutoModelForCausalLM`. `revision` is a branch, tag or commit on the
    hub. `attn_implementation` is "eager", "sdpa" or "flashmask", and by default the fastest that
    works on this device. `ignore` has patterns for tensors that the model may lack. Any other
    option sets that attribute of the config.
    """
    choices = []
    if algo is not None:
        choices = [Choice(QuantConfig(algo, group_size, zero_point), include, exclude)]
        choices[0].config.format.check_grad_precision(grad_precision)
    elif group_size != -1 or zero_point or calibration is not None or include != "*" or exclude:
        raise ValueError(
            "algo is None; group_size, zero_point, calibration, include and exclude need one"
        )
    options: dict[str, Any] = {
        "dtype": dtype,
        "model_class": model_class,
        "progress": progress,
        "ignore": ignore,
    }
    options["attn_implementation"] = config.pop(ATTENTION, attn_implementation)
    require_paddleformers()
    model, _ = load(local_path(name_or_folder, revision), choices, calibration, config, **options)
    model.config.name_or_path = name_or_folder
    for layer in layers_of_kind(model, Kind.QUANTIZED).values():  # Grouped experts have 16 bits.
        layer.quant_config.format.check_grad_precision(grad_precision)
        layer.grad_precision = grad_precision
    return model
