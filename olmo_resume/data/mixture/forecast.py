"""How often each source will have been read when the run ends, worked out at its start."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace as replace_progress
from typing import NamedTuple

from msgspec.structs import replace

from olmo_resume.data.index import DataIndex
from olmo_resume.data.mixture.edits import edited
from olmo_resume.data.mixture.order import MixtureOrder
from olmo_resume.data.mixture.state import Cursor, Mixture, PlainEpoch
from olmo_resume.data.mixture.unread import UnreadLists
from olmo_resume.errors import DataError
from olmo_resume.progress import Progress

MANY_PASSES = 4


class Phase(NamedTuple):
    """Steps that have the same data and batch size."""

    data: DataIndex
    start: Progress
    steps: int
    batch_size: int


class SourceForecast(NamedTuple):
    """One source, at the end of the last phase that lists it."""

    share: float  # Of the weights.
    instances: int
    passes: float
    runs_out_at: int | None  # The step at which max_passes stops it.


def forecast(
    mixture: Mixture | None,
    index: DataIndex,
    phases: Sequence[Phase],
    seed: int,
    skip: Sequence[tuple[int, int]] = (),
) -> dict[str, SourceForecast]:
    """Each source's forecast. Refuses a run that max_passes would leave without data."""
    found: dict[str, SourceForecast] = {}
    if not any(phase.data.sources for phase in phases):
        return found
    skipped = 0
    for phase in phases:
        start = replace_progress(phase.start, fast_forwarded=phase.start.fast_forwarded + skipped)
        size, lists = phase.batch_size, _Estimates()
        mixture, _ = edited(
            mixture,
            start,
            index,
            phase.data,
            seed=seed,
            batch_size=size,
            lists=lists,
            dataset=lists,
        )
        index, end = phase.data, _batch_after(start.next_batch, phase.steps, skip)
        skipped += end - start.next_batch - phase.steps
        if mixture is None or not index.sources:
            continue
        order = MixtureOrder(mixture, UnreadLists(None))
        first = mixture.place_of(start.next_batch)
        last = mixture.place_of(end)
        if (filled := order.shares.within(last)) < last and phase.steps:
            raise DataError(
                f"max_passes cannot fill this run: the sources have "
                f"{max(filled - first, 0):,} instances left after step "
                f"{start.step:,}, and the steps up to {start.step + phase.steps:,} need "
                f"{last - first:,}. Raise max_passes under data.sources, add data, or lower "
                "max_duration."
            )
        cursors = {cursor.key: cursor for cursor in order.cursors_at(last)}
        early_ends = order.shares.ends_before(last)
        total = sum(source.exact_weight for source in mixture.sources)
        for number, source in enumerate(mixture.sources):
            own = [cursors[key] for key in source.files]
            held = sum(c.size for c in own)
            given = sum(c.passes * c.size + c.taken for c in own)
            ends = early_ends.get(number, last)
            before = found.get(str(source.name))
            at = (before and before.runs_out_at) or start.step + max(ends - first, 0) // size + 1
            share = float(source.exact_weight / total)
            found[str(source.name)] = SourceForecast(
                share, held, given / held, at if ends < last else None
            )
    return dict(sorted(found.items()))


def cautions(forecasts: dict[str, SourceForecast]) -> list[str]:
    found = []
    for name, each in forecasts.items():
        if each.passes > MANY_PASSES:
            found.append(
                f"The source {name} will be repeated heavily: {each.passes:,.1f} passes by the "
                f"end. To read it less, lower its weight or set data.sources.{name}.max_passes."
            )
        if each.runs_out_at is not None:
            found.append(
                f"The source {name} reaches its max_passes at step {each.runs_out_at:,}. From "
                "there on the other sources share its weight."
            )
    return found


def _batch_after(batch: int, steps: int, skip: Sequence[tuple[int, int]]) -> int:
    """The number after that of the last batch which these steps train on."""
    end = batch + steps
    for first, last in sorted(skip):
        if first < end and last >= batch:
            end, batch = end + last - max(first, batch) + 1, last + 1
    return end


class _Estimates:
    """What a pass is expected to have left once it is cut anew, without listing it."""

    def measured(
        self, cursors: Sequence[Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]:
        found = []
        for cursor in cursors:
            read = sum(
                plain.position / plain.instances
                if plain and each.plain_start is not None
                else each.taken / each.size
                for each in cursor.earlier
            )
            # An instance is lost with any that it overlaps, unless the rest is packed anew.
            growth = cursor.length / cursor.earlier[-1].length
            pieces = 1 if cursor.is_repacked else math.ceil(growth)
            gone = round(cursor.size * (1 - max(1 - read, 0) ** pieces))
            found.append(replace(cursor, taken=gone, overlapping=gone, checksum="estimate"))
        return found

    def repacked(
        self, cursors: Mapping[int, Cursor], seed: int, plain: PlainEpoch | None
    ) -> list[Cursor]:
        return self.measured([*cursors.values()], seed, plain)
