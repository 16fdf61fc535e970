"""Builds a PaddleFormers model whose parameters have no memory yet."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle
from paddle.nn import Layer

from paddle_ext._runtime import compat
from paddle_ext.errors import SetupError

_DTYPES = ("float32", "bfloat16", "float16")


def require_paddleformers() -> None:
    if importlib.util.find_spec("paddleformers") is None:
        raise SetupError(
            'PaddleFormers is not installed: run `pip install ".[paddleformers]"` in '
            "paddle_ext's folder"
        )


def _align_rope(config: Any, base: float, settings: dict[str, Any]) -> None:
    """Most layers read `rope_parameters`, but some read `rope_theta`, so the two must agree.

    PaddleFormers fills the first from `rope_theta` and `rope_scaling` only in its constructor, and
    never the other way, although transformers 5 writes `rope_parameters` alone.
    """
    from paddleformers.transformers.modeling_rope_utils import standardize_rope_params

    rope = {"rope_theta": base, **(settings.get("rope_scaling") or config.rope_parameters)}
    config.rope_theta = rope["rope_theta"] = settings.get("rope_theta", rope["rope_theta"])
    config.rope_parameters = rope
    standardize_rope_params(config)


def _config(folder: Path, dtype: Any, settings: dict[str, Any]) -> Any:
    from paddleformers.quantization.quantization_config import QuantizationConfig
    from paddleformers.transformers import AutoConfig

    config = AutoConfig.from_pretrained(str(folder))
    config.quantization_config = QuantizationConfig()  # Our layers describe themselves.
    rope_base = (config.get("rope_parameters") or {}).get("rope_theta")
    for key, value in settings.items():
        if not hasattr(config, key):
            raise TypeError(
                f"from_pretrained got the option {key!r}; it must be one of its own, "
                f"or an attribute of {type(config).__name__}"
            )
        setattr(config, key, value)
    if rope_base is not None:
        _align_rope(config, rope_base, settings)
    if dtype is None:  # Paddle's CPU kernels take no 16-bit floats.
        dtype = "float32" if paddle.get_device() == "cpu" else config.dtype or "float32"
    config.dtype = dtype if isinstance(dtype, str) else compat.name_of_dtype(dtype)
    if config.dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}; it must be {' or '.join(map(repr, _DTYPES))}")
    return config


@contextlib.contextmanager
def without_cache(model: Layer) -> Iterator[None]:
    """For calibration, in which every batch would otherwise keep its keys and values."""
    before, model.config.use_cache = model.config.get("use_cache", False), False
    try:
        yield
    finally:
        model.config.use_cache = before


def empty_model(folder: Path, model_class: Any, dtype: Any, settings: dict[str, Any]) -> Layer:
    """`settings` override the folder's config."""
    require_paddleformers()
    from paddleformers.generation import GenerationConfig
    from paddleformers.transformers import AutoModelForCausalLM
    from paddleformers.transformers.model_utils import no_init_weights

    try:
        config = _config(folder, dtype, settings)
        if not config.architectures and model_class is None:
            raise ValueError(f"the config in {folder} names no architectures; give model_class")
        with no_init_weights(), paddle.LazyGuard():
            model = (model_class or AutoModelForCausalLM).from_config(config, dtype=config.dtype)
    except ImportError as error:
        raise SetupError(f"PaddleFormers cannot build the model in {folder}: {error}") from error
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(str(folder))
    return model
