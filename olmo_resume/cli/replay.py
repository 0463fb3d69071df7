"""`olmo-resume replay`."""

import argparse
import os
from pathlib import Path

from olmo_resume.cli.output import as_json
from olmo_resume.tracking.text import printable

HELP = "run a past step again from the nearest checkpoint; exits 1 if its bits differ"
EXAMPLE = "olmo-resume replay runs/tiny --step 37"
TAKES_OVERRIDES = True  # For data that has moved since.


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a save_folder; it is only read")
    parser.add_argument("--step", type=_positive, required=True, help="the step to run again")
    parser.add_argument("--nproc", type=_positive, help="ranks to use (default: one for each GPU)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.tools.replay import replay

    result = replay(args.run.expanduser(), args.step, args.overrides, args.nproc)
    lines = [f"Ran from {result['checkpoint']} to step {args.step}, on {result['ranks']} rank(s)."]
    if result["identical"]:
        lines.append("The bits match the run's log.")
    else:
        lines.append(
            f"The bits differ, first at step {result['first_difference']}. Cause: "
            f"{result['cause']} ({result['key']} is {result['found']}, and {result['expected']} "
            "in the log)."
        )
        if result["drift"]:
            lines.append(f"That is to be expected: {'; '.join(result['drift'])}.")
    if os.environ.get("RANK", "0") == "0":
        print(as_json(result) if args.json else printable("\n".join(lines)))
    return 0 if result["identical"] else 1
