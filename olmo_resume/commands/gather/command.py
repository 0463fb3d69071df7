"""`olmo-resume gather`."""

import argparse

from olmo_resume.commands.common import local_path, show_result
from olmo_resume.errors import UserError
from olmo_resume.storage.files import is_url, redact

HELP = "join the pieces that nodes saved on their own disks into one checked checkpoint"
EXAMPLE = "olmo-resume gather node0/run node1/run --output whole/step1000"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", metavar="SOURCE", nargs="+", help="a node's stepN folder, or its save_folder")
    add("--output", metavar="DIR", required=True, help="the checkpoint to make")
    add("--step", type=int, help="which step of a save_folder (default: the newest)")
    add("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.gather.joining import gather

    if is_url(args.output):
        raise UserError(f"--output is {redact(args.output)}. Name a folder on this machine.")
    result = gather(args.sources, local_path(args.output), args.step)
    lines = [f"Used another copy: {problem}" for problem in result["passed_over"]]
    lines.append(
        f"Step {result['step']:,} is whole in {result['output']}: "
        f"{result['shards']:,} shard(s), every byte checked."
    )
    show_result(result, lines, json=args.json)
    return 0
