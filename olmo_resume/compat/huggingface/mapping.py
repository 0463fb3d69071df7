"""How OLMo's settings and tensors correspond to those of `transformers`, in both directions."""

from typing import Any

from olmo_resume.config import ModelConfig
from olmo_resume.errors import ConfigError
from olmo_resume.model.sizes import norms_have_bias

# What each architecture has built in, as OLMo's settings.
_BOTH = {
    "rope": True,
    "alibi": False,
    "activation_type": "swiglu",
    "include_bias": False,
    "embedding_layer_norm": False,
    "scale_logits": False,
}
FIXED: dict[str, dict[str, Any]] = {
    "olmo": {
        **_BOTH,
        "norm_after": False,
        "layer_norm_type": "default",
        "layer_norm_with_affine": False,
        "layer_norm_eps": 1e-5,
        "attention_layer_norm": False,
    },
    "olmo2": {
        **_BOTH,
        "norm_after": True,
        "block_type": "sequential",
        "layer_norm_type": "rms",
        "layer_norm_with_affine": True,
        "bias_for_layer_norm": False,
        "attention_layer_norm": True,
        "attention_layer_norm_with_affine": True,
        "clip_qkv": None,
    },
}
_CLASSES = {"olmo": "OlmoForCausalLM", "olmo2": "Olmo2ForCausalLM"}

_BLOCK = {
    "attn_out": ("self_attn.o_proj",),
    "ff_proj": ("mlp.up_proj", "mlp.gate_proj"),
    "ff_out": ("mlp.down_proj",),
}
_OLMO2_NORMS = {
    "q_norm": ("self_attn.q_norm",),
    "k_norm": ("self_attn.k_norm",),
    "attn_norm": ("post_attention_layernorm",),
    "ff_norm": ("post_feedforward_layernorm",),
}
_QKV = ("q_proj", "k_proj", "v_proj")


def tensor_parts(model: ModelConfig, family: str) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of our parameters, the names and shapes of the tensors that make up its rows."""
    width, keys, inner = model.d_model, model.kv_heads * model.head_size, model.mlp_width // 2
    shapes = {
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "self_attn.k_norm": (keys,),
        "mlp.up_proj": (inner, width),
        "mlp.gate_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    block: dict[str, tuple[str, ...]] = {**_BLOCK, **(_OLMO2_NORMS if family == "olmo2" else {})}
    if model.block_type == "llama":
        block |= {name: (f"self_attn.{name}",) for name in _QKV}
    else:
        block["att_proj"] = tuple(f"self_attn.{name}" for name in _QKV)
    table = (model.embedding_rows, width)
    parts: dict[str, dict[str, tuple[int, ...]]] = {"wte": {"model.embed_tokens": table}}
    for layer in range(model.n_layers):
        for ours, theirs in block.items():
            parts[f"blocks.{layer}.{ours}"] = {
                f"model.layers.{layer}.{name}": shapes.get(name, (width,)) for name in theirs
            }
    if family == "olmo2":
        parts["ln_f"] = {"model.norm": (width,)}
    if not model.weight_tying:
        parts["ff_out"] = {"lm_head": table}
    return {
        f"transformer.{ours}.weight": {f"{name}.weight": shape for name, shape in theirs.items()}
        for ours, theirs in parts.items()
    }


def family_of(model: ModelConfig) -> str:
    """The architecture that computes what this model does, or an error naming what prevents it."""
    effective = vars(model) | {
        "norm_after": model.norm_after and model.block_type != "llama",
        # The two differ only in the dtype of the arithmetic, which `transformers` chooses itself.
        "layer_norm_type": model.layer_norm_type.replace("low_precision", "default"),
        "bias_for_layer_norm": norms_have_bias(model),
    }
    obstacles = {
        family: [key for key, value in fixed.items() if effective[key] != value]
        for family, fixed in FIXED.items()
    }
    family = min(obstacles, key=lambda family: len(obstacles[family]))
    if obstacles[family]:
        listed = "; ".join(
            f"model.{key} is {getattr(model, key)}, not {FIXED[family][key]}"
            for key in obstacles[family]
        )
        raise ConfigError(
            f"transformers cannot express this model. The nearest is {_CLASSES[family]}, but "
            f"{listed}. Export it with --format safetensors or --format olmo."
        )
    return family


def to_hf_config(model: ModelConfig, family: str, dtype: str) -> dict[str, Any]:
    own = {"rms_norm_eps": model.layer_norm_eps}
    return {
        "architectures": [_CLASSES[family]],
        "model_type": family,
        "vocab_size": model.embedding_rows,
        "hidden_size": model.d_model,
        "intermediate_size": model.mlp_width // 2,
        "num_hidden_layers": model.n_layers,
        "num_attention_heads": model.n_heads,
        "num_key_value_heads": model.kv_heads,
        "max_position_embeddings": model.max_sequence_length,
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": model.attention_dropout,
        "tie_word_embeddings": model.weight_tying,
        "rope_theta": float(model.rope_theta),
        "bos_token_id": None,
        "torch_dtype": dtype,
        **(own if family == "olmo2" else {"clip_qkv": model.clip_qkv}),
    }


def from_hf_config(config: dict[str, Any]) -> dict[str, Any]:
    """The `model` settings that it states. Its `vocab_size` counts the padding rows too."""
    family = config["model_type"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for key, value, expected in [
        ("hidden_act", config.get("hidden_act", "silu"), "silu"),
        ("attention_bias", config.get("attention_bias", False), False),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), "default"),
        ("quantization_config", config.get("quantization_config"), None),
    ]:
        if value != expected:
            raise ConfigError(f"its {key} is {value!a}, and only {expected!a} can be trained here")
    heads = config["num_attention_heads"]
    ids = {key: config.get(key) for key in ("eos_token_id", "pad_token_id")}
    own = {"layer_norm_eps": config.get("rms_norm_eps", 1e-5)}
    return {
        **FIXED[family],
        **(own if family == "olmo2" else {"clip_qkv": config.get("clip_qkv")}),
        **{key: value for key, value in ids.items() if isinstance(value, int) and value >= 0},
        "block_type": "sequential",
        "embedding_size": config["vocab_size"],
        "d_model": config["hidden_size"],
        "mlp_hidden_size": 2 * config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": heads,
        "n_kv_heads": config.get("num_key_value_heads") or heads,
        "max_sequence_length": config.get("max_position_embeddings", 2048),
        "weight_tying": config.get("tie_word_embeddings", False),
        "rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000)),
    }
