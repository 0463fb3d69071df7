"""What the first release made still opens, and what it offered still works, with the same bits.

A CPU's bits depend on the processor and on torch. So recorded losses are compared to rounding, and
bits are compared with those of the release's own code, run here.
"""

import copy
import json
import re
import shutil

import pytest

import olmo_resume
from olmo_resume.commands.main import main
from olmo_resume.config import config_from_dict, config_to_dict
from tests.conftest import ROOT
from tests.release import first, jobs
from tests.release.checks import assert_includes, source_of_release
from tests.runs import exact_rows, merged, saved_bytes

RECORDED = json.loads((first.MADE / "recorded.json").read_text())
LOSS = "train/CrossEntropyLoss"


def copy_of_made(parent):
    return shutil.copytree(first.MADE, parent / "made", symlinks=True)


def train_all(source, parent, ranks):
    folder = copy_of_made(parent)
    names = [f"continue:{name}" for name in jobs.STOPPED] + [f"fresh:{name}" for name in jobs.FRESH]
    (folder / "output").write_text(first.python(source, folder, jobs.__file__, ranks, *names))
    nodes = [str(folder / "node0"), str(folder / "node1")]
    assert main(["gather", *nodes, "--output", str(folder / "gathered")]) == 0
    return folder


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return train_all(ROOT, tmp_path_factory.mktemp("today"), ranks=2)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    source = source_of_release(tmp_path_factory.mktemp("source"))
    return train_all(source, tmp_path_factory.mktemp("release"), ranks=1)


@pytest.mark.parametrize("name", RECORDED["rows"])
def test_its_run_folders_continue_on_any_machine(today, name):
    rows, before = exact_rows(today / name), exact_rows(first.MADE / name)
    assert before and rows[: len(before)] == before
    for row, recorded in zip(rows, RECORDED["rows"][name], strict=True):
        assert (row["step"], row["data/digest"]) == (recorded["step"], recorded["data/digest"])
        assert row[LOSS] == pytest.approx(recorded[LOSS], rel=1e-3)
    events = (today / name / "events.jsonl").read_text()
    old_events = (first.MADE / name / "events.jsonl").read_text()
    assert events.startswith(old_events)
    new = [json.loads(line) for line in events.removeprefix(old_events).splitlines()]
    assert [each["step"] for each in new if each["event"] == "resume"][:1] == [len(before)]
    assert not [each for each in new if each["event"] in ("change", "damage")]


def test_a_rolled_back_run_keeps_its_abandoned_steps_and_rolls_back_again(today):
    (old,) = (first.MADE / "rolled-back/abandoned").iterdir()
    kept = today / "rolled-back/abandoned" / old.name
    assert (kept / "metrics.jsonl").read_bytes() == (old / "metrics.jsonl").read_bytes()
    events = map(json.loads, (today / "rolled-back/events.jsonl").read_text().splitlines())
    assert [each["skip"][0] for each in events if each["event"] == "rollback"] == [22, 35]


def test_its_example_program_continues_its_run(today):
    (loss,) = re.findall(r"step 14: loss (\S+)", (today / "output").read_text())
    assert float(loss) == pytest.approx(RECORDED["own_loss"], rel=1e-3)
    assert saved_bytes(today / "own/step5") == saved_bytes(first.MADE / "own/step5")


@pytest.mark.parametrize("name", [*jobs.STOPPED, *jobs.FRESH])
def test_training_gives_the_bits_that_its_code_gives(today, release, name):
    if name != "own":
        assert_includes(exact_rows(today / name), exact_rows(release / name))
    last = "gathered" if name == "node0" else name
    expected = saved_bytes(release / last)
    assert expected
    assert_includes(saved_bytes(today / last), expected)


def test_resumes_are_called_exact_wherever_its_code_calls_them_so(today, release):
    def verdicts(folder):
        text = (folder / "output").read_text()
        return [re.findall(r"digest at .*|an exact continuation", job) for job in text.split("== ")]

    assert verdicts(today) == verdicts(release)
    for name in RECORDED["rows"]:
        assert '"mismatch"' not in (today / name / "events.jsonl").read_text()


@pytest.mark.parametrize("line", first.REPORTS, ids=lambda line: "-".join(line.split()[:2]))
def test_commands_print_what_they_printed(tmp_path, monkeypatch, capsys, line):
    monkeypatch.chdir(folder := copy_of_made(tmp_path))
    assert main(line.split()) == 0
    expected = copy.deepcopy(RECORDED["reports"][line])
    if line.startswith("diff") and expected["variance_steps"]["steps"] < 12:
        for entry in expected["variance"].values():  # So few steps should not have given a ratio.
            entry["ratio"] = None
    assert_includes(first.report_in(capsys.readouterr().out, folder), expected)


def test_the_other_commands_take_its_folders(tmp_path, monkeypatch, today):
    monkeypatch.chdir(copy_of_made(tmp_path))
    for line, written in {
        "init new": "new/tiny.yaml",
        "export sharded/latest weights --dtype bfloat16": "weights/model.safetensors",
        "export unsharded classic --format olmo": "classic/optim.pt",
        "report sharded rolled-back --output page.html --tokenizer bytes --json": "page.html",
    }.items():
        assert main(line.split()) == 0
        assert (tmp_path / "made" / written).stat().st_size
    monkeypatch.chdir(today)
    assert main(["replay", "rolled-back", "--step", "36", "--nproc", "1", "--json"]) == 0


@pytest.mark.parametrize("command", first.COMMANDS)
def test_commands_keep_their_flags_and_choices(capsys, command):
    assert main([command, "--help"]) == 0
    flags = first.flags_in(capsys.readouterr().out)
    for flag, choices in RECORDED["flags"][command].items():
        assert set(choices) <= set(flags[flag])


def test_settings_keep_their_names_and_defaults():
    defaults = config_from_dict(first.OPTIONAL_SECTIONS)
    changed = {"checkpoint": {"on_mismatch": "stop"}, "wandb": {"entity": None}}
    expected = merged(RECORDED["defaults"], changed)
    assert_includes(config_to_dict(defaults), expected)
    assert config_from_dict(expected) == defaults
    config_from_dict(RECORDED["defaults"])


def test_the_python_api_keeps_its_names():
    for name in ("ExactRun", "OlmoResumeError", "StepResult", "TrainingError", "UserError"):
        assert name in olmo_resume.__all__ and isinstance(getattr(olmo_resume, name), type)
