"""The sections of a config. Names and defaults are classic OLMo's, unless marked as new."""

# The calls in the defaults return dataclass fields.
# ruff: noqa: RUF009

import math
from dataclasses import dataclass
from typing import Any

from olmo_resume.config.fields import data_order, obsolete, operational, structural, training
from olmo_resume.config.ranges import parse_range

PRECISIONS = ("amp_bf16", "amp_fp16", "fp32")
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
_NO_SUCH_INIT = "OLMo names it but has no code for it"


@dataclass
class RopeScalingConfig:
    """New: slower rotations, for sequences longer than the model first trained on."""

    name: str = training("yarn", "yarn", "llama3", "linear")
    factor: float = training(8.0, least=1)
    original_length: int = training(8192, least=1)
    beta_fast: float = training(32.0, above=0)
    beta_slow: float = training(1.0, above=0)
    low_freq_factor: float = training(1.0, above=0)
    high_freq_factor: float = training(4.0, above=0)
    attention_factor: float | None = training(None, above=0)
    full_attention_only: bool = training(True)

    @property
    def amplitude(self) -> float:
        """What queries and keys are each multiplied by."""
        usual = 0.1 * math.log(self.factor) + 1 if self.name == "yarn" else 1.0
        return self.attention_factor or usual


@dataclass
class CustomModelConfig:
    """New: the user's own model, made as `name(config, **args)`."""

    name: str = training()
    args: dict[str, Any] | None = training(None)


@dataclass
class ModelConfig:
    d_model: int = structural(768, least=1)
    n_heads: int = structural(12, least=1)
    n_layers: int = structural(12, least=1, most=10_000)
    n_kv_heads: int | None = structural(None, least=1)
    multi_query_attention: bool | None = structural(None)
    mlp_ratio: int = structural(4, least=1)
    mlp_hidden_size: int | None = structural(None, least=1)
    activation_type: str = structural("swiglu", "swiglu", "gelu", "relu")
    block_type: str = structural("sequential", "sequential", "llama")
    block_group_size: int = obsolete("it only renames blocks", 1)
    norm_after: bool = structural(False)
    clip_qkv: float | None = training(None, above=0)
    alibi: bool = structural(False)
    alibi_bias_max: float = training(8.0)
    rope: bool = structural(False)
    rope_full_precision: bool = training(True)
    rope_theta: int | float = training(10_000, above=0)
    flash_attention: bool = training(False)
    attention_dropout: float = training(0.1, least=0, below=1)
    residual_dropout: float = training(0.1, least=0, below=1)
    embedding_dropout: float = training(0.1, least=0, below=1)
    layer_norm_type: str = structural("default", "default", "low_precision", "rms")
    layer_norm_eps: float = training(1e-5, least=0)
    layer_norm_with_affine: bool = structural(True)
    attention_layer_norm: bool = structural(False)
    attention_layer_norm_with_affine: bool = structural(True)
    embedding_layer_norm: bool = structural(False)
    include_bias: bool = structural(True)
    bias_for_layer_norm: bool | None = structural(None)
    max_sequence_length: int = data_order(1024, least=2)
    vocab_size: int = operational(50257, least=1)  # The shape follows `embedding_rows` alone.
    embedding_size: int | None = structural(50304, least=1)
    weight_tying: bool = structural(True)
    scale_logits: bool = training(False)
    eos_token_id: int = training(50256, least=0)
    pad_token_id: int = training(50256, least=0)
    init_device: str | None = obsolete("each rank makes only its own shard", None)
    init_fn: str = training(
        "normal",
        *("normal", "mitchell", "full_megatron"),
        refused={"kaiming_normal": _NO_SUCH_INIT, "fan_in": _NO_SUCH_INIT},
    )
    init_std: float = training(0.02, least=0)
    init_cutoff_factor: float | None = training(None, above=0)
    emb_init_std: float | None = training(None, least=0)
    scale_emb_init: bool = training(False)
    precision: str | None = obsolete("the top-level precision applies", None)
    # New: what OLMo 3, Llama, Mistral and Qwen need.
    head_dim: int | None = structural(None, least=1)
    qkv_bias: bool = structural(False)
    attention_layer_norm_by_head: bool = structural(False)
    sliding_windows: list[int] | None = training(None, least=-1)
    sliding_rope_theta: int | float | None = training(None, above=0)
    rope_scaling: RopeScalingConfig | None = training(None)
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
    def embedding_rows(self) -> int:
        return self.embedding_size or self.vocab_size


@dataclass
class SkipStepConfig:
    """New: when OLMo-core's SkipStepAdamW drops an update, under its names."""

    rolling_interval_length: int = training(128, least=2, most=1_000_000)
    sigma_factor: int | float = training(6, least=0)


@dataclass
class CustomOptimizerConfig:
    """New: the user's own optimizer, made as `name(groups, lr=..., **args)`."""

    name: str = training()
    args: dict[str, Any] | None = training(None)


