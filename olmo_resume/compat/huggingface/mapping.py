"""The architectures of `transformers`, in one table that serves both import and export."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from olmo_resume.compat import layers
from olmo_resume.config import ModelConfig
from olmo_resume.errors import ConfigError
from olmo_resume.model.sizes import norms_have_bias

# Our settings that config.json holds as they are, and its names for them.
_KEYS = {
    "embedding_size": "vocab_size",
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "max_sequence_length": "max_position_embeddings",
    "weight_tying": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
    "layer_norm_eps": "rms_norm_eps",
    "clip_qkv": "clip_qkv",
}
_DEFAULTS = {
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "attention_dropout": 0.0,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}


@dataclass(frozen=True)
class Experts:
    """How a family keeps its experts, in the hub's layout."""

    count_key: str = "num_experts"
    width_key: str = "intermediate_size"
    module: str = "mlp"
    up_gate_down: tuple[str, str, str] = ("up_proj", "gate_proj", "down_proj")
    always_renormalizes: bool = False
    has_dense_layers: bool = False
    # The balancing loss of `transformers` is `top_k` times ours. AI2's configs state the factor
    # that it trained with, under our formula. The others are known only under that library's.
    balances_as_transformers: bool = True
    z_loss: float = 0.0  # As it was trained with, which its config.json leaves out.


@dataclass(frozen=True)
class Family:
    architecture: str
    fixed: dict[str, Any]  # What it has built in, as our settings.
    defaults: dict[str, Any] = field(default_factory=dict)  # For keys that config.json leaves out.
    windows: str | None = None  # Which layers may have one: "all", or "some".
    rope_by_layer: bool = False  # Whether those layers have a RoPE of their own.
    experts: Experts | None = None

    @property
    def keys(self) -> dict[str, str]:
        return {ours: theirs for ours, theirs in _KEYS.items() if ours not in self.fixed}

    def completed(self, config: dict[str, Any]) -> dict[str, Any]:
        return _DEFAULTS | self.defaults | config


_ALL: dict[str, Any] = {
    "rope": True,
    "alibi": False,
    "activation_type": "swiglu",
    "include_bias": False,
    "embedding_layer_norm": False,
    "scale_logits": False,
    "norm_after": False,
    "qkv_bias": False,
    "attention_layer_norm": False,
    "attention_layer_norm_by_head": False,
}
_OLMO = _ALL | {
    "layer_norm_type": "default",
    "layer_norm_with_affine": False,
    "layer_norm_eps": 1e-5,
}
_LLAMA = _ALL | {
    "layer_norm_type": "rms",
    "layer_norm_with_affine": True,
    "bias_for_layer_norm": False,
    "clip_qkv": None,
}
_QK_NORM = {"attention_layer_norm": True, "attention_layer_norm_with_affine": True}
_OLMO2 = _LLAMA | _QK_NORM | {"norm_after": True, "block_type": "sequential"}
_QWEN3 = _LLAMA | _QK_NORM | {"attention_layer_norm_by_head": True}
_OF_OLMO3 = {"rms_norm_eps": 1e-5, "rope_theta": 500_000, "sliding_window": 4096}
_OF_MISTRAL = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131_072}
_OF_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_OF_OLMOE = {
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.01,
}
_OF_FLEX_OLMO = _OF_OLMOE | {
    "rms_norm_eps": 1e-6,
    "rope_theta": 500_000,
    "num_experts": 7,
    "num_experts_per_tok": 5,
}
_OF_QWEN_MOE = _OF_QWEN | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
}
_OF_MIXTRAL = _OF_MISTRAL | {
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}
_AI2_EXPERTS = Experts(balances_as_transformers=False, z_loss=0.001)
_QWEN_EXPERTS = Experts(width_key="moe_intermediate_size", has_dense_layers=True)
_MIXTRAL_EXPERTS = Experts(
    count_key="num_local_experts",
    module="block_sparse_moe",
    up_gate_down=("w3", "w1", "w2"),
    always_renormalizes=True,
)
# By `model_type`. An export takes the first that fits.
FAMILIES = {
    "olmo": Family("OlmoForCausalLM", _OLMO),
    "olmo2": Family("Olmo2ForCausalLM", _OLMO2, {"rms_norm_eps": 1e-5}),
    "olmo3": Family("Olmo3ForCausalLM", _OLMO2, _OF_OLMO3, "some", rope_by_layer=True),
    "llama": Family("LlamaForCausalLM", _LLAMA),
    "mistral": Family("MistralForCausalLM", _LLAMA, _OF_MISTRAL, "all"),
    "ministral": Family("MinistralForCausalLM", _LLAMA, _OF_MISTRAL, "some"),
    "qwen2": Family("Qwen2ForCausalLM", _LLAMA | {"qkv_bias": True}, _OF_QWEN, "some"),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN3, _OF_QWEN | {"head_dim": 128}, "some"),
    "olmoe": Family("OlmoeForCausalLM", _LLAMA | _QK_NORM, _OF_OLMOE, experts=_AI2_EXPERTS),
    "flex_olmo": Family("FlexOlmoForCausalLM", _OLMO2, _OF_FLEX_OLMO, experts=_AI2_EXPERTS),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN3, _OF_QWEN_MOE, "all", experts=_QWEN_EXPERTS),
    "mixtral": Family("MixtralForCausalLM", _LLAMA, _OF_MIXTRAL, "all", experts=_MIXTRAL_EXPERTS),
}

