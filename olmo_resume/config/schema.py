"""The top level of a config. Names and defaults are classic OLMo's, unless marked as new."""

# The calls in the defaults return dataclass fields.
# ruff: noqa: RUF009

import math
from dataclasses import dataclass, field

from olmo_resume.config import sections
from olmo_resume.config.fields import (
    MAX_BATCHES,
    MAX_FACTOR,
    MAX_LENGTH,
    MAX_SECONDS,
    data_order,
    obsolete,
    one_shot,
    operational,
    training,
)

_FORMATS = ("torch_legacy", "torch_new", "local", "olmo_core")
_DERIVED = "it follows from the global batch and the microbatch size"


@dataclass(frozen=True)
class Written:
    """A setting before its interpolations are resolved, as JSON."""

    in_file: str
    with_overrides: str
    defaults: frozenset[tuple[str | int, ...]]  # The keys at or under it that neither states.


@dataclass(frozen=True)
class TrainConfig:
    run_name: str | None = operational(None)
    seed: int = data_order(6198, least=0)
    dry_run: bool = operational(False)

    model: sections.ModelConfig = training(sections.ModelConfig)
    optimizer: sections.OptimizerConfig = training(sections.OptimizerConfig)
    scheduler: sections.SchedulerConfig = training(sections.SchedulerConfig)
    data: sections.DataConfig = training(sections.DataConfig)
    stages: list[sections.Stage] = training([])  # New.
    tokenizer: sections.TokenizerConfig = operational(sections.TokenizerConfig)

    # The step.
    global_train_batch_size: int = training(512, least=1, limit=MAX_LENGTH)
    device_train_microbatch_size: int | str = training(16, "auto", least=1)
    device_train_batch_size: int | None = obsolete(_DERIVED, None)
    device_train_grad_accum: int | None = obsolete(_DERIVED, None)
    max_grad_norm: float | None = training(None, above=0)
    max_grad_norm_ratio: float | None = training(None, above=0)
    precision: str | None = training(None, *sections.PRECISIONS)
    float8: sections.Float8Config | None = training(None)  # New.
    softmax_auxiliary_loss: bool = training(False)
    auxiliary_loss_multiplier: float | None = training(1e-4, least=0, limit=MAX_FACTOR)
    fused_loss: bool | None = training(None)
    loss_denominator: str = training("auto", "auto", "tokens", "targets")  # New.
    loss_groups: int = training(1, least=1, most=1 << 20)  # New.
    spikes: sections.SpikesConfig = training(sections.SpikesConfig)  # New.

    # Ranks and kernels.
    determinism: str = training("portable", "portable", "fixed", "off")  # New.
    reduce_group_size: int = training(8, least=1, limit=MAX_LENGTH)  # New.
    context_parallel: int = training(1, least=1)  # New.
    expert_parallel: int = training(1, least=1)  # New.
    threads: int | None = training(None, least=1, most=4096)  # New. Null: the checkpoint's, or 1.
    hang_timeout: float = operational(1800.0, above=0, limit=MAX_SECONDS)  # New. In seconds.
    distributed_strategy: str | None = training("fsdp", "fsdp", "ddp", "single")
    fsdp: sections.FSDPConfig | None = training(sections.FSDPConfig)
    ddp: sections.DDPConfig | None = training(None)
    single: sections.SingleConfig = operational(sections.SingleConfig)
    compile: sections.CompileConfig | None = training(None)
    activation_checkpointing: str | None = training(
        None,
        "whole_layer",
        "one_in_two",
        "one_in_three",
        "one_in_four",
        "one_in_eight",
        "two_in_three",
        "three_in_four",
        "fine_grained",
    )
    gen1_gc_interval: int | None = operational(1, least=1)

    # When to end.
    max_duration: int | str = training(10_000)
    stop_at: int | None = operational(None, least=0)
    stop_at_epoch: int | None = operational(None, least=1)  # New.
    stop_after: int | None = operational(None, least=0)
    time_limit: float | None = operational(None, least=0)
    early_stopping_factor: float | None = operational(None, above=0)
    canceled_check_interval: int = operational(50, least=1)
    extra_steps_after_cancel: int = obsolete("a resume checks itself with no extra steps", 10)

    # Saving.
    save_folder: str = operational("./", path=True)
    remote_save_folder: str | None = operational(None, path=True)
    save_interval: int | None = operational(1000, least=1)
    save_interval_unsharded: int | None = operational(None, least=1)
    save_interval_ephemeral: int | None = operational(None, least=1)
    save_every: str | None = operational(None)  # New.
    save_num_checkpoints_to_keep: int = operational(-1, least=-1)
    save_num_unsharded_checkpoints_to_keep: int = operational(-1, least=-1)
    save_overwrite: bool = operational(False)
    force_save_unsharded: bool = operational(False)
    no_pre_train_checkpoint: bool = operational(False)
    save_data_indices: bool = operational(True)
    checkpoint: sections.CheckpointConfig = operational(sections.CheckpointConfig)  # New.
    recovery: sections.RecoveryConfig = operational(sections.RecoveryConfig)  # New.
    audit: sections.AuditConfig = operational(sections.AuditConfig)  # New.
    sharded_checkpointer: str = obsolete("there is one sharded format", "torch_legacy", *_FORMATS)
    new_style_checkpoints: bool | None = obsolete("there is one sharded format", None)

    # Resuming.
    load_path: str | None = operational(None, path=True)
    load_path_sharded_checkpointer: str | None = obsolete("formats are detected", None, *_FORMATS)
    try_load_latest_save: bool = operational(False)
    epoch: int | None = one_shot(None, least=0, limit=1_000_000)
    reset_optimizer_state: bool = one_shot(False)
    reset_trainer_state: bool = one_shot(False)
    restore_dataloader: bool = one_shot(True)
    fast_forward_batches: int | None = one_shot(None, least=0, limit=MAX_BATCHES)

    # Evaluation.
    evaluators: list[sections.EvaluatorConfig] = operational([])
    eval_interval: int = operational(1000, least=1)
    eval_subset_num_batches: int = operational(-1)
    eval_on_load: bool = operational(False)
    device_eval_batch_size: int = operational(16, least=1)
    hf_datasets_cache_dir: str | None = obsolete("the tasks come with their data", None)

    # Watching.
    callbacks: list[sections.CallbackConfig] = operational([])  # New.
    sinks: list[sections.CustomConfig] = operational([])  # New.
    console_log_interval: int = operational(1, least=1)
    wandb: sections.WandbConfig | None = operational(None)
    tensorboard: bool = operational(False)  # New.
    speed_monitor: sections.SpeedMonitorConfig = operational(sections.SpeedMonitorConfig)
    python_profiling: bool = operational(False)
    torch_profiling: bool = operational(False)
    module_outputs_save_steps: list[int] | None = operational(None, least=0)

    # No setting: the variables that any `args` read, so that their values are never stored.
    from_environment: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    # No setting: how the file and the overrides gave each key that a stage sets.
    written: dict[tuple[str | int, ...], Written] = field(
        default_factory=dict, repr=False, compare=False
    )

    @property
    def data_seed(self) -> int:
        """The seed of the data order."""
        return self.seed if self.data.seed is None else self.data.seed

    @property
    def divides_by_targets(self) -> bool:
        """Whether the loss is a mean over the targets, rather than over all positions."""
        if self.loss_denominator == "auto":
            return bool(self.data.packing)
        return self.loss_denominator == "targets"

    @property
    def later_pieces(self) -> int:
        """The fewest ranks that the `context_parallel` of every stage to come divides."""
        return math.lcm(*(stage.set.get("context_parallel", 1) for stage in self.stages))

    @property
    def fewest_ranks(self) -> int:
        """A job's ranks must be a multiple of it."""
        return math.lcm(self.context_parallel, self.later_pieces)

    @property
    def cuts_sequences(self) -> bool:
        """Whether context parallelism is on, or a later stage turns it on."""
        return self.fewest_ranks > 1
