"""Reads a training file of PaddleFormers, and decides which of its settings we serve."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from paddle_ext.checkpoint import read_json
from paddle_ext.formats import INT4, INT8
from paddle_ext.models.io.hub import local_path
from paddle_ext.paddleformers import configs
from paddle_ext.paddleformers.compat.modeling import ATTENTION
from paddle_ext.paddleformers.folders import adapter_beside
from paddle_ext.paddleformers.sources import Source, open_source
from paddle_ext.paddleformers.trials import has_gpu

Settings = dict[str, Any]
STAGES = ("SFT", "PT", "DPO")
_ALL = [".*mlp.*", ".*self_attn.*"]
PACKED = {
    "wint4": {INT4.algo: _ALL},
    "wint8": {INT8.algo: _ALL},
    "wint4/8": {INT8.algo: _ALL, INT4.algo: [r".*mlp\.(shared_)?expert.*"]},
}
"""For each `compute_type`, the layers of each algo. The last that matches counts."""
_SPLITS = ["tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size"]
_SPLITS += ["expert_model_parallel_size", "sep_parallel_size"]
_FLAGS_WE_LACK = ["use_expert_parallel", "enable_auto_parallel", "autotuner_benchmark"]


def read_settings(file: Path) -> Settings:
    """With the overrides in `sys.argv`."""
    import yaml
    from omegaconf.errors import OmegaConfBaseException
    from paddleformers.cli.hparams import read_args

    try:
        settings = read_args()
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise ValueError(f"{file} must map PaddleFormers' settings to values: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("model_name_or_path"), str):
        raise ValueError(f"{file} has no model_name_or_path; it must name a model or its folder")
    for key in ("train_dataset_path", *(["eval_dataset_path"] if settings.get("do_eval") else [])):
        paths = (each.strip().partition("#")[0] for each in str(settings.get(key) or "").split(","))
        for path in (each for each in paths if each.endswith((".jsonl", ".json"))):
            if not os.path.exists(path):
                raise FileNotFoundError(
                    f"{key} is {path}; it must exist, as seen from {Path.cwd()}"
                )
    return settings


def _has_lora(settings: Settings) -> bool:
    """PaddleFormers passes over the setting `lora`."""
    return str(settings.get("fine_tuning", "lora")).lower() == "lora"


def _unserved(settings: Settings) -> list[str]:
    """The settings under which only PaddleFormers' own loader builds the right model."""
    is_lacked = {key: int(settings.get(key) or 1) > 1 for key in _SPLITS}
    is_lacked |= {key: bool(settings.get(key)) for key in _FLAGS_WE_LACK}
    kind = settings.get("compute_type")
    is_lacked |= {
        "stage": settings.get("stage", "SFT") not in STAGES,
        "sharding": "stage3" in str(settings.get("sharding")),
        "continue_training": not settings.get("continue_training", True),
        "compute_type": kind == "nf4" or (kind in PACKED and not _has_lora(settings)),
    }
    found = [f"{key}: {settings[key]}" for key, lacked in is_lacked.items() if lacked]
    hub = settings.get("download_hub") or os.environ.get("DOWNLOAD_SOURCE", "huggingface")
    if hub != "huggingface" and not os.path.isdir(settings["model_name_or_path"]):
        found.append(f"download_hub: {hub}")
    return found


class Run:
    """`source` is None where PaddleFormers loads the model, for the reasons in `left`."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.left = dict(settings), _unserved(settings)
        self.compute_type = settings.get("compute_type", "bf16")
        self.source: Source | None = None
        name = settings["model_name_or_path"]
        if not self.left or os.path.isdir(name):
            self._open(local_path(name))
        self.changed = {} if has_gpu() else self._for_a_cpu()
        self.settings |= self.changed

    def _open(self, folder: Path) -> None:
        self.folder = folder
        if any(folder.glob("*.pdparams")) and not any(folder.glob("*.safetensors")):
            self.left.append("its weights are in *.pdparams")
            return
        source, stated = open_source(folder, True), read_json(folder / "config.json")
        if (family := stated.get("text_config", stated).get("model_type")) not in configs.FAMILIES:
            self.left.append(f"model_type: {family}")
        elif not (
            self.settings.get("convert_from_hf", True) or source.is_converted or source.layers
        ):
            self.left.append("convert_from_hf: False")
        if "adapters" in source.file.metadata or adapter_beside(source.file):
            raise ValueError(
                f"{folder} has adapters; model_name_or_path must be a model without any. To train "
                "them further, give lora_path what save_lora(..., format='paddleformers') writes"
            )
        if (source.layers or source.is_ours) and self.left:
            raise ValueError(
                f"only paddle_ext can load {folder}, and it lacks {', '.join(self.left)}"
            )
        if source.layers and not _has_lora(self.settings):
            raise ValueError(
                f"fine_tuning is {self.settings['fine_tuning']}; it must be LoRA, "
                f"as {folder} is quantized"
            )
        self.source = None if self.left else source

    def _for_a_cpu(self) -> Settings:
        """Paddle's CPU kernels take no 16-bit floats. A packed `compute_type` turns bf16 on."""
        if self.left and self.compute_type in (*PACKED, "nf4"):
            raise ValueError(
                f"compute_type is {self.compute_type}, for which PaddleFormers needs a GPU; "
                f"paddle_ext does not load this model, because of {', '.join(self.left)}"
            )
        needed: Settings = {"device": "cpu", "compute_type": "float32", "fp16_opt_level": "O1"}
        needed |= {ATTENTION: "eager"}
        needed |= {key: False for key in ("bf16", "fp16") if self.settings.get(key)}
        return {key: value for key, value in needed.items() if self.settings.get(key) != value}
