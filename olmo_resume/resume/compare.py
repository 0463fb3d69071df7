"""What it means to go on from a checkpoint under this config, or why that is refused. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from olmo_resume.checkpoint import upgrade
from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.config.changes import LAYOUT, VOCABULARY, Change, compare
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.secrets import reconciled
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.listing import instances_in_use, sources_of
from olmo_resume.distributed.digests import as_hex
from olmo_resume.errors import CheckpointError, ConfigError, DataError, StorageError
from olmo_resume.model.spec import ModelShapes
from olmo_resume.optim.groups import parameter_groups
from olmo_resume.optim.optimizer import MOMENTS, missing_state
from olmo_resume.optim.schedule import last_step
from olmo_resume.resume import one_shots
from olmo_resume.resume.data_change import DataChange, changed_file_settings
from olmo_resume.resume.growth import Growth, growth_of
from olmo_resume.resume.saved import TRAINING_CALLBACKS, SavedRun
from olmo_resume.resume.steering import Steering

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
_REORDERED_DATA = (
    ", or pass --data.on_change=continue to go on with this data. Where the old order cannot be "
    "worked out, the epoch then goes on at the same position in a new one"
)
FRESH_DATA = (
    "To train these weights on other data from its start, pass --restore_dataloader=false with "
    "a new --save_folder, and name the checkpoint as --load_path."
)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A checkpoint, beside what this job would go on from it with."""

    saved: SavedRun
    stage: StageConfig
    shapes: ModelShapes
    index: DataIndex
    data: DataChange
    environment: Mapping[str, Any]
    own: bool  # The checkpoint belongs to the run in `save_folder`.
    # In a rollback or a replay, the steering of a later step, which is to be reached again. The
    # one-shot settings that led there act, even if they have left the config since.
    replaying: Steering | None = None


class Difference(NamedTuple):
    """How a resume departs from the run, though no setting has changed."""

    step: int
    cause: str
    detail: str
    found: Any = None  # What this job has. A later job that finds the same is on the same branch.


@dataclass(frozen=True, kw_only=True)
class Continuation:
    """What going on from a checkpoint means under this config."""

    saved: SavedRun
    stage: StageConfig
    data: DataChange
    changes: list[Change]  # Those that make the run a branch.
    operational: list[str]  # The keys of those that do not.
    pending_one_shots: dict[str, Any]  # The one-shot settings that act now,
    applied_one_shots: dict[str, Any]  # and those that already have.
    drift: list[str]  # Why later steps will agree with the original's only to rounding.
    inherited: dict[str, str] | None  # Each old weight's saved name, in a model that adds to them.
    growth: Growth | None  # Of the vocabulary. `saved` has the shapes that it leads to.
    settings_digest: str  # Of every change of settings so far, this one included.
    accepted: Difference | None = None  # What the self-check found, if the run goes on with it.

    @property
    def restarts_count(self) -> bool:
        return one_shots.restarts_the_count(self.pending_one_shots)

    @property
    def loads_optimizer(self) -> bool:
        return "reset_optimizer_state" not in self.pending_one_shots

    @property
    def threads(self) -> int:
        return _threads(self.saved, self.stage.config)

    @property
    def microbatch_size(self) -> int:
        return _microbatch_size(self.saved, self.stage.config)

    @property
    def file_changes(self) -> list[Change]:
        if not self.data.alters_training:
            return []
        return changed_file_settings(self.saved.config, config_to_dict(self.stage.config))

    @property
    def branches(self) -> bool:
        edited = self.changes or self.data.alters_training
        return bool(edited or self.pending_one_shots or self.accepted)

    @property
    def reasons(self) -> list[str]:
        """Why this is not an exact continuation; empty if it is."""
        changed = [f"{change.key} changed" for change in self.changes]
        changed += ["the data changed"] if self.data.alters_training else []
        changed += [f"the self-check failed ({self.accepted.cause})"] if self.accepted else []
        return [*changed, *(f"{key} acts" for key in self.pending_one_shots), *self.drift]

    def accepting(self, difference: Difference) -> "Continuation":
        """The same, with the difference taken as a changed setting would be."""
        digest = as_hex(self.settings_digest, self.saved.step, difference.found)
        return replace(self, settings_digest=digest, accepted=difference)


