"""`olmo-resume data`."""

import argparse
import logging
import re
from contextlib import closing
from typing import Any

from olmo_resume.commands.common import as_json, local_path
from olmo_resume.config.consent import FLAG
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs.text import printable

log = logging.getLogger(__name__)

HELP = "show the instances that a run's steps trained on"
EXAMPLE = "olmo-resume data runs/tiny --step 10:12 --text"
TAKES_OVERRIDES = True


def _step_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,18})(?:[:-](\d{1,18}))?", text.strip())
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a step or a range: write 10 or 10:12")
    return int(match[1]), int(match[2] or match[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=local_path, metavar="RUN", help="the run's save_folder")
    add("--step", required=True, type=_step_range, metavar="N[:M]", help="steps N to M, inclusive")
    add("--text", action="store_true", help="decode each instance, and mark documents and targets")
    add(FLAG, action="store_true", help="read the environment variables that its paths name")
    add(
        "--json",
        action="store_true",
        help="print one JSON object a step, with each instance's file",
    )


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.data.steps import RunData

    with closing(RunData(args.run, args.overrides, import_code=args.import_code)) as data:
        locates = args.text or args.json
        for step, indices in data.steps(*args.step):
            record: dict[str, Any] = {"step": step, "indices": indices}
            if (stage := data.stage(step)) is not None:
                record["stage"] = stage
            try:
                if locates:
                    record["instances"] = data.instances(step, indices, text=args.text)
            except OlmoResumeError as error:
                if args.text:
                    raise
                log.warning("The instances' files are not shown. %s", error)
                locates = False
            print(as_json(record, indent=None) if args.json else _in_words(record))
    return 0


def _in_words(record: dict[str, Any]) -> str:
    from olmo_resume.commands.data.text import lines_of

    stage = f" (stage {record['stage']})" if "stage" in record else ""
    lines = [f"step {record['step']}{stage}: {' '.join(map(str, record['indices']))}"]
    for number, each in zip(record["indices"], record.get("instances", ()), strict=False):
        file = each["path_now"] + (f" ({each['source']})" if "source" in each else "")
        lines += [f"  instance {number}: {file}, from token {each['start']:,}", *lines_of(each)]
    return printable("\n".join(lines))
