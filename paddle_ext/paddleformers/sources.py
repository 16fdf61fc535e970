"""A checkpoint as `from_pretrained` sees it, with each quantized layer as its float `weight`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np

from paddle_ext import nn
from paddle_ext._runtime.arrays import Array, to_array
from paddle_ext.checkpoint import Checkpoint, read_json
from paddle_ext.models.io.model_files import QUANTIZED
from paddle_ext.models.io.packed_layers import packed_layers
from paddle_ext.models.lora.files import IN_A_FOLDER

HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


def _in_the_language_model(name: str) -> str:
    """A model that also takes images has its language model under a prefix."""
    return re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name)


class Source:
    def __init__(self, file: Checkpoint, wants_language_model: bool) -> None:
        self.file, self._packed = file, (packed := packed_layers(file))
        layout, maker = file.metadata.get("linear_layout"), file.metadata.get("format")
        self.is_ours = maker == QUANTIZED
        self.is_converted = layout == "KN" if layout else maker in ("np", QUANTIZED)
        """Whether it has the live model's names and layouts, and not Hugging Face's."""
        rename = _in_the_language_model if wants_language_model else str
        owned = packed.tensors if packed else ()
        self._stored = {rename(name): name for name in file.specs if name not in owned}
        self.shapes = {name: file.specs[stored].shape for name, stored in self._stored.items()}
        self.layers = {f"{rename(name)}.weight": name for name in packed.names} if packed else {}
        for key, name in self.layers.items():
            assert packed
            self.shapes[key] = list(packed.spec(name).features[:: 1 if self.is_converted else -1])

    def read_layer(self, key: str, place: Any) -> nn.QuantizedLinear:
        assert self._packed
        return self._packed.read(self.layers[key], place)

    def read(self, key: str) -> Array:
        if key not in self.layers:
            return self.file.read(self._stored[key])
        weight = to_array(self.read_layer(key, "cpu").dequantized())
        return weight if self.is_converted else weight.T

    def has_own_head(self) -> bool:
        """Whether it has a head that is not the embedding. transformers then does not tie them."""
        if HEAD not in self.shapes or TABLE not in self.shapes:
            return False
        return HEAD in self.layers or not np.array_equal(self.read(HEAD), self.read(TABLE))

    def tie_head(self) -> None:
        """Of two tied tensors, a file may hold either."""
        if HEAD in self._stored:
            self._stored.setdefault(TABLE, self._stored.pop(HEAD))
            self.shapes.setdefault(TABLE, self.shapes.pop(HEAD))


def open_source(folder: Path, wants_language_model: bool) -> Source:
    if (folder / IN_A_FOLDER).exists():
        raise ValueError(
            f"{folder} holds only adapters; load the model that they were trained on, and give "
            "this folder to load_lora"
        )
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json; it must be a model's folder")
    described = read_json(folder / "config.json").get("quantization_config")
    if type(described) is dict and described.get("quantization") == "wint2":
        raise ValueError(
            f"{folder} is quantized for a FastDeploy server, and from_pretrained cannot read it; "
            "give it the model that this folder was made from"
        )
    index = folder / "model.safetensors.index.json"  # An optimizer's may lie beside it.
    file = Checkpoint(index if index.exists() else folder)
    is_ours = file.metadata.get("format", "").startswith("paddle_ext.")
    if not is_ours and any(key.endswith((".quant_weight", ".lora_a")) for key in file.specs):
        raise ValueError(
            f"{file.path} has quantized layers or adapters, and no description of them. If it is a "
            "Trainer's checkpoint, resume from it and call save_pretrained. If PaddleFormers "
            "quantized it, load it with PaddleFormers and call paddle_ext.patch"
        )
    return Source(file, wants_language_model)