@dataclass
class GroupConfig:
    """New: parameters with settings of their own. Null leaves one to the optimizer's."""

    params: list[str] = training()
    optimizer: str | None = training(None, "adamw", "lionw", "muon")
    learning_rate: float | None = training(None, least=0)
    weight_decay: float | None = training(None, least=0)
    betas: tuple[float, float] | None = training(None, least=0, below=1)
    eps: float | None = training(None, least=0)
    split: list[int] | None = training(None, least=1)
    args: dict[str, Any] | None = training(None)


@dataclass
class OptimizerConfig:
    name: str = training("lionw", "lionw", "adamw", "muon")
    learning_rate: float = training(1e-4, least=0)
    weight_decay: float = training(0.01, least=0)
    betas: tuple[float, float] = training((0.9, 0.95), least=0, below=1)
    eps: float = training(1e-5, least=0)
    decay_norm_and_bias: bool = training(False)
    decay_embeddings: bool = training(False)
    selective_updates: bool = training(False)
    no_decay_norm_and_bias: bool | None = training(None)  # Loading folds it into the two above.
    metrics_log_interval: int | None = operational(None, least=1)
    record_update_metrics: bool = operational(False)
    skip_step: SkipStepConfig | None = training(None)  # New.
    step_increment_bugfix: bool = training(True)  # New.
    custom: CustomOptimizerConfig | None = training(None)  # New.
    groups: list[GroupConfig] = training([])  # New.
    # New: Muon's, under the names of `torch.optim.Muon`.
    momentum: float = training(0.95, least=0, below=1)
    nesterov: bool = training(True)
    ns_steps: int = training(5, least=1, most=99)
    ns_coefficients: list[float] = training([3.4445, -4.775, 2.0315])
    adjust_lr_fn: str | None = training(None, "original", "match_rms_adamw")

    @property
    def rules(self) -> set[str]:
        """Those that may update some parameter: adamw, lionw, muon or custom."""
        main = {"muon", "adamw"} if self.name == "muon" else {self.name}
        own = {group.optimizer for group in self.groups if group.optimizer}
        return own | ({"custom"} if self.custom else main)


MUON_SETTINGS = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "adjust_lr_fn")


@dataclass
class SchedulerConfig:
    name: str = training(
        "cosine_with_warmup",
        *("cosine_with_warmup", "linear_with_warmup", "cosine_linear_envelope"),
        *("inverse_sqrt_with_warmup", "max_scheduler", "constant_with_warmup", "constant"),
        *("wsd", "olmo_core"),  # New.
    )
    units: str = training("steps", "steps", "tokens")
    t_warmup: int | float = training(100, least=0)
    t_max: int | float | None = training(None, least=0)
    t_decay: int | None = training(None, least=0)  # New.
    decay: str = training("linear", "linear", "cosine", "1-sqrt")  # New.
    olmo_core: dict[str, Any] | None = training(None)  # New.
    alpha_f: float = training(0.1, least=0)
    warmup_min_lr: float | None = training(None, least=0)
    grad_clip_warmup_steps: int | float | None = training(None, least=0)
    grad_clip_warmup_factor: float | None = training(None, above=0)


@dataclass
class StageConfig:
    """New: settings that change after a step, or once so many tokens are seen."""

    at: int | str = training(least=0)
    set: dict[str, Any] = training()


@dataclass
class InstanceFilterConfig:
    repetition_min_period: int = training(1, least=1)
    repetition_max_period: int = training(13, least=1)
    repetition_max_count: int = training(32, least=1)


@dataclass
class CollateConfig:
    """The keys under which a custom dataset's items hold each field."""

    input_id_field: str = training("input_ids")
    attention_mask_field: str | None = training(None)
    attention_bias_field: str | None = training(None)
    label_mask_field: str | None = training(None)
    index_field: str | None = obsolete("an item's index is its place in the dataset", None)
    instance_mask_field: str | None = training(None)
    doc_lens_field: str | None = training(None)
    metadata_field: str | None = obsolete("training reads no metadata", None)


@dataclass
class CustomDatasetConfig:
    name: str = training()
    module: str | None = training(None)
    collate_fn: str | None = training(None)
    args: dict[str, Any] | None = training(None)
    token_field: str | None = obsolete("collate_config.input_id_field names the tokens", None)
    collate_config: CollateConfig | None = training(CollateConfig)


@dataclass
class SourceConfig:
    """A resume compares these by the files' content, in data/mixture/changes.py."""

    paths: list[str] = operational([], path=True)
    label_mask_paths: list[str] | None = operational(None, path=True)
    weight: float = training(1.0, least=0)
    max_passes: float | None = training(None, above=0)


