"""How messages name ranks."""

from collections.abc import Iterable, Sequence
from itertools import groupby

_HOSTS_SHOWN = 8


def name_ranks(ranks: Iterable[int], hosts: Sequence[str]) -> str:
    """For example "ranks 0-7 on gpu1, rank 9 on gpu2"."""
    names = []
    for (host, _), run in groupby(enumerate(sorted(ranks)), lambda p: (hosts[p[1]], p[1] - p[0])):
        first, *rest = (rank for _, rank in run)
        names.append(f"ranks {first}-{rest[-1]} on {host}" if rest else f"rank {first} on {host}")
    more = f" and others ({len(names) - _HOSTS_SHOWN} groups)" if names[_HOSTS_SHOWN:] else ""
    return ", ".join(names[:_HOSTS_SHOWN]) + more
