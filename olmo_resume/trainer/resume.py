"""The start of a job: load or initialize, take over the folder, and say what this run is."""

import logging
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.determinism import describe_environment
from olmo_resume.errors import CheckpointError
from olmo_resume.storage.files import is_url
from olmo_resume.tracking import history
from olmo_resume.trainer import (
    announce,
    folder,
    one_shots,
    origin,
    rollback,
    selfcheck,
    unsharded,
    way_back,
)
from olmo_resume.trainer.microbatch import largest_microbatch
from olmo_resume.trainer.reconcile import Terms, reconcile
from olmo_resume.trainer.restore import begin_afresh, restore
from olmo_resume.trainer.run import Run
from olmo_resume.trainer.saving import save

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
    source: Source
    terms: Terms
    continues_folder: bool  # The folder's checkpoints and log lead up to the source.
    digests: dict[str, str] | None  # None if the run is over, and so nothing was loaded.


def resume_or_begin(run: Run) -> bool:
    """Make the run ready to step. False means that it had already ended, and is untouched."""
    held_steps, held_id = run.store.steps(), run.store.run_id()

    def load(source: Source) -> Resumed:
        inside = origin.lies_in_folder(run, source)
        own = inside or (held_id is not None and source.description.run_id == held_id)
        leads = inside or (
            own and run.world.on_rank_zero(lambda: origin.log_leads_to(run.folder, source))
        )
        if not own:
            _refuse_if_expected(run)
        if not leads and not (own and origin.was_set_aside(run, source)):
            origin.refuse_occupied_folder(run, bool(held_steps), source)
        terms = reconcile(run, source, own=own)
        if inside and _has_ended(run, source, terms):
            return Resumed(source, terms, True, None)
        continues = leads and not one_shots.restarts_the_count(terms.acting)
        return Resumed(source, terms, continues, restore(run, source, terms))

    resumed = origin.load_origin(run, load)
    if resumed is None:
        origin.refuse_occupied_folder(run, bool(held_steps), None)
        _refuse_if_expected(run)
        _refuse_interrupted_restart(run)
        begin_afresh(run)
    elif resumed.digests is None:
        log.info("The run ended at step %d, so there is nothing to do.", run.progress.step)
        return False
    elif not one_shots.restarts_the_count(resumed.terms.acting):
        run.owes_evaluation = "owes_evaluation" in resumed.source.description.parts
    if not run.steering.microbatch_size:
        run.steering.microbatch_size = largest_microbatch(run)
    run.run_id = run.world.broadcast(_choose_run_id(run, resumed, held_id))
    if resumed is None:
        announce.fresh_start(run)
    else:
        announce.resume(run, resumed.source, resumed.terms)
    if not run.config.dry_run:
        _take_over(run, resumed, held_steps)
    return True


def _has_ended(run: Run, source: Source, terms: Terms) -> bool:
    """Whether this is a run that ended, started again with nothing more asked of it."""
    progress, stop_at = source.description.progress, run.config.stop_at
    status = run.world.on_rank_zero(lambda: history.read_status(run.folder)) or {}
    if progress is None or terms.acting or run.config.dry_run or status.get("owes_evaluation"):
        return False
    if run.config.force_save_unsharded and unsharded.newest(run)[0] != progress.step:
        return False
    run.progress = progress
    run.steering.rollbacks = source.description.parts.get("steering", {}).get("rollbacks", [])
    if progress.step >= run.last_step:
        return (status.get("state"), status.get("step")) == ("finished", progress.step)
    asked_to_stop = stop_at is not None and progress.step >= stop_at
    return asked_to_stop and (status.get("state"), status.get("step")) == ("stopped", progress.step)


def _refuse_if_expected(run: Run) -> None:
    """A launch script says so if the job has saved before. Then starting over is a fault."""
    if run.world.any(bool(os.environ.get("OLMO_RESUME_EXPECT_CHECKPOINT"))):
        raise CheckpointError(
            f"An earlier attempt of this job saved a checkpoint, but these nodes find none in "
            f"{run.folder}. Submit on the nodes that hold it, or `olmo-resume gather` it."
        )


def _refuse_interrupted_restart(run: Run) -> None:
    status = run.world.on_rank_zero(lambda: history.read_status(run.folder)) or {}
    if status.get("set_aside") and not run.config.save_overwrite:
        raise CheckpointError(
            f"{run.folder} was stopped while it was being restarted, and has no checkpoint yet. "
            f"Pass --load_path with the one you meant. Its old ones are in {status['set_aside']}."
        )


