"""What a callback is shown, and what it may ask of the loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from olmo_resume.data.loader import StepData
from olmo_resume.engine.transformer import Measurement
from olmo_resume.errors import UserError
from olmo_resume.launch.stopping import Request


@dataclass
class Step:
    """A step that has just been taken. Its values are the same on every rank."""

    number: int
    loss: float  # The cross-entropy, as a mean over the global batch.
    grad_norm: float  # Before clipping.
    tokens: int  # Seen so far, this step's included.
    peak_bytes: int
    row: Mapping[str, Any]  # What the trainer logs of it.
    logged: dict[str, Any]
    requests: list[Request] = field(default_factory=list)

    def log(self, name: str, value: float) -> None:
        """Add a number to this step's row."""
        if name in self.row or name.startswith("state/"):
            raise UserError(f"A callback logs {name}, as the trainer does. Choose another name.")
        self.logged[name] = value if isinstance(value, int) else float(value)

    def request_save(self) -> None:
        """Have a checkpoint of this step saved."""
        self.requests.append(Request(True, "stopped", "a callback asked for a save"))

    def request_stop(self, reason: str = "a callback asked for it") -> None:
        """Have the job save and end after this step."""
        self.requests.append(Request(False, "stopped", reason))


class Verdict(Enum):
    """What the loop is to do with a batch whose gradients it holds."""

    UPDATE = auto()
    DROP_UPDATE = auto()  # The step counts, and the weights stay.
    SKIP_BATCH = auto()  # No step is counted.
    ROLL_BACK = auto()
    RELOAD = auto()  # The state in memory is damaged, and the last checkpoint is not.


class Callback:
    """Watches training. Every rank has one, and calls its hooks in the same order."""

    version = 1  # Of the state's shape. To raise it, define `migrate(state, version)`.

    def on_start(self, number: int) -> None:
        """The job is about to train on from step `number`, with its state loaded."""

    def before_step(self, number: int) -> None:
        """Step `number` is about to read its batch. If that is skipped, this is called again."""

    def after_step(self, step: Step) -> None:
        """The update is made, and the step is not yet logged or saved."""

    def after_row(self, row: Mapping[str, Any]) -> None:
        """A step's row is whole, and logged. That is during the next step, or before a save."""

    def close(self) -> None:
        """The job is ending, perhaps by an error."""

    def state_dict(self) -> dict[str, Any]:
        """What each checkpoint holds for this callback, as JSON values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called at a resume, and at a rollback."""

    # The rest is internal: its arguments may change between releases.

    def review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        """Judge a batch before the update. Return the verdict, and the measurement to act on."""
        return Verdict.UPDATE, measured

    def before_rollback(self) -> None:
        """The state is about to be replaced by an earlier checkpoint's."""
