"""Real jobs under `launch`, on loopback, against the run that never stopped."""

import os
import signal
from pathlib import Path

import pytest

from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.commands.main import main
from olmo_resume.launch.left_out import leave_out, left_out, record_of
from olmo_resume.runs import history
from tests.deadlines import until
from tests.launch.nodes import SABOTAGED, Nodes, family_of, is_running, sabotaged_lab
from tests.runs import assert_same_run

EACH_STEP, ENDLESS = "--recovery.interval=1", "--max_duration=100000"
HYBRID = "--fsdp.sharding_strategy=HYBRID_SHARD"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = sabotaged_lab(tmp_path_factory.mktemp("launch"), max_duration=12, save_interval=1000)
    lab.train("straight", ranks=1)
    return lab


def summary(nodes):
    return [(e["kind"], e["node"], e["source"], e["ranks"]) for e in nodes.events("recovery")]


def stop_and_compare(lab, nodes, *names):
    (lab / "slow").unlink(missing_ok=True)
    (nodes.run / "STOP").touch()
    assert nodes.end(*names) == [0] * len(names), nodes.output()
    straight = f"{nodes.run.name}-straight"
    lab.train(straight, ENDLESS, f"--stop_at={nodes.step()}", ranks=1)
    assert_same_run(lab / straight, nodes.run)


def test_a_lost_rank_and_a_lost_node_cost_two_steps_and_read_no_checkpoint(lab):
    with Nodes(lab, "lost", "--nnodes=2:3", EACH_STEP, "--no_pre_train_checkpoint") as nodes:
        nodes.plant("a", "step4", "kill")
        nodes.plant("b", "step9", "kill-node")
        nodes.start("a", "b", "c")
        assert nodes.end("a", "c") == [0, 0], nodes.output()
    assert summary(nodes) == [("rank failed", "a", "memory", 3), ("node lost", "b", "memory", 2)]
    assert all(e["steps"] <= 2 and e["seconds"] > 0 for e in nodes.events("recovery"))
    assert "Rank 0 on a was killed by SIGKILL." in nodes.output()
    assert list(local_steps(nodes.run)) == [12]
    assert [event["state"] for event in nodes.events("stop")] == ["finished"]
    assert_same_run(lab / "straight", nodes.run)


def test_a_recovery_is_no_new_job_and_leaves_no_save_out(lab, tmp_path):
    """It keeps the settings that it began with, and counts stop_after from its first step."""
    words = "--stop_after=7", "--save_interval=2", "--nproc-per-node=2"
    with Nodes(lab, "alone", *words) as nodes:
        nodes.plant("a", "step5", "kill")
        nodes.start("a")
        nodes.until(nodes.step)
        text = lab.config.read_text()
        try:
            lab.config.write_text("not: [a config")
            assert nodes.end("a") == [0], nodes.output()
        finally:
            lab.config.write_text(text)
    assert list(local_steps(nodes.run)) == [0, 2, 4, 6, 7] and len(nodes.events("recovery")) == 1
    with Nodes(lab, "alone") as again:
        again.start("a")
        assert again.end("a") == [0], again.output()
    assert_same_run(lab / "straight", nodes.run)


def test_short_memory_is_said_and_the_disk_is_used(lab):
    with Nodes(lab, "short", "--snapshot-memory=0.0001", "--save_interval=3") as nodes:
        nodes.plant("a", "step8", "kill")
        nodes.start("a")
        assert nodes.end("a") == [0], nodes.output()
    assert "memory is short" in nodes.output() and "goes on from the disk" in nodes.output()
    assert summary(nodes) == [("rank failed", "a", "disk", 1)]
    assert_same_run(lab / "straight", nodes.run)