def continuation_of(candidate: Candidate) -> Continuation:
    saved, config = candidate.saved, candidate.stage.config
    changes = changed_settings(saved, config, candidate.environment)
    reshapes = any(each.kind == "structural" and each.key not in VOCABULARY for each in changes)
    if growth := None if reshapes else growth_of(saved, candidate.shapes, config.model):
        saved = growth.applied_to(saved)
        candidate = replace(candidate, saved=saved)
        changes = [c._replace(kind="training") if c.key in VOCABULARY else c for c in changes]
    inherited = candidate.shapes.inherited_names(saved.weights, saved.config)
    if inherited is None or any(change.kind == "structural" for change in changes):
        refuse_other_model(saved, candidate.shapes.weights, _SAME_MODEL, changes)

    pending, applied = _sort_one_shots(candidate, changes, adds_weights=bool(inherited))
    if one_shots.restarts_the_count(pending):
        data = DataChange(earlier=candidate.index)
    else:
        data = candidate.data
        _refuse_other_data(saved, data)
    if "reset_optimizer_state" not in pending:
        _refuse_other_optimizer(candidate, changes, adds_weights=bool(inherited))

    training = [change for change in changes if change.kind in ("training", "data")]
    padding = upgrade.drift_of_padding(saved.index or DataIndex(), candidate.index)
    return Continuation(
        saved=saved,
        stage=candidate.stage,
        data=data,
        changes=training,
        operational=[change.key for change in changes if change.kind == "operational"],
        pending_one_shots=pending,
        applied_one_shots=applied,
        drift=[*_drift(candidate.environment, saved), *padding],
        inherited=inherited,
        growth=growth,
        settings_digest=_settings_digest(candidate, training, pending, data),
    )


def _settings_digest(
    candidate: Candidate, changes: list[Change], pending: dict[str, Any], data: DataChange
) -> str:
    saved, index = candidate.saved, candidate.index
    step = saved.progress and saved.progress.step
    digest = "" if one_shots.restarts_the_count(pending) else saved.settings_digest
    if changes or pending or not saved.steering:
        digest = as_hex(digest, step, changes, pending)
    if data.alters_training:
        mixed = [(each.files, each.weight, each.max_passes) for each in sources_of(index)]
        digest = as_hex(digest, step, index.fingerprint, mixed)
    return digest


# Settings


def changed_settings(
    saved: SavedRun, config: TrainConfig, environment: Mapping[str, Any]
) -> list[Change]:
    old = dict(saved.config)
    new = config_to_dict(config)
    if saved.steering:  # Compare what was used, not how it was chosen.
        old["device_train_microbatch_size"] = saved.steering.microbatch_size
        new["device_train_microbatch_size"] = _microbatch_size(saved, config)
    new["threads"] = _threads(saved, config)
    old["threads"] = saved.environment.get("threads", new["threads"])
    changes = compare(old, new)
    if environment["determinism"] == saved.environment.get("determinism") == "portable":
        changes = [c._replace(kind="operational") if c.key in LAYOUT else c for c in changes]
    then, now = (each.get(TRAINING_CALLBACKS, []) for each in (saved.environment, environment))
    if _essentials(reconciled(list(then), list(now))) != _essentials(now):
        changes = [change for change in changes if change.key != "callbacks"]
        changes.append(Change("callbacks", then, now, "training"))
    return changes


def _essentials(callbacks: Sequence[Mapping[str, Any]]) -> list[tuple[str, Mapping[str, Any]]]:
    """A class may have moved to another module."""
    return [(each["name"].rpartition(".")[2], each["args"] or {}) for each in callbacks]


def _threads(saved: SavedRun, config: TrainConfig) -> int:
    return config.threads or saved.environment.get("threads", 1)


