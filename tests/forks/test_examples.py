"""The YAML in docs/forking.md, as it is written."""

import re

import pytest
import yaml

from tests.conftest import ROOT
from tests.forks.jobs import run_all
from tests.runs import Lab, assert_same_run

PAGE = (ROOT / "docs/forking.md").read_text()
BLOCKS = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize(
    "block",
    [pytest.param(b, marks=[pytest.mark.slow] * ("from_transformers" in b)) for b in BLOCKS],
    ids=lambda block: re.search(r"name: ([\w.]+)", block)[1],
)
def test_each_example_trains_and_resumes_exactly(tmp_path, block):
    lab = Lab(tmp_path, max_duration=3, **yaml.safe_load(block))
    stopped = "--save_folder=stopped"
    run_all(lab, [["--save_folder=straight"], [stopped, "--stop_at=2"], [stopped]])
    assert [event["step"] for event in lab.events("stopped", "resume")] == [2]
    assert_same_run(lab / "straight", lab / "stopped")
