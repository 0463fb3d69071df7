"""`olmo-resume export`."""

import argparse

from olmo_resume.commands.common import show
from olmo_resume.storage.files import redact

HELP = "write a checkpoint as one safetensors file, for classic OLMo, or for Hugging Face"
EXAMPLE = "olmo-resume export runs/tiny/latest exports/tiny --format hf"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a checkpoint or run folder, ours or OLMo's, or a Hugging Face model",
    )
    add("out", metavar="OUT", help="a new or empty folder")
    add(
        "--format",
        choices=("safetensors", "olmo", "hf"),
        default="safetensors",
        help="safetensors (default): the weights under OLMo's names; olmo: all that classic OLMo "
        "needs to resume; hf: a model and tokenizer for transformers",
    )
    add("--tokenizer", help="for hf: a tokenizer.json, a hub name or `bytes` (default: the run's)")
    add(
        "--force",
        action="store_true",
        help="for hf: go on with a --tokenizer that the model was not trained with, without the "
        "published model that the run began from, or without tensors that transformers has no "
        "place for",
    )
    add("--ema", action="store_const", const="", help="take the moving average of the weights")
    add("--ema-label", dest="ema", metavar="LABEL", help="take this one of several averages")
    add(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="for safetensors and hf: the weights' type (default: as saved)",
    )


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.export.writing import export

    source = export(
        args.checkpoint,
        args.out,
        args.format,
        tokenizer=args.tokenizer,
        dtype=args.dtype,
        ema=args.ema,
        force=args.force,
    )
    progress = source.description.progress
    what = f"step {progress.step:,}" if progress else "the weights"
    show(f"Wrote {what} of {redact(source.location)} to {args.out} as {args.format}.")
    return 0
