"""A whole OLMo-core run as our settings and progress, with all that cannot be followed."""

from dataclasses import dataclass
from typing import Any

from olmo_resume.compat.layers import Parts
from olmo_resume.compat.olmo_core import data, float8, optimizer, schedule, trainer
from olmo_resume.compat.olmo_core.configs import Findings, Json, Unsupported, class_name
from olmo_resume.progress import Progress

_ADAMW = {"name": "adamw", "learning_rate": 2e-5, "weight_decay": 0.1, "eps": 1e-8}


@dataclass
class Run:
    values: Json  # Where a section cannot be followed, it has a place to start.
    progress: Progress
    data: data.CoreData | None  # None if it cannot be followed.
    has_adam: bool


def translate(
    config: Json,
    state: Json,
    listed: list[str] | None,
    parts: Parts,
    saved: optimizer.SavedGroups,
    model: Json,
    findings: Findings,
) -> Run:
    """`state` is the trainer's, and is empty if it was not saved. `model` has our settings."""
    length = model["max_sequence_length"]
    module = config.get("train_module") or {}
    settings = config.get("trainer") or {}
    loader = state.get("data_loader") or {}
    if module and class_name(module) != "TransformerTrainModuleConfig":
        findings.refuse("train_module", f"is a {class_name(module)[:200]}")
    try:
        files, dataset = data.translate(config, loader, listed, findings)
    except Unsupported as error:
        findings.refuse(*error.args)
        wide = data.tokenizer_of(config).get("vocab_size", 0) > 1 << 16
        files, dataset = {"memmap_dtype": "uint32" if wide else "uint16", "paths": None}, None

    step = state.get("global_step", 0)
    tokens = state.get("global_train_tokens_seen", 0)
    now = Progress(step, state.get("epoch", 1) - 1, 0, tokens)
    scheduled = trainer.scheduled_batch(settings, now, loader, findings)
    batch = scheduled or (config.get("data_loader") or {}).get("global_batch_size", 8 * length)
    position = loader.get("tokens_processed", 0) // batch * (batch // length)
    values = {
        "seed": config.get("init_seed", 0),
        "global_train_batch_size": batch // length,
        "device_train_microbatch_size": max(module.get("rank_microbatch_size", 0) // length, 1),
        "context_parallel": trainer.context_parallel(module, model, findings),
        "float8": float8.translate(module.get("float8_config"), parts, findings),
        **trainer.step_settings(module, findings),
    }
    if values["float8"] and values["precision"] != "amp_bf16":
        values["precision"] = "amp_bf16"
        findings.notes.append("What it computed in float32 beside float8 is now in bfloat16.")
    if dataset and dataset.has_masked_tokens:
        values["loss_groups"] = trainer.data_parallel_ranks(module, state.get("world_size", 1))
    values |= trainer.run_settings(settings, now, batch, findings)

    # Without a scheduler the rate is never set again, and a new batch size scales the peak.
    scheduler = module.get("scheduler")
    rate_from = "lr" if scheduler is None else "initial_lr" if scheduled else None
    try:
        adam = optimizer.translate(module.get("optim"), parts, saved, rate_from, findings)
    except Unsupported as error:
        key, problem = error.args
        findings.refuse(key, problem, "go on with a new AdamW, whose settings you must choose")
        adam = None
    values["optimizer"] = adam or dict(_ADAMW)
    ends = trainer.ends(settings, now, batch, state.get("max_steps"))
    values["scheduler"] = _scheduler(scheduler, values["optimizer"], now, ends, findings)
    if state and ends["steps"] <= step:
        findings.notes.append(
            "It has reached its own max_duration. Training on needs a higher one."
        )
    progress = Progress(step, now.epoch, position, tokens)
    return Run(values | {"data": files}, progress, data=dataset, has_adam=adam is not None)


def _scheduler(
    section: Any, adam: Json, now: Progress, ends: dict[str, int], findings: Findings
) -> Json:
    try:
        values = schedule.translate(section, adam["learning_rate"], ends)
    except Unsupported as error:
        key, problem = error.args
        findings.refuse(key, problem, "hold the peak rate, unless you set a scheduler")
        return {"name": "constant"}
    time = now.tokens if values.get("units") == "tokens" else now.step
    if "t_warmup" in values and time >= values["t_warmup"]:
        section = section | {"warmup_min_lr": 0}  # It has no more effect.
    peaks = any("learning_rate" in group for group in adam.get("groups", ()))
    if peaks and not schedule.is_proportional(section):
        findings.refuse(
            schedule.KEY,
            "has a fixed first or last rate, while group_overrides gives groups their own lr",
            "scale that rate too with each group's lr",
        )
    return values
