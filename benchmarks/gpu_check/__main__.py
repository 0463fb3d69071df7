"""Started by `scripts/gpu_check.sh`, which describes the variables that it reads."""

import math
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check.machine import CannotRun, inspect_machine
from benchmarks.gpu_check.parts import NAMES, SETUP_SECONDS, Group, Machine, schedule
from benchmarks.gpu_check.report import write_report
from benchmarks.gpu_check.running import Outcome, run


def read_variables() -> tuple[bool, float, list[str]]:
    """Whether to use a GPU, the factor on the time limits, and the parts to run."""
    device, names = os.environ.get("DEVICE") or "cuda", os.environ.get("PARTS", "").split()
    if device not in ("cuda", "cpu"):
        raise CannotRun(f"DEVICE is {device!r}. Set it to cpu, or leave it out for a GPU.")
    if unknown := [name for name in names if name not in NAMES]:
        raise CannotRun(f"PARTS names {unknown[0]!r}. Choose from: {' '.join(NAMES)}.")
    try:
        scale = float(os.environ.get("TIME_SCALE") or 1)
    except ValueError:
        scale = math.nan
    if not scale > 0:
        raise CannotRun("TIME_SCALE must be a number above 0, such as 2.")
    return device == "cuda", scale, names or list(NAMES)


def run_groups(
    groups: list[Group], began: float, scale: float, machine: Machine, results: Path, out: Path
) -> bool:
    """Each group's deadline is fixed from `began`, so it gains whatever the earlier ones save."""
    deadline, outcomes = began + scale * SETUP_SECONDS, list[Outcome]()

    def report() -> str:
        ended = {outcome.name for outcome in outcomes}
        waiting = [part.name for group in groups for part in group.parts if part.name not in ended]
        return write_report(out, results, machine, outcomes, waiting)

    try:
        for group in groups:
            report()  # In case this process is killed.
            deadline += scale * group.seconds
            for outcome in run(group.parts, deadline, results):
                outcomes.append(outcome)
                print(f"{outcome.name} {outcome.result} after {outcome.seconds:.0f} s")
    finally:
        print(f"\n{report()}\nIt took {time.monotonic() - began:.0f} s. The files are in {out}.")
    return all(outcome.passed for outcome in outcomes)


def main(out: Path, scratch: Path, seconds_so_far: float) -> int:
    began = time.monotonic() - seconds_so_far
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        gpu, scale, names = read_variables()
        machine = inspect_machine(gpu)
        out.mkdir(parents=True, exist_ok=True)
    except (CannotRun, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    print(machine.description)

    from olmo_resume.commands.init.starter import write_sample_data

    results, temporary = scratch / "results", scratch / "tmp"
    results.mkdir()
    temporary.mkdir()
    os.environ["TMPDIR"] = str(temporary)  # A part that is killed cannot clear up.
    if "verify" in names:
        write_sample_data(scratch)
    groups = [
        replace(group, parts=[part for part in group.parts if part.name.split("-")[0] in names])
        for group in schedule(machine, results, scratch)
    ]
    return 0 if run_groups(groups, began, scale, machine, results, out) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3])))
