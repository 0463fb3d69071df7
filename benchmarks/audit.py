"""The share of a run's time that audits take under `auto`, for steps of few rounds and of many.

Each case is one run of the real trainer, long enough for three audits, and the audits' time is set
beside that of the steps between them. So whatever else loads the machine slows both alike.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from benchmarks.recovery import SETTINGS
from olmo_resume.config import load_config
from olmo_resume.launch.local import LocalJob
from olmo_resume.runs import history
from olmo_resume.train import main as train
from olmo_resume.trainer.audit.schedule import Schedule

RANKS, MICROBATCH = 2, 4
STEP, AUDIT = "throughput/step_seconds", "throughput/audit_seconds"


def measure(folder: Path, *, rounds: int, audits: int) -> str:
    run, config = folder / f"rounds{rounds}", folder / "config.yaml"
    settings = SETTINGS | {
        "data": {"paths": [str(folder / "tokens.npy")]},
        "device_train_microbatch_size": MICROBATCH,
        "global_train_batch_size": RANKS * MICROBATCH * rounds,
    }
    config.write_text(yaml.safe_dump(settings))
    gap = Schedule(
        config=load_config(config), rounds_of_step=rounds, rounds_of_audit=1
    ).fewest_steps
    # An audit's time is in the next step's row.
    arguments = [str(config), f"--save_folder={run}", f"--stop_at={audits * gap + 1}"]
    if any(LocalJob(RANKS, train, arguments, log=folder / "log").wait()):
        sys.exit((folder / "log").read_text())
    rows = list(history.read_rows(run, 2))  # The first step warms up.
    steps, spent = [row[STEP] for row in rows], [row[AUDIT] for row in rows if row[AUDIT]]
    in_rounds = statistics.median(spent) / statistics.median(steps) * rounds
    return (
        f"{rounds:15}  {gap:13}  {len(spent):6}  {in_rounds:15.2f}  "
        f"{sum(spent) / (sum(steps) + sum(spent)):13.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, nargs="+", default=[1, 8], help="in a step")
    parser.add_argument("--audits", type=int, default=3, help="in each case")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        np.random.default_rng(0).integers(0, 510, 1 << 20, np.uint16).tofile(folder / "tokens.npy")
        print("rounds in a step  steps between  audits  rounds an audit  share of time")
        for rounds in options.rounds:
            print(measure(folder, rounds=rounds, audits=options.audits), flush=True)


if __name__ == "__main__":
    main()
