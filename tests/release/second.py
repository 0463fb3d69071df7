"""Run folders with the parts that release 0.2 added to format 1. They are in `made-0.2/`.

`python -m tests.release.second` made them, at that release. They stand for users' run folders, so
never edit them or make them again to get a test to pass.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import yaml

from olmo_resume.checkpoint.reader import open_checkpoint
from tests.conftest import ROOT
from tests.release import first, jobs
from tests.runs import exact_rows, merged

MADE = Path(__file__).parent / "made-0.2"
STOP = 6
CONFIGS = {
    "recipe": {
        "data": {
            "paths": None,
            "sources": {
                "web": {"paths": ["0.npy", "1.npy"], "weight": 2},
                "math": {"paths": ["2.npy"]},
            },
        },
        "optimizer": {"name": "muon"},
        "scheduler": {"name": "wsd", "t_decay": 4},
        "stages": [
            {"at": 2, "set": {"global_train_batch_size": 6}},
            {"at": 8, "set": {"data.sources.math.weight": 4}},
        ],
        "callbacks": [{"name": "olmo_resume.EMA", "args": {"decay": 0.8}}],
    },
    "forked": {
        "data": {"paths": ["0.npy", "1.npy"]},
        "model": {"custom": {"name": "fork.build_model"}, "sliding_windows": [5]},
        "optimizer": {"custom": {"name": "torch.optim.Adafactor"}},
        "callbacks": [{"name": "fork.Norms"}],
    },
}
# At step 3 the mixture drops a file, which comes back after the stop. The plain run gains one.
EDITS = {"recipe": "--data.sources.web.paths=[0.npy]", "forked": "--data.paths=[0.npy,1.npy,2.npy]"}


def train(folder, ranks, name, *flags):
    arguments = [jobs.TRAIN[0], f"{name}.yaml", f"--save_folder={name}", jobs.TRAIN[2], *flags]
    script = f"import runpy; runpy.run_path({jobs.__file__!r})['run_ranks']({arguments}, {ranks})"
    return first.python(f"{ROOT}:{folder}", folder, "-c", f"import torch._dynamo; {script}")


def finish(folder, ranks, name):
    flag = "--data.on_change=continue" if name == "recipe" else EDITS[name]
    return train(folder, ranks, name, flag)


def outcome(run):
    """The rows after the stop, less the digests that depend on the processor, and the EMA's lag."""
    rows = exact_rows(run)[STOP:]
    found = {
        f"{row['step']} {key}": json.dumps(value) if isinstance(value, dict) else value
        for row in rows
        for key, value in row.items()
        if not key.startswith("state/")
    }
    source, weight = open_checkpoint(str(run)), "transformer.wte.weight"
    if (average := f"callback olmo_resume.EMA/average/{weight}") in source.specs:
        found["EMA's lag"] = (source.read(average) - source.read(f"model/{weight}")).norm().item()
    return found


def make(folder):
    folder.mkdir()
    shutil.copy(MADE / "fork.py", folder)
    generator = np.random.default_rng(0)
    for number in range(3):
        generator.integers(0, 31, (20, 16)).astype(np.uint16).tofile(folder / f"{number}.npy")
    for name, settings in CONFIGS.items():
        config = merged(first.CONFIG, settings | {"max_duration": 12})
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
        train(folder, 2, name, "--stop_at=3")
        train(folder, 2, name, f"--stop_at={STOP}", "--data.on_change=continue", EDITS[name])
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(folder, MADE, symlinks=True, ignore=ignored, dirs_exist_ok=True)

    for name in CONFIGS:
        finish(folder, 2, name)
    outcomes = {name: outcome(folder / name) for name in CONFIGS}
    (MADE / "recorded.json").write_text(json.dumps(outcomes, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        make(Path(temporary) / "made")
