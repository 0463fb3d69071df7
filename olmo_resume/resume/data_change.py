"""How the data differs from a checkpoint's, and whether its position can be carried over. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from olmo_resume.config.changes import Change
from olmo_resume.config.keys import value_at
from olmo_resume.data.hashes.claims import Claim
from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.changes import DataChanges

FILE_SETTINGS = (
    "data.paths",
    "data.label_mask_paths",
    "data.datasets",
    "data.sources",
    "data.instance_table",
)


class HashComparison(NamedTuple):
    """What whole hashes and ETags add to a comparison of samples."""

    claims: Mapping[str, Claim] = {}  # On this node's copies.
    earlier_hashes: Mapping[str, str] = {}  # Of the checkpoint's copies of files that changed.
    objections: Sequence[str] = ()  # These need `data.on_change: continue`.
    doubts: Sequence[str] = ()  # Why no hash to come will show the data to be the same.


@dataclass(frozen=True, kw_only=True)
class DataChange:
    earlier: DataIndex  # What the checkpoint's position counts in.
    changes: DataChanges = DataChanges([], [], {})  # noqa: RUF009  It is never changed.
    hashes: HashComparison = HashComparison()  # noqa: RUF009
    refused: tuple[str, ...] = ()  # Why the position cannot be kept.
    is_edit: bool = False  # Whether `data.on_change: continue` would keep it.
    loses_order: bool = False  # Whether it may do so only as a count, in another order.
    renamed: tuple[tuple[str, str], ...] = ()  # Files that are taken on trust to be the same.
    away: str | None = None  # A file that a requeued job finds missing, by no fault of the user's.

    @property
    def alters_training(self) -> bool:
        return bool(self.changes.files or self.changes.weights)


def judge_edit(
    earlier: DataIndex,
    found: DataChanges,
    hashes: HashComparison,
    *,
    can_edit: bool,
    may_edit: bool,
) -> DataChange:
    """Other weights need no consent. Other files need data that `can_edit`, and `may_edit`."""
    if (refused := (*found.files, *hashes.objections)) and not (can_edit and may_edit):
        return DataChange(earlier=earlier, refused=refused, is_edit=can_edit)
    return DataChange(earlier=earlier, changes=found, hashes=hashes)


def changed_file_settings(old: Mapping[str, object], new: Mapping[str, object]) -> list[Change]:
    """An edit of the data, as the old and new values of two stored configs."""
    values = ((key, value_at(old, key), value_at(new, key)) for key in FILE_SETTINGS)
    return [Change(key, before, now, "data") for key, before, now in values if before != now]
