"""What a start does. Pure: it reads no file, allocates no weights, and asks no other rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.config import stage_configs
from olmo_resume.config.duration import parse_duration
from olmo_resume.config.in_force import StageConfig
from olmo_resume.data.mixture.listing import instances_in_use
from olmo_resume.data.order import locate
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import last_step
from olmo_resume.optim.stage_schedules import moves_the_schedule
from olmo_resume.resume.compare import Candidate, Continuation, Difference, continuation_of
from olmo_resume.resume.decide import FolderPlan, Origin, Place, StartContext, decide, still_holds
from olmo_resume.resume.stages import refuse_overruled_files
from olmo_resume.resume.steering import Rollback, recipe_of, skipped_by
from olmo_resume.storage.files import redact


class Kind(Enum):
    FRESH = "fresh"  # From new weights.
    CONTINUE = "continue"  # With the steps that the run would have taken anyway.
    BRANCH = "branch"  # From the checkpoint's step, under other settings, data or code.
    WARM_START = "warm start"  # From its weights, with the steps counted from 0.
    DONE = "done"  # The run has ended, and nothing more is asked of it.


@dataclass(frozen=True, kw_only=True)
class SharedUploads:
    """A new save_folder that has the remote folder of the run which it starts from."""

    save_folder: str  # That run's.
    named_step: int | None  # The step of that run which `load_path` names, if it names one.


@dataclass(frozen=True, kw_only=True)
class CheckpointPlacement:
    """How a checkpoint stands to this job's folders."""

    place: Place
    by_name: bool  # The user asked for this very checkpoint, and not for the newest.
    renamed: bool = False  # It has another run_name.
    written_rollbacks: Sequence[Sequence[Rollback]] = ()  # Each copy of rollbacks.json.
    shared_uploads: SharedUploads | None = None


@dataclass(frozen=True, kw_only=True)
class ResumePlan:
    kind: Kind
    stage: StageConfig
    folder: FolderPlan
    continuation: Continuation | None = None  # None for a fresh start.
    rollbacks_ahead: Sequence[Rollback] = ()  # Decided after the checkpoint, and still to hold.
    ending: str | None = None  # How a run that is done had ended: finished, or stopped.

    @property
    def reason(self) -> str:
        """Why it starts where it does."""
        return self.folder.reason

    @property
    def reasons(self) -> list[str]:
        """Why it is no exact continuation of its checkpoint."""
        return self.continuation.reasons if self.continuation else []

    @property
    def reschedules(self) -> bool:
        """Whether the checkpoint's steps go on under another schedule."""
        if self.continuation is None or self.kind is Kind.WARM_START:
            return False
        keys = [change.key for change in self.continuation.changes]
        return moves_the_schedule(self.stage.config, keys)


def plan_fresh_start(catalog: Catalog, context: StartContext, first: StageConfig) -> ResumePlan:
    folder = decide(catalog, first.declared, context, None)
    return ResumePlan(kind=Kind.FRESH, stage=first, folder=folder)


def plan_resume(
    catalog: Catalog,
    context: StartContext,
    candidate: Candidate,
    placement: CheckpointPlacement,
    accepted: Difference | None = None,
) -> ResumePlan:
    """Or refuse, with an error that says what to do. `accepted` is a failed self-check's."""
    saved, stage = candidate.saved, candidate.stage
    continuation = continuation_of(candidate)
    if accepted:
        continuation = continuation.accepting(accepted)
    goes_on_here = placement.place != "outside" and not continuation.restarts_count
    ahead = _rollbacks_ahead(catalog, continuation, placement) if goes_on_here else []
    ending = _ending(catalog, context, candidate, continuation)
    if shared := placement.shared_uploads:
        _refuse_replacing_uploads(catalog, continuation, shared, goes_on_here=goes_on_here)
    origin = Origin(
        location=saved.location,
        step=saved.step,
        run_id=saved.run_id,
        head=saved.head,
        by_name=placement.by_name,
        place=placement.place,
        saved_recipe=recipe_of(saved.settings_digest, saved.rollbacks),
        recipe=recipe_of(continuation.settings_digest, saved.rollbacks + ahead),
        changed=continuation.branches,
        restarts_count=continuation.restarts_count,
        passed_over=saved.passed_over,
        renamed=placement.renamed,
        ended=ending is not None,
    )
    folder = decide(catalog, stage.declared, context, origin)
    kind = _kind(folder, continuation)
    if candidate.own and kind in (Kind.CONTINUE, Kind.BRANCH):
        refuse_overruled_files(saved, stage)
    return ResumePlan(
        kind=kind,
        stage=stage,
        folder=folder,
        continuation=continuation,
        rollbacks_ahead=ahead,
        ending=ending if kind is Kind.DONE else None,
    )


