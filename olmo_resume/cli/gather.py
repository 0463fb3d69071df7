"""`olmo-resume gather`."""

import argparse
from pathlib import Path

from olmo_resume.cli.output import as_json
from olmo_resume.errors import UserError
from olmo_resume.storage.files import is_url, redact
from olmo_resume.tracking.text import printable

HELP = "join the pieces that nodes saved on their own disks into one checked checkpoint"
EXAMPLE = "olmo-resume gather node0/run node1/run --output whole/step1000"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", metavar="SOURCE", nargs="+", help="a node's stepN folder, or its save_folder"
    )
    parser.add_argument("--output", metavar="DIR", required=True, help="the checkpoint to make")
    parser.add_argument(
        "--step", type=int, help="which step of a save_folder (default: the newest)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.tools.gather import gather

    if is_url(args.output):
        raise UserError(f"--output is {redact(args.output)}. Name a folder on this machine.")
    result = gather(args.sources, Path(args.output).expanduser(), args.step)
    if args.json:
        print(as_json(result))
        return 0
    for problem in result["passed_over"]:
        print(printable(f"Used another copy: {problem}"))
    print(
        printable(
            f"Step {result['step']:,} is whole in {result['output']}: "
            f"{result['shards']:,} shard(s), every byte checked."
        )
    )
    return 0