@pytest.mark.parametrize(
    ("words", "exit_code"),
    [(["--d_modle=8"], 2), (["--context_parallel=2"], 2), (["--optimizer.learning_rate=1e9"], 3)],
)
def test_a_fault_that_would_recur_ends_the_job_at_once(lab, words, exit_code):
    with Nodes(lab, f"recurs{exit_code}", *words) as nodes:
        nodes.start("a")
        assert nodes.end("a") == [exit_code], nodes.output()
    assert "Going on" not in nodes.output() and "Traceback" not in nodes.output()


def test_a_job_that_gives_up_saves_its_snapshot_and_says_why_in_its_status(lab):
    with Nodes(lab, "gives-up", "--nnodes=2", "--wait-for-nodes=1", EACH_STEP) as nodes:
        nodes.plant("b", "step6", "kill-node")
        nodes.start("a", "b")
        assert nodes.end("a") == [1], nodes.output()
    status = history.read_status(nodes.run)
    assert (status["state"], status["exit_code"]) == ("failed", 1)
    assert "Too few nodes remain" in status["reason"]
    assert 3 <= status["step"] == status["saved_step"] == max(local_steps(nodes.run))
    assert summary(nodes) == [("node lost", "b", "memory", 1)]
    lab.train("gives-up", "--try_load_latest_save", ranks=1)
    assert_same_run(lab / "straight", nodes.run)


def test_a_job_that_gives_up_with_no_snapshots_records_its_failure(lab):
    with Nodes(lab, "no-snapshots", "--max-restarts=0", "--recovery.interval=null") as nodes:
        nodes.plant("a", "step3", "kill")
        nodes.start("a")
        assert nodes.end("a") == [1], nodes.output()
    status = history.read_status(nodes.run)
    assert (status["state"], status["step"], status["exit_code"]) == ("failed", 2, 1)
    assert summary(nodes) == [("rank failed", "a", None, 0)]


def test_a_failure_after_a_stop_does_not_train_on(lab):
    with Nodes(lab, "stopped", SABOTAGED, ENDLESS) as nodes:
        nodes.plant("a", "close", "raise")
        nodes.start("a")
        nodes.until(nodes.step)
        (nodes.run / "STOP").touch()
        nodes.until(lambda: not nodes.host.running or nodes.events("recovery"))
        assert nodes.events("recovery") == [] and nodes.end("a") == [1], nodes.output()
    assert history.read_status(nodes.run)["state"] == "stopped"


def test_a_failure_while_going_back_does_not_resume_the_old_history(lab):
    lab.train("back", "--stop_at=4", "--save_interval=2", ranks=1)
    back = "--try_load_latest_save=false", f"--load_path={lab / 'back/step2'}", "--stop_after=1"
    with Nodes(lab, "back", SABOTAGED, *back) as nodes:
        nodes.plant("a", "take-over", "kill")
        nodes.start("a")
        assert nodes.end("a") == [0], nodes.output()
    assert "killed by SIGKILL" in nodes.output() and list(local_steps(nodes.run)) == [0, 2, 3]


def test_a_node_stays_out_of_a_folder_that_only_the_script_knows(lab, tmp_path):
    leave_out(tmp_path, "a", "it is wrong")
    script = tmp_path / "own.py"
    arguments = [str(lab.config), f"--save_folder={tmp_path}"]
    script.write_text(f"from olmo_resume.train import main\nexit(main({arguments}))\n")
    with Nodes(lab, "unused", f"--script={script}") as nodes:
        nodes.start("a")
        assert nodes.end("a") == [1], nodes.output()
    assert "Left out: a." in nodes.output() and not local_steps(tmp_path)


