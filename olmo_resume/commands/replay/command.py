"""`olmo-resume replay`."""

import argparse
import os

from olmo_resume.commands.common import local_path, positive, show_result
from olmo_resume.config.consent import FLAG

HELP = "run a past step again from the nearest checkpoint; exits 1 if its bits differ"
EXAMPLE = "olmo-resume replay runs/tiny --step 37"
TAKES_OVERRIDES = True  # For data that has moved since.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", type=local_path, help="a save_folder; it is only read")
    add("--step", type=positive, required=True, help="the step to run again")
    add("--nproc", type=positive, help="ranks to use (default: one for each GPU)")
    add(FLAG, action="store_true", help="run the code, and read the variables, that it names")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.replay.rerun import replay

    result = replay(args.run, args.step, args.overrides, args.nproc, args.import_code)
    lines = [f"Ran from {result['checkpoint']} to step {args.step}, on {result['ranks']} rank(s)."]
    if "stage" in result:
        lines.append(f"That step is in stage {result['stage']}.")
    if result["identical"]:
        lines.append("The bits match the run's log.")
    else:
        lines.append(
            f"The bits differ, first at step {result['first_difference']}. Cause: "
            f"{result['cause']} ({result['key']} is {result['found']}, and {result['expected']} "
            "in the log)."
        )
        if left_out := result.get("callbacks_left_out"):
            lines.append(f"If {' or '.join(left_out)} changes training, pass {FLAG} to run it too.")
        if result["drift"]:
            lines.append(f"That is to be expected: {'; '.join(result['drift'])}.")
    if os.environ.get("RANK", "0") == "0":
        show_result(result, lines, json=args.json)
    return 0 if result["identical"] else 1
