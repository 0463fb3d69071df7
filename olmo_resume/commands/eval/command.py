"""`olmo-resume eval`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from olmo_resume.commands.common import as_json, as_table, local_path, show, show_error
from olmo_resume.config import load_config
from olmo_resume.config.consent import FLAG, require_consent_to_load
from olmo_resume.config.reading.overrides import names_a_setting
from olmo_resume.errors import OlmoResumeError
from olmo_resume.storage.files import redact

if TYPE_CHECKING:
    from olmo_resume.commands.eval.scoring import Scored

HELP = "run the evaluators on checkpoints, or on all of a run's, and change nothing"
EXAMPLE = """olmo-resume eval runs/tiny --all
olmo-resume eval runs/low runs/high runs/soup --config run.yaml"""
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoints",
        metavar="CHECKPOINT_OR_RUN",
        nargs="+",
        help="a checkpoint of any format that load_path takes, or a run folder for its newest",
    )
    add("--all", action="store_true", help="score each checkpoint of a run, oldest first")
    add("--config", metavar="YAML", type=local_path, help="take the evaluators from this config")
    add(FLAG, action="store_true", help="run the code, and read the variables, that it names")
    add("--ema", action="store_const", const="", help="take the moving average of the weights")
    add("--ema-label", dest="ema", metavar="LABEL", help="take this one of several averages")
    add(
        "--json",
        action="store_true",
        help="print one object, from metric name to score; with --all or several runs, a line "
        "for each `step` and `run`",
    )


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.eval.scoring import Request, checkpoints_of, evaluate_runs

    given = None
    if args.config:
        if not args.import_code:
            require_consent_to_load(args.config, (), trains=False)
        given = load_config(args.config, unneeded=("save_folder", "load_path"))
    runs, overrides = _runs_and_overrides(args.checkpoints)
    request = Request(
        overrides=[*overrides, *args.overrides],
        given=given,
        ema=args.ema,
        import_code=args.import_code,
    )
    locations = {each: checkpoints_of(each) if args.all else [each] for each in runs}
    several = len(runs) > 1
    prints = os.environ.get("RANK", "0") == "0"
    results, exit_code = [], 0
    for result in evaluate_runs(locations, request):
        if isinstance(result, OlmoResumeError):
            show_error(str(result))
            exit_code = max(exit_code, result.exit_code)
        elif prints and args.json:
            print(_as_json(result, with_run=several, with_step=several or args.all), flush=True)
        elif prints and several:
            results.append(result)
        elif prints:
            show(*_as_lines(result))
    if results:
        show(*_as_table(results))
    return exit_code


def _runs_and_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """An override needs no dashes, and a run may be named `seed=1`.

    argparse also leaves here an override that has dashes, if it holds a space.
    """
    overrides = [
        word
        for word in words[1:]
        if word.startswith("--") or (names_a_setting(word) and not os.path.exists(word))
    ]
    return [word for word in words if word not in overrides], overrides


def _as_json(result: Scored, *, with_run: bool, with_step: bool) -> str:
    if not with_step:
        return as_json(result.scores)
    run = {"run": redact(result.run)} if with_run else {}
    return as_json({**run, "step": result.step, **result.scores}, indent=None)


def _as_lines(result: Scored) -> list[str]:
    width = max(map(len, result.scores), default=0)
    heading = result.location + ("" if result.step is None else f", step {result.step:,}")
    return [heading, *(f"  {name:{width}}  {score:.6g}" for name, score in result.scores.items())]


def _as_table(results: Sequence[Scored]) -> list[str]:
    names = list(dict.fromkeys(name for result in results for name in result.scores))
    rows = [["Run", "Step", *(name.removeprefix("eval/") for name in names)]]
    for result in results:
        step, scores = "" if result.step is None else f"{result.step:,}", result.scores
        cells = [f"{scores[name]:#.6g}" if name in scores else "" for name in names]
        rows.append([redact(result.run), step, *cells])
    return as_table(rows)
