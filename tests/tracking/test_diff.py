import json
import math
import random
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from olmo_resume.commands.diff.compare import diff_runs
from olmo_resume.commands.main import main
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs.variance import compare_variance, detrended_variance, rolling_variance
from tests.tracking.logs import CE, ENVIRONMENT, FakeRun, Z, damage, row

OTHER_STATE = {"state/digest": "other"}


@pytest.fixture
def a(tmp_path):
    return FakeRun(tmp_path / "a").train(30)


@pytest.fixture
def b(tmp_path):
    return FakeRun(tmp_path / "b").train(12)


def command(capsys, *arguments):
    code = main(["diff", *map(str, arguments)])
    output = capsys.readouterr()
    return code, output.out + output.err


def test_the_variance_is_that_of_the_noise_whatever_the_trend():
    noise = np.random.default_rng(0).normal(0, 0.01, 20_000)
    curve = 2 + 9 * np.exp(-np.arange(20_000) / 500) + noise
    assert detrended_variance(curve) == pytest.approx(1e-4, rel=0.04)
    assert detrended_variance([1.0, 2.0, math.nan, 3.0, 4.0]) == 0
    assert detrended_variance([1.0, 2.0, 0.0, 3.0, 4.0]) == 0  # A step with no targets.
    assert math.isnan(detrended_variance([1.0, 2.0]))
    curve[100] = 1e30
    assert rolling_variance(curve, 50)[999] == pytest.approx(detrended_variance(curve[950:1000]))


@pytest.mark.parametrize("steps", [12, 30, 500])
def test_equal_noise_is_seldom_called_different(steps):
    pairs = np.random.default_rng(1).normal(size=(500, 2, steps))
    assert sum(compare_variance(*pair)["significant"] for pair in pairs) <= 4


def test_a_run_that_finished_early_differs_where_it_ended(a, b, capsys):
    b.status("finished", 12, "max_duration was reached")
    code, text = command(capsys, a.folder, b.folder)
    assert code == 1 and "one run finished there" in text
    assert diff_runs(b.folder, a.folder)["first_difference"] == 13


def test_equal_runs_exit_0_and_say_what_was_compared(a, b, capsys):
    b.resume(10, ranks=3).train(20)
    code, text = command(capsys, a.folder, b.folder)
    assert code == 0
    assert "both hold (steps 1 to 20)" in text and "10 step(s) that only A holds" in text
    result = json.loads(command(capsys, a.folder, b.folder, "--json")[1])
    assert result["first_difference"] is None
    assert [result["variance"][key]["ratio"] for key in (CE, Z)] == [1, 1]


def test_a_short_run_is_compared_as_far_as_it_goes_and_gives_no_ratio(a, tmp_path):
    result = diff_runs(FakeRun(tmp_path / "one").train(1).folder, a.folder)
    assert result["detail"] == "Identical in step 1. Only B holds steps 2 to 30."
    assert [run["not_compared"] for run in result["runs"]] == [[], [[2, 30]]]
    draws = np.random.default_rng(0).normal(size=(2, 12))
    assert compare_variance(draws[0], draws[1])["ratio"] > 0
    for steps in (3, 11):
        assert compare_variance(draws[0], draws[1][:steps])["ratio"] is None


def test_runs_with_no_step_in_common_are_not_identical(a, b, capsys):
    b.rewind(-1, "x")
    b.resume(30).train(60)
    code, text = command(capsys, a.folder, b.folder)
    assert code == 1 and "no step in common" in text
    assert diff_runs(a.folder, b.folder)["runs"][1]["resumes"][0]["steps_before"] == 30


@pytest.mark.parametrize(
    ("kept", "missing"),
    [
        ([1, 30], [[2, 29]]),
        ([30], [[1, 29]]),
        ([1, 2], [[3, 30]]),
        ([*range(1, 15), *range(16, 31)], [[15, 15]]),
    ],
)
@pytest.mark.parametrize("state", ["finished", "stopped", "preempted"])
def test_runs_are_not_identical_where_one_has_lost_rows(a, b, capsys, kept, missing, state):
    b.train(30).status(state, 30, "It ended.")
    whole = (log := b.folder / "metrics.jsonl").read_text()
    log.write_text("".join(whole.splitlines(keepends=True)[step - 1] for step in kept))
    code, text = command(capsys, a.folder, b.folder)
    assert code == 1 and "Identical" not in text and "Restore metrics.jsonl" in text
    result = diff_runs(b.folder, a.folder)
    assert (result["cause"], result["runs"][0]["missing"]) == ("missing rows", missing)
    assert command(capsys, b.folder, b.folder)[0] == 0
    log.write_text(whole)
    assert command(capsys, a.folder, b.folder)[0] == 0


def test_a_row_that_has_lost_its_digest_shows_nothing(a, b):
    b.append({key: value for key, value in row(13).items() if key != "state/digest"}, [13])
    assert "Both runs trained step 13, but" in diff_runs(a.folder, b.folder)["detail"]


def test_a_run_that_began_in_another_folder_has_lost_no_rows(a, b):
    b.rewind(-1, "x")
    b.resume(20, run_id="another").train(30).status("failed", 31, "It crashed before its row.")
    result = diff_runs(a.train(40).folder, b.folder)
    assert result["identical"] and result["runs"][1]["missing"] == []


def test_a_folder_that_is_no_run_is_a_users_mistake(a, tmp_path, capsys):
    code, text = command(capsys, a.folder, tmp_path)
    assert code == 2 and f"{tmp_path} has no metrics.jsonl" in text