def _microbatch_size(saved: SavedRun, config: TrainConfig) -> int:
    """0 where `auto` has yet to be measured."""
    if isinstance(size := config.device_train_microbatch_size, int):
        return size
    return saved.steering.microbatch_size if saved.steering else 0


def _was(change: Change) -> str:
    return f"{change.key} was {change.old!r} and is now {change.new!r}"


# One-shot settings


def _already_acted(saved: SavedRun, config: TrainConfig, *, own: bool) -> dict[str, Any]:
    if saved.steering:
        return saved.steering.one_shots
    done = one_shots.set_in(saved.config)
    wanted = one_shots.set_in(config)
    if own and config.try_load_latest_save:
        # OLMo switches the resets off once it finds a save of its own, and then saves them so.
        done |= {key: wanted[key] for key in one_shots.RESETS if key in wanted}
    return done


def _sort_one_shots(
    candidate: Candidate, changes: list[Change], *, adds_weights: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that act now, and those that already have."""
    saved = candidate.saved
    config = candidate.stage.config
    later = candidate.replaying
    wanted = one_shots.set_in(config)
    done = _already_acted(saved, config, own=candidate.own)
    if not candidate.own and (
        candidate.data.refused or adds_weights or _needs_a_reset(candidate, changes)
    ):
        done = {}  # What acted in an earlier stage of training may act again.
    applied = {key: value for key, value in wanted.items() if (key, value) in done.items()}
    pending = {key: value for key, value in wanted.items() if key not in applied}
    if later and _is_where_it_branched(saved, later):
        pending = {} if saved.settings_digest == later.branch else dict(later.one_shots_at_branch)
    if saved.progress is None:
        pending |= {"reset_trainer_state": True, "reset_optimizer_state": True}
    return pending, applied


def _is_where_it_branched(saved: SavedRun, later: Steering) -> bool:
    return saved.progress is not None and saved.step == later.earliest_rollback_step


def _needs_a_reset(candidate: Candidate, changes: list[Change]) -> bool:
    """Whether only a reset makes sense of this start. A new `run_name` is no sign of that: launch
    scripts often give each job its own."""
    saved, config = candidate.saved, candidate.stage.config
    if saved.progress is None or not one_shots.set_in(config).keys() & set(one_shots.RESETS):
        return False
    last = last_step(config, saved.progress, instances_in_use(candidate.index)) or 0
    renamed = any(Path(old).name != Path(new).name for old, new in candidate.data.renamed)
    return saved.step >= last or renamed or bool(_other_optimizers(candidate, changes))


# The data


def may_edit_data(
    saved: SavedRun, config: TrainConfig, *, own: bool, replaying: Steering | None
) -> bool:
    """Whether the position may be carried over to other files."""
    if replaying and _is_where_it_branched(saved, replaying):
        restarts = one_shots.restarts_the_count(replaying.one_shots_at_branch)
        return saved.settings_digest != replaying.branch and not restarts
    done = _already_acted(saved, config, own=own)
    wanted = one_shots.set_in(config)
    pending = {key: value for key, value in wanted.items() if (key, value) not in done.items()}
    return config.data.on_change == "continue" and not one_shots.restarts_the_count(pending)


def _refuse_other_data(saved: SavedRun, data: DataChange) -> None:
    if saved.obstacles:
        raise CheckpointError(
            f"Cannot continue {saved.location}: its {'; '.join(saved.obstacles)}. {FRESH_DATA}"
        )
    if data.away:
        raise StorageError(
            f"The data file {data.away} is missing at the start of a requeued job. Check its disk, "
            "or put it back."
        )
    if data.refused:
        way_on = _REORDERED_DATA if data.loses_order else _EDITED_DATA
        raise DataError(
            f"Cannot resume {saved.location} at its data position: "
            f"{'; '.join(data.refused)}. Put back what it was trained on"
            f"{way_on if data.is_edit else ''}. {FRESH_DATA}"
        )


# The model and the optimizer


def refuse_other_model(
    saved: SavedRun,
    weights: Mapping[str, tuple[int, ...]],
    advice: str = _SAME_MODEL,
    changes: Sequence[Change] = (),
) -> None:
    """`weights` has the model's shapes, under the names that they have in a checkpoint."""
    found = [_was(change) for change in changes if change.kind == "structural"]
    if not found:
        ours = {name.removeprefix("model/"): shape for name, shape in weights.items()}
        theirs = saved.weights
        found = [
            f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
            for name in sorted(ours | theirs)
            if ours.get(name) != theirs.get(name)
        ][:3]
    if found:
        raise ConfigError(f"{saved.location} holds another model: {'; '.join(found)}. {advice}")


def _refuse_other_optimizer(
    candidate: Candidate, changes: list[Change], *, adds_weights: bool
) -> None:
    saved = candidate.saved
    if adds_weights:
        advice = (
            "To start it from the weights that it shares with that one, pass "
            "--reset_optimizer_state, and --reset_trainer_state to count from step 0."
        )
        refuse_other_model(saved, candidate.shapes.weights, advice, changes)
    found = _other_optimizers(candidate, changes)
    found += [saved.optimizer_fault] if saved.optimizer_fault else []
    rules = _rules(candidate)
    if missing := missing_state(rules, parts=saved.optimizer_parts, tensors=saved.shapes):
        found.append(f"it lacks {missing}")
    if found:
        raise CheckpointError(
            f"Cannot restore the optimizer from {saved.location}: {found[0]}. "
            "Pass --reset_optimizer_state to go on with fresh moments."
        )


def _rules(candidate: Candidate) -> dict[str, str]:
    """The name of each parameter's update rule, in the model's order."""
    shapes = candidate.shapes
    groups = parameter_groups(shapes.parameters, candidate.stage.config.optimizer, shapes.roles)
    rule_of = {name: group.rule for group in groups for name in group.names}
    return {name: rule_of[name] for name in shapes.parameters}


def _is_another_optimizer(change: Change) -> bool:
    if change.key == "optimizer.custom.name":  # The class may have moved to another module.
        return change.old.rpartition(".")[2] != change.new.rpartition(".")[2]
    return change.key in ("optimizer.name", "optimizer.custom")


def _other_optimizers(candidate: Candidate, changes: list[Change]) -> list[str]:
    """In words. Adam's mean and Lion's have one name, so it is each rule's whole set that tells."""
    found = [_was(change) for change in changes if _is_another_optimizer(change)]
    kinds = {kind for each in MOMENTS.values() for kind in each}
    for name, now in _rules(candidate).items():
        held = {kind for kind in kinds if f"{kind}/{name}" in candidate.saved.shapes}
        was = next((rule for rule, own in MOMENTS.items() if own and set(own) == held), None)
        if was not in (None, now) and now != "custom":
            return [*found, f"{name} was under {was} and is now under {now}"]
    return found


# The kernels


def _has_float8(config: dict[str, Any]) -> bool:
    """Whether the stored config has fp8 on, or has a stage to come that sets it."""
    staged = (key for stage in config.get("stages", ()) for key in stage["set"])
    return bool(config.get("float8")) or any(key.startswith("float8") for key in staged)


def _drift(now: Mapping[str, Any], saved: SavedRun) -> list[str]:
    then = dict(saved.environment)
    if not then:
        return [f"the checkpoint is in the {saved.format} format, from other software"]
    if now["determinism"] == "off":
        return ["determinism is off"]
    if inexact := then.get("inexact"):
        return [f"the checkpoint is of a run that cannot repeat its bits ({inexact})"]
    then = {"triton": now.get("triton")} | then  # It is not always recorded.
    if not _has_float8(saved.config):
        then["torchao"] = now.get("torchao")
    keys = _KERNELS if now["determinism"] == "portable" else (*_KERNELS, "ranks", "nodes", "nccl")
    return list(saved.drift) + [
        f"{key} was {then.get(key)} and is now {now.get(key)}"
        + ("" if key in _KERNELS else ", under determinism: fixed")
        for key in keys
        if then.get(key) != now.get(key)
    ]
