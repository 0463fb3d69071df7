"""Unsharded checkpoints that classic OLMo resumes, under FSDP or DDP."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.compat.huggingface.reader import model_of
from olmo_resume.compat.olmo.config import UPSTREAM_Z_MULTIPLIER
from olmo_resume.compat.olmo.names import grouped
from olmo_resume.compat.olmo.sidecar import FURTHER_TENSORS, write_sidecar
from olmo_resume.compat.olmo.state import MOMENTS
from olmo_resume.compat.output import lazy_tensor, weight_names
from olmo_resume.compat.torch_file import LazyTensor, write_torch_file
from olmo_resume.config import ModelConfig, TrainConfig, config_from_dict, config_to_yaml
from olmo_resume.config.fields import settings_of
from olmo_resume.config.reading.yaml_reader import parse, to_yaml
from olmo_resume.config.sections import MUON_SETTINGS
from olmo_resume.errors import CheckpointError
from olmo_resume.optim.groups import parameter_groups
from olmo_resume.optim.schedule import Schedule
from olmo_resume.progress import Progress
from olmo_resume.storage.drafts import new_folder
from olmo_resume.storage.files import redact

# OLMo fails on a key that it does not know. Its release 0.6.0 lacks `single`.
_OURS = (
    "determinism",
    "reduce_group_size",
    "threads",
    "hang_timeout",
    "spikes",
    "checkpoint",
    "recovery",
    "audit",
    "callbacks",
    "sinks",
    "stages",
    "save_every",
    "tensorboard",
    "loss_denominator",
    "loss_groups",
    "context_parallel",
    "stop_at_epoch",
    "expert_parallel",
    "float8",
)
_UNKNOWN_TO_OLMO = (*_OURS, "single")
_NEWER_SCHEDULES = ("wsd", "olmo_core")
NEWER_MODEL_OPTIONS = (
    "head_dim",
    "qkv_bias",
    "attention_layer_norm_by_head",
    "sliding_windows",
    "sliding_rope_theta",
    "rope_scaling",
    "moe",
    "custom",
)
# These have already been applied, and OLMo would apply them again.
_RESET_TO_DEFAULT = (
    *(key for key, each in settings_of(TrainConfig).items() if each.rules.kind == "one_shot"),
    "load_path",
    "stop_at",
    "stop_after",
)


def config_of(source: Source) -> TrainConfig:
    values = source.description.config
    if "model" not in values:
        raise CheckpointError(
            f"{redact(source.location)} does not say how its model is built. "
            "Put the run's config.yaml into that folder."
        )
    if set(values) == {"model"}:
        return TrainConfig(model=model_of(values["model"]))
    return config_from_dict(values)


def newer_options(model: ModelConfig) -> list[str]:
    """Those of the model's settings that classic OLMo cannot follow."""
    usual_heads = model.head_size * model.n_heads == model.d_model
    values = vars(model) | ({"head_dim": None} if usual_heads else {})
    return [key for key in NEWER_MODEL_OPTIONS if values[key]]


def write_unsharded(source: Source, out: Path, head: Head | None = None) -> None:
    """Write the folder `out`, which must be new or empty, holding one tensor at a time."""
    config, progress = config_of(source), source.description.progress
    names = {name: grouped(name, config.model.block_group_size) for name in weight_names(source)}
    with new_folder(out) as draft:
        weights = {theirs: lazy_tensor(source, f"model/{ours}") for ours, theirs in names.items()}
        write_torch_file(draft / "model.pt", weights)
        kinds = ["model"]
        if _olmo_has_the_optimizer(source.description, config):
            write_torch_file(draft / "optim.pt", _optimizer_state(source, config, names))
            kinds += MOMENTS
        further = [name for name in source.specs if name.partition("/")[0] not in kinds]
        unusual = further or config.optimizer.custom or _has_other_weights(source.description)
        if unusual:
            write_torch_file(draft / FURTHER_TENSORS, {n: lazy_tensor(source, n) for n in further})
        write_torch_file(draft / "train.pt", _trainer_state(progress or Progress()))
        write_sidecar(source, draft, head, {v: k for k, v in names.items()} if unusual else None)
        text = _config_for_olmo(config, source.description.parts.get("steering", {}))
        (draft / "config.yaml").write_text(text, encoding="utf-8")


