"""What a config would do, worked out with no network, no tokens read and no weights made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from olmo_resume.config import TrainConfig, load_config
from olmo_resume.config.validate import notices, obstacles
from olmo_resume.model.sizes import flops_per_token, parameter_count
from olmo_resume.optim.schedule import Schedule, last_step
from olmo_resume.progress import Progress
from olmo_resume.tools.plan_data import count_files, count_instances, plan_sources

# Their resolvers look at the cluster's disks and buckets, and no figure here depends on them.
_PLACES = ("save_folder", "remote_save_folder", "load_path")
_FP32_BYTES = 4


def plan(
    path: Path, overrides: Sequence[str], ranks: int | None, instances: int | None
) -> dict[str, Any]:
    """The figures of a fresh run, as JSON. None where one needs the data's size, unknown here."""
    unmatched: list[str] = []
    config = load_config(path, overrides, unneeded=_PLACES, unmatched_globs=unmatched)
    if instances is None:
        instances = count_instances(config)
    batch_size = config.global_train_batch_size
    tokens_per_step = batch_size * config.model.max_sequence_length
    max_steps = last_step(config, Progress(), instances)
    parameters = parameter_count(config.model)
    weight_bytes = _FP32_BYTES * parameters
    optimizer_bytes = weight_bytes * (2 if config.optimizer.name == "adamw" else 1)
    microbatch_size = config.device_train_microbatch_size
    microbatches = -(-batch_size // microbatch_size) if isinstance(microbatch_size, int) else None

    notes = [*notices(config), *(f"Before training: {problem}" for problem in obstacles(config))]
    if instances is not None and instances < batch_size:
        notes.append(f"Before training: the data's {instances} instances do not fill one batch.")
    if ranks and microbatches and microbatches % ranks:
        notes.append(
            f"{-microbatches % ranks:,} of {ranks:,} ranks idle in the last round of each step, "
            f"as there are {microbatches:,} microbatches."
        )
    sources, of_sources = plan_sources(config, instances)
    notes += of_sources
    notes += [f"Before training: {problem}." for problem in unmatched]
    return {
        "run_name": config.run_name,
        "parameters": parameters,
        "flops_per_token": flops_per_token(config.model),
        "data_paths": count_files(config),
        "instances": instances,
        "sources": sources,
        "steps_per_epoch": None if instances is None else instances // batch_size,
        "global_batch": batch_size,
        "microbatches": microbatches,
        "tokens_per_step": tokens_per_step,
        "max_steps": max_steps,
        "stop_at": config.stop_at,
        "tokens": None if max_steps is None else max_steps * tokens_per_step,
        "lr": _learning_rates(config, max_steps, tokens_per_step),
        "checkpoint_bytes": weight_bytes + optimizer_bytes,
        "memory": {
            "weight_bytes": weight_bytes,
            "gradient_bytes": weight_bytes,
            "optimizer_bytes": optimizer_bytes,
        },
        "ranks": ranks,
        "per_rank": None if ranks is None else _rehearse(config, ranks),
        "notes": notes,
    }


def _learning_rates(
    config: TrainConfig, max_steps: int | None, tokens_per_step: int
) -> dict[str, float | None]:
    per_step = tokens_per_step if config.scheduler.units == "tokens" else 1
    steps = {1, 1000, 100_000, -(-int(config.scheduler.t_warmup) // per_step)}
    if max_steps:
        steps |= {max_steps // 2, max_steps}
    schedule = Schedule(config, max_steps)
    rates: dict[str, float | None] = {}
    for step in sorted(steps - {0}):
        try:
            rates[str(step)] = schedule.learning_rate(step, step * tokens_per_step)
        except ValueError:
            rates[str(step)] = None
    return rates


def _rehearse(config: TrainConfig, ranks: int) -> dict[str, Any]:
    from olmo_resume.tools.rehearsal import rehearse  # It needs torch.

    return rehearse(config, ranks)
