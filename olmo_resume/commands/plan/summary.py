"""What a config would do, worked out with no network and no weights made."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.commands.plan.data import count_files, path_problems, plan_packs, plan_sources
from olmo_resume.commands.plan.sizes import Sizes
from olmo_resume.config import TrainConfig, load_config, stage_configs
from olmo_resume.config.meaning import doubtful
from olmo_resume.config.validate import notices, obstacles
from olmo_resume.data.defaults import with_data_defaults
from olmo_resume.data.mixture.listing import instances_in_use
from olmo_resume.model.sizes import active_parameter_count, flops_per_token, parameter_shapes
from olmo_resume.optim.groups import parameter_groups
from olmo_resume.optim.schedule import Span, last_step, spans
from olmo_resume.optim.stage_schedules import check_schedules, rate_of, tokens_by
from olmo_resume.progress import Progress

# Their resolvers look at the cluster's disks and buckets, and no figure here depends on them.
_PLACES = ("save_folder", "remote_save_folder", "load_path")
_FP32_BYTES = 4


def plan(
    path: Path,
    overrides: Sequence[str],
    ranks: int | None,
    instances: int | None,
    *,
    ranks_per_node: int = 8,
    device: str | None = None,
    nodes: int = 1,
) -> dict[str, Any]:
    """The figures of a fresh run, as JSON. None where one needs the data's size, unknown here.

    With a `device`, it also chooses a layout for so many `nodes`.
    """
    unmatched: list[str] = []
    config = load_config(path, overrides, unneeded=_PLACES, unmatched_globs=unmatched)
    sizes = Sizes()
    index = sizes.of(config)
    if instances is None and index:
        instances = instances_in_use(index)
    batch_size = config.global_train_batch_size
    tokens_per_step = batch_size * config.model.max_sequence_length
    max_steps = last_step(config, Progress(), instances)
    rest = spans(config, Progress(), instances)
    parameters, active, trained, state, flops = _sizes(config)
    weight_bytes = _FP32_BYTES * parameters
    optimizer_bytes = _FP32_BYTES * state
    microbatch_size = config.device_train_microbatch_size
    microbatches = -(-batch_size // microbatch_size) if isinstance(microbatch_size, int) else None

    notes = [
        *notices(config),
        *doubtful(stage_configs(config)),
        *(f"Before training: {problem}" for problem in obstacles(config)),
    ]
    if instances is not None and instances < batch_size:
        notes.append(f"Before training: the data's {instances} instances do not fill one batch.")
    notes += check_schedules(config, Progress(), instances)
    sources, of_sources = plan_sources(config, instances, sizes)
    packing, of_packing = plan_packs(config, sizes)
    notes += [*of_sources, *of_packing]
    notes += [f"Before training: {problem}" for problem in path_problems(config)]
    notes += [f"Before training: {problem}." for problem in unmatched]
    if config.optimizer.custom:
        notes.append("optimizer.custom's state is taken to be AdamW's size. --ranks N counts it.")
    per_rank = layout = None
    config = with_data_defaults(config, index) if index else config
    if ranks:
        from olmo_resume.commands.plan.rehearsal import rehearse  # It needs torch.

        per_rank = rehearse(config, ranks, ranks_per_node, notes)
    if device:
        from olmo_resume.commands.plan.layouts import Chooser, device_bytes

        capacity, held = device_bytes(device), _FP32_BYTES * (parameters + trained + state)
        layout = Chooser(config, nodes, ranks_per_node, parameters, held).choose(capacity)
        if config.stages:
            notes.append("The layout is the first stage's. For another, give its settings.")
    if per_rank and "peak_bytes" not in per_rank:
        notes.append(
            "The model's passes depend on values, so its peak and traffic are not counted."
        )
    elif config.model.moe and (per_rank or layout):
        notes.append(
            "The experts' load is taken to be even. Under expert_parallel, a rank with busier "
            "experts needs more memory."
        )
    return {
        "run_name": config.run_name,
        "parameters": parameters,
        "active_parameters": active,
        "flops_per_token": flops,
        "data_paths": count_files(config),
        "instances": instances,
        "sources": sources,
        "packing": packing,
        "steps_per_epoch": None if instances is None else instances // batch_size,
        "global_batch": batch_size,
        "microbatches": microbatches,
        "tokens_per_step": tokens_per_step,
        "max_steps": max_steps,
        "stop_at": config.stop_at,
        "tokens": None if max_steps is None else tokens_by(rest, max_steps),
        "lr": _learning_rates(rest, max_steps, instances),
        "stages": [_stage(span, config) for span in rest] if config.stages else [],
        "checkpoint_bytes": weight_bytes + optimizer_bytes,
        "memory": {
            "weight_bytes": weight_bytes,
            "gradient_bytes": _FP32_BYTES * trained,
            "optimizer_bytes": optimizer_bytes,
        },
        "ranks": ranks,
        "per_rank": per_rank,
        "layout": layout,
        "notes": notes,
    }


class _Sizes(NamedTuple):
    parameters: int
    active: int  # Those that a token uses.
    trained: int
    optimizer_values: int
    flops_per_token: float


def _sizes(config: TrainConfig) -> _Sizes:
    flops: float
    if config.model.custom is None:
        counts = {name: math.prod(shape) for name, shape in parameter_shapes(config.model).items()}
        trained = counts
        roles = None
        flops = flops_per_token(config.model)
        active = active_parameter_count(config.model)
    else:  # Only this needs torch.
        from olmo_resume.model.build import build_spec

        spec = build_spec(config)
        counts = {name: math.prod(shape) for name, shape in spec.shapes.parameters.items()}
        trained = {name: count for name, count in counts.items() if name not in spec.shapes.frozen}
        roles = spec.shapes.roles
        flops = spec.flops_per_token
        active = spec.active_parameters
    state = sum(
        trained.get(name, 0) * (1 if group.rule in ("lionw", "muon") else 2)
        for group in parameter_groups(counts, config.optimizer, roles)
        for name in group.names
    )
    return _Sizes(sum(counts.values()), active, sum(trained.values()), state, flops)


def _learning_rates(
    rest: list[Span], max_steps: int | None, instances: int | None
) -> dict[str, float | None]:
    steps = {1, 1000, 100_000, *(span.start.step + 1 for span in rest)}
    if max_steps:
        steps |= {max_steps // 2, max_steps}
    settings = rest[0].config.scheduler
    warmup = int(settings.t_warmup)
    if settings.units == "tokens":  # The first step that reaches it.
        warmup = bisect_left(range(warmup), warmup, key=partial(tokens_by, rest))
    return {str(step): rate_of(rest, step, instances) for step in sorted((steps | {warmup}) - {0})}


def _stage(span: Span, config: TrainConfig) -> dict[str, Any]:
    return {
        "stage": span.stage,
        "first_step": span.start.step + 1,
        "steps": span.steps,
        "tokens_before": span.start.tokens,
        "global_batch": span.config.global_train_batch_size,
        "sequence_length": span.config.model.max_sequence_length,
        "sets": list(config.stages[span.stage - 1].set) if span.stage else [],
    }
