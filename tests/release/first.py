"""The first release: its code, out of git, and the files that it made, which are in `made/`.

`python -m tests.release.first` makes those files again with that code. They stand for users' run
folders, so never edit them to get a test to pass.
"""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import yaml

from olmo_resume.data.order import EpochOrder
from tests.conftest import ROOT
from tests.release import jobs

COMMIT = "a38aa72"
MADE = Path(__file__).parent / "made"
COMMANDS = "init prepare plan data inspect export gather verify diff replay report".split()  # noqa: SIM905

# Their output does not depend on the machine.
REPORTS = [
    "prepare text.txt --tokenizer bytes --output prepared --split line --encoding utf-8 "
    "--text-field text --eos-id 256 --part-tokens 20 --overwrite --json",
    "plan config.yaml --instances 80 --max_duration=2ep --json",
    "data rolled-back --step 22 --json",
    "inspect sharded/step3 --check --json",
    "inspect rolled-back --check --json",
    "inspect own --check --json",
    "gather node0 node1 --output gathered --step 3 --json",
    "diff sharded unsharded --json",
]
OPTIONAL_SECTIONS = {
    "compile": {},
    "ddp": {},
    "wandb": {},
    "evaluators": [{"label": "held-out"}],
    "data": {"instance_filter": {}, "custom_dataset": {"name": "mine.Data"}},
}
CONFIG = {
    "model": {
        **{"d_model": 8, "n_heads": 2, "n_layers": 1, "mlp_hidden_size": 14},
        **{"max_sequence_length": 16, "vocab_size": 31, "embedding_size": 31},
        **{"eos_token_id": 29, "pad_token_id": 30, "weight_tying": False, "include_bias": False},
        **{"rope": True, "layer_norm_type": "rms", "attention_layer_norm": True},
        **{"norm_after": True, "init_std": 0.2},
    },
    "optimizer": {"name": "adamw", "learning_rate": 0.03, "weight_decay": 0.1},
    "scheduler": {"t_warmup": 5},
    "tokenizer": {"identifier": "bytes"},
    "data": {"paths": ["tokens.npy"]},
    "spikes": {"patience": 2, "rollback_steps": 2, "lr_factor": 0.5},
    "global_train_batch_size": 8,
    "device_train_microbatch_size": 2,
    "max_grad_norm": 1.0,
    "precision": "fp32",
    "softmax_auxiliary_loss": True,
    "max_duration": 60,
    "no_pre_train_checkpoint": True,
    "save_num_checkpoints_to_keep": 1,
}
BAD_BATCHES = (22, 23, 24, 35, 36, 37)  # One rollback before the stop, and one after it.


def unpack(folder, commit=COMMIT):
    """Write the release's package and examples into `folder`. Raises without git's history."""
    archive = ["git", "-C", str(ROOT), "archive", commit, "olmo_resume", "examples"]
    content = subprocess.run(archive, capture_output=True, check=True, timeout=1800).stdout
    with tarfile.open(fileobj=io.BytesIO(content)) as files:
        files.extractall(folder, filter="data")
    return folder


def python(source, folder, *arguments):
    """Run Python in `folder`, on the package that `source` holds. Return what it printed."""
    done = subprocess.run(
        [sys.executable, "-P", *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(source)},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_jobs(source, folder, kind, ranks):
    names = jobs.FRESH if kind == "fresh" else jobs.STOPPED
    return python(source, folder, jobs.__file__, ranks, *(f"{kind}:{name}" for name in names))


def write_inputs(folder):
    generator = np.random.default_rng(0)
    generator.integers(0, 31, (40, 16)).astype(np.uint16).tofile(folder / "tokens.npy")
    tokens = (generator.integers(0, 4, (480, 1)) + np.arange(16)) % 4
    order = EpochOrder(None, len(tokens), 6198)
    for batch in BAD_BATCHES:
        tokens[order.batch(0, (batch - 1) * 8, 8)] = generator.integers(4, 29, (8, 16))
    tokens.astype(np.uint16).tofile(folder / "spiky.npy")
    (folder / "text.txt").write_text("A first line.\nA second, with an é.\n")
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))


def record_interface(source, folder):
    """The flags of each command, the default of each setting, and what the reports print."""

    def command(line):
        return python(source, folder, "-m", "olmo_resume", *line.split())

    dump = "import json, olmo_resume.config as c; print(json.dumps(c.config_to_dict({})))"
    defaults = dump.format(f"c.config_from_dict({OPTIONAL_SECTIONS})")
    return {
        "flags": {name: flags_in(command(f"{name} --help")) for name in COMMANDS},
        "defaults": json.loads(python(source, folder, "-c", defaults)),
        "reports": {line: report_in(command(line), folder) for line in REPORTS},
    }


def flags_in(help_text):
    """The flags that a command's help lists, and their choices."""
    listed = re.findall(r"^  (--[\w-]+)(?: \{(.*?)\})?", help_text, re.MULTILINE)
    return {flag: choices.split(",") if choices else [] for flag, choices in listed}


def report_in(output, folder):
    return json.loads(output.replace(f"{folder}/", ""))


def remake(scratch):
    source, folder = unpack(scratch / "source"), scratch / "made"
    folder.mkdir()
    write_inputs(folder)
    shutil.copy(source / "examples/own_model.py", folder)
    run_jobs(source, folder, "start", ranks=2)
    shutil.rmtree(folder / "unsharded/step3")  # A stop saves both kinds.
    (folder / "unsharded/latest").unlink()
    shutil.rmtree(MADE, ignore_errors=True)
    shutil.copytree(folder, MADE, symlinks=True)

    recorded = record_interface(source, folder)
    output = run_jobs(source, folder, "continue", ranks=2)
    recorded["own_loss"] = float(re.findall(r"step 14: loss (\S+)", output)[0])
    recorded["rows"] = {
        name: [
            {key: row[key] for key in ("step", "data/digest", "train/CrossEntropyLoss")}
            for row in map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
        ]
        for name in jobs.STOPPED
        if name != "own"
    }
    (MADE / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        remake(Path(temporary))