@dataclass
class DataConfig:
    # Files may move, so their names are operational. It is their content that must not change.
    paths: list[str] | None = operational(None, path=True)
    label_mask_paths: list[str] | None = operational(None, path=True)
    datasets: dict[str, list[str]] | None = operational(None, path=True)
    memmap_dtype: str = data_order("uint16", *TOKEN_DTYPES)
    seed: int | None = data_order(None, least=0)
    chunk_size: int = data_order(1, least=1)  # New.
    pad_direction: str = training("right", "right", "left")
    generate_attention_mask: bool = training(False)
    generate_doc_lengths: bool = training(False)
    drop_last: bool = obsolete("training always drops a partial batch", False)
    instance_filter: InstanceFilterConfig | None = training(None)
    custom_dataset: CustomDatasetConfig | None = training(None)
    num_workers: int = operational(0, least=0, most=1024)  # Reader threads.
    timeout: int | float = operational(0, least=0)  # Seconds to wait for a batch; 0 for no limit.
    prefetch_factor: int | None = operational(None, least=0)
    pin_memory: bool = obsolete("batches are always pinned on a GPU", False)
    persistent_workers: bool = obsolete("readers are threads that hold no state", False)
    skip: list[Any] = training([])  # New: ranges of batch numbers, as `parse_range` reads them.
    sources: dict[str, SourceConfig | None] | None = operational(None)  # New.
    on_change: str = operational("refuse", "refuse", "continue")  # New.

    @property
    def listed_sources(self) -> dict[str, SourceConfig]:
        """By sorted name, and without those that an override has set to null."""
        return {name: each for name, each in sorted((self.sources or {}).items()) if each}

    @property
    def skip_ranges(self) -> list[tuple[int, int]]:
        """The first and last batch of each range to pass over, in order."""
        return sorted(parse_range(each) for each in self.skip)


@dataclass
class CustomConfig:
    """The user's own class, made as `name(**args)`."""

    name: str = operational()
    args: dict[str, Any] | None = operational(None)


@dataclass
class EvaluatorConfig:
    label: str = operational()
    type: str = operational("lm", "lm", "downstream")
    data: DataConfig = operational(DataConfig)
    device_eval_batch_size: int | None = operational(None, least=1)
    subset_num_batches: int | None = operational(None)


@dataclass
class TokenizerConfig:
    identifier: str = operational("gpt2", path=True)
    truncate_direction: str = obsolete("training truncates no text", "right", "right", "left")


@dataclass
class WandbConfig:
    project: str | None = operational(None)
    group: str | None = operational(None)
    name: str | None = operational(None)
    entity: str | None = operational("ai2-llm")
    tags: list[str] | None = operational(["watching"])
    log_artifacts: bool = obsolete("no artifacts are sent", False)
    rank_zero_only: bool = operational(True)
    log_interval: int = operational(1, least=1)


@dataclass
class SpeedMonitorConfig:
    window_size: int = operational(100, least=1)
    gpu_flops_available: int | float | None = operational(None, above=0)  # The peak, for MFU.


@dataclass
class CompileConfig:
    mode: str | None = training(
        None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
    )
    fullgraph: bool = training(False)
    backend: str = training("inductor")
    dynamic: bool | None = training(None)


@dataclass
class FSDPConfig:
    use_orig_params: bool = obsolete("FSDP2 always keeps the original parameters", True)
    sharding_strategy: str = training(
        "FULL_SHARD",
        *("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"),
    )
    hybrid_sharding_num_model_replicas: int | None = training(None, least=1)
    precision: str | None = training("pure", "pure", "mixed")
    wrapping_strategy: str | None = training(
        None,
        *("by_block", "by_block_group", "by_block_and_size", "by_block_group_and_size"),
        *("size_based", "one_in_two", "one_in_three", "one_in_four", "one_in_five"),
    )


@dataclass
class DDPConfig:
    grad_sync_mode: str = training("batch", "batch", "micro_batch")
    find_unused_params: bool = obsolete("every parameter is used in every step", False)


@dataclass
class SingleConfig:
    device: str = operational("auto", "auto", "cpu", "cuda")


@dataclass
class CheckpointConfig:
    """New: how checkpoints are written, and what a failed check at resume does."""

    background: bool = operational(True, key="async")
    node_local: bool = operational(False)
    replicas: int = operational(1, least=1)
    on_mismatch: str = operational("warn", "warn", "stop")
    upload_timeout: float = operational(600.0, least=0)  # Seconds that exit waits for uploads.


@dataclass
class SpikesConfig:
    """New: what counts as a loss spike, and what is done about one."""

    action: str = training("log", "log", "skip_step", "rollback", "stop")
    window: int = training(128, least=2, most=1_000_000)
    threshold: float = training(6.0, above=0)
    patience: int = training(8, least=1)
    rollback_steps: int = training(10, least=0)
    max_rollbacks: int = training(3, least=0)
    max_skip_batches: int = training(200, least=0)
    lr_factor: float = training(1.0, above=0, most=1)
    lr_steps: int = training(100, least=0)
    recheck: bool = operational(True)

    @property
    def goes_back(self) -> bool:
        """Whether a spike sends the run, or its user, to a checkpoint from before it."""
        return self.action in ("rollback", "stop")
