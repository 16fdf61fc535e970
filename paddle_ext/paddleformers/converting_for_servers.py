"""The `quantize` command's `--format`: from a model's folder to one that a server loads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from paddle_ext.checkpoint import Checkpoint
from paddle_ext.formats import INT2, INT4, INT8, QuantConfig
from paddle_ext.models.io.writing import refuse_to_replace
from paddle_ext.models.layers.experts import separate_for_good
from paddle_ext.models.layers.kinds import Kind
from paddle_ext.models.layers.patterns import Patterns, choose, matches
from paddle_ext.models.layers.walk import layers_of_kind
from paddle_ext.models.serving import compressed_tensors, fastdeploy
from paddle_ext.paddleformers import serving
from paddle_ext.paddleformers.building import Blueprint, require_paddleformers
from paddle_ext.paddleformers.converting import WINDOW_SIZE, WINDOWS, calibration_batches
from paddle_ext.paddleformers.loading import Choice, load
from paddle_ext.paddleformers.saving import save_pretrained
from paddle_ext.paddleformers.sources import open_source


def _two_bit_layers(layers: list[str], include: Patterns, exclude: Patterns) -> list[str]:
    names = {name: [name, f"{name}.mlp"] for name in layers}
    chosen = choose("quantize", names, include, exclude, "layer of experts")
    if not chosen or chosen != set(layers[-len(chosen) :]):
        raise ValueError(
            f"--include and --exclude choose {sorted(chosen)} for int2; "
            f"{fastdeploy.NAME} needs consecutive layers that end with the last"
        )
    return layers[-len(chosen) :]


def _for_fastdeploy(
    config: Any, quant_config: QuantConfig, include: Patterns = "*", exclude: Patterns = ()
) -> list[Choice]:
    """The patterns choose the layers whose experts are int2. The others' are int4."""
    fastdeploy.check_layer("--algo", quant_config, is_expert=True)
    algo, count = quant_config.algo, config.num_hidden_layers
    first = config.moe_layer_start_index if config.get("moe_num_experts") else count
    if not (layers := [f"model.layers.{i}" for i in range(first, count)]) and algo != INT8.algo:
        raise ValueError(f"--algo is {algo}; it must be {INT8.algo}, as the model has no experts")
    if algo == INT2.algo:
        chosen = _two_bit_layers(layers, include, exclude)
        by_algo = {algo: chosen, INT4.algo: layers[: -len(chosen)]}
    elif include != "*" or exclude:
        raise ValueError(f"--include and --exclude need --algo {INT2.algo} for {fastdeploy.NAME}")
    else:
        by_algo = {algo: layers}
    experts = {algo: [f"{name}.mlp.experts.*" for name in each] for algo, each in by_algo.items()}
    choices = [Choice(QuantConfig(algo), each) for algo, each in experts.items() if each]
    return [Choice(QuantConfig(INT8.algo), "*", ["experts.*"] if layers else []), *choices]


def _stored_dtype(file: Checkpoint) -> str | None:
    """If there is only one. A router is float32 in any model."""
    others = (s for name, s in file.specs.items() if not matches(name, ["gate.*", "moe_statics.*"]))
    found = {spec.dtype for spec in others if spec.is_float}
    return found.pop() if len(found) == 1 else None


def quantize_for_server(
    source: Path,
    target: Path,
    format: str,
    ranks: int = 1,
    calibration: Path | None = None,
    windows: int = WINDOWS,
    window_size: int = WINDOW_SIZE,
    **options: Any,
) -> None:
    """`options` are those of `quantize`. A model that is already quantized takes none.

    What the config and the options settle is checked before the model is read.
    """
    serving.check_format(format, ranks)
    require_paddleformers()
    opened = open_source(folder := source.parent if source.is_file() else source, True)
    for path in target.glob("*.safetensors"):
        refuse_to_replace(opened.file, path)
    serving.folder_for(target, format, ranks, {"config.json": {}}, {})
    serving.check_config(config := Blueprint(folder, opened, None, None, {}).config, format, ranks)
    fields: dict[str, Any] = {
        key: options.pop(key) for key in ("algo", "group_size", "zero_point") if key in options
    }
    if opened.layers and (given := [*fields, *options, *(["calibration"] if calibration else [])]):
        raise ValueError(f"{given[0]} is given; it must not be, as {folder} is already quantized")
    quant_config, choices = QuantConfig(**fields), []
    if not opened.layers and format == fastdeploy.NAME:
        choices = _for_fastdeploy(config, quant_config, **options)
    elif not opened.layers:
        compressed_tensors.check_layer("--algo", quant_config)
        choices = [Choice(quant_config, **options)]
    batches = (
        calibration_batches(folder, calibration, windows, window_size) if calibration else None
    )
    model, report = load(
        folder, choices, batches, dtype=None if batches else _stored_dtype(opened.file)
    )
    if batches:
        print(report)
    separate_for_good(model)
    save_pretrained(model, target, format=format, ranks=ranks)
    size = sum(path.stat().st_size for path in target.rglob("*.safetensors")) / 2**20
    count = len(layers_of_kind(model, Kind.QUANTIZED))
    print(f"{target} is in the format {format}, with {count} quantized layers: {size:.2f} MiB")
