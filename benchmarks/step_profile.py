"""Profiles three steps of a config on one rank, on random tokens, and saves no checkpoint."""

import argparse
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.peers.contender import Contender
from olmo_resume.config import load_config

_STEPS = 10  # The trainer has warmed up, profiled and written its files by then.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("output", type=Path, help="a folder for the trace and the table")
    options, overrides = parser.parse_known_args()
    config = load_config(options.config, overrides)
    with tempfile.TemporaryDirectory(prefix="profile-") as scratch:
        data, folder = Path(scratch, "tokens.npy"), Path(scratch, "job")
        count = 2 * _STEPS * config.global_train_batch_size * config.model.max_sequence_length
        tokens = np.random.default_rng(0).integers(0, config.model.vocab_size, count)
        tokens.astype(config.data.memmap_dtype).tofile(data)
        arguments = [str(options.config.absolute()), *overrides, f"--data.paths=[{data}]"]
        arguments += ["--torch_profiling", "--no_pre_train_checkpoint"]
        with closing(Contender("ours", arguments, folder, 1, {})) as trainer:
            trainer.report()
            trainer.grant(_STEPS)
            trainer.report()
        shutil.copytree(folder / "run/profiler", options.output, dirs_exist_ok=True)
        print((folder / "log.txt").read_text())
    print(*(table.read_text() for table in options.output.glob("*.txt")))


if __name__ == "__main__":
    main()
