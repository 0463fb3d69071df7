"""A `config.json` of `transformers` 4 or 5, to our `model` settings and back."""

import math
from dataclasses import replace
from typing import Any

from olmo_resume.compat.huggingface import experts
from olmo_resume.compat.huggingface.mapping import FAMILIES, Family
from olmo_resume.compat.layers import window_pattern
from olmo_resume.config import ModelConfig
from olmo_resume.config.dump import plain
from olmo_resume.config.sections import RopeScalingConfig
from olmo_resume.errors import ConfigError

Json = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"
# Settings that would change the arithmetic, and the values that leave it alone.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "truncate": (True,),
    "per_layer_config": ({},),
    "quantization_config": (),
}
_ORIGINAL = {"original_length": "original_max_position_embeddings"}
_SCALING_KEYS = {
    "linear": ("factor",),
    "llama3": ("factor", "original_length", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_length", "beta_fast", "beta_slow", "attention_factor"),
}


def to_hf_config(model: ModelConfig, name: str, dtype: str) -> Json:
    family, windows = FAMILIES[name], model.windows
    ours = vars(model) | {"n_kv_heads": model.kv_heads, "head_dim": model.head_size}
    ours["embedding_size"] = model.embedding_rows
    config: Json = {
        "architectures": [family.architecture],
        "model_type": name,
        **{theirs: ours[key] for key, theirs in family.keys.items()},
        "intermediate_size": model.mlp_width // 2,
        "hidden_act": "silu",
        "bos_token_id": None,
        "torch_dtype": dtype,
    }
    config |= experts.to_hf_config(model, family.experts) if family.experts else {}
    window = next(filter(None, windows), None)
    if family.windows == "all":
        config["sliding_window"] = window
    if family.windows == "some":
        config["layer_types"] = [SLIDING if each else FULL for each in windows]
        # It builds that mask even if no layer takes it.
        config["sliding_window"] = window or family.defaults["sliding_window"]
    if "use_sliding_window" in family.defaults:
        first = windows.index(window) if window else len(windows)
        config |= {"use_sliding_window": bool(window), "max_window_layers": first}

    # Both layouts: version 4 would pass over that of version 5, and use its defaults.
    rope = _rope_to_hf(model, None if family.rope_by_layer else window)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    config["rope_theta"] = rope["rope_theta"]
    # By layer, this key is for full attention alone, and version 5 fails if there is none.
    unscaled = rope["rope_type"] == "default" or (family.rope_by_layer and all(windows))
    config["rope_scaling"] = None if unscaled else scaling
    by_layer = {FULL: rope, SLIDING: _rope_to_hf(model, 1)}
    used = {kind: by_layer[kind] for kind in sorted(set(config.get("layer_types", ())))}
    return config | {"rope_parameters": used if family.rope_by_layer else rope}


def _rope_to_hf(model: ModelConfig, window: int | None) -> Json:
    theta, scaling = model.rope_under(window)
    if scaling is None:
        return {"rope_type": "default", "rope_theta": float(theta)}
    if scaling.name != "yarn" and scaling.amplitude != 1:
        raise ConfigError(
            f"transformers has no model.rope_scaling.attention_factor for {scaling.name}. "
            "Export this model with --format safetensors."
        )
    values = vars(scaling) | {"attention_factor": scaling.amplitude}
    own = {_ORIGINAL.get(key, key): values[key] for key in _SCALING_KEYS[scaling.name]}
    return {"rope_type": scaling.name, "rope_theta": float(theta), **own}


def from_hf_config(config: Json) -> tuple[str, Json]:
    """The family, and the `model` settings that it states. Its `vocab_size` counts every row."""
    name = config.get("model_type")
    if name not in FAMILIES:
        raise ConfigError(f"its model_type is {name!a}, which is none of {', '.join(FAMILIES)}")
    expected = FAMILIES[name].architecture
    if (classes := config.get("architectures")) and expected.lower() not in str(classes).lower():
        raise ConfigError(f"its architectures are {classes!a}, not {expected}")
    if name == "mistral" and "layer_types" in config:  # As `transformers` reads it.
        name = "ministral"
    family = FAMILIES[name]
    config = family.completed(experts.with_both_counts(config))
    if name == "olmoe" and (limit := config.get("clip_qkv")) is not None:  # Ours clips before it.
        raise ConfigError(f"its clip_qkv is {limit!a}, which cannot be applied after the QK norm")
    # Qwen2 has its biases whatever that key says.
    _refuse_what_is_not_neutral(config | ({"attention_bias": None} if name == "qwen2" else {}))
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"):
        if type(config.get(key)) is not int or (key == "num_hidden_layers" and config[key] > 1e4):
            raise ConfigError(f"its {key} is {config.get(key)!a}, which is no size for a model")
    stated = {ours: config.get(theirs) for ours, theirs in family.keys.items()}
    stated["n_kv_heads"] = stated["n_kv_heads"] or stated["n_heads"]
    stated["attention_dropout"] = stated["attention_dropout"] or 0.0
    for key in ("eos_token_id", "pad_token_id"):
        stated |= {key: ids[0]} if (ids := token_ids(config.get(key))) else {}
    windows = _windows(config, family)
    return name, {
        **family.fixed,
        **stated,
        "block_type": "sequential",
        "mlp_hidden_size": 2 * config["intermediate_size"],
        "sliding_windows": window_pattern(windows),
        **(experts.from_hf_config(config, family.experts) if family.experts else {"moe": None}),
        **_rope_from_hf(config, family, windows),
    }


def token_ids(value: Any) -> list[int]:
    """`transformers` takes one id, a list or null."""
    listed = value if isinstance(value, list) else [value]
    return [each for each in listed if type(each) is int and each >= 0]


def _refuse_what_is_not_neutral(values: Json) -> None:
    for key, allowed in _NEUTRAL.items():
        if values.get(key) not in (None, *allowed):
            raise ConfigError(f"its {key} is {values[key]!a:.200}, which cannot be trained here")


def _windows(config: Json, family: Family) -> list[int | None]:
    count = config["num_hidden_layers"]
    is_qwen = "use_sliding_window" in family.defaults
    has_one = config["use_sliding_window"] if is_qwen else family.windows
    window = config["sliding_window"] if has_one else None
    if family.windows != "some" or (kinds := config.get("layer_types")) is None:
        first = config["max_window_layers"] if is_qwen and family.windows == "some" else 0
        full = range(3, count, 4) if family.rope_by_layer else range(first)
        return [None if layer in full else window for layer in range(count)]
    if len(kinds) != count or set(kinds) - {FULL, SLIDING if window else FULL}:
        raise ConfigError(
            f"its layer_types, {len(kinds)} of {sorted(set(kinds))!a}, do not fit {count} layers "
            f"with full attention or a sliding_window of {window!a}"
        )
    return [window if kind == SLIDING else None for kind in kinds]


def _rope_from_hf(config: Json, family: Family, windows: list[int | None]) -> Json:
    newer = config.get("rope_parameters") or {}
    older = config.get("rope_scaling") or {}
    by_layer = FULL in newer or SLIDING in newer
    if by_layer and not family.rope_by_layer:
        raise ConfigError("its rope_parameters differ by layer, which this model_type cannot do")
    full = (newer.get(FULL) or {}) if by_layer else newer
    base = {"rope_theta": full.get("rope_theta")}
    full = sliding = base | older if older else full
    if family.rope_by_layer:  # Unscaled as OLMo-core trained them, whatever some releases do.
        sliding = (newer.get(SLIDING) or {}) if by_layer else base
    full, sliding = (full if None in windows else sliding), (sliding if any(windows) else full)
    theta, sliding_theta = (x.get("rope_theta") or config["rope_theta"] for x in (full, sliding))
    scaling = _scaling(full, config)
    sliding_scaling = _scaling(sliding, config)
    if sliding_scaling not in (None, scaling):
        raise ConfigError("its rope_parameters scale the sliding layers unlike the others")
    if scaling:
        scaling = replace(scaling, full_attention_only=not (any(windows) and sliding_scaling))
    return {
        "rope_theta": theta,
        "sliding_rope_theta": None if sliding_theta == theta else sliding_theta,
        "rope_scaling": plain(scaling),
    }


def _scaling(rope: Json, config: Json) -> RopeScalingConfig | None:
    _refuse_what_is_not_neutral(rope)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return None
    if kind not in _SCALING_KEYS:
        raise ConfigError(f"its rope_type is {kind!a}, not default, {', '.join(_SCALING_KEYS)}")
    longest, key = config["max_position_embeddings"], _ORIGINAL["original_length"]
    rope = rope | {"original_length": config.get(key) or rope.get(key) or longest}
    rope["factor"] = rope.get("factor") or longest / rope["original_length"]
    scaling = RopeScalingConfig(kind, **{k: rope[k] for k in _SCALING_KEYS[kind] if rope.get(k)})
    amplitude, scaling = scaling.attention_factor, replace(scaling, attention_factor=None)
    if kind == "yarn" and not amplitude and rope.get("mscale") and rope.get("mscale_all_dim"):
        growth = 0.1 * math.log(scaling.factor)
        amplitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    if amplitude and not math.isclose(amplitude, scaling.amplitude, rel_tol=1e-12):
        return replace(scaling, attention_factor=amplitude)
    return scaling