_QKV = ("q_proj", "k_proj", "v_proj")
_OUTSIDE = {"wte": ("model.embed_tokens",), "ln_f": ("model.norm",), "ff_out": ("lm_head",)}
_BLOCK = {
    "att_proj": tuple(f"self_attn.{name}" for name in _QKV),
    **{name: (f"self_attn.{name}",) for name in (*_QKV, "q_norm", "k_norm")},
    "attn_out": ("self_attn.o_proj",),
    "ff_proj": ("mlp.up_proj", "mlp.gate_proj"),
    "ff_out": ("mlp.down_proj",),
}
_NORMS_BEFORE = {"attn_norm": ("input_layernorm",), "ff_norm": ("post_attention_layernorm",)}
_NORMS_AFTER = {
    "attn_norm": ("post_attention_layernorm",),
    "ff_norm": ("post_feedforward_layernorm",),
}


def tensor_parts(model: ModelConfig, family: str) -> layers.Parts:
    block = _BLOCK | (_NORMS_AFTER if FAMILIES[family].fixed["norm_after"] else _NORMS_BEFORE)
    if experts := FAMILIES[family].experts:
        up, gate, down = (f"{experts.module}.experts.{{expert}}.{n}" for n in experts.up_gate_down)
        block["router"] = (f"{experts.module}.gate",)
        block |= {"experts.ff_proj": (up, gate), "experts.ff_out": (down,)}
    inside = {
        f"blocks.{ours}": tuple("model.layers.{}." + name for name in theirs)
        for ours, theirs in block.items()
    }
    return layers.tensor_parts(model, _OUTSIDE | inside)


def family_of(model: ModelConfig, preferred: str | None = None) -> str:
    """The architecture that computes what this model does, or an error naming what prevents it."""
    alike = (name for name, each in FAMILIES.items() if bool(each.experts) == bool(model.moe))
    obstacles = {name: _obstacles(model, name) for name in alike}
    name = min(obstacles, key=lambda name: (len(obstacles[name]), name != preferred))
    if obstacles[name]:
        raise ConfigError(
            f"transformers cannot express this model. The nearest is {FAMILIES[name].architecture}"
            f", but {'; '.join(obstacles[name])}. Export it with --format safetensors."
        )
    return name


def _obstacles(model: ModelConfig, name: str) -> list[str]:
    family, windows = FAMILIES[name], set(model.windows)
    effective = vars(model) | {
        "norm_after": model.norm_after and model.block_type != "llama",
        # The two differ only in the dtype of the arithmetic, which `transformers` chooses itself.
        "layer_norm_type": model.layer_norm_type.replace("low_precision", "default"),
        "bias_for_layer_norm": norms_have_bias(model),
    }
    wanted = {key: value for key, value in family.fixed.items() if effective[key] != value}
    counted = windows - {None} if family.windows == "some" else windows
    if family.windows is None and windows != {None}:
        wanted["sliding_windows"] = None
    elif len(counted) > 1:
        wanted["sliding_windows"] = "of one size"
    ropes = [model.rope_under(window) for window in windows]
    if not family.rope_by_layer and any(rope != ropes[0] for rope in ropes):
        key = "sliding_rope_theta" if model.sliding_rope_theta else "rope_scaling"
        wanted[key] = "the same in every layer"
    if name == "llama" and model.d_model % model.n_heads:
        wanted["d_model"] = "a multiple of n_heads"
    if name == "olmoe" and model.head_size * model.n_heads != model.d_model:
        wanted["head_dim"] = None
    if model.moe and (experts := family.experts):
        fixed: dict[str, Any] = {"scores": "softmax", "shared_experts": 0}
        fixed |= {"renormalize": True} if experts.always_renormalizes else {}
        fixed |= {} if experts.has_dense_layers else {"dense_layers": []}
        wanted |= {
            f"moe.{k}": value for k, value in fixed.items() if getattr(model.moe, k) != value
        }
    return [f"model.{k} is {attrgetter(k)(model)}, not {value}" for k, value in wanted.items()]
