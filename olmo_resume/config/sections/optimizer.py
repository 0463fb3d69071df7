"""The `optimizer` and `scheduler` sections."""

# The calls in the defaults return dataclass fields.
# ruff: noqa: RUF009

from dataclasses import dataclass
from typing import Any

from olmo_resume.config.fields import MAX_FACTOR, operational, training


@dataclass(frozen=True)
class SkipStepConfig:
    """New: when OLMo-core's SkipStepAdamW drops an update, under its names."""

    rolling_interval_length: int = training(128, least=2, most=1_000_000)
    sigma_factor: int | float = training(6, least=0)


@dataclass(frozen=True)
class CustomOptimizerConfig:
    """New: the user's own optimizer, made as `name(groups, lr=..., **args)`."""

    name: str = training()
    args: dict[str, Any] | None = training(None)


@dataclass(frozen=True)
class GroupConfig:
    """New: parameters with settings of their own. Null leaves one to the optimizer's."""

    params: list[str] = training()
    optimizer: str | None = training(None, "adamw", "lionw", "muon")
    learning_rate: float | None = training(None, least=0, limit=MAX_FACTOR)
    weight_decay: float | None = training(None, least=0, limit=MAX_FACTOR)
    betas: tuple[float, float] | None = training(None, least=0, below=1)
    eps: float | None = training(None, least=0, limit=MAX_FACTOR)
    split: list[int] | None = training(None, least=1)
    args: dict[str, Any] | None = training(None)


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = training("lionw", "lionw", "adamw", "muon")
    learning_rate: float = training(1e-4, least=0, limit=MAX_FACTOR)
    weight_decay: float = training(0.01, least=0, limit=MAX_FACTOR)
    betas: tuple[float, float] = training((0.9, 0.95), least=0, below=1)
    eps: float = training(1e-5, least=0, limit=MAX_FACTOR)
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
    ns_coefficients: list[float] = training([3.4445, -4.775, 2.0315], limit=MAX_FACTOR)
    adjust_lr_fn: str | None = training(None, "original", "match_rms_adamw")

    @property
    def rules(self) -> set[str]:
        """Those that may update some parameter: adamw, lionw, muon or custom."""
        main = {"muon", "adamw"} if self.name == "muon" else {self.name}
        own = {group.optimizer for group in self.groups if group.optimizer}
        return own | ({"custom"} if self.custom else main)


MUON_SETTINGS = ("momentum", "nesterov", "ns_steps", "ns_coefficients", "adjust_lr_fn")


@dataclass(frozen=True)
class SchedulerConfig:
    name: str = training(
        "cosine_with_warmup",
        "cosine_with_warmup",
        "linear_with_warmup",
        "cosine_linear_envelope",
        "inverse_sqrt_with_warmup",
        "max_scheduler",
        "constant_with_warmup",
        "constant",
        "wsd",
        "olmo_core",  # New.
    )
    units: str = training("steps", "steps", "tokens")
    t_warmup: int | float = training(100, least=0)
    t_max: int | float | None = training(None, least=0)
    t_decay: int | None = training(None, least=0)  # New.
    decay: str = training("linear", "linear", "cosine", "1-sqrt")  # New.
    olmo_core: dict[str, Any] | None = training(None)  # New.
    alpha_f: float = training(0.1, least=0, limit=MAX_FACTOR)
    warmup_min_lr: float | None = training(None, least=0, limit=MAX_FACTOR)
    grad_clip_warmup_steps: int | float | None = training(None, least=0)
    grad_clip_warmup_factor: float | None = training(None, above=0)
