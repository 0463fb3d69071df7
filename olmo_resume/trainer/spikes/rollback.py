"""Takes the running job back to before a spike, or before a fault of the hardware. Collective."""

import logging
from contextlib import suppress
from functools import partial

from olmo_resume.checkpoint.branches import Branch
from olmo_resume.checkpoint.source import Source
from olmo_resume.config.printed import shell_path
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, TrainingError
from olmo_resume.resume import find
from olmo_resume.resume.compare import continuation_of
from olmo_resume.resume.decide import Choice, after_rollback, aside_name
from olmo_resume.resume.folder.decisions import write_decisions
from olmo_resume.resume.steering import Rollback, Steering, recipe_of
from olmo_resume.trainer.candidate import candidate_of, read_saved
from olmo_resume.trainer.job import Job
from olmo_resume.trainer.switch import from_checkpoint, switch

log = logging.getLogger(__name__)


class _TooEarly(OlmoResumeError):
    """The newest good checkpoint is from before the settings were these."""


def roll_back(job: Job, *, batch: int) -> None:
    """Answer the open episode, which has reached this batch."""
    settings = job.trainer.config.spikes
    steering = job.state.steering
    folder = job.folder
    episode = job.state.parts.detector.episode
    assert episode is not None
    onset = episode["onset"]
    step = job.state.progress.step + 1
    first_batch = episode["first_batch"]
    if len(steering.rollbacks) >= settings.max_rollbacks:
        raise TrainingError(
            f"The loss spiked at step {onset} and did not recover, and spikes.max_rollbacks "
            f"({settings.max_rollbacks}) is used up. Look at "
            f"`olmo-resume report {shell_path(folder.path)}`, then resume from an earlier "
            "checkpoint with data.skip or a lower learning rate."
        )
    to_step = steering.rollback_target(onset, settings.rollback_steps)
    decision = Rollback(
        branch=steering.branch,
        onset=onset,
        to_step=to_step,
        first_batch=first_batch,
        last_batch=batch,
        lr_factor=float(settings.lr_factor),
        lr_steps=settings.lr_steps,
    )
    steering.rollbacks = [*steering.rollbacks, decision]
    write_decisions(folder, steering.rollbacks)
    branch = after_rollback(
        run_id=job.state.run_id,
        branch=job.store.branch,
        time_ns=job.store.shared_now_ns(),
        to_step=to_step,
        from_step=step - 1,
        recipe=recipe_of(steering.branch, steering.rollbacks),
    )
    skip = [first_batch, batch]
    job.recorder.event(
        "rollback", step, onset=onset, to_step=to_step, skip=skip, abandoned=branch.name
    )
    job.recorder.warn(
        "%s",
        f"Rolling back to step {to_step}, to go on without batches {first_batch} to {batch} "
        f"(rollback {len(steering.rollbacks)} of at most {settings.max_rollbacks}).",
    )
    if not return_to(job, to_step, aside=branch.name, branch=branch):
        raise TrainingError(
            f"Cannot roll back: {folder.path} has no good checkpoint from step "
            f"{steering.earliest_rollback_step} to {to_step}. Resume from an earlier one by hand, "
            "with data.skip or a lower learning rate."
        )


def reload(job: Job, *, fault: HardwareFault) -> None:
    """Replace a state that cannot be trusted by the last checkpoint's."""
    step = job.state.progress.step
    job.faults.note(fault, fault.step or step)
    job.trainer.engine.forget_damage()
    if not return_to(job, step, aside=aside_name(job.store.shared_now_ns(), step), branch=None):
        raise OlmoResumeError(f"{fault} This job has no checkpoint to reload.")


def return_to(job: Job, step: int, *, aside: str, branch: Branch | None) -> bool:
    """Load the newest checkpoint at or before the step, and say if there was one.

    The steps between are run again, on `branch` if that is given. Later ones go to `aside`.
    """
    steering, stage_number = job.state.steering, job.trainer.stage.number
    later = Steering.from_part(steering.state_dict())  # A copy, as the load overwrites it.
    job.checkpointer.wait()
    if _load_own(job, step, later):
        job.checkpointer.saved = job.state.progress
    elif branch is None and (first := job.began_with):  # It may have none of its own yet.
        choice = Choice([], first.saved.location, by_name=True)
        load = partial(_switch_to_intact, job, own=first.own, replaying=None)
        find.load_choice(job.folder, job.store.catalog(), choice, load)
        job.checkpointer.saved = None
    else:
        return False
    steering.rollbacks = later.rollbacks
    if job.trainer.stage.number == stage_number or not steering.microbatch_size:
        steering.microbatch_size = later.microbatch_size
    if steering.branch != later.branch:  # A failed self-check was accepted there.
        job.state.begin_branch(later.branch)
    # Only now: if no checkpoint had loaded, the later ones would be all that the run has.
    goes_on, new = (branch.id, [branch]) if branch else (job.store.branch, [])
    job.folder.switch(job.state.run_id, goes_on, new, job.state.progress.step, aside)
    log.info("Going on from the checkpoint of step %d.", job.state.progress.step)
    return True


def _load_own(job: Job, step: int, later: Steering) -> bool:
    earliest = later.earliest_rollback_step

    def load(source: Source) -> None:
        progress = source.description.progress
        if progress is None or progress.step < earliest:
            raise _TooEarly
        _switch_to_intact(job, source, own=True, replaying=later)

    if any(earliest <= saved <= step for saved in job.store.steps()):
        with suppress(_TooEarly):
            job.store.restore_newest(load, at_most=step)
            return True
    return False


def _switch_to_intact(job: Job, source: Source, *, own: bool, replaying: Steering | None) -> None:
    saved = read_saved(job, source)
    continuation = continuation_of(candidate_of(job, source, saved, own=own, replaying=replaying))
    load = partial(from_checkpoint, source=source, continuation=continuation)
    digests = switch(job, continuation.stage, load)
    if not digests.items() <= (saved.evidence.digests or digests).items():
        raise DamagedCheckpointError(f"{source.location} was saved from damaged memory.")
