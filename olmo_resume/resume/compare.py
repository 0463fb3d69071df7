"""Decides what it means to continue a checkpoint under this config, or refuses to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Source
from olmo_resume.config import config_to_dict
from olmo_resume.config.changes import LAYOUT, Change, compare
from olmo_resume.data.mixture.listing import sources_of
from olmo_resume.distributed.digests import as_hex
from olmo_resume.engine.inheritance import inheritance
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import CheckpointError, ConfigError, DataError
from olmo_resume.optim.optimizer import MOMENTS
from olmo_resume.optim.schedule import last_step
from olmo_resume.resume import one_shots
from olmo_resume.trainer.callbacks.saved import TRAINING_CALLBACKS, training_alike
from olmo_resume.trainer.data.compare import DataChange, check_for_outage, compare_data
from olmo_resume.trainer.data.files import TrainingData

# A change to one of these changes the bits of later steps.
_KERNELS = (
    "device",
    "instructions",
    "torch",
    "runtime",
    "flash_attn",
    "triton",
    "torchao",
    "attention",
    "kernels",
    "bits",
)
_SAME_MODEL = (
    "Put the setting back to continue it, or start a new model with --load_path=null and a new "
    "--save_folder."
)
_EDITED_DATA = (
    ", or pass --data.on_change=continue to go on with this data, each file from where it was"
)
_FRESH_DATA = (
    "To train these weights on other data from its start, pass --restore_dataloader=false with "
    "a new --save_folder, and name the checkpoint as --load_path."
)


@dataclass(frozen=True)
class Continuation:
    """What going on from a checkpoint means under this config."""

    data: DataChange
    changes: list[Change]  # Those that make the run a branch.
    operational: list[str]  # The keys of those that do not.
    acting: dict[str, Any]  # One-shot settings that act now,
    spent: dict[str, Any]  # and those that already have.
    drift: list[str]  # Why later steps will agree with the original's only to rounding.
    microbatch_size: int
    threads: int
    loads_optimizer: bool
    inherited: dict[str, str] | None  # Each old weight's saved name, in a model that adds to them.
    settings_digest: str  # Of every change of settings so far, this one included.
    accepted: str | None = None  # What the self-check found to differ, if the run goes on with it.

    @property
    def branches(self) -> bool:
        return bool(self.changes or self.acting or self.data.alters_training or self.accepted)

    @property
    def reasons(self) -> list[str]:
        """Why this is not an exact continuation; empty if it is."""
        changed = [f"{change.key} changed" for change in self.changes]
        changed += ["the data changed"] if self.data.alters_training else []
        changed += [f"the self-check failed ({self.accepted})"] if self.accepted else []
        return [*changed, *(f"{key} acts" for key in self.acting), *self.drift]


def reconcile(
    source: Source,
    engine: TransformerEngine,
    data: TrainingData,
    environment: dict[str, Any],
    warn: Callable[..., None],
    *,
    own: bool,
    toward: Mapping[str, Any] | None,
) -> Continuation:
    """`own` says that the checkpoint belongs to the run in `save_folder`.

    `toward` is the steering of a later step, which is to be reached again. The one-shot settings
    that led there act, even if they have left the config since.
    """
    config, saved = engine.config, source.description
    steering = saved.parts.get("steering", {})
    old, new = dict(saved.config), config_to_dict(config)
    size = config.device_train_microbatch_size
    if steering:  # Compare what was used, not how it was chosen.
        old["device_train_microbatch_size"] = steering["microbatch_size"]
        if size == "auto":
            size = new["device_train_microbatch_size"] = steering["microbatch_size"]
    threads = new["threads"] = config.threads or saved.environment.get("threads", 1)
    old["threads"] = saved.environment.get("threads", threads)
    changes = compare(old, new)
    if environment["determinism"] == saved.environment.get("determinism") == "portable":
        changes = [c._replace(kind="operational") if c.key in LAYOUT else c for c in changes]
    then, now = (each.get(TRAINING_CALLBACKS, []) for each in (saved.environment, environment))
    if not training_alike(then, now):
        changes = [change for change in changes if change.key != "callbacks"]
        changes.append(Change("callbacks", then, now, "training"))
    inherited = inheritance(engine.spec.shapes, source)
    if inherited is None or any(change.kind == "structural" for change in changes):
        refuse_other_model(engine, source, changes, _SAME_MODEL)

    wanted = one_shots.set_in(config)
    done = steering["one_shots"] if steering else one_shots.set_in(saved.config)
    if own and not steering and config.try_load_latest_save:
        # OLMo switches the resets off once it finds a save of its own, and then saves them so.
        done = done | {key: wanted[key] for key in one_shots.RESETS if key in wanted}
    at_floor = toward is not None and saved.progress and saved.progress.step == toward["floor"]
    may_edit = config.data.on_change == "continue" and not one_shots.restarts_the_count(
        {key: value for key, value in wanted.items() if (key, value) not in done.items()}
    )
    if toward and at_floor:
        may_edit = steering["branch"] != toward["branch"] and not one_shots.restarts_the_count(
            toward["acted"]
        )
    other_data = compare_data(source, data, changes, warn, may_edit=may_edit)
    if not own and (
        other_data.refused
        or inherited
        or _begins_a_stage(engine, data, source, changes, other_data)
    ):
        done = {}  # What acted in an earlier stage of training may act again.
    spent = {key: value for key, value in wanted.items() if key in done and done[key] == value}
    acting = {key: value for key, value in wanted.items() if key not in spent}
    if toward and at_floor:
        acting = {} if steering["branch"] == toward["branch"] else dict(toward["acted"])
    if saved.progress is None:
        acting |= {"reset_trainer_state": True, "reset_optimizer_state": True}
    if one_shots.restarts_the_count(acting):
        other_data = DataChange(data.index)
    elif source.obstacles:
        raise CheckpointError(
            f"Cannot continue {source.location}: its {'; '.join(source.obstacles)}. {_FRESH_DATA}"
        )
    if other_data.refused:
        check_for_outage(saved.data_index, data.index)
        raise DataError(
            f"Cannot resume {source.location} at its data position: "
            f"{'; '.join(other_data.refused)}. Put back what it was trained on"
            f"{_EDITED_DATA if other_data.is_edit else ''}. {_FRESH_DATA}"
        )
    if renamed := other_data.renamed:
        warn(
            "%d DATA FILE(S) HAVE OTHER NAMES than in %s: %s is now %s. OLMo recorded nothing of "
            "their content, so they are taken for the same. %s",
            *(len(renamed), source.location, *renamed[0], _FRESH_DATA),
        )
    loads_optimizer = "reset_optimizer_state" not in acting
    if loads_optimizer and inherited:
        advice = (
            "To start it from the weights that it shares with that one, pass "
            "--reset_optimizer_state, and --reset_trainer_state to count from step 0."
        )
        refuse_other_model(engine, source, changes, advice)
    if loads_optimizer:
        _refuse_other_optimizer(engine, source, changes)
    training = [change for change in changes if change.kind in ("training", "data")]
    digest = "" if one_shots.restarts_the_count(acting) else steering.get("branch", "")
    if training or acting or not steering:
        digest = as_hex(digest, saved.progress and saved.progress.step, training, acting)
    if other_data.alters_training:
        mixed = [(each.files, each.weight, each.max_passes) for each in sources_of(data.index)]
        digest = as_hex(
            digest, saved.progress and saved.progress.step, data.index.fingerprint, mixed
        )
    return Continuation(
        data=other_data,
        changes=training,
        operational=[change.key for change in changes if change.kind == "operational"],
        acting=acting,
        spent=spent,
        drift=[
            *_drift(environment, saved.environment, source),
            *upgrade.drift_of_padding(saved, data.index),
        ],
        microbatch_size=size if isinstance(size, int) else 0,
        threads=threads,
        loads_optimizer=loads_optimizer,
        inherited=inherited,
        settings_digest=digest,
    )


def _begins_a_stage(
    engine: TransformerEngine,
    data: TrainingData,
    source: Source,
    changes: list[Change],
    other_data: DataChange,
) -> bool:
    """Whether only a reset makes sense of this start. A new `run_name` is no sign of that: launch
    scripts often give each job its own."""
    config, saved = engine.config, source.description
    if saved.progress is None or not one_shots.set_in(config).keys() & set(one_shots.RESETS):
        return False
    ended = saved.progress.step >= (last_step(config, saved.progress, data.instances) or 0)
    renamed = any(Path(old).name != Path(new).name for old, new in other_data.renamed)
    return ended or renamed or bool(_other_optimizers(engine, source, changes))


def _was(change: Change) -> str:
    return f"{change.key} was {change.old!r} and is now {change.new!r}"


def refuse_other_model(
    engine: TransformerEngine, source: Source, changes: list[Change], advice: str
) -> None:
    found = [_was(change) for change in changes if change.kind == "structural"]
    if not found:
        ours = {name: shard.shape for name, shard in engine.weights.items()}
        theirs = {n: tuple(s.shape) for n, s in source.specs.items() if n.startswith("model/")}
        found = [
            f"{name.removeprefix('model/')} is {theirs.get(name, 'absent')} there "
            f"and {ours.get(name, 'absent')} here"
            for name in sorted(ours | theirs)
            if ours.get(name) != theirs.get(name)
        ][:3]
    if found:
        raise ConfigError(f"{source.location} holds another model: {'; '.join(found)}. {advice}")


def _is_another_optimizer(change: Change) -> bool:
    if change.key == "optimizer.custom.name":  # The class may have moved to another module.
        return change.old.rpartition(".")[2] != change.new.rpartition(".")[2]
    return change.key in ("optimizer.name", "optimizer.custom")


def _other_optimizers(
    engine: TransformerEngine, source: Source, changes: list[Change]
) -> list[str]:
    """In words. Adam's mean and Lion's have one name, so it is each rule's whole set that tells."""
    found = [_was(change) for change in changes if _is_another_optimizer(change)]
    kinds = {kind for each in MOMENTS.values() for kind in each}
    for name in engine.optimizer.parameters:
        held = {kind for kind in kinds if f"{kind}/{name}" in source.specs}
        was = next((rule for rule, own in MOMENTS.items() if own and set(own) == held), None)
        now = engine.optimizer.rule_of(name)
        if was not in (None, now) and now != "custom":
            return [*found, f"{name} was under {was} and is now under {now}"]
    return found


