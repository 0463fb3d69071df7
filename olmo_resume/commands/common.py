"""What the commands share: kinds of argument, and how results are printed."""

import argparse
import json
import os
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from olmo_resume.runs.text import printable
from olmo_resume.storage.files import redact, spell_out_floats


def local_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def positive(text: str) -> int:
    if not (text.replace("_", "").isdecimal() and 0 < int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def show(*lines: str) -> None:
    """Print lines that may quote files, so that they neither steer nor break the terminal."""
    text = "\n".join(printable(line).replace("\n", " ") for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def as_json(value: Any, *, indent: int | None = 2) -> str:
    """Strict JSON: NaN, the infinities and paths are given as text."""
    return json.dumps(spell_out_floats(value), indent=indent, allow_nan=False, default=str)


def show_result(result: Any, lines: Iterable[str], *, json: bool) -> None:
    if json:
        print(as_json(result))
    else:
        show(*lines)


def as_table(rows: Sequence[Sequence[str]], *, left: Collection[int] = (0,)) -> list[str]:
    """The rows in columns, set to the right as numbers are, but for those in `left`."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(place: int, cell: str) -> str:
        return cell.ljust(widths[place]) if place in left else cell.rjust(widths[place])

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in rows]


def show_error(message: str) -> None:
    """In one write, or the lines of several ranks would run into each other."""
    sys.stderr.write(f"error: {printable(redact(message))}\n")


def as_size(size_bytes: int) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    if not power:
        return f"{size_bytes} B"
    return f"{size_bytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB"