@pytest.mark.slow
def test_a_node_that_loses_its_gpu_is_left_out_and_the_job_goes_on(lab, tmp_path):
    """On this machine, its agent is only said to have seen one."""
    script = tmp_path / "own.py"
    script.write_text(
        "import os, dataclasses\nfrom olmo_resume import train\n"
        "from olmo_resume.launch import attempt\n"
        "if os.environ['OLMO_RESUME_NODE'] == 'b' and attempt.current().number:\n"
        "    os.environ['CUDA_VISIBLE_DEVICES'] = '-1'\n"
        "    had_one = dataclasses.replace(attempt.current(), gpus=1)\n"
        "    attempt.current = lambda: had_one\n"
        "train.run()\n"
    )
    with Nodes(lab, "no-gpu", "--nnodes=1:2", f"--script={script}") as nodes:
        nodes.plant("b", "step3", "kill")
        nodes.start("a", "b")
        assert nodes.end("a", "b") == [0, 0], nodes.output()
    assert "Node b had 1 GPU(s), and now shows 0." in nodes.output()
    assert [(kind, node) for kind, node, *_ in summary(nodes)] == [("rank failed", "b")] * 3
    assert_same_run(lab / "straight", nodes.run)


def test_data_that_is_away_at_a_recovery_is_no_mistake_of_the_users(tmp_path, monkeypatch):
    """Exit 2 would keep Slurm from requeueing the job."""
    monkeypatch.setenv("OLMO_RESUME_REMOTE_TIMEOUT", "1")
    lab = sabotaged_lab(tmp_path)
    with Nodes(lab, "away", ENDLESS, "--max-restarts=1") as nodes:
        nodes.start("a")
        nodes.train_on()
        rank = family_of(nodes.pid("a"))[2]
        os.kill(rank, signal.SIGSTOP)
        Path(lab.paths[0]).unlink()
        os.kill(rank, signal.SIGKILL)
        assert nodes.end("a") == [1], nodes.output()
    assert lab.paths[0] in history.read_status(nodes.run)["reason"]


def test_nothing_outlives_an_agent_that_is_killed(lab, tmp_path):
    script = tmp_path / "own.py"
    script.write_text(
        "import subprocess\nfrom olmo_resume.train import run\n"
        "subprocess.Popen(['sleep', '600'], start_new_session=True)\nrun()\n"
    )
    with Nodes(lab, "killed", f"--script={script}", ENDLESS, EACH_STEP) as nodes:
        nodes.start("a")
        nodes.train_on()
        family = family_of(nodes.pid("a"))
        held = [os.readlink(path) for path in Path(f"/proc/{family[0]}/fd").iterdir()]
        assert len(family) == 4 and any("memfd:olmo-resume" in name for name in held)
        for pid in family[1:]:
            os.kill(pid, signal.SIGSTOP)
        os.kill(family[0], signal.SIGKILL)
        until(lambda: not any(map(is_running, family)), nodes.output)


def test_nodes_join_and_leave_with_no_step_repeated_and_a_stranger_is_refused(lab):
    """One that was left out joins as soon as its file is removed."""
    (lab / "slow").touch()
    (lab / "moving").mkdir()
    leave_out(lab / "moving", "b", "its fan has failed")
    with Nodes(lab, "moving", "--nnodes=1:3", "--last-call=1", ENDLESS) as nodes:
        nodes.start("a")
        nodes.train_on()
        nodes.start("stranger", words=["--seed=1"])
        nodes.start("keyless", key="")
        nodes.start("b")
        nodes.until(lambda: "Node b runs no ranks" in nodes.output())
        record_of(nodes.run, "b").unlink()
        nodes.until(lambda: nodes.events("recovery"))
        assert list(local_steps(nodes.run)) == [0]
        nodes.signal_all("b", signal.SIGTERM)
        assert nodes.end("stranger", "keyless", "b") == [2, 2, 0], nodes.output()
        assert "was not signed with its key" in nodes.output()
        nodes.until(lambda: nodes.events("recovery")[1:])
        stop_and_compare(lab, nodes, "a")
    assert summary(nodes) == [("node joined", "b", "memory", 2), ("node left", "b", "memory", 1)]
    assert [event["steps"] for event in nodes.events("recovery")] == [0, 0]


