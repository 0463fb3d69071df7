"""`olmo-resume import`."""

import argparse

from olmo_resume.commands.common import local_path, show

HELP = "write the config that continues an OLMo-core run or a Hugging Face model"
EXAMPLE = """olmo-resume import HuggingFaceTB/SmolLM2-135M-Instruct --output run.yaml"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint", metavar="CHECKPOINT", help="a folder, a URL or a name on the Hugging Face Hub"
    )
    add("--output", metavar="FILE", type=local_path, required=True, help="a new YAML file")
    add("--weights-only", action="store_true", help="start a new run from OLMo-core's weights")
    add(
        "--ignore",
        metavar="SETTING",
        action="append",
        default=[],
        help="go on without this setting of OLMo-core's, which cannot be followed",
    )
    add(
        "--moved",
        metavar=("OLD", "NEW"),
        nargs=2,
        action="append",
        default=[],
        help="what lay under the folder or URL OLD in OLMo-core's run lies under NEW",
    )
    add("--skip-missing", action="store_true", help="go on without its files that cannot be had")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.import_.config import write_config
    from olmo_resume.config.printed import shell_path

    written = write_config(
        args.checkpoint,
        args.output,
        args.overrides,
        weights_only=args.weights_only,
        ignored=args.ignore,
        moves=dict(args.moved),
        skip_missing=args.skip_missing,
    )
    ranks = max(written.fewest_ranks, 2)
    train = f"torchrun --nproc-per-node={ranks} -m olmo_resume.train {shell_path(args.output)}"
    show(*written.notes, f"Wrote {args.output}. To train:", f"  {train}")
    return 0