def _refuse_other_optimizer(
    engine: TransformerEngine, source: Source, changes: list[Change]
) -> None:
    found = _other_optimizers(engine, source, changes)
    found += [source.optimizer_fault] if source.optimizer_fault else []
    missing = engine.optimizer.lacks(source.description.parts, source.specs)
    if found or missing:
        cause = found[0] if found else f"it lacks {missing}"
        raise CheckpointError(
            f"Cannot restore the optimizer from {source.location}: {cause}. "
            "Pass --reset_optimizer_state to go on with fresh moments."
        )


def _has_float8(config: dict[str, Any]) -> bool:
    """Whether the stored config has fp8 on, or has a stage to come that sets it."""
    staged = (key for stage in config.get("stages", ()) for key in stage["set"])
    return bool(config.get("float8")) or any(key.startswith("float8") for key in staged)


def _drift(now: dict[str, Any], then: dict[str, Any], source: Source) -> list[str]:
    if not then:
        return [f"the checkpoint is in the {source.format} format, from other software"]
    if now["determinism"] == "off":
        return ["determinism is off"]
    if inexact := then.get("inexact"):
        return [f"the checkpoint is of a run that cannot repeat its bits ({inexact})"]
    then = {"triton": now.get("triton")} | then  # It is not always recorded.
    if not _has_float8(source.description.config):
        then["torchao"] = now.get("torchao")
    keys = _KERNELS if now["determinism"] == "portable" else (*_KERNELS, "ranks", "nodes", "nccl")
    return list(source.drift) + [
        f"{key} was {then.get(key)} and is now {now.get(key)}"
        + ("" if key in _KERNELS else ", under determinism: fixed")
        for key in keys
        if then.get(key) != now.get(key)
    ]
