"""`verify`: that it passes a sound trainer, fails a faulty one, and keeps to its own folder."""

import json
import os
import random
import shutil
from functools import partial

import pytest

from olmo_resume.commands.main import main as cli
from olmo_resume.commands.verify.command import describe
from olmo_resume.commands.verify.judge import QUANTITIES, judge
from olmo_resume.commands.verify.runs import verify
from tests.runs import Lab
from tests.trainer import faults


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("verify"))
    lab.train("base", "--stop_at=7", ranks=1)
    return lab


def test_a_sound_trainer_passes_from_a_checkpoint_and_nothing_of_the_users_is_touched(lab, capsys):
    before = {path: path.stat().st_mtime_ns for path in lab.folder.rglob("*")}
    theirs = [
        f"--save_folder={lab / 'base'}",
        "--load_path=${save_folder}",
        f"--remote_save_folder={lab / 'remote'}",
        *("--wandb.project=real", "--save_overwrite", "--stop_at=8"),
    ]
    ours = ["--steps=4", f"--scratch={lab / 'scratch'}", f"--output={lab / 'report.json'}"]
    code, table = cli(["verify", str(lab.config), *theirs, *ours]), capsys.readouterr()
    assert code == 0, table
    report = json.loads((lab / "report.json").read_text())
    assert report["steps"] == {"first": 8, "last": 11}
    resumed = [trial["resumed_from"] for trial in report["trials"]]
    assert resumed.pop(3) in ([7], [8], [9]) and resumed == [[8, 9], [9], [8, 9], [9]]
    same = dict.fromkeys(QUANTITIES, "identical")
    assert [t["quantities"] for t in report["trials"]] == [
        same,
        same,
        same | {"RNG": "not promised"},
        same | {"RNG": "not promised"},
        same,
    ]
    assert all(
        text in table.out for text in [*QUANTITIES, report["environment"]["torch"], "PASSED"]
    )
    assert all(path.stat().st_mtime_ns == time for path, time in before.items())
    assert set(lab.folder.rglob("*")) - set(before) == {lab / "scratch", lab / "report.json"}


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--steps=2", "--steps"),
        ("--nproc=0", "--nproc"),
        ("--precison=fp32", "precision"),
        ("--output=/no/such/folder/report.json", "--output"),
        ("--data.paths=[missing.npy]", "missing.npy"),
        ("--max_duration=2", "Raise max_duration"),
    ],
)
def test_a_mistake_exits_2(lab, capsys, argument, named):
    assert cli(["verify", str(lab.config), "--nproc=1", argument]) == 2
    error = capsys.readouterr().err
    assert named in error and "Traceback" not in error


def edited(lab, tmp_path, edit):
    folder = shutil.copytree(lab / "base", tmp_path / "edited", symlinks=True)
    rows = lab.rows("base")
    edit(rows)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def scaled(key, factor):
    return lambda rows: rows[4].update({key: rows[4][key] * factor})


@pytest.mark.parametrize(
    ("edit", "exact", "name", "cause"),
    [
        (scaled("train/CrossEntropyLoss", 1 + 1e-15), True, "CE", "forward"),
        (scaled("train/CrossEntropyLoss", 1 + 1e-4), False, "CE", None),
        (scaled("train/CrossEntropyLoss", 1.02), False, "CE", "forward"),
        (scaled("train/ZLoss", 1.001), True, "Z-loss variance", "forward"),
        (scaled("optim/total_grad_norm", float("nan")), False, "gradient norm", "gradient"),
        (scaled("optim/learning_rate_group0", 1 + 1e-9), False, "learning rate", "learning rate"),
        (scaled("data/digest", 2), False, "data", "data"),
        (scaled("state/optimizer_digest", 2), True, "optimizer", "optimizer"),
        (lambda rows: rows[4].pop("state/weights_digest"), True, "weights", "weights"),
        (lambda rows: rows.pop(4), True, None, "log"),
    ],
)
def test_the_judge_holds_a_run_to_its_promise(lab, tmp_path, edit, exact, name, cause):
    words, found = judge(lab / "base", edited(lab, tmp_path, edit), exact=exact, ranks=1)
    assert (found and (found["step"], found["cause"])) == (cause and (5, cause))
    assert name is None or words[name] == ("DIFFERS" if cause else "close")


def _faulty(argv):
    """Draws from Python's generator once a start, and cannot run on one rank."""
    if os.environ["WORLD_SIZE"] == "1":
        raise RuntimeError("planted")
    faults.in_hook("on_start", lambda *_: random.random())
    return faults.main(argv)


@pytest.mark.slow
def test_a_lost_generator_and_a_crash_fail_with_their_causes(lab, monkeypatch, capsys):
    monkeypatch.setattr("olmo_resume.commands.verify.runs.verify", partial(verify, work=_faulty))
    assert cli(["verify", str(lab.config), "--steps=4", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    causes = [trial["difference"]["cause"] for trial in report["trials"][:3]]
    assert causes == ["randomness", "randomness", "failure"] and report["cause"] == "randomness"
    table = "\n".join(describe(report))
    assert "DIFFERS" in table and "RuntimeError: planted" in table and "FAILED" in table


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(("--determinism=fixed", "fixed"), marks=pytest.mark.slow),
        ("--determinism=off", "off"),
    ],
)
def test_a_run_is_judged_by_the_promise_in_force(lab, setting):
    report, promise = verify(lab.config, setting[:1], steps=4, nproc=1), setting[1]
    assert report["determinism"] == promise
    assert report["passed"], report
    same_ranks = "exact" if promise == "fixed" else "rounding"
    ran = [trial["promise"] for trial in report["trials"] if trial["passed"]]
    assert ran == [same_ranks, same_ranks, "rounding"]
    assert promise == "off" or report["trials"][2]["quantities"]["weights"] == "not promised"


@pytest.mark.slow
def test_a_config_for_a_single_device_is_verified_on_one(lab):
    report = verify(lab.config, ["--distributed_strategy=single"], steps=4)
    assert report["ranks"] == 1
    assert [trial["passed"] for trial in report["trials"]] == [True, True, None, None, None]