@pytest.mark.slow
def test_a_frozen_rank_0_loses_the_folder_and_comes_back_to_a_job_whose_host_is_left_out(lab):
    (lab / "frozen").mkdir()
    leave_out(lab / "frozen", "a", "it is wrong")
    (lab / "slow").touch()
    with Nodes(lab, "frozen", "--nnodes=1:3", "--node-timeout=5", ENDLESS, EACH_STEP) as nodes:
        nodes.plant("b", "step5", "freeze-node")
        nodes.start("a", "b", "c")
        nodes.until(lambda: nodes.events("recovery"))
        nodes.thaw("b")
        nodes.until(lambda: nodes.events("recovery")[1:])
        nodes.signal_all("a", signal.SIGTERM)
        assert nodes.end("a", "b", "c") == [0, 0, 0], nodes.output()
    assert summary(nodes) == [("node lost", "b", "memory", 1), ("node joined", "b", "memory", 2)]
    assert "Node a runs no ranks: it is wrong. To use it again, remove" in nodes.output()
    assert history.read_status(nodes.run)["state"] == "preempted"
    lab.train("frozen-straight", ENDLESS, f"--stop_at={nodes.step()}", ranks=1)
    assert_same_run(lab / "frozen-straight", nodes.run)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "source"), [([HYBRID], "memory"), ([], "disk")])
def test_the_loss_of_two_neighbours_needs_the_disk_unless_a_replica_is_whole(lab, layout, source):
    (lab / "slow").touch()
    with Nodes(lab, f"two-{source}", "--nnodes=1:3", ENDLESS, EACH_STEP, *layout) as nodes:
        nodes.start("a", "b", "c")
        nodes.train_on()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            nodes.signal_all("b", number)
            nodes.signal_all("c", number)
        nodes.until(lambda: nodes.events("recovery")[1:])
        stop_and_compare(lab, nodes, "a")
    assert {event["source"] for event in nodes.events("recovery")} == {source}
    assert ("has lost every copy" in nodes.output()) == (source == "disk")


@pytest.mark.slow
def test_hung_and_frozen_ranks_are_named_and_the_hosts_loss_ends_the_others(lab):
    words = "--nnodes=2", "--hang_timeout=8", "--node-timeout=3", ENDLESS, EACH_STEP
    with Nodes(lab, "hung", *words) as nodes:
        nodes.plant("b", "step3", "hang")
        nodes.plant("b", "step6", "freeze")
        nodes.plant("a", "step9", "kill-node")
        nodes.start("a", "b")
        assert nodes.end("b") == [1], nodes.output()
    hung, frozen = nodes.events("recovery")
    assert "waiting for rank 1" in hung["cause"] and "frozen" in frozen["cause"]
    assert summary(nodes) == [("rank failed", "b", "memory", 2)] * 2
    assert "The node at --rdzv-endpoint is lost" in nodes.output()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nnodes=3:2", "is not a number of nodes"),
        ("--nnodes=2", "needs a place to meet"),
        ("--rdzv_endpoint=gpu1:99999", "is not a host and a port"),
        ("--nproc_per_node=0", "is not a number of ranks"),
        ("--standalone", "does not need torchrun's --standalone"),
        ("--script=none.py", "is not a file"),
    ],
)
def test_a_mistaken_option_is_named(capsys, words, message):
    assert main(["launch", words, "config.yaml"]) == 2
    assert message in capsys.readouterr().err


def test_a_node_is_left_out_by_any_file_of_its_name(tmp_path):
    leave_out(tmp_path, "gpu1.lab@::1:0,1#2/", "it is wrong")
    (tmp_path / "left-out/gpu2.lab").touch()
    (tmp_path / "left-out/gpu3.txt").write_bytes(b"\xef\xbb\xbfits fan\r\n")
    assert left_out(tmp_path) == {
        "gpu1.lab@::1:0,1#2/": "it is wrong",
        "gpu2.lab": "no reason is recorded",
        "gpu3": "its fan",
    }
