"""Finds the gaps among files that are numbered as `train-00003-of-00008`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from olmo_resume.errors import DataError

_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d+)(?P<of>[-_]of[-_](?P<total>\d+))")


def refuse_missing_shards(files: Sequence[Path], passed_over: Sequence[Path]) -> None:
    """Each set of which one of the `files` is a shard must be whole. An empty shard is missing."""
    sets: dict[tuple[str, int], dict[Path, set[int]]] = defaultdict(lambda: defaultdict(set))
    examples: dict[tuple[str, int, Path], re.Match[str]] = {}
    unread = set(passed_over) - set(files)
    for path in (*files, *unread):
        if match := _SHARD.match(path.name):
            stem, total = match["stem"], int(match["total"])
            if path not in unread:
                examples.setdefault((stem, total, path.parent), match)
            if path in unread or not path.is_file() or path.stat().st_size:
                sets[stem, total][path.parent].add(int(match["number"]))
    for (stem, total, folder), example in examples.items():
        numbers, folders = sets[stem, total][folder], sets[stem, total].values()
        if len(numbers) >= total:
            continue
        if len(set().union(*folders)) == sum(map(len, folders)) == total:
            continue  # One set, spread over several folders.
        first = 1 if total in numbers else 0
        missing = next(number for number in range(first, total + 1) if number not in numbers)
        name = f"{stem}{missing:0{len(example['number'])}d}{example['of']}"
        raise DataError(
            f"Only {len(numbers):,} of the {total:,} shards in {folder} are among the inputs: "
            f"{name} is missing or empty. Download the rest, or pass --allow-missing-shards to "
            "prepare those that are there."
        )
