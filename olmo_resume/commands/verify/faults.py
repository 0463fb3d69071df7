"""The faults that `verify` plants in its jobs, each at the step itself: from outside, a quick model
would be far past it."""

import os
import signal
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from olmo_resume.launch import attempt
from olmo_resume.trainer.callbacks.base import Callback

AGENT_PID = "OLMO_RESUME_VERIFY_AGENT"  # In the environment of a node's ranks.
_FACTOR = 1.01  # bf16 would round a thousandth away.


def _is_last_rank() -> bool:
    return dist.get_rank() == dist.get_world_size() - 1


@dataclass
class Faults(Callback):
    terminate_at: int | None = None  # Rank 0 gets SIGTERM as it begins this step.
    hold_at: int | None = None  # It logs this step, and then waits to be killed.
    lose_node_at: int | None = None  # The last node is killed as it first begins this step.
    wrong_from: int | None = None  # The last rank's embeddings are off from this step on.

    changes_training = False

    def on_model(self, model: nn.Module) -> None:
        self._step = 0
        if self.wrong_from is not None and _is_last_rank():
            with_weights = [each for each in model.modules() if list(each.parameters(False))]
            embeddings = (each for each in with_weights if isinstance(each, nn.Embedding))
            next(embeddings, with_weights[-1]).register_forward_hook(self._spoil)

    def _spoil(self, _module: nn.Module, _inputs: object, output: Any) -> Any:
        is_wrong = self.wrong_from is not None and self._step >= self.wrong_from
        return output * _FACTOR if is_wrong and isinstance(output, Tensor) else output

    def before_step(self, number: int) -> None:
        self._step = number
        if number == self.terminate_at and dist.get_rank() == 0:
            signal.raise_signal(signal.SIGTERM)
        if number == self.lose_node_at and _is_last_rank() and not attempt.trained_before():
            os.kill(int(os.environ[AGENT_PID]), signal.SIGKILL)
            signal.raise_signal(signal.SIGKILL)

    def after_row(self, row: Mapping[str, Any]) -> None:
        if row["step"] == self.hold_at and dist.get_rank() == 0:
            threading.Event().wait()
