"""One history: what a start may set aside, and that the logs follow the checkpoints."""

import os
import shutil
import signal
from functools import partial

import psutil
import pytest

from olmo_resume.commands.diff.compare import diff_runs
from olmo_resume.commands.inspect.describe import inspect
from olmo_resume.commands.main import main as command
from olmo_resume.train import main
from tests.runs import (
    Lab,
    assert_same_run,
    contents,
    exact_rows,
    on_disks,
    wait_until,
    write_tokens,
)
from tests.trainer import faults

RATE = "--optimizer.learning_rate=1e-3"
STRICT = "--checkpoint.on_mismatch=stop"
NODES = "--checkpoint.node_local=true", "--checkpoint.replicas=2", STRICT


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    held_out = {"paths": [write_tokens(folder / "held-out.npy", 8, seed=9)]}
    evaluators = [{"label": "held-out", "data": held_out}]
    lab = Lab(folder, max_duration=16, save_interval=4, evaluators=evaluators)
    lab.train("straight", ranks=1)
    return lab


@pytest.fixture
def run(lab, tmp_path):
    """A finished run."""
    return shutil.copytree(lab / "straight", tmp_path / "run", symlinks=True)


def steps_of(folder):
    return [each["step"] for each in inspect(str(folder))["checkpoints"]]


@pytest.mark.parametrize("step", [4, 16])
def test_scoring_a_checkpoint_changes_nothing_in_its_folder(lab, run, step):
    before, flags = contents(run), ("--eval_on_load", "--stop_after=0", "--save_overwrite")
    assert "held-out" in lab.train(run, f"--load_path={run}/step{step}", *flags, ranks=1)
    assert contents(run) == before


def failing_at_once(argv):
    return faults.poisoned(5, float("nan"), argv)


def test_going_back_sets_nothing_aside_until_a_step_is_trained(lab, run):
    before = contents(run)
    lab.train(run, f"--load_path={run}/step4", RATE, ranks=1, work=failing_at_once, exit_code=3)
    assert contents(run) == before


def test_loading_an_abandoned_checkpoint_makes_its_branch_the_history_again(lab, run):
    lab.train(run, f"--load_path={run}/step4", RATE, "--stop_at=9", ranks=1)
    branch = exact_rows(run)
    (last,) = run.glob("abandoned/*/step16")
    assert "the history again" in lab.train(run, f"--load_path={last}", ranks=1)
    assert_same_run(lab / "straight", run)
    assert (run / "step8").is_dir() and steps_of(run) == [0, 4, 8, 12, 16]
    assert "nothing to do" in lab.resume(run, ranks=1)
    assert [at["findings"] for at in diff_runs(run, run)["runs"][0]["resumes"]] == [[]]

    (other,) = run.glob("abandoned/*/step9")
    lab.train(run, f"--load_path={other}", RATE, "--stop_after=0", ranks=1)
    assert exact_rows(run) == branch and steps_of(run) == [0, 4, 8, 9]
    listed = inspect(str(run))["checkpoints"]
    assert [each["parent"] for each in listed[1:]] == [each["location"] for each in listed[:-1]]
    assert listed[1]["branch"] == "main" != listed[2]["branch"]


def test_a_new_stage_is_refused_in_the_folder_of_the_last(lab, run):
    before, flags = contents(run), (f"--load_path={run}/step16", "--restore_dataloader=false")
    assert "save_folder" in lab.resume(run, *flags, ranks=1, exit_code=2)
    assert contents(run) == before


@pytest.fixture(scope="module")
def _moved(lab):
    """Stopped at 4 on disk a, and at 12 on disk b."""
    root = lab / "moved"
    (root / "mount").mkdir(parents=True)
    for disk, step in (("a", 4), ("b", 12)):
        remote = f"--remote_save_folder={root}/mount/remote"
        output = lab.resume(root / disk, remote, f"--stop_at={step}", ranks=1)
        assert (f"No checkpoint was found in {root}/a or {root}/mount" in output) == (disk == "a")
    return root


@pytest.fixture
def moved(_moved, tmp_path):
    """Restores that state after the test, in place: the run has recorded its remote's path."""
    shutil.copytree(_moved, tmp_path / "kept", symlinks=True)
    yield _moved, f"--remote_save_folder={_moved}/mount/remote"
    shutil.rmtree(_moved)
    shutil.move(tmp_path / "kept", _moved)


def test_rows_travel_through_the_remote_folder(lab, moved):
    root, remote = moved
    assert exact_rows(root / "b") == exact_rows(lab / "straight")[:12]
    assert "WARNING" not in lab.resume(root / "a", remote, ranks=1)
    assert_same_run(lab / "straight", root / "a")
    assert [event["step"] for event in lab.events(root / "a", "start")] == [0, 4, 12]


def test_steps_repeated_during_an_outage_abandon_nothing(lab, moved):
    root, remote = moved
    lab.resume(root / "b", remote, ranks=1)
    (root / "mount/remote").rename(root / "unmounted")
    hurried = remote, "--checkpoint.upload_timeout=0.1", "--stop_at=6"
    assert "may hold later steps" in lab.resume(root / "a", *hurried, RATE, ranks=1, exit_code=1)
    assert "this run has used it" in lab.resume(root / "a", *hurried, ranks=1, exit_code=1)
    assert not (root / "mount/remote").exists()
    (root / "unmounted").rename(root / "mount/remote")
    assert "Finished at step 16" in lab.resume(root / "a", remote, ranks=1)
    assert lab.events(root / "a", "resume")[-1]["step"] == 16
    assert exact_rows(root / "a") == exact_rows(lab / "straight")
    assert steps_of(root / "mount/remote") == [0, 4, 6, 8, 12, 16]
    assert not [*root.rglob("abandoned"), *root.rglob("cuts")]


