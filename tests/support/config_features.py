"""Configs of the small models, each with a feature set to a value that matters."""

import numpy as np

from support.tiny_models import COMMON, CONFIGS, DENSE

ORIGINAL = "original_max_position_embeddings"
FACTORS = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": list(range(1, 17))}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, ORIGINAL: 8, "beta_fast": 2.0, "beta_slow": 0.1},
    "llama3": {"factor": 8.0, ORIGINAL: 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": {"factor": 8.0, ORIGINAL: 8, **FACTORS},
}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
GEMMA |= {"rope_theta": 5000.0, "rope_local_base_freq": 20.0, "query_pre_attn_scalar": 9}


def config(name, **changes):
    """A change to `...` leaves the key out."""
    found = COMMON | {"model_type": name} | CONFIGS[name] | changes
    return {key: value for key, value in found.items() if value is not ...}


FEATURES = {name: config(name, rope_theta=50.0, rms_norm_eps=1e-3) for name in CONFIGS}
FEATURES |= {f"{n}, defaults": config(n, rope_theta=..., rms_norm_eps=...) for n in DENSE}
FEATURES |= {
    f"llama, {kind}": config(
        "llama",
        max_position_embeddings=8 if kind == "dynamic" else 64,
        rope_scaling={"rope_type": kind, **rope},
    )
    for kind, rope in ROPES.items()
}
FEATURES |= {
    "llama, biases": config("llama", attention_bias=True, mlp_bias=True),
    "llama, other sizes": config("llama", num_key_value_heads=1, hidden_act="gelu"),
    "ernie4_5, biases": config("ernie4_5", use_bias=True),
    "ernie4_5, untied": config("ernie4_5", tie_word_embeddings=False, head_dim=16),
    "phi3, partial rotary": config("phi3", partial_rotary_factor=0.5),
    "phi3, sliding": config("phi3", sliding_window=4),
    "phi3, longrope": config("phi3", rope_scaling={"type": "longrope", **FACTORS}, **{ORIGINAL: 8}),
    "gemma3, two bases": config("gemma3_text", **GEMMA),
    "gemma3, scaled": config(
        "gemma3_text", **GEMMA, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "gemma3, a pattern": config("gemma3_text", sliding_window=4, sliding_window_pattern=2),
    "gemma3, biases": config("gemma3_text", attention_bias=True, attn_logit_softcapping=0.1),
    "ernie4_5_moe, tied": config("ernie4_5_moe", tie_word_embeddings=True),
    "ernie4_5_moe, every other": config(
        "ernie4_5_moe", num_hidden_layers=6, moe_layer_interval=2, moe_layer_end_index=4
    ),
    "gemma3, capped": config("gemma3_text", final_logit_softcapping=1.0),
    "gemma3, untied": config("gemma3_text", tie_word_embeddings=False),
}
