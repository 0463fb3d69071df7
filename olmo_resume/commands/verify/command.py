"""`olmo-resume verify`."""

import argparse
import os
import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olmo_resume.commands.common import as_json, local_path, show_result
from olmo_resume.config.consent import FLAG, require_consent_to_load
from olmo_resume.errors import UserError
from olmo_resume.storage.files import write_atomically

HELP = "prove that a config resumes exactly on this hardware; exits 1 if it does not"
EXAMPLE = "olmo-resume verify tiny.yaml --nproc 2 --output verify.json"
TAKES_OVERRIDES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="the config to train; its save_folder is never touched")
    add("--steps", type=int, default=12, metavar="N", help="steps in each run (default: 12)")
    add("--nproc", type=int, metavar="N", help="ranks on a node (default: one a GPU, or 2 on CPUs)")
    add("--json", action="store_true", help="print the report as JSON, not as a table")
    add(
        "--output",
        type=local_path,
        metavar="FILE",
        help="where the JSON report goes (default, unless --json: olmo-verify-TIME.json)",
    )
    add(
        "--scratch",
        type=local_path,
        metavar="DIR",
        help="where to work, with room for eight checkpoints (default: the temporary folder; "
        "across nodes, the working directory)",
    )
    add(FLAG, action="store_true", help="trust a CONFIG that lies in a run's folder")
    add("--keep", action="store_true", help="keep the runs and their logs")


def run(args: argparse.Namespace) -> int:
    from olmo_resume.commands.verify.runs import verify

    output = args.output
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise UserError(f"Cannot write {output}. Give --output a file in a folder that exists.")
    if not args.import_code:
        require_consent_to_load(local_path(args.config), args.overrides, trains=True)
    # However we are told to end, the ranks and the scratch folder must go too.
    numbers = (signal.SIGTERM, signal.SIGUSR1)
    handlers = [signal.signal(number, signal.default_int_handler) for number in numbers]
    try:
        report = verify(
            args.config,
            args.overrides,
            steps=args.steps,
            nproc=args.nproc,
            scratch=args.scratch,
            keep=args.keep,
        )
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
    if not report:
        return 0  # The first node reports.
    show_result(report, describe(report), json=args.json)
    if not output and not args.json and os.access(".", os.W_OK):
        output = Path(time.strftime("olmo-verify-%Y%m%dT%H%M%S.json"))
        print(f"The report is also in {output}.")
    if output:
        write_atomically(output, as_json(report) + "\n")
    return 0 if report["passed"] else 1


def describe(report: dict[str, Any]) -> Iterator[str]:
    trials, steps = report["trials"], report["steps"]
    yield (
        f"Steps {steps['first']} to {steps['last']} on {report['ranks']} rank(s), "
        f"{report['precision']}, determinism: {report['determinism']}"
    )
    yield from _hardware(report)
    yield ""
    table = [["", f"straight, step {steps['last']}", *(trial["name"] for trial in trials)]]
    for name, value in report["straight"].items():
        shown = f"{value:.9g}" if isinstance(value, float) else str(value or "")[:16]
        table.append([name, shown, *(trial["quantities"].get(name, "-") for trial in trials)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    yield ""
    for trial in trials:
        yield f"{trial['name']}: {trial['plan']}."
        if found := trial["difference"]:
            yield f"  First difference at step {found['step']}. Cause: {found['cause']}."
            yield f"  {found['detail']}"
    yield ""
    if not report["passed"]:
        yield "FAILED. With --keep, the runs stay for `olmo-resume diff` and `replay`."
    elif loose := [trial["name"] for trial in trials if trial["promise"] != "exact"]:
        yield f"PASSED. This determinism promises only rounding for: {', '.join(loose)}."
    else:
        yield "PASSED: every step of every run equals the straight run's, bit for bit."


def _hardware(report: dict[str, Any]) -> Iterator[str]:
    hosts = defaultdict(list)
    for node in report["nodes"]:
        facts = (f"{name} {value}" for name, value in node.items() if value and name != "host")
        hosts[", ".join(facts)].append(str(node.get("host")))
    yield from (f"{', '.join(names)}: {facts}" for facts, names in hosts.items())
