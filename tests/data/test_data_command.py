import json
import subprocess
import sys
from dataclasses import replace

import pytest

from olmo_resume.commands.main import main
from olmo_resume.config import DataConfig, TrainConfig, config_to_yaml
from olmo_resume.data.order import shuffled
from olmo_resume.runs.runlog import RunLog
from tests.data.helpers import model, surveyed, write

TEXT = b"\x1b[31mred" + b"".join(b"text %03d" % number for number in range(1, 10))
PLACES = {3: (0, 4, 4), 4: (1, 0, 3), 5: (1, 3, 3)}  # Each step's epoch, position and batch size.


def batch(step, seed=7):
    epoch, position, size = PLACES[step]
    return shuffled(10, seed, epoch)[position : position + size].tolist()


@pytest.fixture
def run(tmp_path):
    """A run from step 3 on, which recorded the indices of step 4 alone."""
    path = write(tmp_path / "a.npy", list(TEXT), "uint16")
    config = TrainConfig(model=model(vocab_size=258), data=DataConfig([path]), seed=7)
    config = replace(config, tokenizer=replace(config.tokenizer, identifier="bytes"))
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    log = RunLog(tmp_path)
    log.event("start", 2, data=surveyed([path]).fingerprint)
    for step, place in PLACES.items():
        row = dict(zip(("data/epoch", "data/position", "data/batch_size"), place, strict=True))
        log.append({"step": step, **row}, [0, 9, 1] if step == 4 else None)
    log.close()
    return tmp_path


def printed(capsys, run, *arguments):
    assert main(["data", str(run), "--json", *arguments]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_indices_are_as_recorded_or_else_recomputed(run, capsys):
    path = str(run / "a.npy")
    assert printed(capsys, run, "--step", "3:5") == [
        {"step": step, "indices": each, "instances": [{"path": path, "index": i} for i in each]}
        for step, each in {3: batch(3), 4: [0, 9, 1], 5: batch(5)}.items()
    ]


def test_a_step_keeps_the_seed_that_it_ran_with(run, capsys):
    log = RunLog(run)
    log.event("start", 4)
    log.event("change", 4, changes=[{"key": "seed", "old": 2, "new": 7, "kind": "data"}])
    log.close()
    first, _, last = printed(capsys, run, "--step", "3:5")
    assert (first["indices"], last["indices"]) == (batch(3, seed=2), batch(5))


def test_other_data_on_an_abandoned_branch_does_not_count(run, capsys):
    log = RunLog(run)
    log.event("save", 5, save_id="kept")
    log.event("start", 2, data="other")
    log.event("start", 5)
    log.event("resume", 5, save_id="kept")
    log.close()
    assert printed(capsys, run, "--step", "3")[0]["indices"] == batch(3)


def test_text_is_escaped_and_needs_no_torch(run):
    script = "import sys; sys.modules['torch'] = None"
    script += "; from olmo_resume.commands.main import main; sys.exit(main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "data", run, "--step", "4", "--text"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600).stdout
    assert "step 4: 0 9 1" in shown and f"instance 9: {run}/a.npy, from token 72" in shown
    assert "| text 009" in shown and "| \\x1b[31mred" in shown


def test_moved_data_can_be_named_and_other_data_is_refused(run, capsys):
    (run / "a.npy").rename(run / "b.npy")
    assert printed(capsys, run, "--step", "4")[0]["indices"] == [0, 9, 1]
    assert main(["data", str(run), "--step", "4", "--text"]) == 2
    assert "--data.paths" in capsys.readouterr().err
    (step,) = printed(capsys, run, "--step", "4", "--text", f"--data.paths=[{run}/b.npy]")
    assert step["instances"][2]["text"] == "text 001"
    assert step["instances"][2]["path_now"] == f"{run}/b.npy"
    write(run / "a.npy", list(TEXT[::-1]), "uint16")
    assert main(["data", str(run), "--step", "3"]) == 2
    assert "not the data that step 3 trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--step 2", "no step 2. Choose from steps 3 to 5"),
        ("--step 4:9", "no step 9"),
        ("--step 5:4", "10:12"),
        ("--step 4 --txet=1", "txet"),
    ],
)
def test_mistakes_exit_2(run, capsys, arguments, message):
    assert main(["data", str(run), *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_folder_that_is_no_run(tmp_path, capsys):
    assert main(["data", str(tmp_path / "absent"), "--step", "1"]) == 2
    assert "save_folder" in capsys.readouterr().err
