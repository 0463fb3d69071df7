"""The `model` section."""

# The calls in the defaults return dataclass fields.
# ruff: noqa: RUF009

import math
from dataclasses import dataclass
from typing import Any

from olmo_resume.config.fields import (
    MAX_FACTOR,
    MAX_FLOAT32,
    MAX_LENGTH,
    MAX_WIDTH,
    data_order,
    obsolete,
    operational,
    structural,
    training,
)

_NO_SUCH_INIT = "OLMo names it but has no code for it"
_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class RopeScalingConfig:
    """New: slower rotations, for sequences longer than the model first trained on."""

    name: str = training("yarn", "yarn", "llama3", "linear")
    factor: float = training(8.0, least=1, limit=MAX_FACTOR)
    original_length: int = training(8192, least=1)
    beta_fast: float = training(32.0, above=0, limit=MAX_FACTOR)
    beta_slow: float = training(1.0, least=1e-30)
    low_freq_factor: float = training(1.0, above=0)
    high_freq_factor: float = training(4.0, above=0, limit=MAX_FACTOR)
    attention_factor: float | None = training(None, above=0, limit=MAX_FACTOR)
    full_attention_only: bool = training(True)

    @property
    def amplitude(self) -> float:
        """What queries and keys are each multiplied by."""
        usual = 0.1 * math.log(self.factor) + 1 if self.name == "yarn" else 1.0
        return self.attention_factor or usual


@dataclass(frozen=True)
class MoEConfig:
    """New: a mixture of experts in place of the MLP, whose width is then each expert's."""

    experts: int = structural(64, least=2, limit=_MOST_EXPERTS)
    top_k: int = training(8, least=1)
    scores: str = structural("softmax", "softmax", "sigmoid")
    renormalize: bool = training(False)
    shared_experts: int = structural(0, least=0, limit=_MOST_EXPERTS)
    dense_layers: list[int] = structural([], least=0)
    dense_hidden_size: int | None = structural(None, least=1, limit=MAX_LENGTH)
    balance_loss: float = training(0.01, least=0, limit=MAX_FACTOR)
    z_loss: float = training(0.001, least=0, limit=MAX_FACTOR)
    bias_rate: float = training(0.0, least=0, limit=MAX_FACTOR)


@dataclass(frozen=True)
class CustomModelConfig:
    """New: the user's own model, made as `name(config, **args)`."""

    name: str = training()
    args: dict[str, Any] | None = training(None)


@dataclass(frozen=True)
class ModelConfig:
    d_model: int = structural(768, least=1, limit=MAX_WIDTH)
    n_heads: int = structural(12, least=1, limit=MAX_WIDTH)
    n_layers: int = structural(12, least=1, most=10_000)
    n_kv_heads: int | None = structural(None, least=1, limit=MAX_WIDTH)
    multi_query_attention: bool | None = structural(None)
    mlp_ratio: int = structural(4, least=1, limit=1024)
    mlp_hidden_size: int | None = structural(None, least=1, limit=MAX_LENGTH)
    activation_type: str = structural("swiglu", "swiglu", "gelu", "relu")
    block_type: str = structural("sequential", "sequential", "llama")
    block_group_size: int = obsolete("it only renames blocks", 1)
    norm_after: bool = structural(False)
    clip_qkv: float | None = training(None, above=0, limit=MAX_FLOAT32)
    alibi: bool = structural(False)
    alibi_bias_max: float = training(8.0, limit=100)
    rope: bool = structural(False)
    rope_full_precision: bool = training(True)
    rope_theta: int | float = training(10_000, above=0)
    flash_attention: bool = training(False)
    attention_dropout: float = training(0.1, least=0, below=1)
    residual_dropout: float = training(0.1, least=0, below=1)
    embedding_dropout: float = training(0.1, least=0, below=1)
    layer_norm_type: str = structural("default", "default", "low_precision", "rms")
    layer_norm_eps: float = training(1e-5, least=0, limit=MAX_FACTOR)
    layer_norm_with_affine: bool = structural(True)
    attention_layer_norm: bool = structural(False)
    attention_layer_norm_with_affine: bool = structural(True)
    embedding_layer_norm: bool = structural(False)
    include_bias: bool = structural(True)
    bias_for_layer_norm: bool | None = structural(None)
    max_sequence_length: int = data_order(1024, least=2, limit=MAX_LENGTH)
    vocab_size: int = operational(
        50257, least=1, limit=MAX_LENGTH
    )  # The shape follows `embedding_rows` alone.
    embedding_size: int | None = structural(50304, least=1, limit=MAX_LENGTH)
    weight_tying: bool = structural(True)
    scale_logits: bool = training(False)
    eos_token_id: int = training(50256, least=0)
    pad_token_id: int = training(50256, least=0)
    init_device: str | None = obsolete("each rank makes only its own shard", None)
    init_fn: str = training(
        "normal",
        "normal",
        "mitchell",
        "full_megatron",
        refused={"kaiming_normal": _NO_SUCH_INIT, "fan_in": _NO_SUCH_INIT},
    )
    init_std: float = training(0.02, least=0, limit=MAX_FACTOR)
    init_cutoff_factor: float | None = training(None, above=0, limit=MAX_FACTOR)
    emb_init_std: float | None = training(None, least=0, limit=MAX_FACTOR)
    scale_emb_init: bool = training(False)
    precision: str | None = obsolete("the top-level precision applies", None)
    # New: what OLMo 3, Llama, Mistral and Qwen need.
    head_dim: int | None = structural(None, least=1, limit=MAX_WIDTH)
    qkv_bias: bool = structural(False)
    attention_layer_norm_by_head: bool = structural(False)
    sliding_windows: list[int] | None = training(None, least=-1)
    sliding_rope_theta: int | float | None = training(None, above=0)
    rope_scaling: RopeScalingConfig | None = training(None)
    moe: MoEConfig | None = structural(None)  # New.
    custom: CustomModelConfig | None = training(None)  # New.

    @property
    def kv_heads(self) -> int:
        if self.n_kv_heads is not None:
            return self.n_kv_heads
        return 1 if self.multi_query_attention else self.n_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def windows(self) -> list[int | None]:
        return [self.window(layer) for layer in range(self.n_layers)]

    def window(self, layer: int) -> int | None:
        """How many keys a query sees in this layer, its own included; None for all."""
        pattern = self.sliding_windows or [-1]
        return size if (size := pattern[layer % len(pattern)]) > 0 else None

    def rope_under(self, window: int | None) -> tuple[float, RopeScalingConfig | None]:
        """RoPE's base and scaling in a layer with this window."""
        scaling = self.rope_scaling
        if window is None:
            return self.rope_theta, scaling
        scaled = scaling and not scaling.full_attention_only
        return self.sliding_rope_theta or self.rope_theta, scaling if scaled else None

    @property
    def mlp_width(self) -> int:
        """The width of `ff_proj`'s output. SwiGLU halves it before `ff_out`."""
        return self.mlp_hidden_size or self.mlp_ratio * self.d_model

    @property
    def expert_layers(self) -> list[int]:
        if self.moe is None:
            return []
        return sorted(set(range(self.n_layers)).difference(self.moe.dense_layers))

    @property
    def embedding_rows(self) -> int:
        return self.embedding_size or self.vocab_size