def test_a_remote_path_whose_parent_is_missing_is_an_outage(lab, tmp_path):
    remote = f"--remote_save_folder={tmp_path}/mount/remote"
    assert "so is its parent" in lab.resume(tmp_path / "new", remote, ranks=1, exit_code=1)
    assert not (tmp_path / "mount").exists() and not list(tmp_path.glob("new/step*"))


def test_each_command_says_which_rows_are_lost(lab, moved, capsys, tmp_path):
    (root, remote), lost = moved, "rows of steps 5 to 12 are missing"
    (root / "mount/remote/logs").rename(tmp_path / "logs")
    assert lost in lab.resume(root / "a", remote, "--stop_at=14", ranks=1)
    for line, code in {
        f"diff {lab / 'straight'} {root}/a": 1,
        f"data {root}/a --step 3:13": 2,
        f"replay {root}/a --step 8": 2,
        f"inspect {root}/a": 0,
        f"report {root}/a --output {tmp_path}/page.html": 0,
    }.items():
        assert command(line.split()) == code
        assert lost in "".join(capsys.readouterr()), line
    shutil.copytree(tmp_path / "logs", root / "mount/remote/logs", dirs_exist_ok=True)
    lab.resume(root / "a", remote, ranks=1)
    assert_same_run(lab / "straight", root / "a")


def test_an_unsharded_upload_is_a_checkpoint_like_any_other(lab, tmp_path):
    flags = f"--remote_save_folder={tmp_path}/remote", "--save_interval_unsharded=2"
    lab.train(tmp_path / "a", *flags, "--stop_at=8", ranks=1)
    back = f"--load_path={tmp_path}/a/step4", RATE, "--stop_at=6"
    lab.train(tmp_path / "a", *flags, *back, ranks=1)
    shutil.rmtree(tmp_path / "remote/step6")
    output = lab.resume(tmp_path / "b", *flags, RATE, "--stop_at=6", ranks=1)
    assert "remote/step6-unsharded, at step 6" in output and "exact continuation." in output
    assert exact_rows(tmp_path / "b") == exact_rows(tmp_path / "a")
    assert len(list(tmp_path.glob("remote/abandoned/*/step6-unsharded/config.yaml"))) == 1


def test_a_node_that_missed_a_branch_gets_its_rows(lab, tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    lab.resume(a, *NODES, "--stop_at=12", work=partial(on_disks, (a, b)), ranks_per_node=1)
    lab.train(a, *NODES, f"--load_path={a}/step4", RATE, "--stop_at=10", ranks=1)
    branch = exact_rows(a)
    lab.resume(b, *NODES, RATE, work=partial(on_disks, (b, a)), ranks_per_node=1)
    assert exact_rows(a) == exact_rows(b) and exact_rows(b)[:10] == branch
    assert lab.indices(a) == lab.indices(b) == lab.indices("straight")
    (aside,) = b.glob("abandoned/*/metrics.jsonl")
    assert exact_rows(aside.parent) == exact_rows(lab / "straight")[4:12]
    assert [event["step"] for event in lab.events(b, "change")] == [4]


def pausing_at_step_three(argv):
    faults.at_step(3, lambda *_: os.kill(os.getpid(), signal.SIGSTOP))
    return faults.main(argv)


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path}-old")])
def test_a_job_whose_folder_is_replaced_stops_and_writes_nothing_there(lab, tmp_path, remove):
    run, flags = tmp_path / "run", ("--seed=1", "--save_interval=1", "--checkpoint.async=false")
    old = lab.start(run, *flags, ranks=1, work=pausing_at_step_three)
    wait_until(lambda: psutil.Process(old.processes[0].pid).status() == "stopped", old)
    remove(run)
    shutil.copytree(lab / "straight", run, symlinks=True)
    before = contents(run)
    old.send(signal.SIGCONT)
    assert old.wait(60) == [2] and "deleted, moved or replaced" in old.log.read_text()
    assert contents(run) == before


def under_another_name_on_rank_one(argv):
    return main([*argv, *(["--run_name=other"] if os.environ["RANK"] == "1" else [])])


def test_nodes_that_name_a_moved_run_differently_agree_on_its_id(lab, tmp_path):
    flags = f"--load_path={lab / 'straight/step4'}", "--stop_at=5"
    lab.train(tmp_path, *flags, work=under_another_name_on_rank_one)
    run_id = lab.events("straight", "start")[0]["run_id"].encode()
    assert [run_id in shard.read_bytes() for shard in tmp_path.glob("step5/shard-*")] == [True] * 2


def test_a_change_made_at_a_copy_stays_at_that_step_after_a_kill(lab, tmp_path):
    run, copy = tmp_path / "run", tmp_path / "step8"
    shutil.copytree(lab / "straight", run, symlinks=True)
    (run / "step8").rename(copy)
    killed = {"work": partial(faults.killed_after, 9), "exit_code": -signal.SIGKILL}
    lab.train(run, f"--load_path={copy}", RATE, ranks=1, **killed)
    assert "run/step8, at step 8" in lab.resume(run, RATE, "--stop_at=10", ranks=1)
    assert exact_rows(run)[:8] == exact_rows(lab / "straight")[:8]
