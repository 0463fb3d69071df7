"""What a callback is shown, and what it may ask of the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
from torch import Tensor, nn

from olmo_resume.data.loader import StepData
from olmo_resume.engine.measurement import Measurement
from olmo_resume.errors import UserError
from olmo_resume.launch.stopping import Request


@dataclass(kw_only=True)
class HookContext:
    """What a hook may do at any point of a step."""

    number: int
    row: Mapping[str, Any]  # What the trainer logs of the step.
    logged: dict[str, Any] = field(default_factory=dict)
    requests: list[Request] = field(default_factory=list)
    keep: bool = False

    def log(self, name: str, value: float) -> None:
        """Add a number to this step's row."""
        if name in self.row or name.startswith("state/"):
            raise UserError(f"A callback logs {name}, as the trainer does. Choose another name.")
        self.logged[name] = value if isinstance(value, int) else float(value)

    def request_save(self, *, keep: bool = False) -> None:
        """Have a checkpoint of this step saved. With `keep`, later ones never displace it."""
        self.requests.append(Request(True, "stopped", "a callback asked for a save"))
        self.keep |= keep

    def request_stop(self, reason: str = "a callback asked for it") -> None:
        """Have the job save and end after this step."""
        self.requests.append(Request(False, "stopped", reason))


@dataclass(kw_only=True)
class Step(HookContext):
    """A step that has just been taken. Its values are the same on every rank."""

    loss: float  # The cross-entropy, as a mean over the global batch.
    grad_norm: float  # Before clipping.
    tokens: int  # Seen so far, this step's included.
    counts: Mapping[str, Tensor]  # What the batch's forward passes gave to `add_count`.
    peak_bytes: int
    indices: np.ndarray  # The instances of the global batch.
    instance_losses: np.ndarray
    input_ids: Callable[[], Tensor]  # Reads the whole batch, on the rank that calls it.


@dataclass(kw_only=True)
class Update(HookContext):
    """A step whose gradients are summed, and not yet clipped. The same on every rank."""

    loss: float
    grad_norm: float
    grad_norms: Mapping[str, float]  # Of each parameter that has a gradient.
    counts: Mapping[str, Tensor]
    learning_rate: float  # A hook may change it.
    skipped: bool = False

    def skip(self) -> None:
        """Leave the weights and the optimizer as they are. The step still counts."""
        self.skipped = True


@dataclass(kw_only=True)
class Evaluated(HookContext):
    """A step that has just been evaluated. The same on every rank."""

    scores: Mapping[str, float]


@dataclass
class Microbatch:
    """One of this rank's, on the host. A hook may change or replace its tensors."""

    step: int
    indices: np.ndarray
    input_ids: Tensor
    labels: Tensor  # The target of each position, or -100 for none.


class Verdict(Enum):
    """What the loop is to do with a batch whose gradients it holds."""

    UPDATE = auto()
    DROP_UPDATE = auto()  # The step counts, and the weights stay.
    SKIP_BATCH = auto()  # No step is counted.
    ROLL_BACK = auto()


class Callback:
    """Watches training. Every rank has one, and calls its hooks in the same order."""

    version = 1  # Of the state's shape. To raise it, define `migrate(state, version)`.

    # Whether a run is another run without it. None: if it has `edit_batch` or `before_update`.
    changes_training: bool | None = None

    def on_model(self, model: nn.Module) -> None:
        """The model is built and sharded, and has no values yet."""

    def on_start(self, number: int) -> None:
        """The state of step `number` is loaded: at the job's start, or by a rollback."""

    def before_step(self, number: int) -> None:
        """Step `number` is about to read its batch. If that is skipped, this is called again."""

    def edit_batch(self, batch: Microbatch) -> None:
        """Ranks see different microbatches, so this must change nothing but `batch`."""

    def before_update(self, update: Update) -> None:
        """The gradients are in the parameters' `.grad`, to read, change or set to None."""

    def after_step(self, step: Step) -> None:
        """The update is made, and the step is not yet logged or saved."""

    def weights_to_evaluate(self) -> Mapping[str, Mapping[str, Tensor]]:
        """Sets of parameters by label, each to be scored in the place of the model's own."""
        return {}

    def after_evaluation(self, evaluated: Evaluated) -> None:
        """The step has its scores, and is not yet logged or saved."""

    def before_save(self, number: int) -> None:
        """A checkpoint of step `number` is about to be taken."""

    def after_save(self, number: int, path: str) -> None:
        """That checkpoint is whole on the disk. Ranks learn of it at different times."""

    def after_row(self, row: Mapping[str, Any]) -> None:
        """A step's row is whole, and logged. That is during the next step, or before a save."""

    def close(self) -> None:
        """The job is ending, perhaps by an error."""

    def state_dict(self) -> dict[str, Any]:
        """What each checkpoint holds for this callback: Python's plain values, and tensors."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called at a resume, and at a rollback."""

    # The rest is internal: its arguments may change between releases.

    def review(self, data: StepData, measured: Measurement) -> tuple[Verdict, Measurement]:
        """Judge a batch before the update. Return the verdict, and the measurement to act on."""
        return Verdict.UPDATE, measured

    def before_rollback(self) -> None:
        """The state is about to be replaced by an earlier checkpoint's."""
