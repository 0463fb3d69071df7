"""OLMo-core's `TransformerConfig` as our model's settings, and its names for the weights."""

import math
from typing import Any

import torch

from olmo_resume.compat.layers import Names, window_pattern
from olmo_resume.compat.olmo_core.configs import Findings, Json, Unsupported, decode, only
from olmo_resume.config.sections import RopeScalingConfig
from olmo_resume.model.rotary import frequencies

NAMES = {
    "wte": ("embeddings",),
    "emb_norm": ("embedding_norm",),
    "ln_f": ("lm_head.norm",),
    "ff_out": ("lm_head.w_out",),
    "blocks.att_proj": tuple(f"blocks.{{}}.attention.w_{x}" for x in "qkv"),
    "blocks.q_norm": ("blocks.{}.attention.q_norm",),
    "blocks.k_norm": ("blocks.{}.attention.k_norm",),
    "blocks.attn_out": ("blocks.{}.attention.w_out",),
    "blocks.attn_norm": ("blocks.{}.attention_norm",),
    "blocks.ff_proj": ("blocks.{}.feed_forward.w3", "blocks.{}.feed_forward.w1"),
    "blocks.ff_out": ("blocks.{}.feed_forward.w2",),
    "blocks.ff_norm": ("blocks.{}.feed_forward_norm",),
}
FUSED_NAMES = NAMES | {"blocks.att_proj": ("blocks.{}.attention.w_qkv",)}
# They differ only in where they round.
_RMS_NORMS = ("rms", "qwen_rms", "nemotron_rms", "cute_rms", "fused_rms")
_MIXER = "model.block.sequence_mixer"


def translate(section: Any, findings: Findings) -> tuple[Json, Names]:
    """Raise `Unsupported` for what our model cannot compute, even from the weights alone."""
    model = decode(section, "model")
    only(
        model,
        "model",
        "d_model vocab_size n_layers block block_pattern block_overrides lm_head embedding_norm "
        "tie_word_embeddings dtype freeze_params init_method init_seed init_std embedding_init_std",
    )
    only(model.lm_head, "model.lm_head", "layer_norm bias dtype loss_implementation")
    blocks = model.resolved_block_configs
    values, *others = (_block(block, model.d_model) for block in blocks)
    for layer, other in enumerate(others, 1):
        if keys := [key for key in values if other[key] != values[key]]:
            raise Unsupported("model.block_overrides", f"gives layer {layer} its own {keys[0]}")
    windows = [_window(block.sequence_mixer, n, len(blocks)) for n, block in enumerate(blocks)]
    values |= _rope([block.sequence_mixer.rope for block in blocks], windows, values["head_dim"])
    values |= _norms(model, blocks)
    if (
        not model.tie_word_embeddings
        and (model.lm_head.bias is not False) != values["include_bias"]
    ):
        raise Unsupported("model.lm_head.bias", "differs from the blocks' biases")
    _check_training(model, values, findings)
    values |= {
        "weight_tying": model.tie_word_embeddings,
        "embedding_layer_norm": model.embedding_norm is not None,
        "embedding_size": model.vocab_size,
        "embedding_dropout": 0.0,
        "sliding_windows": window_pattern(windows),
    }
    names = FUSED_NAMES if values.pop("fused") else NAMES
    return {"d_model": model.d_model, "n_layers": model.n_layers} | values, names


def _block(block: Any, width: int) -> Json:
    if block.name not in ("default", "reordered_norm"):
        raise Unsupported("model.block.name", f"is {block.name}")
    alphas = [name for name, value in vars(block).items() if "alpha" in name and value == 1]
    handled = "name sequence_mixer layer_norm feed_forward dropout"
    only(block, "model.block", " ".join([handled, *alphas]))
    attention, mlp = block.sequence_mixer, block.feed_forward
    if attention.name not in ("default", "fused", "fused_v2"):
        raise Unsupported(f"{_MIXER}.name", f"is {attention.name}")
    only(
        attention,
        _MIXER,
        "name n_heads n_kv_heads head_dim bias rope clip_qkv qk_norm use_head_qk_norm dropout "
        "sliding_window use_flash backend dtype use_recompute_qkv_prep",
    )
    if mlp is None:
        raise Unsupported("model.block.feed_forward", "is missing")
    only(mlp, "model.block.feed_forward", "hidden_size bias dtype")
    if (attention.bias is False) != (mlp.bias is False):
        raise Unsupported(f"{_MIXER}.bias", "differs from model.block.feed_forward.bias")
    qk_norm = attention.qk_norm is not None
    return {
        "n_heads": attention.n_heads,
        "n_kv_heads": attention.n_kv_heads or attention.n_heads,
        "head_dim": attention.head_dim or width // attention.n_heads,
        "mlp_hidden_size": 2 * mlp.hidden_size,
        "norm_after": block.name == "reordered_norm",
        "include_bias": attention.bias is not False,
        "clip_qkv": attention.clip_qkv,
        "attention_layer_norm": qk_norm,
        "attention_layer_norm_by_head": qk_norm and bool(attention.use_head_qk_norm),
        "attention_dropout": attention.dropout or 0.0,
        "residual_dropout": block.dropout or 0.0,
        "flash_attention": bool(attention.use_flash) or attention.backend not in (None, "torch"),
        "fused": attention.name != "default",
    }


def _window(attention: Any, layer: int, layers: int) -> int | None:
    pattern = attention.sliding_window
    slides = pattern is not None and pattern.should_use_swa(layer, layers)
    return pattern.get_window_size(layer, layers) if slides else None


