"""`olmo-resume eval`."""

import argparse
import os

from olmo_resume.commands.common import as_json, local_path, show
from olmo_resume.config.consent import FLAG, require_consent_to_load

HELP = "run the evaluators on a checkpoint, or on all of a run's, and change nothing"
EXAMPLE = """olmo-resume eval runs/tiny --all
olmo-resume eval runs/soup --config run.yaml --json"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        metavar="CHECKPOINT_OR_RUN",
        help="a checkpoint of any format that load_path takes, or a run folder for its newest",
    )
    add("--all", action="store_true", help="score each checkpoint of the run, oldest first")
    add("--config", metavar="YAML", type=local_path, help="take the evaluators from this config")
    add(FLAG, action="store_true", help="run the code, and read the variables, that it names")
    add("--ema", action="store_const", const="", help="take the moving average of the weights")
    add("--ema-label", dest="ema", metavar="LABEL", help="take this one of several averages")
    add(
        "--json",
        action="store_true",
        help="print one object, from metric name to score; with --all, a line for each `step`",
    )


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.eval.scoring import checkpoints_of, evaluate_checkpoints

    if args.config and not args.import_code:
        require_consent_to_load(args.config, (), trains=False)
    locations = checkpoints_of(args.checkpoint) if args.all else [args.checkpoint]
    options = args.overrides, args.config, args.ema, args.import_code
    for source, scores in evaluate_checkpoints(locations, *options):
        if os.environ.get("RANK", "0") != "0":
            continue
        step = source.description.progress and source.description.progress.step
        if args.json:
            print(as_json({"step": step} | scores, indent=None) if args.all else as_json(scores))
        else:
            width = max(map(len, scores), default=0)
            show(source.location + ("" if step is None else f", step {step:,}"))
            show(*(f"  {name:{width}}  {score:.6g}" for name, score in scores.items()))
    return 0