def _kind(folder: FolderPlan, continuation: Continuation) -> Kind:
    if folder.writes == "never":
        return Kind.DONE
    if continuation.restarts_count:
        return Kind.WARM_START
    return Kind.BRANCH if continuation.branches else Kind.CONTINUE


def _rollbacks_ahead(
    catalog: Catalog, continuation: Continuation, placement: CheckpointPlacement
) -> list[Rollback]:
    """The rollbacks that were decided after the checkpoint was saved, and follow from it.

    Others are dropped. That loses only time: if the spike is still there, the run meets it again
    and decides the same.
    """
    saved, digest = continuation.saved, continuation.settings_digest
    made, fitting = saved.rollbacks, []
    for written in map(list, placement.written_rollbacks):
        before = written[: len(made)]
        ahead = written[len(made) :]
        follow = all(each["branch"] == digest and each["to_step"] >= saved.step for each in ahead)
        if before == made and follow and still_holds(catalog, recipe_of(digest, written)):
            fitting.append(ahead)
    return max(fitting, key=len, default=[])


def _ending(
    catalog: Catalog, context: StartContext, candidate: Candidate, continuation: Continuation
) -> str | None:
    """How every disk says that the run ended here, if nothing more is asked of it."""
    saved, config = candidate.saved, candidate.stage.config
    if saved.progress is None or config.dry_run or continuation.pending_one_shots:
        return None
    # Other files make another epoch, which the checkpoint's position does not count in.
    if continuation.data.alters_training and parse_duration(config.max_duration).unit == "epochs":
        return None
    unsharded = [checkpoint.step for checkpoint in catalog.current if checkpoint.unsharded]
    if config.force_save_unsharded and saved.step not in unsharded:
        return None
    instances = instances_in_use(candidate.index)
    skipped = config.data.skip_ranges + skipped_by(saved.rollbacks)
    start = locate(saved.progress, config.global_train_batch_size, instances, skipped)
    is_at_step = config.stop_at is not None and saved.step >= config.stop_at
    is_at_epoch = config.stop_at_epoch is not None and start.epoch >= config.stop_at_epoch
    if saved.step >= (last_step(config, start, instances) or 0):
        ending = "finished"
    elif is_at_step or is_at_epoch:
        ending = "stopped"
    else:
        return None
    says_so = (
        (status.get("state"), status.get("step")) == (ending, saved.step)
        and not status.get("owes_evaluation")
        for status in context.statuses
    )
    return ending if all(says_so) else None


def _refuse_replacing_uploads(
    catalog: Catalog, continuation: Continuation, shared: SharedUploads, *, goes_on_here: bool
) -> None:
    """A remote folder holds one history, so a branch there would replace the run's.

    A run that only goes on from its newest upload, in another save_folder, is no branch.
    """
    stage, keys = continuation.stage, [change.key for change in continuation.changes]
    if not (moves_the_schedule(stage.config, keys) or "stages" in keys):
        return
    newest = max((checkpoint.step for checkpoint in catalog.current), default=0)
    cools = any(each.scheduler.name == "wsd" for each in stage_configs(stage.declared))
    asks_for_a_branch = shared.named_step is not None and (cools or shared.named_step < newest)
    if goes_on_here and not asks_for_a_branch:
        return
    remote = redact(stage.config.remote_save_folder or "")
    raise ConfigError(
        f"This start gives the run of {shared.save_folder} another schedule in a new save_folder, "
        f"but keeps its remote_save_folder, {remote}, where it would replace "
        "that run's checkpoints. Pass another --remote_save_folder, or null. To change that "
        "run itself, use its own save_folder, or --load_path=null --try_load_latest_save."
    )
