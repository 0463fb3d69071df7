"""The sections that say how a run is laid out, watched and saved."""

# The calls in the defaults return dataclass fields.
# ruff: noqa: RUF009

from dataclasses import dataclass
from typing import Any

from olmo_resume.config.fields import MAX_SECONDS, obsolete, operational, training

PRECISIONS = ("amp_bf16", "amp_fp16", "fp32")


@dataclass(frozen=True)
class Stage:
    """New: settings that change after a step, or once so many tokens are seen."""

    at: int | str = training(least=0)
    set: dict[str, Any] = training()


@dataclass(frozen=True)
class CustomConfig:
    """The user's own class, made as `name(**args)`."""

    name: str = operational()
    args: dict[str, Any] | None = operational(None)


@dataclass(frozen=True)
class CallbackConfig(CustomConfig):
    # The saved callback whose state it takes, or "nothing", where the names do not tell.
    state_from: str | None = operational(None)


@dataclass(frozen=True)
class WandbConfig:
    project: str | None = operational(None)
    group: str | None = operational(None)
    name: str | None = operational(None)
    entity: str | None = operational(None)  # The user's own. OLMo's default is ai2-llm.
    tags: list[str] | None = operational(["watching"])
    log_artifacts: bool = obsolete("no artifacts are sent", False)
    rank_zero_only: bool = operational(True)
    log_interval: int = operational(1, least=1)


@dataclass(frozen=True)
class SpeedMonitorConfig:
    window_size: int = operational(100, least=1)
    gpu_flops_available: int | float | None = operational(None, above=0)  # The peak, for MFU.


@dataclass(frozen=True)
class CompileConfig:
    mode: str | None = training(
        None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"
    )
    fullgraph: bool = training(False)
    backend: str = training("inductor")
    dynamic: bool | None = training(None)


@dataclass(frozen=True)
class Float8Config:
    """New: the matrix products of the blocks' linear layers run in fp8."""

    recipe: str = training("tensorwise", "tensorwise", "rowwise")
    exclude: list[str] = training([])  # Patterns for the names of modules that stay in bf16.


@dataclass(frozen=True)
class FSDPConfig:
    use_orig_params: bool = obsolete("FSDP2 always keeps the original parameters", True)
    sharding_strategy: str = training(
        "FULL_SHARD",
        "FULL_SHARD",
        "SHARD_GRAD_OP",
        "NO_SHARD",
        "HYBRID_SHARD",
        "_HYBRID_SHARD_ZERO2",
    )
    hybrid_sharding_num_model_replicas: int | None = training(None, least=1)
    precision: str | None = training("pure", "pure", "mixed")
    wrapping_strategy: str | None = training(
        None,
        "by_block",
        "by_block_group",
        "by_block_and_size",
        "by_block_group_and_size",
        "size_based",
        "one_in_two",
        "one_in_three",
        "one_in_four",
        "one_in_five",
    )


@dataclass(frozen=True)
class DDPConfig:
    grad_sync_mode: str = training("batch", "batch", "micro_batch")
    find_unused_params: bool = obsolete("every parameter is used in every step", False)


@dataclass(frozen=True)
class SingleConfig:
    device: str = operational("auto", "auto", "cpu", "cuda")


@dataclass(frozen=True)
class CheckpointConfig:
    """New: how checkpoints are written, and what a failed check at resume does."""

    background: bool = operational(True, key="async")
    node_local: bool = operational(False)
    replicas: int = operational(1, least=1)
    on_mismatch: str = operational("stop", "stop", "branch", "warn")  # The last two are one.
    left_out_callbacks: str = operational("keep", "keep", "drop")  # What is done with their state.
    upload_timeout: float = operational(
        600.0, least=0, limit=MAX_SECONDS
    )  # Seconds that exit waits for uploads.


@dataclass(frozen=True)
class RecoveryConfig:
    """New: the snapshots in memory from which a job under `launch` goes on after a failure."""

    interval: int | str | None = operational("auto", "auto", least=1)  # In steps.


@dataclass(frozen=True)
class AuditConfig:
    """New: the ranks check each other's arithmetic."""

    interval: int | str | None = operational("auto", "auto", least=1)  # In steps.


@dataclass(frozen=True)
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
