"""Which checkpoint a start opens, and what it does to the run's branches. Pure.

`choose` says which checkpoint to open, and `decide` plans the folder's part once it has been read.
Either may refuse, by raising an error that tells the user what to do.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from olmo_resume.checkpoint.branches import EVERY_RUN, MAIN, Branch, run_tag
from olmo_resume.checkpoint.catalog import Catalog, Checkpoint
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.config import TrainConfig
from olmo_resume.config.printed import shell_override
from olmo_resume.errors import CheckpointError, StorageError, UserError
from olmo_resume.storage.files import redact

# In the run's own folders; or a copy, elsewhere, of a state that the run's log leads to.
Place = Literal["inside", "copy", "outside"]
Writes = Literal["now", "after a step", "never"]
_CHANGES_NOTHING = "This job takes no step, so it changes nothing in the run's folders."


@dataclass(frozen=True)
class StartContext:
    """What a start has found out, besides the catalog."""

    time_ns: int  # Later than everything in the catalog.
    new_run_id: str
    hosts: tuple[str, ...] = ()  # Whose own disks were searched.
    load_path_is: Literal["this run", "its latest link", "elsewhere"] = "elsewhere"
    classic: str | None = None  # The newest of classic OLMo's checkpoints in the run's folders.
    restarted: bool = False  # torchrun has started this job again by itself.
    has_saved: bool = False  # The launch script knows that an earlier attempt saved.
    half_cleared: str | None = None  # Where a killed start put the folder's old checkpoints.
    purged: tuple[str, ...] = ()  # Checkpoints saved here that have lost every file.
    statuses: tuple[Mapping[str, Any], ...] = ()  # Each disk's status.json, empty if it has none.


class Choice(NamedTuple):
    """Try these checkpoints of the catalog in turn. If there are none, open `location`, if any."""

    checkpoints: list[Checkpoint]
    location: str | None
    by_name: bool  # The user asked for this very checkpoint, and not for the newest.


@dataclass(frozen=True)
class Origin:
    """What the chosen checkpoint turned out to be, under this config."""

    location: str
    step: int
    run_id: str | None
    head: Head | None  # None for other software's.
    by_name: bool
    place: Place
    saved_recipe: str  # See `Branch.recipe`.
    recipe: str  # The same, with this start's settings and the rollbacks still ahead.
    changed: bool = False  # A setting that changes training differs, or a one-shot setting acts.
    restarts_count: bool = False  # Steps are to be counted from 0 again.
    passed_over: int | None = None  # The step of a later checkpoint that was damaged.
    renamed: bool = False  # It has another run_name.
    ended: bool = False  # The run ended at this step, and nothing more is asked of it.


@dataclass(frozen=True)
class FolderPlan:
    reason: str
    run_id: str
    branch: str  # The one that the job trains on.
    new: tuple[Branch, ...] = ()  # The records that begin it, its own last.
    continues: bool = False  # The folder's checkpoints and log lead up to the first step.
    # When the job may first write to the run's folders. "never" means that it has nothing to do.
    writes: Writes = "now"


def aside_name(time_ns: int, step: int) -> str:
    """The folder in `abandoned/` for what is left behind by going back to this step."""
    clock = time.strftime("%Y%m%dT%H%M%S", time.gmtime(time_ns // 10**9))
    return f"{clock}.{time_ns // 10**6 % 1000:03d}-" + (f"after-step{step}" if step >= 0 else "all")


def choose(catalog: Catalog, config: TrainConfig, context: StartContext) -> Choice:
    wants_newest = config.try_load_latest_save or context.restarted
    if not wants_newest and (not config.load_path or context.load_path_is == "elsewhere"):
        return Choice([], config.load_path, by_name=True)
    if rivals := catalog.tree.rivals(catalog.run_id):
        rival = next(c for c in catalog.checkpoints if c.head in rivals)
        raise CheckpointError(
            "Found two conflicting checkpoint histories, from jobs that could not see each "
            f"other's checkpoints: {redact(catalog.current[0].location)} and "
            f"{redact(rival.location)}. Choose one with {_by_name('CHECKPOINT')}. The other is "
            "kept in abandoned/."
        )
    if not wants_newest and context.load_path_is == "its latest link" and catalog.current:
        newest = [c for c in catalog.current if not c.unsharded] or catalog.current
        return Choice([c for c in newest if c.step == newest[0].step], None, by_name=False)
    if catalog.current:
        return Choice(catalog.current, None, by_name=False)
    if catalog.outage:
        raise StorageError(
            f"{config.save_folder} has no checkpoint, and remote_save_folder may have one but "
            f"cannot be reached. {catalog.outage}"
        )
    if wants_newest and context.classic:
        return Choice([], context.classic, by_name=False)
    return Choice([], config.load_path, by_name=True)


def decide(
    catalog: Catalog, config: TrainConfig, context: StartContext, origin: Origin | None
) -> FolderPlan:
    """`origin` is None if there is nothing to load."""
    plan = _plan(catalog, config, context, origin)
    # Repeating the lost steps is the same run only if nothing new begins here.
    if origin and origin.passed_over and origin.changed and (plan.new or not plan.continues):
        raise CheckpointError(
            f"The checkpoint of step {origin.passed_over} is damaged, so this start's changes "
            f"would apply from step {origin.step}. Copy that checkpoint again, or branch from the "
            f"earlier one with {_by_name(origin.location)}"
        )
    takes_it_over = any(record.run == EVERY_RUN for record in plan.new)
    if catalog.remote_is_foreign and not takes_it_over and plan.reason != _CHANGES_NOTHING:
        raise UserError(
            f"{redact(config.remote_save_folder or '')} holds another run's checkpoints, so none "
            "of this run's could be uploaded. Pass another --remote_save_folder, or null for none."
        )
    return plan


def _plan(
    catalog: Catalog, config: TrainConfig, context: StartContext, origin: Origin | None
) -> FolderPlan:
    if origin is None or origin.place == "outside" or origin.restarts_count:
        return _begin(catalog, config, context, origin)
    tree, head = catalog.tree, origin.head if origin.place == "inside" else None
    run_id = (head and head.run_id) or catalog.run_id or origin.run_id or context.new_run_id
    tip = tree.tip(run_id)
    if head and (catalog.run_id not in (None, run_id) or not tree.lies_on(head, tip)):
        return _revive(catalog, config, context, origin, run_id, tree.branch_of(head))

    newest = max((checkpoint.step for checkpoint in catalog.current), default=origin.step)
    goes_back = origin.by_name and bool(origin.step < newest or tree.rivals(run_id))
    ended, idle = origin.ended and not goes_back, _takes_no_step(config, origin)
    if ended and not (config.eval_on_load and (idle or origin.by_name)):
        return FolderPlan("The run has ended.", run_id, tip, continues=True, writes="never")
    if ended or (idle and (goes_back or config.eval_on_load)):
        return FolderPlan(_CHANGES_NOTHING, run_id, tip, continues=True, writes="after a step")

    record = tree.record(tip)
    same_recipe = origin.recipe == ((record and record.recipe) or origin.saved_recipe)
    if goes_back or (origin.by_name and not same_recipe):
        new = _fork(context, origin, run_id, tip)
        reason = f"load_path names it, so a branch begins once step {origin.step + 1} is trained."
        if origin.step < newest:
            reason += f" The steps from there to {newest} are then set aside."
        # If the folders lack this state as a sharded checkpoint, it may have to be saved first.
        waits = idle or (head and not head.unsharded)
        writes: Writes = "after a step" if waits else "now"
        return FolderPlan(reason, run_id, new.id, (new,), continues=True, writes=writes)

    reason = "load_path names it, and the run has no later checkpoint."
    if any(each.in_memory and each.head == head for each in catalog.current):
        reason = "It is the run's newest state."
    elif not origin.by_name:
        reason = f"It is the run's newest good checkpoint in {_places(catalog, config, context)}."
    if same_recipe or not origin.run_id:
        return FolderPlan(reason, run_id, _inherited(tip, origin), continues=True)
    if catalog.outage and origin.changed:
        raise StorageError(
            f"The settings differ from those of {redact(origin.location)}, and remote_save_folder, "
            f"which may hold later steps, cannot be reached. {catalog.outage} Try again when it "
            f"can be reached, or branch from here with {_by_name(origin.location)}"
        )
    recipe = "" if origin.recipe == origin.saved_recipe else origin.recipe
    new = _fork(context, origin, run_id, tip)._replace(recipe=recipe, gives_up_to=newest)
    return FolderPlan(reason, run_id, new.id, (new,), continues=True)


def _fork(context: StartContext, origin: Origin, run_id: str, parent: str) -> Branch:
    now, step = context.time_ns, origin.step
    return Branch(now, step, run_tag(run_id), aside_name(now, step), parent, origin.recipe)


def _revive(
    catalog: Catalog,
    config: TrainConfig,
    context: StartContext,
    origin: Origin,
    run_id: str,
    branch: str,
) -> FolderPlan:
    """The plan for a checkpoint of an abandoned branch. Naming it is enough to return there."""
    if config.eval_on_load and _takes_no_step(config, origin):
        return FolderPlan(_CHANGES_NOTHING, run_id, branch, continues=True, writes="after a step")
    others: tuple[Branch, ...] = ()
    if catalog.run_id not in (None, run_id):
        _refuse_occupied(catalog, config, context, origin)
        others = _clear(catalog, config, context, run_id)[:-1]
    new = _fork(context, origin, run_id, branch)
    reason = "load_path names a checkpoint that was set aside. Its branch is the history again."
    return FolderPlan(reason, run_id, new.id, (*others, new), continues=True)


def still_holds(catalog: Catalog, recipe: str) -> bool:
    """Whether rollbacks that were written down are the current branch's, and not a stale disk's."""
    record = catalog.tree.record(catalog.tree.tip(catalog.run_id))
    return record is None or record.parent is None or record.recipe == recipe


def after_rollback(
    run_id: str, branch: str, time_ns: int, *, to_step: int, from_step: int, recipe: str
) -> Branch:
    """A rollback gives up the steps that it goes back over, and no others."""
    name = aside_name(time_ns, to_step)
    return Branch(time_ns, to_step, run_tag(run_id), name, branch, recipe, from_step)


def _takes_no_step(config: TrainConfig, origin: Origin) -> bool:
    """A requeue that finds stop_at reached does not count: it may have the stop still to record."""
    reached = config.stop_at is not None and config.stop_at <= origin.step
    return config.stop_after == 0 or (origin.by_name and reached)


def _inherited(tip: str, origin: Origin) -> str:
    """A checkpoint that has moved stays on its branch, even where the record has not come along."""
    return origin.head.branch if tip == MAIN and origin.head and origin.head.branch else tip


def _begin(
    catalog: Catalog, config: TrainConfig, context: StartContext, origin: Origin | None
) -> FolderPlan:
    """The plan of a start that does not go on from the folder's own history."""
    is_own = origin is not None and origin.place != "outside"
    if context.has_saved and not is_own:
        raise CheckpointError(
            f"An earlier attempt of this job saved a checkpoint, but these nodes find none in "
            f"{config.save_folder}. Submit on the nodes that hold it, or `olmo-resume gather` it."
        )
    if context.purged and not (is_own or catalog.current or config.save_overwrite):
        raise CheckpointError(
            f"{config.save_folder} has lost its checkpoints: there is no file in "
            f"{', '.join(context.purged[:5])}. Has the disk been purged? Copy one back, or pass "
            "--save_overwrite to start again."
        )
    if origin and catalog.current and config.eval_on_load and config.stop_after == 0:
        return FolderPlan(_CHANGES_NOTHING, context.new_run_id, MAIN, writes="after a step")
    if catalog.current or not is_own:
        _refuse_occupied(catalog, config, context, origin)
    if origin is None and context.half_cleared and not config.save_overwrite:
        raise CheckpointError(
            f"{config.save_folder} was stopped while it was being restarted, and has no "
            f"checkpoint yet. Pass --load_path with the one you meant. Its old ones are in "
            f"{context.half_cleared}."
        )
    # A run keeps its id, and so its W&B run, when it only moves to another folder.
    moves = origin is not None and not (origin.changed or origin.renamed)
    run_id = (origin.run_id if origin and moves else None) or context.new_run_id
    reason = "load_path names it." if origin else "No checkpoint was asked for."
    if config.try_load_latest_save and not catalog.current and not is_own:
        reason = f"No checkpoint was found in {_places(catalog, config, context)}"
        reason += ", so load_path is used." if origin else "."
    if catalog.current and not config.dry_run:
        reason += " save_overwrite sets the folder's checkpoints aside."
    if new := _clear(catalog, config, context, run_id):
        return FolderPlan(reason, run_id, new[-1].id, new)
    tip = catalog.tree.tip(run_id)
    return FolderPlan(reason, run_id, _inherited(tip, origin) if origin and moves else tip)


