"""Where the files of an OLMo-core run lie now."""

import glob
import itertools
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from olmo_resume.compat.olmo_core.data import CoreData
from olmo_resume.errors import DataError, OlmoResumeError
from olmo_resume.runs.text import printable
from olmo_resume.storage import remote
from olmo_resume.storage.files import is_url, redact
from olmo_resume.storage.threads import in_threads

IF_MOVED = "If files have moved, import with --moved OLD NEW, the two starts of their paths."
IF_MISSING = f"{IF_MOVED} To go on without those that cannot be had, import with --skip-missing."


class Files(NamedTuple):
    paths: list[str]
    masks: list[str] | None


class Finder:
    """A relative path starts above the checkpoint, or here."""

    def __init__(self, checkpoint: str, moves: Mapping[str, str], *, skips_missing: bool) -> None:
        self._skips_missing, self.skipped = skips_missing, list[str]()
        above = [] if is_url(checkpoint) else Path(checkpoint).absolute().parents
        self._folders = [*above, Path.cwd()]
        self._moves = {_tidy(old): _absolute(new) for old, new in moves.items()}
        self._guesses: dict[str, str] = {}
        self._used: set[str] = set()

    @property
    def unused_moves(self) -> list[str]:
        return [old for old in self._moves if old not in self._used]

    def follow(self, then: Sequence[str], now: Sequence[str]) -> None:
        """Look for whatever lay beside these files where they have gone."""
        for old, new in zip(map(_tidy, then), map(_absolute, now), strict=True):
            was = old.split("/")
            lies = new.split("/")
            fewest = 2 if os.path.isabs(old) else 0  # The root has not moved.
            while len(was) > fewest and lies and was[-1] == lies[-1]:
                del was[-1], lies[-1]
            if was != lies:
                self._guesses["/".join(was)] = "/".join(lies)

    def places(self, paths: Sequence[str]) -> list[str]:
        """Of paths or patterns. Relative ones stay so, if none of them leads anywhere."""
        moved = [self._moved(path) for path in paths]
        relative = [path for path in moved if not is_url(path) and not os.path.isabs(path)]

        def found_in(folder: Path) -> int:
            return sum(_leads_somewhere(folder, path) for path in relative)

        if not found_in(folder := max(self._folders, key=found_in)):
            return moved
        return [path if is_url(path) else str(folder / path) for path in moved]

    def matches(self, patterns: Sequence[str], setting: str) -> list[str]:
        """Each pattern's files in turn, as OLMo-core lists them."""
        from olmo_core.io import deterministic_glob_directory

        found = []
        for pattern in self.places(patterns):
            name = redact(pattern)
            with library_errors(f"list {name}", IF_MOVED):
                matched = deterministic_glob_directory(pattern) if "*" in pattern else [pattern]
            if not matched:
                raise DataError(printable(f"No file matches {name}, of {setting}. {IF_MOVED}"))
            found += matched
        return found

    def wanted(self, paths: list[str]) -> list[str]:
        """All, unless the user goes on without those that are missing."""
        if not self._skips_missing:
            return paths
        are_there = in_threads(remote.exists, paths)
        if not any(are_there):
            raise DataError(
                printable(
                    f"Neither {redact(paths[0])} nor any other file of its list exists. {IF_MOVED}"
                )
            )
        self.skipped += [path for path, found in zip(paths, are_there, strict=True) if not found]
        return list(itertools.compress(paths, are_there))

    def _moved(self, path: str) -> str:
        if (start := _start_among(path, self._moves)) is not None:
            self._used.add(start)
            return _with_start(path, start, self._moves[start])
        if (start := _start_among(path, self._guesses)) is not None:
            guess = _with_start(path, start, self._guesses[start])
            return guess if is_url(guess) or _leads_somewhere(Path(), guess) else path
        return path


def _start_among(path: str, starts: Mapping[str, str]) -> str | None:
    """The longest that is the path or one of its folders."""
    start = _tidy(path)
    while start and start not in starts:
        start = start.rpartition("/")[0]
    is_relative = not (is_url(path) or os.path.isabs(path))
    return start if start or (is_relative and "" in starts) else None


