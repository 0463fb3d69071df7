"""The real trainer, on Slurm and under elastic torchrun, through everything that stops a job."""

import json
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from olmo_resume.runs import history
from tests.audit import wrong
from tests.cluster.conftest import until
from tests.launch.nodes import sabotaged_lab
from tests.runs import Lab, assert_same_run

pytestmark = pytest.mark.cluster

PACED = Path(__file__).with_name("paced.py")
# At the slow pace no test outlasts these steps, and the rest then take seconds.
STEPS = 120
HYBRID = "--fsdp.sharding_strategy=HYBRID_SHARD"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("survival"), max_duration=STEPS, save_interval=4)
    lab.train("straight", "--save_interval=1000", ranks=1)
    return lab


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow").touch()
    return tmp_path / "slow"


def is_training(folder, start):
    """Whether that start, counted from 1, has saved and then logged a step."""
    events = history.read_events(folder) if folder.exists() else []
    starts = [place for place, event in enumerate(events) if event["event"] == "start"]
    if len(starts) < start:
        return False
    first = events[starts[start - 1]]["step"]
    saves = [e["step"] for e in events[starts[start - 1] :] if e["event"] == "save"]
    return max(saves, default=0) > first and history.last_row(folder)["step"] > max(saves)


def test_one_submission_survives_preemption_and_a_time_limit(cluster, lab, slow):
    run = lab / "slurm"
    job = cluster.submit(
        *(slow.parent, "train.sbatch", lab.config, f"--save_folder={run}"),
        *("--save_num_checkpoints_to_keep=2", HYBRID),
        options=["--nodes=2", "--time=60"],
        TRAIN_SCRIPT=PACED,
    )
    job.until(lambda: is_training(run, 1))
    cluster.run("sbatch", "--partition=high", "--nodes=4", "--output=/dev/null", "--wrap=true")

    # The limit is lowered under the running job, and raised again for the next attempt.
    job.until(lambda: is_training(run, 2))
    hours, minutes, seconds = map(int, job["RunTime"].split(":"))
    job.update(f"TimeLimit={hours * 60 + minutes + 1 + (seconds > 10)}")
    job.until(lambda: job["Restarts"] == "2" and job["JobState"] == "PENDING")
    job.update("TimeLimit=60")
    slow.unlink()

    assert job.end() == ("COMPLETED", 0, 2), job.log()
    assert_same_run(lab / "straight", run)
    stops, resumes = lab.events("slurm", "stop"), lab.events("slurm", "resume")
    assert [stop["state"] for stop in stops] == ["preempted", "preempted", "finished"]
    assert [stop["reason"] for stop in stops[:2]] == ["received SIGTERM", "received SIGUSR1"]
    for stop, resume in zip(stops[:2], resumes, strict=True):
        assert (resume["step"], resume["abandoned"]) == (stop["step"], None)


def test_one_submission_outlives_its_faulty_ranks_and_nodes_with_no_requeue(cluster, tmp_path):
    lab = sabotaged_lab(
        tmp_path,
        callbacks=[wrong.entry(nodes=["node2"], step=6)],
        max_duration=24,
        save_interval=3,
        recovery={"interval": 1},
        audit={"interval": 4},
    )
    faults = {"node1.step11": "kill", "node3.step14": "kill-node", "node4.step20": "freeze-node"}
    for name, action in faults.items():
        (lab / "faults" / name).write_text(action)
    words = lab.config, f"--save_folder={lab / 'run'}"
    job = cluster.submit(tmp_path, "train.sbatch", *words, options=["--nodes=4"])
    job.until(lambda: "node3 is lost" in job.log())
    cluster.run("scontrol", "update", "NodeName=node3", "State=DOWN", "Reason=test")
    try:
        assert job.end() == ("COMPLETED", 0, 0), job.log()
    finally:
        cluster.run("scontrol", "update", "NodeName=node3", "State=RESUME")
    assert [(e["kind"], e["node"], e["source"]) for e in lab.events("run", "recovery")] == [
        ("node left out", "node2", "disk"),
        ("rank failed", "node1", "memory"),
        ("node lost", "node3", "memory"),
        ("node lost", "node4", "memory"),
    ]
    lab.train("straight", ranks=1)
    assert_same_run(lab / "straight", lab / "run")


def test_an_elastic_torchrun_job_loses_a_node_and_goes_on_with_two(cluster, lab, slow):
    """node1 has rank 0, whose loss torchrun survives only if the ranks keep their own store."""
    name, log = "elastic", slow.parent / "log"
    run, host = lab / name, "node3"

    def agent(node):
        words = [
            *("env", f"AGENT={node}", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"),
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=5"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={host}:29400"),
            *(f"--rdzv-id={name}", "--rdzv-conf=last_call_timeout=10", "--", PACED),
            *(lab.config, f"--save_folder={run}", "--save_num_checkpoints_to_keep=2"),
        ]
        with log.open("a") as file:
            command = cluster.command(node, *words)
            return subprocess.Popen(command, cwd=slow.parent, stdout=file, stderr=file)

    def is_training_on_three():
        assert agents[host].poll() is None, log.read_text()
        starts = lab.events(name, "start") if run.exists() else []
        return starts and starts[-1]["ranks"] == 3 and is_training(run, len(starts))

    agents = {node: agent(node) for node in ("node1", "node2", "node3")}
    until(is_training_on_three, log.read_text)
    for process in cluster.processes(AGENT="node1"):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    agents.pop("node1").wait(600)
    slow.unlink()

    assert [agent.wait(600) for agent in agents.values()] == [0, 0], log.read_text()
    assert [node["host"] for node in lab.events(name, "start")[-1]["nodes"]] == list(agents)
    resume = lab.events(name, "resume")[-1]
    assert resume["step"] > 0 and resume["abandoned"] is None
    assert_same_run(lab / "straight", run)


def test_verify_passes_across_three_replicas_that_cut_their_sequences(cluster, lab, tmp_path):
    flags = "--steps=6", HYBRID, "--context_parallel=2", "--reduce_group_size=2"
    job = cluster.submit(tmp_path, "verify.sbatch", lab.config, *flags, options=["--nodes=3"])
    assert job.end() == ("COMPLETED", 0, 0), job.log()
    report = json.loads((tmp_path / f"olmo-verify-{job.number}.json").read_text())
    assert report["passed"] and "on 4 ranks (2 nodes)" in report["trials"][2]["plan"]
    assert [trial["promise"] for trial in report["trials"]] == ["exact"] * 5
    assert [node["host"] for node in report["nodes"]] == ["node1", "node2", "node3"]
    assert "node1, node2, node3: device " in job.log() and "PASSED" in job.log()
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".log"]
