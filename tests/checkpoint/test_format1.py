"""Version 1 is a promise: a run saved when it was new must always resume and read as documented."""

import json
import re
import shutil

import pytest

from olmo_resume.checkpoint.manifest import read_manifest
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.launch.local import LocalJob
from olmo_resume.runs import history
from olmo_resume.train import main
from tests.checkpoint.helpers import SHAPES, fill, flip, whole_state
from tests.checkpoint.make_format1 import FIXTURE
from tests.conftest import ROOT

CHECKPOINT = FIXTURE / "run/step3"


@pytest.fixture(scope="module")
def documented():
    """The functions that the format's page gives."""
    functions, page = {}, (ROOT / "docs/checkpoint-format.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        assert "olmo_resume" not in code
        exec(code, functions)
    return functions


def test_the_documented_code_reads_and_checks_it(documented, tmp_path):
    source = open_checkpoint(CHECKPOINT)
    assert len(source.specs) > 20
    for name in source.specs:
        assert documented["read_tensor"](CHECKPOINT, name).equal(source.read(name))
    documented["check"](CHECKPOINT)
    flip(shutil.copytree(CHECKPOINT, tmp_path / "copy") / "shard-00001.safetensors")
    with pytest.raises(AssertionError):
        documented["check"](tmp_path / "copy")


def test_the_documented_code_reads_and_checks_what_is_written_today(documented, world, tmp_path):
    fill(world, tmp_path, [1])
    documented["check"](tmp_path / "step1")
    for name in SHAPES:
        assert documented["read_tensor"](tmp_path / "step1", name).equal(whole_state(1)[name])
    assert read_manifest(str(CHECKPOINT)).encode() == (CHECKPOINT / "manifest.json").read_bytes()


def test_it_resumes(tmp_path):
    folder, log = shutil.copytree(FIXTURE, tmp_path / "copy"), tmp_path / "log"
    job = LocalJob(1, main, ["config.yaml", "--try_load_latest_save"], log=log, folder=folder)
    assert job.wait(300) == [0], log.read_text()
    assert "Resuming from run/step3" in log.read_text()
    expected = map(json.loads, (FIXTURE / "uninterrupted.jsonl").read_text().splitlines())
    for row, uninterrupted in zip(history.read_rows(folder / "run"), expected, strict=True):
        assert row["data/digest"] == uninterrupted["data/digest"]
        for key in ("train/CrossEntropyLoss", "optim/total_grad_norm"):  # CPUs round differently.
            assert row[key] == pytest.approx(uninterrupted[key], rel=1e-4)
