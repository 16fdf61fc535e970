"""PEFT's adapter_config.json: the options that we can follow, and each layer's rank and alpha."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

# With any of these, an adapter computes something else than x @ A @ B * scaling.
_LACKED = ["use_dora", "lora_bias", "use_qalora", "use_bdlora"]
_LACKED += ["layer_replication", "trainable_token_indices", "alora_invocation_tokens"]
_LACKED += ["arrow_config", "kasa_config", "monteclora_config", "megatron_config"]
# The other ways to start an adapter change the base weights, and PEFT repeats that when it loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_UNDERSTOOD = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"}
_UNDERSTOOD |= {"peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"}
_UNDERSTOOD |= {"base_model_name_or_path", "revision", "target_modules", "exclude_modules"}
_UNDERSTOOD |= {"layers_to_transform", "layers_pattern", "modules_to_save", "ensure_weight_tying"}
_UNDERSTOOD |= {"bias", "fan_in_fan_out", "init_lora_weights", "eva_config", "megatron_core"}
_UNDERSTOOD |= {"qalora_group_size", "velora_config", "runtime_config", "target_parameters"}

_MAX_PATTERNS = 1 << 14
_FIRST_MATCHES = r"""
import json, re, sys
patterns, names = json.load(sys.stdin)
patterns = {p: re.compile(rf"(.*\.)?({p})").fullmatch for p in patterns}
print(json.dumps([next((p for p, fits in patterns.items() if fits(n)), None) for n in names]))
"""


def check_options(config: dict[str, Any], path: Path) -> None:
    allowed: dict[str, Any] = {"peft_type": ("LORA",), "bias": ("none",)}
    allowed["init_lora_weights"] = _PLAIN_STARTS
    for key, value in config.items():
        if value not in allowed[key] if key in allowed else value and key in _LACKED:
            needed = " or ".join(map(repr, allowed.get(key, []))) or "off"
            raise ValueError(f"{path} has {key} {value!r:.60}, which we lack; it must be {needed}")
    version = re.findall(r"\d+", str(config.get("peft_version")))[:2]
    if config.get("target_parameters") and list(map(int, version)) < [0, 19]:
        raise ValueError(
            f"{path} has target_parameters and peft_version {config.get('peft_version')!r:.20}; "
            "it must be from PEFT 0.19 or newer, as older ones lay stacked adapters out otherwise"
        )
    if unknown := sorted(k for k, v in config.items() if v and k not in _UNDERSTOOD):
        raise ValueError(
            f"{path} sets {', '.join(unknown)}, which we do not know; "
            "if that does not change what the adapter computes, remove it from the file"
        )


def by_layer(
    config: dict[str, Any], key: str, exceptions: str, names: list[str], path: Path
) -> dict[str, Any]:
    """The first pattern that matches a name, or its last parts, overrides `key`.

    A pattern can take for ever, and Python can stop one only in a process of its own.
    """
    usual, needed = config.get(key, 8), f"{exceptions} in {path} must map patterns to numbers"
    if not (patterns := config.get(exceptions)):
        return dict.fromkeys(names, usual)
    if not isinstance(patterns, dict) or len(patterns) > _MAX_PATTERNS:
        raise ValueError(f"{needed}, and have at most {_MAX_PATTERNS}")
    seconds = 2 + len(patterns) * (2e-4 + 2e-6 * len(names))
    command, given = [sys.executable, "-IS", "-c", _FIRST_MATCHES], json.dumps([[*patterns], names])
    try:
        run = subprocess.run(command, input=given, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ValueError(f"{needed}, and must match within {seconds:.0f} seconds") from None
    if run.returncode:
        raise ValueError(f"{needed} ({run.stderr.strip().rpartition(chr(10))[2]})")
    return {n: patterns.get(p, usual) for n, p in zip(names, json.loads(run.stdout), strict=True)}
