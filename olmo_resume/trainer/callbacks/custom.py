"""Calls the users' callbacks, so that what they draw and ask for is the same on any rank count."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from olmo_resume.data.batch import Batch
from olmo_resume.data.loader import StepData
from olmo_resume.distributed import randomness
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import UserError
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.attributes import keeping_attributes
from olmo_resume.trainer.callbacks.base import (
    Callback,
    Evaluated,
    HookContext,
    Microbatch,
    Step,
    Update,
)
from olmo_resume.trainer.callbacks.saved import CallbackState, SavedCallbacks


def _may_write_between_updates(part: CallbackState, hook: str) -> bool:
    """Besides `after_step`, which follows an update too closely to need a check before it."""
    if hook == "before_step":
        return part.changes_training
    writes = hook in ("on_start", "before_update", "after_evaluation")
    return writes and part.callback.changes_training is not False


@dataclass
class UserCallbacks(Callback):
    """One callback that stands for all of the user's. With none, it costs a step nothing."""

    parts: SavedCallbacks
    recorder: Recorder
    engine: TransformerEngine = field(init=False)  # The present trainer's.
    kept_step: int | None = None  # The last whose checkpoint a callback asked to have kept.
    _update: Update | None = None
    _rolled_back: bool = False

    def defines(self, hook: str) -> bool:
        return any(part.defines(hook) for part in self.parts)

    def _call(self, hook: str, key: object, *arguments: Any) -> None:
        parts = [part for part in self.parts if part.defines(hook)]
        # What such a hook does to the weights must not pass for damage, nor hide any.
        if may_write := any(_may_write_between_updates(part, hook) for part in parts):
            self.engine.check_memory()
        for part in parts:
            with self._running(part, hook, key):
                getattr(part.callback, hook)(*arguments)
        if may_write:
            self.engine.take_digests()

    @contextmanager
    def _running(self, part: CallbackState, hook: str, key: object) -> Iterator[None]:
        engine = self.engine
        with randomness.all_keyed(engine.world.device, part.name, hook, engine.seed, key):
            yield
        engine.model.reshard()  # It may have run the model forward.

    def _agree(self, hook: str, context: HookContext) -> None:
        """A request that one rank alone has made holds for all."""
        world = self.engine.world
        if self.defines(hook) and world.any(bool(context.requests)):
            found = world.gather((context.requests, context.keep))
            context.requests = [request for requests, _ in found for request in requests]
            if any(keep for _, keep in found):
                self.kept_step = context.number

    def show_model(self) -> None:
        for part in self.parts:
            with self._running(part, "on_model", None), self.engine.world.raise_on_all_ranks():
                part.show_model(self.engine)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Around an audit. The model's hooks are part of its arithmetic, so they must run."""
        with ExitStack() as kept:
            for part in self.parts:
                if part.defines("on_model"):
                    kept.enter_context(keeping_attributes(part.callback))
            yield

    def on_start(self, number: int) -> None:
        self._call("on_start", number, number)

    def before_rollback(self) -> None:
        self.kept_step, self._rolled_back = None, True

    def before_step(self, number: int) -> None:
        if self._rolled_back:  # As a job that resumed from that checkpoint would have.
            self._rolled_back = False
            self.on_start(number - 1)
        for part in self.parts:
            part.check_early()
        self._call("before_step", number, number)

    def edit(self, data: StepData) -> StepData:
        if not self.defines("edit_batch"):
            return data
        edited = {index: self._edit(data, index, b) for index, b in data.microbatches.items()}
        return replace(data, microbatches=edited)

    def _edit(self, data: StepData, index: int, batch: Batch) -> Batch:
        start = data.start
        shown = Microbatch(
            start.step + 1, batch.indices, batch.input_ids.clone(), batch.labels.clone()
        )
        self._call("edit_batch", [start.epoch, start.position, index], shown)
        for name in ("input_ids", "labels"):
            was = getattr(batch, name)
            now = getattr(shown, name)
            if not isinstance(now, Tensor) or (now.shape, now.dtype) != (was.shape, was.dtype):
                raise UserError(
                    f"A callback's edit_batch must leave {name} an int64 tensor of shape "
                    f"{list(was.shape)}. To drop targets, set their labels to -100."
                )
        return replace(batch, input_ids=shown.input_ids, labels=shown.labels)

    def before_update(self, update: Update) -> None:
        self._call("before_update", update.number, update)
        self._agree("before_update", update)
        update.skipped, self._update = self.engine.world.any(update.skipped), update

    def after_step(self, step: Step) -> None:
        self._call("after_step", step.number, step)
        self._agree("after_step", step)
        if self._update is not None:
            step.requests, self._update = [*step.requests, *self._update.requests], None
        parts = self.parts
        engine = self.engine
        recorder = self.recorder
        if any(p.defines("after_step") and p.callback.changes_training is not False for p in parts):
            engine.take_digests()  # It may have changed the weights.
            assert recorder.open_row is not None
            recorder.open_row = recorder.open_row._replace(digests=engine.digests.get)

    def weights_to_evaluate(self) -> dict[str, Mapping[str, Tensor]]:
        found: dict[str, Mapping[str, Tensor]] = {}
        for part in self.parts:
            for label, weights in part.callback.weights_to_evaluate().items():
                if label in found or not re.fullmatch(r"[\w.-]+", label):
                    raise UserError(
                        f"The {part.name} has weights to evaluate as {label!r}. Give each set a "
                        "label of its own, in letters, digits, dots and dashes."
                    )
                found[label] = weights
        return found

    def after_evaluation(self, evaluated: Evaluated) -> None:
        self._call("after_evaluation", evaluated.number, evaluated)
        self._agree("after_evaluation", evaluated)

    def before_save(self, number: int) -> None:
        self._call("before_save", number, number)

    def after_save(self, number: int, path: str) -> None:
        self._call("after_save", number, number, path)

    def after_row(self, row: Mapping[str, Any]) -> None:
        self._call("after_row", row["step"], row)

    def close(self) -> None:
        for part in self.parts:
            part.callback.close()
