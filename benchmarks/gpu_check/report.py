"""The two files that a check leaves: a summary, and an archive of its logs and figures."""

import json
import tarfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check.parts import Machine
from benchmarks.gpu_check.running import Outcome

SUMMARY, ARCHIVE = "summary.md", "logs.tar.gz"
MOST_ARCHIVED_BYTES = 15 << 20  # Before compression, so that the archive is under 16 MiB.
_LONGEST_LOG_BYTES = 512 << 10
_LINES_OF_A_FAILURE = 25


def write_report(
    out: Path, results: Path, machine: Machine, outcomes: Sequence[Outcome], waiting: Sequence[str]
) -> str:
    """`waiting` names the parts that have yet to end. Return the summary."""
    too_large = _write_archive(results, out / ARCHIVE)
    lines = ["# GPU check", "", machine.description, ""]
    for outcome in outcomes:
        if not outcome.passed:
            ending = _log_of(results, outcome)[-_LINES_OF_A_FAILURE:]
            lines += [f"The end of {outcome.name}.log:", "", *(f"    {x}" for x in ending), ""]
    lines += ["| Part | Result | Seconds | Tests |", "|---|---|---|---|"]
    for outcome in outcomes:
        last = "".join(_log_of(results, outcome)[-1:])
        counts = last.strip("= ").rpartition(" in ")[0] if last.startswith("=") else ""
        lines.append(f"| {outcome.name} | {outcome.result} | {outcome.seconds:.0f} | {counts} |")
    lines += ["", "| Figure | Ratio | Target | Result |", "|---|---|---|---|"]
    figures = _figures(results, outcomes)
    for figure in figures:
        target = f"at least {figure['at_least']}" if "at_least" in figure else ""
        target = target or f"at most {figure['at_most']}"
        result = "met" if figure["met"] else "MISSED"
        lines.append(f"| {figure['name']} | {figure['ratio']:.2f} | {target} | {result} |")

    notes = [] if machine.gpu else ["This was on a CPU, at toy sizes. It says nothing of a GPU."]
    lacking = machine.without_fp8, machine.without_core, machine.without_transformers
    notes += [f"NOT RUN: {why}" for why in lacking if why]
    notes += [f"Too large for {ARCHIVE}: {name}." for name in too_large]
    if missed := [figure["name"] for figure in figures if not figure["met"]]:
        notes.append(f"MISSED speed targets, which change no exit code: {'; '.join(missed)}.")
    if failed := [outcome.name for outcome in outcomes if not outcome.passed]:
        notes.append(f"FAILED: {', '.join(failed)}. The logs are in {ARCHIVE}.")
    if waiting:
        notes.append(f"NOT FINISHED: {', '.join(waiting)}.")
    if not failed and not waiting:
        notes.append(f"PASSED: every part above. The logs and figures are in {ARCHIVE}.")
    summary = "\n".join(lines) + "\n\n" + "\n\n".join(notes) + "\n"
    (out / SUMMARY).write_text(summary)
    return summary


def _log_of(results: Path, outcome: Outcome) -> list[str]:
    text = (results / f"{outcome.name}.log").read_text(errors="replace")
    return [line[:300] for line in text.splitlines()]


def _figures(results: Path, outcomes: Sequence[Outcome]) -> list[dict]:
    passed, figures = {outcome.name for outcome in outcomes if outcome.passed}, []
    for part, label in (("throughput", ""), ("experts", "experts: ")):
        if part in passed:
            for row in json.loads((results / f"{part}.json").read_text())["rows"]:
                figures.append(row | {"name": label + row["name"], "ratio": row["ratio"]["median"]})
    if "checkpoint" in passed:
        rows = json.loads((results / "checkpoint.json").read_text())["targets"]
        figures += [row | {"name": f"checkpoint: {row['name']}"} for row in rows]
    return figures


def _write_archive(results: Path, archive: Path) -> list[str]:
    """Of a long log it takes the end. Return the names of the files that did not fit."""
    room, too_large = MOST_ARCHIVED_BYTES, []
    with tarfile.open(archive, "w:gz") as tar:
        for path in sorted(filter(Path.is_file, results.rglob("*")), key=_archived_bytes):
            entry = tar.gettarinfo(path, str(path.relative_to(results)))
            whole, entry.size = entry.size, _archived_bytes(path)
            if entry.size > room:
                too_large.append(entry.name)
                continue
            room -= entry.size
            with path.open("rb") as file:
                file.seek(whole - entry.size)
                tar.addfile(entry, file)
    return too_large


def _archived_bytes(path: Path) -> int:
    size = path.stat().st_size
    return min(size, _LONGEST_LOG_BYTES) if path.suffix == ".log" else size