@pytest.mark.parametrize("loss", [math.nextafter(row(13)[CE], 0), math.nan, math.inf])
def test_one_bit_of_one_loss_is_a_difference(a, b, capsys, loss):
    b.train(13, **{CE: loss}).train(30)
    code, text = command(capsys, a.folder, b.folder, "--json")
    result = json.loads(text, parse_constant=pytest.fail)
    assert (code, result["first_difference"], result["cause"]) == (1, 13, "state")
    assert "replay RUN --step 13" in result["detail"]


FIXED = ENVIRONMENT | {"determinism": "fixed"}
HYBRID = {"settings": {"fsdp": {"sharding_strategy": "HYBRID_SHARD"}}}
DECAY = {
    "settings": {"optimizer": {"weight_decay": 0.5}},
    "changes": [("optimizer.weight_decay", 0.01, 0.5)],
}


@pytest.mark.parametrize(
    ("resume", "values", "cause", "words"),
    [
        ({}, {"data/digest": "x", CE: 1.0}, "data", "faulty restore"),
        ({}, {"optim/learning_rate_group0": 1.0}, "learning rate", "faulty restore"),
        (DECAY, {}, "setting", "optimizer.weight_decay: 0.01 -> 0.5"),
        ({"changes": [("reset_optimizer_state", False, True, "one_shot")]}, {}, "setting", "B res"),
        ({"environment": ENVIRONMENT | {"torch": "2.14"}}, {}, "environment", "2.13.0 -> 2.14"),
        ({"environment": FIXED, "ranks": 3}, {}, "environment", "ranks: 2 -> 3"),
        ({"ranks": 3}, {}, "state", "faulty restore"),
        (HYBRID, {}, "state", "faulty restore"),
        (HYBRID | {"environment": FIXED}, {}, "setting", "FULL_SHARD -> HYBRID_SHARD"),
        ({"settings": {"max_duration": 77}}, {}, "state", "faulty restore"),
    ],
)
def test_each_cause_is_named(a, b, capsys, resume, values, cause, words):
    b.resume(10, **resume).train(30, **OTHER_STATE, **values)
    code, text = command(capsys, a.folder, b.folder)
    assert code == 1 and f"First difference at step 11. Cause: {cause}." in text and words in text


def test_a_setting_changed_later_or_on_an_abandoned_branch_is_not_the_cause(a, b):
    b.resume(10, **DECAY).train(14).resume(10).train(20, **OTHER_STATE)
    b.resume(20, **DECAY).train(30, **OTHER_STATE)
    result = diff_runs(a.folder, b.folder)
    assert (result["first_difference"], result["cause"], result["settings"]) == (11, "state", [])
    resumes = result["runs"][1]["resumes"]
    assert [(at["step"], at["exact"]) for at in resumes] == [(10, True), (20, False)]


def test_a_rollback_past_a_resume_explains_other_data(a, b):
    b.resume(12).train(16).roll_back(15, 8).train(14).train(30, **{"data/digest": "skipped"})
    result = diff_runs(a.folder, b.folder)
    assert result["notes"] == ["B rolled back to step 8 after a spike at step 15"]
    assert (result["cause"], result["runs"][1]["resumes"]) == ("data", [])


@pytest.mark.parametrize(
    ("resume", "values", "causes"),
    [
        ({}, {"noise": 1}, []),
        ({}, {"batch": 4}, ["smaller batch"]),
        ({}, {"masked": lambda step: step % 3}, ["more filtered instances"]),
        ({"data": "other"}, {}, ["changed data"]),
        ({}, {"data/mean_document_length": 400.0}, ["changed data"]),
        ({}, {"optim/updates": lambda step: step - 300}, ["faulty restore"]),
        ({}, {CE: lambda step: row(step, noise=2)[CE] + 1}, ["suspect restore"]),
    ],
)
def test_the_reasons_for_a_noisier_loss_are_told_apart(tmp_path, resume, values, causes):
    FakeRun(tmp_path).train(300).resume(300, **resume).train(600, **{"noise": 2} | values)
    (found,) = diff_runs(tmp_path, tmp_path)["runs"][0]["resumes"]
    assert [finding["cause"] for finding in found["findings"]] == causes
    for entry in found["variance"].values():
        assert entry["ratio"] == pytest.approx(4 if causes else 1, rel=0.4)
        assert entry["significant"] == bool(causes)


def test_a_failed_self_check_is_a_faulty_restore_and_its_text_stays_text(b, capsys):
    b.resume(10).note("check", result="mismatch", detail="weights \x1b[2J").train(20)
    text = command(capsys, b.folder, b.folder)[1]
    assert "faulty restore: The resume's own check failed at step 10: weights \\x1b[2J" in text


def test_damaged_runs_give_only_clear_errors(a, b):
    b.resume(10, **DECAY).train(14, **OTHER_STATE).roll_back(13, 11).close()
    draw, results = random.Random(3), 0
    for path in [b.folder / "metrics.jsonl", b.folder / "events.jsonl"] * 60:
        original = path.read_bytes()
        path.write_bytes(damage(original, draw))
        with suppress(OlmoResumeError):
            results += bool(json.dumps(diff_runs(a.folder, b.folder)))
        path.write_bytes(original)
    assert 0 < results < 120


def test_diff_and_report_import_no_torch(a, b, tmp_path):
    script = (
        "import sys; from olmo_resume.commands.main import main\n"
        "assert main(['diff', 'a', 'b']) == main(['report', 'a']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=600)
