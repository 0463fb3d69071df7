"""`olmo-resume import`."""

import argparse
import shlex

from olmo_resume.cli.common import local_path, show

HELP = "write the config that starts from a Hugging Face model"
EXAMPLE = """olmo-resume import HuggingFaceTB/SmolLM2-135M-Instruct --output run.yaml"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a Hugging Face model's folder, URL or hub name")
    add("--output", metavar="FILE", type=local_path, required=True, help="a new YAML file")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.tools.importing import write_config

    notes = write_config(args.checkpoint, args.output, args.overrides)
    train = f"torchrun --nproc-per-node=2 -m olmo_resume.train {shlex.quote(str(args.output))}"
    show(*notes, f"Wrote {args.output}. To train:", f"  {train}")
    return 0
