"""Finds the config of a published quantized checkpoint, and by it the checkpoint's reader."""

from __future__ import annotations

from typing import Any

from paddle_ext.checkpoint import Checkpoint
from paddle_ext.models.io.other_formats import NEEDED, refuse_other_format
from paddle_ext.models.io.published_formats import (
    Awq,
    CompressedTensors,
    Config,
    Gptq,
    PublishedFormat,
)

_BY_METHOD: dict[str, Any] = {"gptq": Gptq, "awq": Awq, "compressed-tensors": CompressedTensors}
# Older checkpoints have their config in a file of its own, whose name stands for the method.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# auto-round writes another method's tensors, as its `packing_format` says.
_AUTO_ROUND: dict[str, Config] = {
    packing: {"quant_method": method, "checkpoint_format": layout}
    for method, layout, packings in [
        ("gptq", None, ["None", "auto"]),
        ("gptq", "gptq", ["auto_round:auto_gptq", "auto_round:gptq", "auto_gptq"]),
        ("gptq", "gptq_v2", ["auto_round", "auto_round:gptqmodel"]),
        ("awq", None, ["auto_round:auto_awq", "auto_round:awq", "auto_awq"]),
    ]
    for packing in packings
}


def _config_of(file: Checkpoint) -> Config:
    """config.json's `quantization_config`, with whatever only a file of its own says."""
    homes = [
        home for home in (file.config(), file.config().get("text_config")) if type(home) is dict
    ]
    found = (
        home.get(key) for home in homes for key in ("quantization_config", "compression_config")
    )
    config = next((each for each in found if each and type(each) is dict), {})
    for name, method in _OWN_FILES.items():
        if own := file.config(name):
            for key in ("quant_method", "checkpoint_format", "format", "group_size"):
                if (
                    own.get(key)
                    and config.get(key)
                    and str(own[key]).lower() != str(config[key]).lower()
                ):
                    raise ValueError(
                        f"{key} is {own[key]!r} in {name} and {config[key]!r} in config.json, "
                        f"beside {file.path}; the two must agree"
                    )
            method = "gptq" if "desc_act" in own else method
            config = (
                {"quant_method": method} | own | {k: v for k, v in config.items() if v is not None}
            )
    return config


def _from_auto_round(file: Checkpoint, config: Config) -> Config:
    packing, data_type = str(config.get("packing_format")), config.get("data_type", "int")
    if (
        packing not in _AUTO_ROUND
        or data_type != "int"
        or config.get("act_bits") not in (None, 16, 32)
    ):
        raise ValueError(
            f"{file.path} is an auto-round checkpoint with the packing_format {packing!r:.60}, the "
            f"data_type {data_type!r:.60} and act_bits {config.get('act_bits')!r:.60}; it must "
            "have integer weights in GPTQ's or AWQ's layout, and 16-bit activations"
        )
    return config | _AUTO_ROUND[packing] | {"format": None}


def published_format(file: Checkpoint) -> PublishedFormat | None:
    """The reader of a GPTQ, AWQ or compressed-tensors checkpoint, or None for a float one."""
    refuse_other_format(file)
    config = _config_of(file)
    if "auto-round" in str(config.get("quant_method")).lower().replace("_", "-"):
        config = _from_auto_round(file, config)
    method = config.get("quant_method")
    packed = next((n for n in file.specs if n.endswith((".qweight", ".weight_packed"))), None)
    if cls := _BY_METHOD.get(str(method).lower().replace("_", "-")):
        reader: PublishedFormat = cls(file, config)
        if any(name.endswith(f".{cls.keys[0]}") for name in file.specs):
            return reader
    if packed:
        raise ValueError(
            f"{file.path} has the tensor {packed}, and its quant_method is {method!r}; the "
            "quantization_config in the config.json beside it must name the method that packed it: "
            + " or ".join(map(repr, [*_BY_METHOD, "auto-round"]))
        )
    if method and not cls:
        raise ValueError(
            f"{file.path} has the quant_method {method!r:.60}, which paddle_ext does not read; "
            + NEEDED
        )
    return None
