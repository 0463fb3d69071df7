"""How much of the host's memory is free, within the limits of Slurm or a container."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# For each version of cgroups: its mount, and its names for the limit, the use and the page cache.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
_LEFT_FREE = 0.1  # Of each limit, for the ranks to grow into.


class Room(NamedTuple):
    total_bytes: int
    free_bytes: int


def spare_bytes() -> int:
    """What can still be taken without putting the job at risk."""
    system = _numbers(Path("/proc/meminfo"))
    host = Room(system["MemTotal:"] << 10, system["MemAvailable:"] << 10)
    limited = [room for room in _cgroups() if room.total_bytes < host.total_bytes]
    return min(int(room.free_bytes - _LEFT_FREE * room.total_bytes) for room in (host, *limited))


def _cgroups() -> Iterator[Room]:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, use, cache = _CGROUPS[controller]
        for level in (Path(name), *Path(name).parents):
            group = Path(mount + str(level))
            with suppress(OSError, ValueError):  # It is not visible from here, or has no limit.
                total, used = (int((group / file).read_text()) for file in (limit, use))
                counts = _numbers(group / "memory.stat")
                yield Room(total, total - used + sum(counts.get(name, 0) for name in cache))


def _numbers(path: Path) -> dict[str, int]:
    lines = map(str.split, path.read_text().splitlines())
    return {words[0]: int(words[1]) for words in lines}