def _with_start(path: str, old: str, new: str) -> str:
    rest = _tidy(path).removeprefix(old).lstrip("/")
    return f"{new}/{rest}" if rest else new


def _tidy(path: str) -> str:
    """The working folder is empty text, which every relative path starts with."""
    tidy = path.rstrip("/") if is_url(path) else os.path.normpath(path)
    return "" if tidy == "." else tidy


def _absolute(path: str) -> str:
    return _tidy(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))


def _leads_somewhere(folder: Path, path: str) -> bool:
    if "*" in path:
        return any(glob.iglob(path, root_dir=folder, recursive=True))
    return os.path.exists(folder / path)


@contextmanager
def library_errors(work: str, advice: str) -> Iterator[None]:
    try:
        yield
    except OlmoResumeError:
        raise
    except Exception as error:  # The library's own, or those of whichever client it used.
        reason = redact(" ".join(str(error).split()))[:400] or type(error).__name__
        raise DataError(printable(f"OLMo-core cannot {work}: {reason}. {advice}")) from None


def files_of(
    data: CoreData, finder: Finder, paths: list[str] | None, masks: list[str] | None
) -> Files:
    """Of a run that is no mixture. The arguments are the lists that the user has given, if any."""
    dataset = data.dataset
    if paths is None and data.paths:
        paths = finder.places(data.paths)
    elif paths is None:
        paths = finder.matches(dataset.paths, "dataset.paths")
        if dataset.source_permutation_seed is not None:
            random.Random(dataset.source_permutation_seed).shuffle(paths)
    wanted = finder.wanted(paths)
    if masks is not None:
        if len(masks) != len(paths):
            raise DataError(
                f"data.label_mask_paths names {len(masks):,} files for {len(paths):,} token files. "
                "Give one for each, in the order of data_paths.txt."
            )
        skipped = set(finder.skipped)
        masks = [mask for path, mask in zip(paths, masks, strict=True) if path not in skipped]
    elif dataset.label_mask_paths:
        masks = _masks_of(wanted, data, finder)
    return Files(wanted, masks)


def _masks_of(paths: list[str], data: CoreData, finder: Finder) -> list[str]:
    """OLMo-core pairs the two lists by their order, and records only the tokens' list."""
    if data.paths and data.masks:
        tokens = finder.places(data.paths)
        masks = finder.places(data.masks)
    else:
        tokens = finder.matches(data.dataset.paths, "dataset.paths")
        masks = finder.matches(data.dataset.label_mask_paths, "dataset.label_mask_paths")
    advice = "Name the mask of each token file, in their order, as --data.label_mask_paths."
    if len(tokens) != len(masks):
        raise DataError(
            f"dataset.paths now match {len(tokens):,} files, and dataset.label_mask_paths "
            f"{len(masks):,}, so it is unknown which belong together. {advice}"
        )
    pairs = dict(zip(map(_absolute, tokens), masks, strict=True))
    if unpaired := [path for path in paths if _absolute(path) not in pairs]:
        problem = f"{redact(unpaired[0])} is not among the files that dataset.paths now match"
        way_on = advice if remote.exists(unpaired[0]) else IF_MISSING
        raise DataError(printable(f"{problem}, so its mask is unknown. {way_on}"))
    return [pairs[_absolute(path)] for path in paths]


def count_tokens(paths: Sequence[str], dtype: Any) -> list[int]:
    def count(path: str) -> int:
        try:
            return remote.size(path) // np.dtype(dtype).itemsize
        except (OSError, OlmoResumeError) as error:
            reason = "it does not exist." if isinstance(error, FileNotFoundError) else error
            raise DataError(
                printable(
                    f"Which tokens an instance holds depends on {redact(path)}, which cannot be "
                    f"read: {reason} {IF_MISSING}"
                )
            ) from None

    return in_threads(count, paths)
