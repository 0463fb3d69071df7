"""The first release took an llm.c or LitGPT header for tokens. Its runs go on that way."""

import json
import subprocess

import pytest
import torch
import yaml

from olmo_resume.commands.main import main
from tests.conftest import unavailable
from tests.data.helpers import tokens, with_a_header
from tests.release import first, jobs
from tests.release.checks import assert_includes
from tests.runs import Lab, exact_rows, merged, saved_bytes

STOPPED_AND_WHOLE = f"""
import runpy, shutil
jobs = runpy.run_path({jobs.__file__!r})
import torch._dynamo
jobs["run_job"]("start:sharded", 1)
shutil.copytree("sharded", "stopped", symlinks=True)
jobs["run_job"]("continue:sharded", 1)
"""


@pytest.mark.slow
def test_its_run_goes_on_as_it_began_and_a_new_one_leaves_the_headers_out(tmp_path, capsys):
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the first release runs only on torch 2.13")
    try:
        source = first.unpack(tmp_path / "source")
    except (OSError, subprocess.CalledProcessError):
        unavailable(f"git does not have the first release, {first.COMMIT}")
    lab, paths = Lab(tmp_path), [str(tmp_path / "llm.c"), str(tmp_path / "litgpt")]
    for form in ("llm.c", "litgpt"):
        (lab / form).write_bytes(with_a_header(form, tokens(200)))
    changes = {"model": {"vocab_size": 64_000, "embedding_size": 64_000}, "data": {"paths": paths}}
    lab.config.write_text(yaml.safe_dump(merged(first.CONFIG, changes)))
    first.python(source, tmp_path, "-c", STOPPED_AND_WHOLE)

    for stop in (5, 7):  # The second start is from a checkpoint of today's.
        output = lab.resume("stopped", f"--stop_at={stop}", ranks=1)
        assert "goes on as it began" in output and "an exact continuation" in output
    assert_includes(exact_rows(lab / "stopped"), exact_rows(lab / "sharded"))
    assert saved_bytes(lab / "stopped") == saved_bytes(lab / "sharded")
    assert main(["data", str(lab / "stopped"), "--step=1:7", "--json"]) == 0
    steps = map(json.loads, capsys.readouterr().out.splitlines())
    assert max(each["index"] for step in steps for each in step["instances"]) > 200 // 16

    restart = f"--load_path={lab / 'stopped'}", "--reset_trainer_state", "--stop_at=3"
    assert "as it began" not in lab.train("new", *restart, ranks=1)
    assert sorted(n for batch in lab.indices("new").values() for n in batch) == [*range(24)]
