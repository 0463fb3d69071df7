"""Imports OLMo-core's checkpoints, trains on from them, and compares with its own numbers."""

import json
import os
import shutil

import pytest
from safetensors.torch import load_file

from olmo_resume import train
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.import_.config import write_config
from olmo_resume.compat.layers import tensor_parts
from olmo_resume.compat.olmo_core.model import FUSED_NAMES, NAMES
from olmo_resume.config import load_config
from olmo_resume.launch.local import LocalJob, free_port
from olmo_resume.runs import history


def imported(checkpoint, output, *overrides, **options):
    """The config's file. Its run is saved beside it, under the same name."""
    folder = f"--save_folder={output.with_suffix('')}"
    write_config(str(checkpoint), output, [folder, *overrides], **options)
    return output


def _train_each(jobs, ports):
    codes = []
    for job, port in zip(jobs, ports, strict=True):
        os.environ["MASTER_PORT"] = str(port)
        codes.append(train.main(job))
    return max(codes)


def train_each(configs, *overrides, ranks=1, exit_code=0):
    """In one set of processes, since each takes seconds to import OLMo-core."""
    jobs, log = [[str(config), *overrides] for config in configs], configs[0].with_suffix(".log")
    codes = LocalJob(ranks, _train_each, jobs, [free_port() for _ in jobs], log=log).wait(300)
    output = log.read_text()
    assert codes == [exit_code] * ranks and "Traceback" not in output, output
    return output


def assert_follows(reference, config, first_step, slack=1):
    """The tolerances lie well below what a window, a count or a decay that is wrong would give."""
    loss, norm, weight = (slack * each for each in (3e-6, 1e-3, 5e-5))
    folder = config.with_suffix("")
    expected = list(map(json.loads, (reference / "metrics.jsonl").read_text().splitlines()))
    rows, indices = list(history.read_rows(folder)), dict(history.read_indices(folder))
    for theirs, ours in zip(expected[first_step:], rows, strict=True):
        assert indices[ours["step"]] == theirs["indices"]
        place = ours["step"], ours["data/epoch"] + 1, ours["throughput/total_tokens"]
        assert place == (theirs["step"], theirs["epoch"], theirs["tokens_seen"])
        assert ours["optim/learning_rate_group0"] == pytest.approx(theirs["lr"], rel=1e-12, abs=0)
        assert ours["train/CrossEntropyLoss"] == pytest.approx(theirs["ce_loss"], rel=loss)
        assert ours.get("train/ZLoss", 0) == pytest.approx(theirs["z_loss"], rel=loss)
        assert ours["optim/total_grad_norm"] == pytest.approx(theirs["total_grad_norm"], rel=norm)
        assert ours["optim/skipped"] == theirs.get("skipped", 0)
    final, saved = load_file(reference / "final_model.safetensors"), open_checkpoint(str(folder))
    names = FUSED_NAMES if "blocks.0.attention.w_qkv.weight" in final else NAMES
    for ours, parts in tensor_parts(load_config(config).model, names).items():
        pieces = saved.read(f"model/{ours}").split([shape[0] for shape in parts.values()])
        for name, piece in zip(parts, pieces, strict=True):
            assert (piece - final[name]).abs().max() < weight, name


def edited(checkpoint, folder, changes):
    """A copy with these dotted keys set in its config.json. None removes one."""
    shutil.copytree(checkpoint, folder)
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        *path, last = key.split(".")
        section = config
        for name in path:
            section = section[name]
        section[last] = value
        if value is None:
            del section[last]
    (folder / "config.json").write_text(json.dumps(config))
    return folder
