"""Sets aside the steps that a wrong rank may have spoiled. Any later start trains them again."""

from typing import TYPE_CHECKING, TypedDict

from olmo_resume.errors import OlmoResumeError, TrainingError
from olmo_resume.launch import attempt
from olmo_resume.resume.repair import repair_branch
from olmo_resume.resume.steering import recipe_of

if TYPE_CHECKING:
    from olmo_resume.trainer.job import Job


class WrongRanks(OlmoResumeError):
    """No node can be left out for it, so under `launch` another attempt would meet it too."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.exit_code = TrainingError.exit_code if attempt.current() else 1


class StartAgain(Exception):
    """The folder has gone back, and these ranks are sound. All raise it alike."""


class Undone(TypedDict, total=False):
    """The fields of an `audit` event that say what a repair costs."""

    to_step: int  # The last that stays.
    steps: int  # To train again, from the newest checkpoint that stays.
    abandoned: str


def set_aside_unaudited(job: "Job", audited_step: int) -> Undone:
    """One branch record does it, for every disk, the uploads and the snapshots. Collective.

    No rollback is among those steps, as each is decided only after an audit.
    """
    state, store = job.state, job.store
    job.recorder.write_row()
    job.checkpointer.wait()
    branch = repair_branch(
        store.tree,
        run_id=state.run_id,
        parent=store.branch,
        time_ns=store.shared_now_ns(),
        audited_step=audited_step,
        last_change=state.steering.earliest_rollback_step,
        recipe=recipe_of(state.steering.branch, state.steering.rollbacks),
    )
    job.self_check.forget()
    job.folder.switch(state.run_id, branch.id, [branch], audited_step, branch.name)
    steps = store.steps()
    began_at = job.began_with.saved.step if job.began_with else 0
    kept = max(steps, default=min(began_at, audited_step))
    if "saved_step" in job.recorder.status_fields:
        job.recorder.status_fields["saved_step"] = max(steps, default=None)
    return Undone(to_step=audited_step, steps=state.progress.step - kept, abandoned=branch.name)