def _choose_run_id(run: Run, resumed: Resumed | None, held_id: str | None) -> str:
    """A run keeps its id, and so its W&B run, until it branches into another folder."""
    if resumed is not None:
        saved = resumed.source.description
        if resumed.continues_folder and (known := held_id or saved.run_id):
            return known
        same_name = saved.config.get("run_name") == run.config.run_name
        if saved.run_id and same_name and not resumed.terms.branches:
            return saved.run_id
    return uuid.uuid4().hex


def _take_over(run: Run, resumed: Resumed | None, held_steps: list[int]) -> None:
    """From here on the folder is written to. Whatever does not lead to this state is set aside."""
    config, world, recorder, step = run.config, run.world, run.recorder, run.progress.step
    continues = resumed is not None and resumed.continues_folder
    exact = resumed is not None and not resumed.terms.reasons
    if resumed is not None and exact:
        run.expected_rows = world.on_rank_zero(lambda: _earlier_rows(run, resumed))
    keep = step if continues else -1
    name = folder.branch_name(run, keep)
    recorder.open(run.run_id, job=origin.job_mark(config))
    # Until its first save, such a folder would pass for one that has never held a run.
    emptied = bool(held_steps) and min(held_steps) > keep
    if restarting := emptied and resumed is not None:
        recorder.standing["set_aside"] = str(run.folder / history.ABANDONED / name)
    recorder.status("running", step, None)
    folder.set_aside_checkpoints(run, keep, name)
    abandoned = folder.rewind_logs(run, keep, name)
    if abandoned:
        log.info("What came later is set aside in %s.", run.folder / history.ABANDONED / name)
    folder.write_config(run)

    nodes = [node for node in world.gather(world.leads_node and _node(run)) if node]
    recorder.event(
        "start",
        step,
        ranks=world.size,
        environment=run.environment,
        nodes=nodes,
        run_id=run.run_id,
        data=run.survey["fingerprint"],
        microbatch_size=run.steering.microbatch_size,
    )
    if resumed is not None:
        _record(run, resumed, abandoned)
    rollback.adopt_decisions(run, continues)  # After the self-check, whose probe predates them.
    if continues and resumed is not None and resumed.source.description.run_id:
        run.saved = run.progress if step in run.store.steps() else None
    first = step == 0 and not config.no_pre_train_checkpoint
    first = first and config.save_num_checkpoints_to_keep != 0
    if run.saved is None and (first or restarting or config.spikes.goes_back):
        save(run)
    if restarting:
        run.store.wait()
        del recorder.standing["set_aside"]
        recorder.status("running", step, None)
    if resumed is not None:  # Last, so that no kill leaves an earlier step as the folder's newest.
        way_back.secure(run, resumed.source.description.run_id)


def _node(run: Run) -> dict[str, object]:
    world = run.world
    ranks = world.nodes.count(world.node)
    own = run.environment | describe_environment(world.device)  # Nodes' devices may differ.
    return own | {"host": world.hosts[world.rank], "ranks": ranks}


def _earlier_rows(run: Run, resumed: Resumed) -> dict[int, dict[str, object]]:
    """Rows to compare with, from this folder's log or from the one beside the checkpoint."""
    source, earlier = resumed.source, run.folder
    if not resumed.continues_folder:
        earlier = Path(source.location).resolve().parent
        if is_url(source.location) or not origin.log_leads_to(earlier, source):
            return {}
    return selfcheck.rows_to_expect(earlier, run.progress.step)


def _record(run: Run, resumed: Resumed, abandoned: str | None) -> None:
    source, terms, step = resumed.source, resumed.terms, run.progress.step
    run.recorder.event(
        "resume",
        step,
        checkpoint=source.location,
        exact=not terms.reasons,
        reasons=terms.reasons,
        abandoned=abandoned,
        operational_changes=terms.operational,
    )
    if terms.branches:
        changes = [
            {"key": c.key, "old": c.old, "new": c.new, "kind": c.kind} for c in terms.changes
        ]
        for key, value in terms.acting.items():
            changes.append({"key": key, "old": None, "new": value, "kind": "one_shot"})
        run.recorder.event("change", step, changes=changes)
    selfcheck.check_load(run, source.description.parts, resumed.digests or {}, not terms.reasons)
