"""Runs that release 0.2 stopped go on: with a mixture, edits, stages, Muon, an EMA and a fork."""

import json
import shutil

import pytest

from tests.release import second
from tests.runs import exact_rows

RECORDED = json.loads((second.MADE / "recorded.json").read_text())


@pytest.mark.parametrize("name", second.CONFIGS)
def test_its_run_folders_continue_on_any_machine(tmp_path, name):
    folder = shutil.copytree(second.MADE, tmp_path / "made", symlinks=True)
    output = second.finish(folder, 3, name)
    assert f"at step {second.STOP} of" in output

    assert exact_rows(folder / name)[: second.STOP] == exact_rows(second.MADE / name)
    found = second.outcome(folder / name)
    for key, value in RECORDED[name].items():
        # A CPU's bits depend on the processor, and Muon works in bf16.
        expected = pytest.approx(value, rel=0.02) if isinstance(value, float) else value
        assert found[key] == expected, key
