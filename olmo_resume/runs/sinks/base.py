"""The seam through which a run's rows and events leave the trainer."""

from collections.abc import Mapping, Sequence
from typing import Any


class Row(dict[str, Any]):
    """A step's line of `metrics.jsonl`, and what is kept apart from it for its size."""

    indices: Sequence[int] | None = None  # The global batch, under save_data_indices.
    details: Mapping[str, float] = {}  # Per-parameter metrics, which only `wandb` switches on.


class Sink:
    """Takes a run's rows and events, on rank 0. It has no saved state, and steers nothing."""

    def start(self, step: int, last_step: int) -> None:
        """Rows will follow from after `step`, and replace any that were sent before.

        It is called at each job's start, and after each rollback.
        """

    def row(self, row: Row) -> None:
        """One step's values, by name. Other sinks get the same object."""

    def event(self, name: str, step: int, /, **fields: Any) -> None:
        """Something that `events.jsonl` records, such as a save, a spike or the job's stop."""

    def close(self) -> None:
        """The job is ending, perhaps by an error."""