def _clear(
    catalog: Catalog, config: TrainConfig, context: StartContext, run_id: str
) -> tuple[Branch, ...]:
    """The records that set aside all that the folders hold. The last is for the new run."""
    runs = sorted({run_tag(c.head.run_id) for c in catalog.current if c.head} - {run_tag(run_id)})
    # An absent node, or a remote folder that did not answer, may hold more than the catalog has.
    if config.save_overwrite and (catalog.pooled or catalog.outage or catalog.remote_is_foreign):
        runs.append(EVERY_RUN)
    elif not catalog.current:
        return ()
    now, name = context.time_ns, aside_name(context.time_ns, -1)
    return tuple(Branch(now, -1, run, name, MAIN) for run in (*runs, run_tag(run_id)))


def _refuse_occupied(
    catalog: Catalog, config: TrainConfig, context: StartContext, origin: Origin | None
) -> None:
    if config.save_overwrite or config.dry_run or not (catalog.current or context.classic):
        return
    folders = " or ".join(map(redact, _folders(config)))
    if origin and origin.place != "outside" and origin.restarts_count:
        raise UserError(
            f"This start counts steps from 0 again, which would set aside all that {folders} "
            "holds. Pass another --save_folder for the new stage, or --save_overwrite to go ahead."
        )
    whose = f" of another run, or branch, than {redact(origin.location)}" if origin else ""
    raise UserError(
        f"{folders} already holds checkpoints{whose}. Pass --try_load_latest_save to continue "
        "them, another --save_folder to leave them be, or --save_overwrite to set them aside."
    )


def _by_name(location: str) -> str:
    """The overrides that go on from this very checkpoint."""
    return f"--try_load_latest_save=false {shell_override('load_path', redact(location))}"


def _folders(config: TrainConfig) -> list[str]:
    return list(filter(None, (config.save_folder, config.remote_save_folder)))


def _places(catalog: Catalog, config: TrainConfig, context: StartContext) -> str:
    local, *remote = map(redact, _folders(config))
    if hosts := context.hosts:
        more = f" and {len(hosts) - 8} more" if hosts[8:] else ""
        local += f" on {', '.join(hosts[:8])}{more}"
    if catalog.outage:
        return f"{local} ({remote[0]} cannot be reached)"
    return " or ".join([local, *remote])