def _has_other_weights(description: Description) -> bool:
    """Than any model of OLMo's."""
    model = description.config.get("model", {})
    return bool(model.get("custom") or model.get("moe"))


def _olmo_has_the_optimizer(description: Description, config: TrainConfig) -> bool:
    """Its own have one rule, two groups and one count for all parameters."""
    settings, saved = config.optimizer, description.parts.get("optimizer")
    if saved is None or settings.groups or settings.rules - {"adamw", "lionw"}:
        return False
    return not (saved.keys() & {"missed", "stateless"} or _has_other_weights(description))


def _scalar(value: float) -> LazyTensor:
    return LazyTensor(
        "float32", (), lambda: [torch.tensor([value], dtype=torch.float32).numpy().data]
    )


def _optimizer_state(source: Source, config: TrainConfig, names: dict[str, str]) -> dict[str, Any]:
    saved, settings = source.description.parts["optimizer"], config.optimizer
    state: dict[str, dict[str, LazyTensor]] = {}
    for ours, theirs in names.items():
        kinds = [kind for kind in MOMENTS if f"{kind}/{ours}" in source.specs]
        state[theirs] = {kind: lazy_tensor(source, f"{kind}/{ours}") for kind in kinds}
        if "exp_avg_sq" in kinds:
            state[theirs]["step"] = _scalar(saved["updates"])
        if ours in saved["grad_norm_averages"]:
            state[theirs]["grad_norm_exp_avg"] = _scalar(saved["grad_norm_averages"][ours])

    # Under DDP, OLMo clips the next step at the thresholds stored here.
    progress = source.description.progress or Progress()
    tokens = config.global_train_batch_size * config.model.max_sequence_length
    factor = Schedule(config, None).clip_factor(progress.step + 1, progress.tokens + tokens)
    shared = {
        "lr": settings.learning_rate,  # OLMo computes it afresh on loading.
        "initial_lr": settings.learning_rate,
        "betas": tuple(settings.betas),
        "max_grad_norm": config.max_grad_norm and config.max_grad_norm * factor,
        "max_grad_norm_ratio": config.max_grad_norm_ratio and config.max_grad_norm_ratio * factor,
        "sharded": config.distributed_strategy == "fsdp",
        **({"eps": settings.eps, "amsgrad": False} if settings.name == "adamw" else {}),
    }
    groups = []
    for group in parameter_groups(names, settings):
        members = sorted(names[name] for name in group.names)
        own = {"params": members, "param_names": list(members), "weight_decay": group.weight_decay}
        groups.append(shared | own)
    return {"state": state, "param_groups": groups}


def _trainer_state(progress: Progress) -> dict[str, Any]:
    return {
        "epoch": progress.epoch,
        "global_step": progress.step,
        "global_train_examples_seen_this_epoch": progress.position,
        "global_train_tokens_seen": progress.tokens,
        "checkpoints": [],
        "unsharded_checkpoints": [],
        "ephemeral_checkpoints": [],
    }


