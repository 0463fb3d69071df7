"""Remakes format1/, a run that the real trainer stopped at step 3 on 2 ranks.

The committed copy is the promise that version 1 stays readable. Never remake it to get a test to
pass. Run as `python -m tests.checkpoint.make_format1`.
"""

import shutil
import socket
import sys
import tempfile
from pathlib import Path

import yaml

from olmo_resume.launch.local import LocalJob
from tests.runs import SETTINGS, merged, write_tokens

FIXTURE = Path(__file__).parent / "format1"
CHANGES = {
    "model": {"d_model": 8, "n_layers": 1, "mlp_hidden_size": 14, "residual_dropout": 0.1},
    "data": {"paths": ["tokens.npy"]},
    "save_folder": "run",
    "max_duration": 6,
    "no_pre_train_checkpoint": True,
}


def train(*overrides):
    from olmo_resume.train import main

    socket.gethostname = lambda: "localhost"
    return main(["config.yaml", *overrides])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, log = Path(scratch, "format1"), Path(scratch, "log")
        folder.mkdir()
        write_tokens(folder / "tokens.npy", 40)
        (folder / "config.yaml").write_text(yaml.safe_dump(merged(SETTINGS, CHANGES)))
        for overrides in (["--stop_at=3"], ["--save_folder=straight"]):
            if any(LocalJob(2, train, *overrides, log=log, folder=folder).wait(600)):
                sys.exit(log.read_text())
        (folder / "straight/metrics.jsonl").rename(folder / "uninterrupted.jsonl")
        shutil.rmtree(FIXTURE, ignore_errors=True)
        shutil.copytree(folder, FIXTURE, ignore=shutil.ignore_patterns("straight", "latest", ".*"))
