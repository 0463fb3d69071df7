"""Runs the real trainer, each start a new job of new processes, on a tiny config."""

import copy
import json
import os
from pathlib import Path

import numpy as np
import yaml

from olmo_resume.launch.local import LocalJob
from olmo_resume.runs import history
from olmo_resume.train import main
from tests.deadlines import until

VOCABULARY, LENGTH, BATCH = 101, 16, 8

# An OLMo-2 block with every source of randomness on. 80 instances make 10 steps an epoch.
SETTINGS = {
    "run_name": "test",
    "model": {
        **{"d_model": 32, "n_heads": 2, "n_layers": 2, "mlp_hidden_size": 70},
        **{"max_sequence_length": LENGTH, "vocab_size": VOCABULARY, "embedding_size": VOCABULARY},
        **{"eos_token_id": 99, "pad_token_id": 100, "weight_tying": False, "include_bias": False},
        **{"rope": True, "layer_norm_type": "rms", "attention_layer_norm": True},
        **{"norm_after": True},
    },
    "optimizer": {"name": "adamw", "learning_rate": 3e-3, "weight_decay": 0.1},
    "scheduler": {"t_warmup": 5},
    "tokenizer": {"identifier": "bytes"},
    "global_train_batch_size": BATCH,
    "device_train_microbatch_size": 2,
    "max_grad_norm": 1.0,
    "precision": "fp32",
    "softmax_auxiliary_loss": True,
    "max_duration": 30,
    "save_interval": 5,
    "hang_timeout": 120,
}


def write_tokens(path, instances, seed=0):
    """Tokens with a pattern to learn: each is mostly a function of the one before."""
    generator = np.random.default_rng(seed)
    tokens = generator.integers(0, VOCABULARY - 1, instances * LENGTH)
    for place in np.flatnonzero(generator.random(len(tokens)) < 0.8):
        tokens[place] = (tokens[place - 1] * 7 + 3) % (VOCABULARY - 1)
    tokens.astype(np.uint16).tofile(path)
    return str(path)


def merged(base, changes):
    result = copy.deepcopy(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else value
    return result


class Lab:
    """A folder with data and `config.yaml`. Keyword arguments are merged into the config."""

    def __init__(self, folder, instances=(48, 32), **changes):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.paths = [
            write_tokens(self.folder / f"part-{number}.npy", count, seed=number)
            for number, count in enumerate(instances)
        ]
        self.config = self.folder / "config.yaml"
        settings = merged(SETTINGS | {"data": {"paths": self.paths}}, changes)
        self.config.write_text(yaml.safe_dump(settings))
        self._starts = 0

    def __truediv__(self, name):
        return self.folder / name

    def start(self, name, *overrides, ranks=2, work=main, **options):
        """Start a job with save_folder `name`. `job.log` is its output."""
        self._starts += 1
        log = self.folder / f"start-{self._starts}.log"
        arguments = [str(self.config), f"--save_folder={self / name}", *map(str, overrides)]
        job = LocalJob(ranks, work, arguments, log=log, **options)
        job.log = log
        return job

    def train(self, name, *overrides, ranks=2, exit_code=0, timeout=300, **options):
        """Run a job to its end, check every rank's exit code, and return its output."""
        job = self.start(name, *overrides, ranks=ranks, **options)
        codes, output = job.wait(timeout), job.log.read_text()
        assert codes == [exit_code] * ranks, f"{codes}\n{output}"
        assert "Traceback" not in output, output
        return output

    def resume(self, name, *overrides, **options):
        return self.train(name, "--try_load_latest_save", *overrides, **options)

    def rows(self, name):
        return list(history.read_rows(self / name))

    def events(self, name, kind):
        return [event for event in history.read_events(self / name) if event["event"] == kind]

    def indices(self, name):
        return dict(history.read_indices(self / name))

    def status(self, name):
        return json.loads((self / name / "status.json").read_text())


def wait_until(condition, job, timeout=200):
    def met():
        running, value = job.running, condition()
        assert value or running, job.log.read_text()
        return value

    until(met, job.log.read_text, timeout)


def exact_rows(folder):
    """The rows, less what depends on the machine's speed."""
    return [
        {key: value for key, value in row.items() if not key.startswith(("throughput/", "System/"))}
        for row in history.read_rows(folder)
    ]


def saved_bytes(location):
    """Every tensor of a checkpoint, or of a run's newest one."""
    import torch

    from olmo_resume.checkpoint.reader import open_checkpoint

    source = open_checkpoint(str(location))
    flat = {name: source.read(name).reshape(-1) for name in source.specs}
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in flat.items()}


def assert_same_run(reference, other):
    """Every row, every step's instances, and the last weights and moments, bit for bit."""
    expected, found = exact_rows(reference), exact_rows(other)
    assert expected
    for expected_row, row in zip(expected, found, strict=True):
        assert json.dumps(row) == json.dumps(expected_row)
    assert list(history.read_indices(other)) == list(history.read_indices(reference))
    expected, found = saved_bytes(reference), saved_bytes(other)
    assert expected.keys() == found.keys()
    assert [name for name in expected if expected[name] != found[name]] == []


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_disks(disks, arguments):
    return main([*arguments, f"--save_folder={disks[int(os.environ['GROUP_RANK'])]}"])