def _config_for_olmo(config: TrainConfig, steering: dict[str, Any]) -> str:
    defaults = TrainConfig()
    config = dataclasses.replace(
        config, **{key: getattr(defaults, key) for key in _RESET_TO_DEFAULT}
    )
    values = parse(config_to_yaml(config).encode(), "config")[0]
    for key in _UNKNOWN_TO_OLMO:
        del values[key]
    for data in (values["data"], *(evaluator["data"] for evaluator in values["evaluators"])):
        del data["skip"], data["chunk_size"], data["sources"], data["on_change"], data["packing"]
        del data["instance_table"]
        if data["custom_dataset"] is None:
            del data["custom_dataset"]
    for key in NEWER_MODEL_OPTIONS:  # One that is set stays, so OLMo refuses what it cannot build.
        if key not in newer_options(config.model):
            del values["model"][key]
    del values["tokenizer"]["on_mismatch"]
    # With it, OLMo applies Z-loss whether or not that is switched on.
    values["fused_loss"] = config.fused_loss and config.softmax_auxiliary_loss
    del values["scheduler"]["t_decay"], values["scheduler"]["decay"]
    del values["scheduler"]["olmo_core"], values["optimizer"]["step_increment_bugfix"]
    for key in ("skip_step", "custom", "groups", *MUON_SETTINGS):
        del values["optimizer"][key]
    if config.optimizer.name == "muon":
        values["optimizer"]["name"] = "adamw"
    if config.scheduler.name in _NEWER_SCHEDULES:
        values["scheduler"]["name"] = "constant_with_warmup"
    values["model"]["rope_theta"] = round(config.model.rope_theta)
    if config.device_train_microbatch_size == "auto":
        values["device_train_microbatch_size"] = steering.get("microbatch_size", 1)
    if config.distributed_strategy in ("ddp", "single"):  # OLMo's script insists on all three.
        values["distributed_strategy"], values["ddp"] = "ddp", values["ddp"] or {}
        values["model"]["init_device"] = "cuda"
    return to_yaml(values)


def limits_in_olmo(description: Description, config: TrainConfig) -> list[str]:
    """What OLMo will do differently from this trainer, if it goes on from this checkpoint."""
    progress, limits = description.progress or Progress(), []
    if "optimizer" not in description.parts:
        limits.append("It has no optimizer state, so OLMo needs --reset_optimizer_state.")
    elif not _olmo_has_the_optimizer(description, config):
        limits.append("OLMo has no such optimizer. It needs --reset_optimizer_state, for its own.")
    if config.softmax_auxiliary_loss and config.auxiliary_loss_multiplier != UPSTREAM_Z_MULTIPLIER:
        stated = config.auxiliary_loss_multiplier
        limits.append(f"OLMo will use a Z-loss multiplier of 1e-4, not {stated}.")
    steering = description.parts.get("steering", {})
    rollbacks = steering.get("rollbacks", [])
    skipped = config.data.skip_ranges + [(r["first_batch"], r["last_batch"]) for r in rollbacks]
    if ahead := [span for span in skipped if span[1] >= progress.next_batch]:
        limits.append(f"OLMo skips no data, and will train on the batches {ahead}.")
    lowered = any(
        r["lr_factor"] != 1 and progress.step < r["to_step"] + r["lr_steps"] for r in rollbacks
    )
    if reset := steering.get("optimizer_reset"):
        time = Schedule(config, None).time
        lowered |= time(progress.step, progress.tokens) < time(*reset) + config.scheduler.t_warmup
    if config.stages:
        limits.append(f"OLMo has no stages. It will not begin the one at {config.stages[0].at}.")
    if lowered:
        limits.append("The learning rate is lowered after a reset or rollback. OLMo's will not be.")
    if (name := config.scheduler.name) in _NEWER_SCHEDULES:
        limits.append(f"OLMo has no {name} schedule. It will hold the peak rate, with no decay.")
    if config.divides_by_targets:
        limits.append("OLMo will divide the loss by the batch's tokens, not by its targets.")
    if config.optimizer.skip_step:
        limits.append("OLMo has no optimizer.skip_step, and will make every update.")
    if description.parts.get("mixture", {}).get("current"):
        limits.append(
            "OLMo has no data.sources, and cannot follow an edit of the data. Give it data.paths "
            "and --restore_dataloader=false."
        )
    if not config.optimizer.step_increment_bugfix:
        limits.append("OLMo will advance Adam's count, and so change the effective rate.")
    if headed := [
        file["path"] for file in description.data.get("files", []) if file["offset_bytes"]
    ]:
        limits.append(f"OLMo will train on the header of {headed[0]}, and so in another order.")
    if description.data_index.packed:
        limits.append("OLMo does not pack documents, and will read the data in another order.")
    if config.data.instance_table:
        limits.append("OLMo has no data.instance_table, and will train on other instances.")
    if config.data.chunk_size > 1:
        limits.append("OLMo has no data.chunk_size, and will read the data in another order.")
    if config.model.rope and config.model.rope_theta % 1:
        limits.append("OLMo takes a whole number for model.rope_theta, so it has been rounded.")
    return limits
