"""What a start leaves to its first steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.selfcheck import SelfCheck
from olmo_resume.trainer.callbacks.base import Callback, Step


@dataclass
class TakeOverAtFirstStep(Callback):
    """Takes the folder over at the first step, where the plan said to wait for one."""

    folder: RunFolder

    def after_step(self, step: Step) -> None:
        self.folder.take_over_if_pending()

    def before_rollback(self) -> None:
        self.folder.take_over_if_pending()


@dataclass
class CheckRepeatedSteps(Callback):
    """Shows the self-check each row, until the run goes back or the job ends."""

    check: SelfCheck

    def after_row(self, row: Mapping[str, Any]) -> None:
        self.check.after_row(row)

    def before_rollback(self) -> None:
        self.check.close()

    def close(self) -> None:
        self.check.close()
