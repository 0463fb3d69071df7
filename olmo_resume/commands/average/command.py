"""`olmo-resume average`."""

import argparse

from olmo_resume.commands.common import show

HELP = "average the weights of checkpoints, for load_path, eval and export"
EXAMPLE = "olmo-resume average runs/anneal-1 runs/anneal-2 runs/anneal-3 --output runs/soup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        metavar="CHECKPOINT",
        nargs="+",
        help="a checkpoint of any format that load_path takes, or a run folder for its newest",
    )
    parser.add_argument("--output", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "--force",
        action="store_true",
        help="average checkpoints whose tokenizers, or settings such as RoPE's, differ",
    )


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.average.mean import average

    sources = average(args.checkpoints, args.output, force=args.force)
    show(f"Wrote {args.output}, the average of:", *(f"  {each.location}" for each in sources))
    return 0
