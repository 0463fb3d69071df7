"""Takes the running job back to before a spike, or before a fault of the hardware."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from olmo_resume.checkpoint.branches import Branch
from olmo_resume.checkpoint.source import Source
from olmo_resume.config import SpikesConfig
from olmo_resume.config.printed import shell_path
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.errors import DamagedCheckpointError, OlmoResumeError, TrainingError
from olmo_resume.resume import find
from olmo_resume.resume.decide import Choice, after_rollback, aside_name
from olmo_resume.resume.folder.decisions import recipe_of, write_decisions
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.steering import Rollback
from olmo_resume.trainer.saving import Checkpointer
from olmo_resume.trainer.spikes.hardware import HardwareFaults
from olmo_resume.trainer.state import TrainState
from olmo_resume.trainer.switch import Restorer

log = logging.getLogger(__name__)


class _TooEarly(OlmoResumeError):
    """The newest good checkpoint is from before the settings were these."""


@dataclass
class Rollbacks:
    settings: SpikesConfig
    state: TrainState
    folder: RunFolder
    restorer: Restorer
    checkpointer: Checkpointer
    faults: HardwareFaults

    def roll_back(self, batch: int) -> None:
        """Answer the open episode, which has reached this batch."""
        settings, steering = self.settings, self.state.steering
        episode = self.state.detector.episode
        assert episode is not None
        onset, step, folder = episode["onset"], self.state.progress.step + 1, self.folder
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
        if not self._return_to(to_step, branch.name, branch):
            raise TrainingError(
                f"Cannot roll back: {folder.path} has no good checkpoint from step "
                f"{steering.floor} to {to_step}. Resume from an earlier one by hand, with "
                "data.skip or a lower learning rate."
            )

    def reload(self, fault: HardwareFault) -> None:
        """Replace a state that cannot be trusted by the last checkpoint's."""
        step, store = self.state.progress.step, self.folder.store
        self.faults.note(fault, fault.step or step)
        self.restorer.engine.forget_damage()
        if not self._return_to(step, aside_name(store.shared_now_ns(), step), None):
            raise OlmoResumeError(f"{fault} This job has no checkpoint to reload.")

    def _return_to(self, step: int, name: str, branch: Branch | None) -> bool:
        """Load the newest checkpoint at or before the step, and say if there was one.

        The steps between are run again.
        """
        state, folder, restorer = self.state, self.folder, self.restorer
        decisions, size = state.steering.rollbacks, state.steering.microbatch_size
        steering, stage = state.steering.state_dict(), restorer.stages.number
        self.checkpointer.wait()
        if self._load_own(step, steering):
            self.checkpointer.saved = state.progress
        elif branch is None and self._load_what_the_job_began_with():
            self.checkpointer.saved = None
        else:
            return False
        if restorer.stages.number != stage:
            size = state.steering.microbatch_size or size
        state.steering.rollbacks, state.steering.microbatch_size = decisions, size
        state.owes_evaluation = False
        if state.steering.branch != steering["branch"]:  # A failed self-check was accepted there.
            state.begin_branch(steering["branch"])
        # Only now: if no checkpoint had loaded, the later ones would be all that the run has.
        goes_on, new = (branch.id, [branch]) if branch else (folder.store.branch, [])
        folder.switch(state.run_id, goes_on, new, state.progress.step, name)
        log.info("Going on from the checkpoint of step %d.", state.progress.step)
        return True

    def _load_own(self, step: int, steering: dict[str, Any]) -> bool:
        store, floor = self.folder.store, steering["floor"]

        def load(source: Source) -> None:
            saved = source.description
            if saved.progress is None or saved.progress.step < floor:
                raise _TooEarly
            self._restore(source, own=True, toward=steering)

        if any(floor <= saved <= step for saved in store.steps()):
            with suppress(_TooEarly):
                store.restore_newest(load, at_most=step)
                return True
        return False

    def _load_what_the_job_began_with(self) -> bool:
        """A run from `load_path` has no checkpoint of its own until its first save."""
        if (first := self.restorer.began_with) is None:
            return False
        choice, load = (
            Choice([], first.location, by_name=True),
            partial(self._restore, own=first.own),
        )
        find.load_choice(self.folder, self.folder.store.catalog(), choice, load)
        return True

    def _restore(self, source: Source, own: bool, toward: dict[str, Any] | None = None) -> None:
        continuation = self.restorer.reconcile(source, own=own, toward=toward)
        digests = self.restorer.restore(source, continuation)
        if not digests.items() <= source.description.parts.get("digests", digests).items():
            raise DamagedCheckpointError(f"{source.location} was saved from damaged memory.")
