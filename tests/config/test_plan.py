import json
import socket

import pytest

from olmo_resume.commands.main import main
from tests.conftest import ROOT


@pytest.fixture
def plan(capsys, monkeypatch):
    def no_network(*arguments, **options):
        raise AssertionError("plan reached for the network")

    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)

    def plan(*arguments):
        assert main(["plan", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def test_every_official_config_gives_olmos_figures(shared, plan):
    folder = shared / "olmo/configs"
    expected = json.loads((folder / "expected.json").read_text())
    assert set(expected) == {path.name for path in folder.glob("*.yaml")}
    for name, figures in expected.items():
        found = plan(folder / name)
        for key in ("parameters", "data_paths", "global_batch", "max_steps"):
            assert found[key] == figures[key], (name, key)
        for step, rate in figures["lr"].items():
            close = None if rate is None else pytest.approx(rate, rel=1e-12, abs=0)
            assert found["lr"][step] == close, (name, step)


def test_a_config_with_no_data_is_planned_and_told_so(plan, tmp_path):
    (config := tmp_path / "run.yaml").write_text("max_duration: 1ep\nprecision: fp32")
    found = plan(config)
    assert (found["data_paths"], found["max_steps"]) == (0, None)
    assert any("data.paths" in note for note in found["notes"])
    assert plan(config, "--instances", 5_200)["max_steps"] == 10


def test_stages_are_counted_in(plan):
    stages = "--stages=[{at: 10, set: {global_train_batch_size: 32, optimizer.learning_rate: 1}}]"
    scheduler = "--scheduler={name: wsd, units: tokens, t_warmup: 20480, t_decay: 4096, alpha_f: 0}"
    found = plan(ROOT / "configs/tiny.yaml", stages, scheduler, "--max_duration=51200T")
    assert (found["max_steps"], found["tokens"]) == (30, 51200)
    assert [(each["first_step"], each["steps"]) for each in found["stages"]] == [(1, 10), (11, 20)]
    assert found["lr"]["11"] < found["lr"]["15"] == 1 and found["lr"]["30"] == 0


def test_a_users_7b_config_is_planned(shared, plan):
    assert plan(shared / "olmo/user-7B.yaml")["parameters"] == 7298617344


@pytest.mark.parametrize("size", ["1B", "7B"])
def test_our_configs_have_the_published_size_and_schedule(shared, plan, size):
    ours = plan(ROOT / f"configs/olmo2-{size.lower()}.yaml")
    theirs = plan(shared / f"olmo/configs/OLMo2-{size}-stage1.yaml")
    assert ours["parameters"] == theirs["parameters"]
    assert ours["lr"]["100000"] == theirs["lr"]["100000"]
    assert ours["checkpoint_bytes"] == 12 * ours["parameters"]


def test_epochs_are_counted_from_the_sizes_of_local_files(tmp_path, plan):
    for name in "ab":
        (tmp_path / f"{name}.npy").write_bytes(bytes(2 * 64 * 50 + 7))
    found = plan(
        ROOT / "configs/tiny.yaml",
        *("--data.paths", f"${{path.glob:{tmp_path}/*.npy}}", "max_duration=3ep"),
        "--load_path=${path.last_checkpoint:s3://bucket/run}",
    )
    assert (found["instances"], found["steps_per_epoch"], found["max_steps"]) == (100, 6, 18)
    assert found["lr"]["18"] == pytest.approx(1e-3)


def test_more_ranks_each_hold_less(plan):
    small = [ROOT / "configs/tiny.yaml", "--data.paths=null"]
    two, three = plan(*small, "--ranks", 2), plan(*small, "--ranks", 3)
    assert 0 < three["per_rank"]["weight_bytes"] < two["per_rank"]["weight_bytes"]
    assert not two["notes"][1:] and "idle for" in three["notes"][-1]


def test_the_table_shows_parameters_sizes_and_steps(capsys):
    assert main(["plan", str(ROOT / "configs/olmo2-7b.yaml")]) == 0
    table = capsys.readouterr().out
    assert "7,298,617,344" in table and "81.6 GiB" in table and "953,675" in table


def test_a_config_is_planned_before_its_data_is_made(plan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figures = plan(ROOT / "configs/tiny.yaml")
    assert figures["data_paths"] == 0 and "no file matches" in figures["notes"][-1]


def test_a_mistyped_local_path_gets_the_trainers_note(plan, tmp_path):
    (good := tmp_path / "a.npy").write_bytes(bytes(2 * 64 * 50))
    typo, start = tmp_path / "typo", [ROOT / "configs/tiny.yaml", f"--data.paths=[{good}]"]
    assert plan(*start)["notes"] == []
    for override in (
        f"--data.paths=[s3://bucket/a.npy,{typo}]",
        f"--data.label_mask_paths=[{typo}]",
        f"--evaluators=[{{label: held, data: {{paths: [{typo}]}}}}]",
        f"--stages=[{{at: 5, set: {{data.paths: [{typo}]}}}}]",
        f"--load_path={typo}",
    ):
        (note,) = plan(*start, override)["notes"]
        assert note.startswith("Before training: ") and f"{typo} does not exist" in note
    assert "is a folder" in plan(*start, f"--data.paths=[{tmp_path}]")["notes"][0]
