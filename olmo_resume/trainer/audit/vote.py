"""Which ranks are wrong, by the marks that they gave for the same work. Pure."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple


class Trace(NamedTuple):
    """One rank's marks of one pass. Sound ranks give the same for the same `work`."""

    rank: int
    work: Hashable
    marks: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Finding:
    ranks: list[int]
    is_decided: bool  # They were outvoted. Otherwise they are suspects, of which some are wrong.
    compared: list[int]  # These, and the others that had the same work.
    place: int  # Of the first mark that differs.


def judge(traces: Iterable[Trace]) -> Finding | None:
    """Only the first mark that differs counts: from there on, ranks may have misled each other."""
    by_work: dict[Hashable, list[Trace]] = defaultdict(list)
    for trace in traces:
        by_work[trace.work].append(trace)
    places = {work: _first_difference(alike) for work, alike in by_work.items()}
    place = min((each for each in places.values() if each is not None), default=None)
    if place is None:
        return None

    disputing = set[int]()
    winners = set[int]()
    outvoted = set[int]()
    for alike in (by_work[work] for work in by_work if places[work] == place):
        votes = {trace.rank: tuple(trace.marks[place : place + 1]) for trace in alike}
        (best, most), (_, next_most) = Counter(votes.values()).most_common(2)
        disputing |= votes.keys()
        if most > next_most:
            winners |= {rank for rank, vote in votes.items() if vote == best}
            outvoted |= {rank for rank, vote in votes.items() if vote != best}
    # Ranks that are wrong in the same way can outvote a sound one, but then also lose elsewhere.
    is_decided = bool(outvoted) and outvoted.isdisjoint(winners)
    ranks = sorted(outvoted if is_decided else disputing)
    return Finding(ranks=ranks, is_decided=is_decided, compared=sorted(disputing), place=place)


def wrongly_accused(audits: Sequence[Mapping[str, Any]]) -> list[str]:
    """The nodes of the last three `audit` events, if their fault goes with the ranks' numbers.

    The same ranks were then outvoted on other nodes each time, with no audit passed in between.
    """
    last = [each for each in audits if each["result"] == "failed" and "ranks" in each][-3:]
    nodes = [name for each in last for name in each["nodes"]]
    cases = {(each.get("to_step"), *each["ranks"]) for each in last}
    return nodes if len(last) == 3 and len(cases) == 1 and len(set(nodes)) == len(nodes) else []


def _first_difference(alike: Sequence[Trace]) -> int | None:
    columns = zip_longest(*(trace.marks for trace in alike))
    return next((place for place, marks in enumerate(columns) if len(set(marks)) > 1), None)
