"""`olmo-resume status`."""

import argparse
from collections.abc import Iterator
from typing import Any

from olmo_resume.commands.common import show_result

HELP = "show whether a run is alive, and its step, speed, last save and time left"
EXAMPLE = "olmo-resume status runs/tiny"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's save_folder, or its remote one")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.status.state import run_status

    result = run_status(args.run)
    show_result(result, (f"{name:10} {text}" for name, text in _rows(result)), json=args.json)
    return 0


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


def _as_time(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.0f} s"
