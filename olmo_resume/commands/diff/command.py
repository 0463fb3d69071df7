"""`olmo-resume diff`."""

import argparse
from collections.abc import Iterator
from typing import Any

from olmo_resume.commands.common import local_path, show_result
from olmo_resume.runs.history import in_words

HELP = "find the first step at which two runs differ, and why; exits 1 unless they are identical"
EXAMPLE = "olmo-resume diff runs/straight runs/resumed"

_NAMES = {"train/CrossEntropyLoss": "CE", "train/ZLoss": "Z-loss"}
_QUIET_RESUMES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="RUN_A", type=local_path, help="a run's save_folder")
    add("b", metavar="RUN_B", type=local_path, help="another run, or the same one")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.diff.compare import diff_runs

    result = diff_runs(args.a, args.b)
    show_result(result, _describe(result), json=args.json)
    return 0 if result["identical"] else 1


def _describe(result: dict[str, Any]) -> Iterator[str]:
    runs = dict(zip("AB", result["runs"], strict=True))
    for name, run in runs.items():
        yield f"{name}: {run['folder']} ({_steps(run)})"
        if run["missing"]:
            yield f"   The rows of {in_words(run['missing'])} are missing, and cannot be compared."
    yield ""
    compared = result["compared"]
    if result["cause"] == "missing rows":
        yield f"Not shown to be identical. {result['detail']}"
        if compared["steps"]:
            yield f"  The rows that both hold agree ({_steps(compared)})."
        yield "  Restore metrics.jsonl from a copy, or compare another node's folder."
    elif not compared["steps"]:
        yield "Nothing to compare: the runs have no step in common."
    elif result["identical"]:
        yield f"Identical, bit for bit, in the steps that both hold ({_steps(compared)})."
        for name, run in runs.items():
            if extra := run["steps"] - compared["steps"]:
                yield f"Not compared: {extra:,} step(s) that only {name} holds."
    elif result["cause"] == "length":
        yield f"Identical in {_steps(compared)}, but one run finished there and the other went on."
    else:
        yield from _describe_difference(result)
    if result["variance"]:
        yield ""
        yield f"Variance around the trend, B / A ({_steps(result['variance_steps'])}):"
        yield f"  {_ratios(result['variance'])}"
        yield from _findings(result.get("findings", []))
    if runs["A"]["folder"] == runs["B"]["folder"]:
        del runs["B"]
    for name, run in runs.items():
        if run["resumes"]:
            yield ""
            yield f"Variance across each resume of {name}, after / before:"
            yield from _describe_resumes(run["resumes"])


def _describe_difference(result: dict[str, Any]) -> Iterator[str]:
    step = result["first_difference"]
    yield f"First difference at step {step}. Cause: {result['cause']}."
    yield f"  {result['key']} is {result['values'][0]} in A, and {result['values'][1]} in B."
    yield f"  {result['detail']}"
    if step == result["compared"]["first"] > 1:
        yield "  This is the first step that both hold, so they may have parted earlier."
    if result["notes"]:
        yield f"  {'; '.join(result['notes'])}."
    for setting in result["settings"]:
        if setting["key"] not in result["detail"]:
            yield f"  Also differs: {setting['key']}: {setting['a']} -> {setting['b']}"
    if result["cause"] != "environment":
        yield from (f"  Also differs: {line}" for line in result["environment"])


def _describe_resumes(resumes: list[dict[str, Any]]) -> Iterator[str]:
    quiet = 0
    for resume in resumes:
        moved = any(entry["significant"] for entry in resume["variance"].values())
        if not moved and not resume["findings"]:
            quiet += 1
            if quiet > _QUIET_RESUMES_SHOWN:
                continue
        verified = "; the resume verified itself" if resume["verified"] else ""
        yield f"  step {resume['step']}: {_ratios(resume['variance'])}{verified}"
        yield from _findings(resume["findings"])
        if moved and not resume["findings"]:
            yield "    Nothing in the logs points to the batch, the data or the restore."
    if quiet > _QUIET_RESUMES_SHOWN:
        yield f"  and {quiet - _QUIET_RESUMES_SHOWN:,} more with nothing to note"


def _findings(findings: list[dict[str, str]]) -> Iterator[str]:
    return (f"    {finding['cause']}: {finding['detail']}" for finding in findings)


def _ratios(variance: dict[str, Any]) -> str:
    parts = [
        f"{_NAMES[key]} {entry['ratio']:.2f}x"
        + (" (beyond chance)" if entry["significant"] else "")
        for key, entry in variance.items()
        if entry["ratio"] is not None
    ]
    return ", ".join(parts) or "too few steps to tell"


def _steps(extent: dict[str, Any]) -> str:
    if not extent["steps"]:
        return "no steps"
    missing = extent["last"] - extent["first"] + 1 - extent["steps"]
    gaps = f", but for {missing:,} that are missing" if missing else ""
    return f"steps {extent['first']:,} to {extent['last']:,}{gaps}"
