"""Takes the running job back to before a spike."""

import json
import logging
from pathlib import Path

from olmo_resume.checkpoint.source import Source
from olmo_resume.errors import DamagedCheckpointError, TrainingError
from olmo_resume.storage.files import write_atomically
from olmo_resume.trainer import folder, selfcheck
from olmo_resume.trainer.reconcile import reconcile
from olmo_resume.trainer.restore import restore
from olmo_resume.trainer.run import Run
from olmo_resume.trainer.saving import record_notices
from olmo_resume.trainer.steering import Rollback

log = logging.getLogger(__name__)

DECISIONS = "rollbacks.json"


def roll_back(run: Run, batch: int) -> None:
    """Answer the open episode, which has reached this batch."""
    settings, steering, episode = run.config.spikes, run.steering, run.detector.episode
    assert episode is not None
    onset, step = episode["onset"], run.progress.step + 1
    if len(steering.rollbacks) >= settings.max_rollbacks:
        raise TrainingError(
            f"The loss spiked at step {onset} and did not recover, and spikes.max_rollbacks "
            f"({settings.max_rollbacks}) is used up. Look at `olmo-resume report {run.folder}`, "
            "then resume from an earlier checkpoint with data.skip or a lower learning rate."
        )
    decision = Rollback(
        branch=steering.branch,
        onset=onset,
        to_step=steering.rollback_target(onset, settings.rollback_steps),
        first_batch=episode["first_batch"],
        last_batch=batch,
        lr_factor=float(settings.lr_factor),
        lr_steps=settings.lr_steps,
    )
    steering.rollbacks = [*steering.rollbacks, decision]
    _write_decisions(run)
    name, skip = folder.branch_name(run, decision["to_step"]), [episode["first_batch"], batch]
    run.recorder.event(
        "rollback", step, onset=onset, to_step=decision["to_step"], skip=skip, abandoned=name
    )
    run.recorder.warn(
        "Rolling back to step %d, to go on without batches %d to %d (rollback %d of at most %d).",
        *(decision["to_step"], *skip, len(steering.rollbacks), settings.max_rollbacks),
    )
    return_to(run, decision["to_step"], name)


def return_to(run: Run, step: int, name: str) -> None:
    """Load the newest checkpoint at or before the step. The steps between are run again."""
    decisions, size = run.steering.rollbacks, run.steering.microbatch_size
    floor = run.steering.floor  # Before it, the settings were not these.
    steering = run.steering.state_dict()
    lost = TrainingError(
        f"Cannot roll back: {run.folder} has no good checkpoint from step {floor} to {step}. "
        "Resume from an earlier one by hand, with data.skip or a lower learning rate."
    )

    def load(source: Source) -> dict[str, str]:
        saved = source.description
        if saved.progress is None or saved.progress.step < floor:
            raise lost
        digests = restore(run, source, reconcile(run, source, own=True, toward=steering))
        if not digests.items() <= saved.parts["digests"].items():
            raise DamagedCheckpointError(f"{source.location} was saved from damaged memory.")
        return digests

    selfcheck.conclude(run, run.progress.step)
    run.store.wait()
    record_notices(run)
    if not any(floor <= saved <= step for saved in run.store.steps()):
        raise lost
    folder.set_aside_checkpoints(run, step, name)
    run.store.restore_newest(load, at_most=step)
    run.steering.rollbacks, run.steering.microbatch_size = decisions, size
    run.saved = run.progress
    folder.rewind_logs(run, run.progress.step, name)
    log.info("Going on from the checkpoint of step %d.", run.progress.step)
    if run.recorder.console:
        run.recorder.console.start(run.progress.step, run.last_step)


def adopt_decisions(run: Run, continues_folder: bool) -> None:
    """Take up the rollbacks that were decided after the loaded checkpoint was saved.

    Those that cannot be taken up are dropped. That loses only time: if the spike is still there,
    the run meets it again and decides the same.
    """
    known = run.steering.rollbacks
    written = run.world.on_rank_zero(lambda: read_decisions(run.folder))
    later = written[len(known) :]
    branch, step = run.steering.branch, run.progress.step
    ahead = all(each["branch"] == branch and each["to_step"] >= step for each in later)
    if continues_folder and later and ahead and written[: len(known)] == known:
        run.steering.rollbacks = written
        log.info("The rollback that was decided at step %d still holds.", later[-1]["onset"])
    elif written != known:
        _write_decisions(run)


def _write_decisions(run: Run) -> None:
    with run.world.together():
        if run.recorder.keeps_folder:
            write_atomically(run.folder / DECISIONS, json.dumps(run.steering.rollbacks, indent=1))


def read_decisions(run_folder: Path) -> list[Rollback]:
    try:
        with (run_folder / DECISIONS).open("rb") as file:
            found = json.loads(file.read(1 << 20))
        types = Rollback.__annotations__
        if all({key: type(value) for key, value in each.items()} == types for each in found):
            return list(found)
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        pass
    return []
