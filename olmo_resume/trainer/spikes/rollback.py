"""Takes the running job back to before a spike."""

import logging
from dataclasses import dataclass

from olmo_resume.checkpoint.branches import Branch
from olmo_resume.checkpoint.source import Source
from olmo_resume.config import SpikesConfig
from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, TrainingError
from olmo_resume.trainer.resume.decide import after_rollback, aside_name
from olmo_resume.trainer.resume.folder import RunFolder
from olmo_resume.trainer.resume.restore import Restorer
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.spikes.decisions import recipe_of, write_decisions
from olmo_resume.trainer.state import TrainState
from olmo_resume.trainer.steering import Rollback

log = logging.getLogger(__name__)


@dataclass
class Rollbacks:
    settings: SpikesConfig
    state: TrainState
    folder: RunFolder
    restorer: Restorer
    checkpointer: Checkpointer
    reloads: int = 0  # In this job.

    def roll_back(self, batch: int) -> None:
        """Answer the open episode, which has reached this batch."""
        settings, steering = self.settings, self.state.steering
        episode = self.state.detector.episode
        assert episode is not None
        onset, step, folder = episode["onset"], self.state.progress.step + 1, self.folder
        if len(steering.rollbacks) >= settings.max_rollbacks:
            raise TrainingError(
                f"The loss spiked at step {onset} and did not recover, and spikes.max_rollbacks "
                f"({settings.max_rollbacks}) is used up. Look at `olmo-resume report {folder.path}`"
                ", then resume from an earlier checkpoint with data.skip or a lower learning rate."
            )
        to_step = steering.rollback_target(onset, settings.rollback_steps)
        decision = Rollback(
            branch=steering.branch,
            onset=onset,
            to_step=to_step,
            first_batch=episode["first_batch"],
            last_batch=batch,
            lr_factor=float(settings.lr_factor),
            lr_steps=settings.lr_steps,
        )
        steering.rollbacks = [*steering.rollbacks, decision]
        write_decisions(folder, steering.rollbacks)
        branch = after_rollback(
            *(self.state.run_id, folder.store.branch, folder.store.shared_now_ns()),
            to_step=to_step,
            from_step=step - 1,
            recipe=recipe_of(steering.branch, steering.rollbacks),
        )
        skip = [episode["first_batch"], batch]
        folder.recorder.event(
            "rollback", step, onset=onset, to_step=to_step, skip=skip, abandoned=branch.name
        )
        folder.recorder.warn(
            "Rolling back to step %d, to go on without batches %d to %d (rollback %d of at most "
            "%d).",
            *(to_step, *skip, len(steering.rollbacks), settings.max_rollbacks),
        )
        self._return_to(to_step, branch.name, branch)

    def reload(self) -> None:
        """Replace a state that was damaged in memory by the last checkpoint's."""
        self.reloads += 1
        if self.reloads > self.settings.max_rollbacks:
            raise OlmoResumeError(
                f"The state has changed in memory {self.reloads} times in this job. Take out the "
                "hardware that the log names, then resume the run."
            )
        step = self.state.progress.step
        self._return_to(step, aside_name(self.folder.store.shared_now_ns(), step), None)

    def _return_to(self, step: int, name: str, branch: Branch | None) -> None:
        """Load the newest checkpoint at or before the step. The steps between are run again."""
        state, folder, restorer = self.state, self.folder, self.restorer
        decisions, size = state.steering.rollbacks, state.steering.microbatch_size
        floor = state.steering.floor  # Before it, the settings were not these.
        steering, stage = state.steering.state_dict(), restorer.stages.number
        lost = TrainingError(
            f"Cannot roll back: {folder.path} has no good checkpoint from step {floor} to {step}. "
            "Resume from an earlier one by hand, with data.skip or a lower learning rate."
        )

        def load(source: Source) -> None:
            saved = source.description
            if saved.progress is None or saved.progress.step < floor:
                raise lost
            continuation = restorer.reconcile(source, own=True, toward=steering)
            digests = restorer.restore(source, continuation)
            if not digests.items() <= saved.parts["digests"].items():
                raise DamagedCheckpointError(f"{source.location} was saved from damaged memory.")

        self.checkpointer.wait()
        if not any(floor <= saved <= step for saved in folder.store.steps()):
            raise lost
        folder.store.restore_newest(load, at_most=step)
        if restorer.stages.number != stage:
            size = state.steering.microbatch_size or size
        state.steering.rollbacks, state.steering.microbatch_size = decisions, size
        self.checkpointer.saved = state.progress
        # Only now: if no checkpoint had loaded, the later ones would be all that the run has.
        goes_on, new = (branch.id, [branch]) if branch else (folder.store.branch, [])
        folder.switch(state.run_id, goes_on, new, state.progress.step, name)
        log.info("Going on from the checkpoint of step %d.", state.progress.step)
