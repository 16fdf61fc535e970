"""Which way a checkpoint stores its linear weights: [K, N] for K inputs and N outputs, or [N, K].

A square matrix that is read the wrong way round fits the model and gives nonsense. So every tensor
that can tell is asked, and so is the config.json beside the file.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from paddle_ext.checkpoint import Checkpoint, Spec
from paddle_ext.models.layers.patterns import matches

# A checkpoint does not say which matrices are tables. These are the usual names.
EMBEDDINGS = ["embed", "embed_in", "embed_tokens", "embed_positions", "*embedding", "*embeddings"]
EMBEDDINGS += ["*_emb", "wte", "wpe", "shared", "relative_attention_bias"]

# The usual names of the layers whose input has the model's hidden size, and of those whose output
# has. A head of shape [vocabulary, hidden] proves nothing, as files of both layouts store it so.
_READS_HIDDEN = ["[qkv]_proj", "qkv_proj", "qkv", "query_key_value", "query", "key", "value"]
_READS_HIDDEN += ["gate_proj", "up_proj", "up_gate_proj", "gate_up_proj", "gate_up_fused_proj"]
_READS_HIDDEN += ["c_attn", "c_fc", "mlp.fc1", "linear1", "wi", "wi_[01]", "intermediate.dense"]
_WRITES_HIDDEN = ["o_proj", "out_proj", "down_proj", "c_proj", "mlp.fc2", "linear2", "wo"]
_WRITES_HIDDEN += ["output.dense"]
_HEADS = ["lm_head"]

# Hugging Face stores the layers of these models as [K, N], although they are PyTorch's.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


class _Evidence(NamedTuple):
    layout: str
    what: str
    layer: str | None = None
    """Set where the evidence is a proof about that one layer."""


def matrices(file: Checkpoint) -> dict[str, Spec]:
    """The float matrices named `*.weight`, by layer name."""
    return {
        name.removesuffix(".weight"): spec
        for name, spec in file.specs.items()
        if name.endswith(".weight") and spec.is_float and len(spec.shape) == 2 and spec.nbytes
    }


def _hidden_sizes(file: Checkpoint, config: dict[str, Any]) -> set[int]:
    """Every size that may be a hidden one: the config's, the embeddings' and the norms'."""
    stated = [config.get(key) for key in ("hidden_size", "n_embd", "d_model")]
    sizes = {size for size in stated if isinstance(size, int)}
    sizes |= {spec.shape[1] for name, spec in matrices(file).items() if matches(name, EMBEDDINGS)}
    norms = (spec for name, spec in file.specs.items() if name.endswith(".weight"))
    return sizes | {spec.shape[0] for spec in norms if len(spec.shape) == 1}


def _evidence(file: Checkpoint, config: dict[str, Any]) -> Iterator[_Evidence]:
    hidden = _hidden_sizes(file, config)
    for name, (shape, _) in matrices(file).items():
        if shape[0] == shape[1] or matches(name, EMBEDDINGS):
            continue
        bias, has = file.specs.get(f"{name}.bias"), f"{name}.weight has shape {shape}, which with"
        if bias and bias.shape in (shape[:1], shape[1:]):
            yield _Evidence("NK" if bias.shape == shape[:1] else "KN", f"{has} its bias", name)
        elif (shape[0] in hidden) != (shape[1] in hidden):
            comes_first = shape[0] in hidden
            what = f"{has} a hidden size of {shape[not comes_first]}"
            if matches(name, _READS_HIDDEN) or (comes_first and matches(name, _HEADS)):
                yield _Evidence("KN" if comes_first else "NK", what)
            elif matches(name, _WRITES_HIDDEN):
                yield _Evidence("NK" if comes_first else "KN", what)
    if (model_type := config.get("model_type")) in _CONV1D_MODELS:
        yield _Evidence("KN", f"config.json has the model_type {model_type!r}, which")


def of_hugging_face(file: Checkpoint) -> str:
    """The layout of a checkpoint that is known to be PyTorch's."""
    return "KN" if file.config().get("model_type") in _CONV1D_MODELS else "NK"


def choose_layout(file: Checkpoint, chosen: Collection[str], asked: str | None) -> str:
    """`asked` is the user's choice, which only the bias of a `chosen` layer can overrule."""
    if asked not in (None, "KN", "NK"):
        raise ValueError(f"layout is {asked!r}; it must be 'KN' or 'NK'")
    evidence = list(_evidence(file, {} if asked else file.config()))
    if asked:
        if against := next((e for e in evidence if e.layer in chosen and e.layout != asked), None):
            raise ValueError(
                f"{against.what} cannot be {asked}; give the other layout, or exclude the layer"
            )
        return asked
    first = {e.layout: e.what for e in reversed(evidence)}
    if len(first) > 1:
        raise ValueError(
            f"the layout of {file.path} is unclear: {first['KN']} means KN, and {first['NK']} "
            "means NK; give --layout, and exclude the layers that are stored the other way"
        )
    if first:
        return next(iter(first))
    raise ValueError(
        f"nothing in {file.path} says whether its linear weights are [K, N], as in Paddle, or "
        "[N, K], as in PyTorch; give --layout KN or NK"
    )