def _norms(model: Any, blocks: list[Any]) -> Json:
    """Our model has one kind of norm, but for whether Q's and K's have weights."""
    main = [("model.block.layer_norm", block.layer_norm) for block in blocks]
    main.append(("model.lm_head.layer_norm", model.lm_head.layer_norm))
    main += [("model.embedding_norm", model.embedding_norm)] if model.embedding_norm else []
    qk = [(f"{_MIXER}.qk_norm", n) for block in blocks if (n := block.sequence_mixer.qk_norm)]
    values: Json = {}
    for affine_key, norms in (("layer_norm", main), ("attention_layer_norm", qk)):
        for key, norm in norms:
            if norm is None or norm.name not in ("default", *_RMS_NORMS):
                raise Unsupported(key, f"is {norm.name if norm else 'missing'}")
            only(norm, key, "name eps elementwise_affine bias full_precision dtype")
            affine = norm.elementwise_affine is not False
            own = {
                "layer_norm_type": "rms" if norm.name in _RMS_NORMS else "default",
                "layer_norm_eps": 1e-5 if norm.eps is None else norm.eps,
                f"{affine_key}_with_affine": affine,
            } | ({"bias_for_layer_norm": norm.bias is not False} if affine else {})
            for name, value in own.items():
                if values.setdefault(name, value) != value:
                    raise Unsupported(key, f"has another {name} than the other norms")
    return values


def _rope(ropes: list[Any], windows: list[int | None], size: int) -> Json:
    """Ours has one base and scaling for full attention, and a base for the sliding layers."""
    key, kinds = f"{_MIXER}.rope", dict[bool, tuple[float, Json | None]]()
    for rope, window in zip(ropes, windows, strict=True):
        if rope is None:
            raise Unsupported(key, "is missing")
        if rope.name not in ("default", "fused"):
            raise Unsupported(f"{key}.name", f"is {rope.name}")
        only(rope, key, "name theta full_precision scaling" + " no_global_rope" * bool(window))
        own = _base_and_scaling(rope, size)
        if kinds.setdefault(bool(window), own) != own:
            raise Unsupported(key, "differs between layers that attend alike")
    (theta, scaling), (sliding_theta, sliding_scaling) = (
        kinds.get(slides, kinds.get(not slides)) or (0, None) for slides in (False, True)
    )
    if sliding_scaling not in (None, scaling):
        raise Unsupported(f"{key}.scaling", "is another in sliding layers than in full ones")
    if scaling and sliding_scaling and any(windows):
        scaling = scaling | {"full_attention_only": False}
    return {
        "rope": True,
        "rope_theta": theta,
        "sliding_rope_theta": None if sliding_theta == theta else sliding_theta,
        "rope_scaling": scaling,
        "rope_full_precision": all(rope.full_precision for rope in ropes),
    }


def _base_and_scaling(rope: Any, size: int) -> tuple[float, Json | None]:
    theirs, theta = rope.scaling, rope.theta
    if theirs is None:
        return theta, None
    cpu = torch.device("cpu")
    ours = dict[str, Any]()
    expected, amplitude = theirs.compute_scaled_inv_freq(theta, size, cpu)
    match type(theirs).__name__.removesuffix("RoPEScalingConfig"):
        case "ABF":
            theta, ours = theirs.new_theta, {"name": "linear", "factor": 1.0}
        case "PI":
            ours = {"name": "linear", "factor": theirs.factor}
        case "Stepwise":
            ours = {"name": "llama3", "factor": theirs.factor}
            ours["original_length"] = theirs.old_context_len
            ours["low_freq_factor"] = 1 / (1 - theirs.low_freq_proportion)
            ours["high_freq_factor"] = 1 / theirs.high_freq_proportion
        case "YaRN":
            ours = {"name": "yarn", "factor": theirs.factor}
            ours |= {"original_length": theirs.old_context_len} | _betas(theirs, theta, size // 2)
    if not math.isclose(RopeScalingConfig(**ours).amplitude, amplitude):
        ours["attention_factor"] = amplitude
    if not torch.allclose(
        frequencies(size, theta, RopeScalingConfig(**ours), cpu), expected, atol=0
    ):
        raise Unsupported(f"{_MIXER}.rope.scaling", f"is {theirs}, which gives other frequencies")
    return theta, None if ours == {"name": "linear", "factor": 1.0} else ours


def _betas(yarn: Any, theta: float, pairs: int) -> Json:
    """OLMo-core keeps YaRN's ramp within a head, where transformers and we let it run on.

    Where that matters, these are the turns that put the ramp's ends on the same pairs.
    """
    turns, betas = yarn.old_context_len / (2 * math.pi), (yarn.beta_fast, yarn.beta_slow)
    fast, slow = (pairs * math.log(turns / beta, theta) for beta in betas)
    first = max(math.floor(fast), 0)
    last = math.ceil(slow)
    if not first < last < pairs:
        first = min(first, pairs - 1)
        last = max(min(last, pairs - 1), first + 1)
        betas = tuple(turns * theta ** (-end / pairs) for end in (first + 0.25, last - 0.25))
    return {"beta_fast": betas[0], "beta_slow": betas[1]}


def _check_training(model: Any, values: Json, findings: Findings) -> None:
    dtypes = set()
    model.apply(lambda part: dtypes.add(str(getattr(part, "dtype", None) or "float32")))
    if low := dtypes - {"float32"}:
        findings.refuse("model.dtype", f"is {min(low)}", "hold the weights in float32")
    if model.freeze_params:
        findings.refuse("model.freeze_params", f"is {model.freeze_params}", "train every weight")
    dropouts = {f"{_MIXER}.dropout": "attention_dropout", "model.block.dropout": "residual_dropout"}
    for key, ours in dropouts.items():
        if values[ours]:
            findings.refuse(key, f"is {values[ours]}", "keep that rate, with masks of our own")
