"""`olmo-resume status`."""

import argparse
from collections.abc import Iterator
from typing import Any

from olmo_resume.commands.common import as_table, show_error, show_result
from olmo_resume.errors import OlmoResumeError
from olmo_resume.storage.files import redact

HELP = "show whether runs are alive, and their step, speed, last save, failures and time left"
EXAMPLE = """olmo-resume status runs/tiny
olmo-resume status runs/*"""

_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help="a run's save_folder, or its remote one")
    add("--json", action="store_true", help="print an object, or for several runs a list of them")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.status.state import run_status

    if len(args.runs) == 1:
        result = run_status(args.runs[0])
        show_result(result, (f"{name:10} {text}" for name, text in _rows(result)), json=args.json)
        return 0
    results, exit_code = [], 0
    for location in args.runs:
        try:
            results.append({"run": redact(location)} | run_status(location))
        except OlmoResumeError as error:  # One that has not begun must not hide the others.
            show_error(str(error))
            exit_code = max(exit_code, error.exit_code)
    show_result(results, _table(results), json=args.json)
    return exit_code


def _table(results: list[dict[str, Any]]) -> list[str]:
    """The lines of a single run as columns, then the reason of each run that failed."""
    columns = "Step", "Tokens", "Loss", "Speed", "Last save"
    rows = [["Run", "State", *columns, "Failures", "Time left"]]
    for result in results:
        lines, left = dict(_rows(result)), result["seconds_left"]
        cells = [lines.get(name, "") for name in columns]
        cells.append(str(len(result["failures"] or ()) or ""))
        rows.append([result["run"], result["state"], *cells, _as_time(left) if left else ""])
    failed = [each for each in results if each["state"] == "failed" and each["reason"]]
    reasons = [f"{each['run']} failed: {each['reason']}" for each in failed]
    return [*as_table(rows, left=(0, 1)), *reasons] if results else []


def _rows(result: dict[str, Any]) -> Iterator[tuple[str, str]]:
    state, reason = result["state"], result["reason"]
    if state == "dead":
        reason = "its job ended without a word, as after a kill"
    if result["alive"] and state not in ("running", "starting"):
        state = f"a job holds the folder, but its last word was {state}"
    yield "State", f"{state}: {reason}" if reason else state
    if (quiet := result["seconds_since_heard"]) is not None:
        yield "Last heard", f"{_as_time(quiet)} ago"
    step, last = f"{result['step']:,}", result["last_step"]
    step += f" of {last:,} ({result['step'] / last:.1%})" if last else ""
    yield "Step", step + (f", in stage {result['stage']}" if result["stage"] else "")
    if result["tokens"] is not None:
        yield "Tokens", f"{result['tokens']:,}"
    if result["loss"] is not None:
        yield "Loss", f"{result['loss']:.4f}"
    if result["tokens_per_second"] is not None:
        yield "Speed", f"{result['tokens_per_second']:,.0f} tokens/s"
    if result["seconds_since_save"] is None:
        yield "Last save", "none in this folder"
    else:
        yield (
            "Last save",
            f"step {result['saved_step']:,}, {_as_time(result['seconds_since_save'])} ago",
        )
    if result["seconds_left"]:
        yield "Time left", f"{_as_time(result['seconds_left'])} of training, at that speed"
    if result["training_share"] is not None:
        yield "Training", f"{result['training_share']:.1%} of the time since the run began"
    if result["audited_step"] is not None:
        yield "Last audit", f"passed after step {result['audited_step']:,}"
    yield from _failures(result["failures"] or [])
    yield from (("Left out", name) for name in result["left_out"] or ())
    yield from (("Slow", detail) for detail in result["slow"] or ())


def _failures(failures: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    from olmo_resume.runs.failures import Failure

    if not failures:
        return
    seconds, steps = (sum(each[key] for each in failures) for key in ("seconds", "steps"))
    text = f"{len(failures):,}, which cost {_as_time(seconds)} and {steps:,} step(s)"
    if len(failures) > _FAILURES_SHOWN:
        text += f". The last {_FAILURES_SHOWN} follow, and --json has them all"
    yield "Failures", text
    yield from (("", str(Failure(**each))) for each in failures[-_FAILURES_SHOWN:])


def _as_time(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"
