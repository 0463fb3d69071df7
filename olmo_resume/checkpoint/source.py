"""What a checkpoint offers its reader, whatever its format. Imports no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from olmo_resume.data.index import DataIndex
from olmo_resume.progress import Progress

if TYPE_CHECKING:
    from torch import Tensor

    from olmo_resume.checkpoint.manifest import Head
    from olmo_resume.distributed.shards import Shard


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: str  # As torch names it, without the prefix: "float32".


@dataclass(frozen=True)
class Description:
    """Everything in a checkpoint but its tensors. All of it is plain JSON."""

    progress: Progress | None  # None where a checkpoint holds weights alone.
    run_id: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)

    @property
    def data_index(self) -> DataIndex:
        """Empty where other software saved it."""
        return DataIndex.from_json(self.data or {})


class Source(ABC):
    """A checkpoint opened for reading.

    Tensors are named `model/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME`, where NAME is
    classic OLMo's name for the parameter.
    """

    location: str
    format: str
    description: Description
    specs: Mapping[str, TensorSpec]
    head: Head | None = None  # Its entry in a catalog, if it was found through one.
    passed_over: int | None = None  # The step of a later checkpoint that was damaged.
    notes: tuple[str, ...] = ()  # What the user should know, such as what could not be checked.
    drift: tuple[str, ...] = ()  # Why later steps differ from those of the code that saved it.
    obstacles: tuple[str, ...] = ()  # Why its place in the data means nothing to this trainer.
    optimizer_fault: str | None = None  # Why its optimizer's state is not what it seems.
    # Whether its own trainer goes on in a new order, if asked to, once the data has changed.
    may_lose_its_order: bool = False

    @abstractmethod
    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Read rows of one tensor onto the CPU, with no help from other ranks."""

    def read(self, name: str) -> Tensor:
        shape = self.specs[name].shape
        return self.read_rows(name, 0, shape[0] if shape else 1).reshape(shape)

    def load(self, targets: Mapping[str, Shard]) -> None:
        """Fill this rank's shards. Every rank calls it, with the same names."""
        for name, shard in targets.items():
            if shard.local.numel():
                rows = len(shard.local) if shard.shape else 1
                found = self.read_rows(name, shard.first_row, shard.first_row + rows)
                shard.local.copy_(found.reshape(shard.local.shape))

    def data_differences(self, index: DataIndex) -> list[str]:
        """How these files differ from another trainer's own record of its data."""
        return []

    def rank_state(self, rank: int) -> bytes | None:
        """What that rank saved for itself alone, or None if there was no such rank."""
        return None
