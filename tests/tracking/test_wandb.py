import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from olmo_resume.config import config_from_dict
from olmo_resume.runs.runlog import RunLog
from olmo_resume.runs.sinks import wandb_sink
from olmo_resume.runs.sinks.wandb_sink import WandbSink
from tests.deadlines import until
from tests.tracking import wandb_files
from tests.tracking.logs import CE, failing, row
from tests.tracking.wandb_server import Server

PER_PARAMETER = "optim/exp_avg_sq/transformer.blocks.0.att_proj.weight.avg"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The only host that the client knows. It has no login but the one that a test gives it."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with Server() as server:
        for name, value in {
            "HOME": str(tmp_path),
            "NETRC": str(tmp_path / "netrc"),
            "NO_PROXY": "127.0.0.1",
            "WANDB_BASE_URL": server.url,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        }.items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def offline(server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")


@pytest.fixture
def online(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "5e5a3e" * 6 + "0000")
    return server


def start(folder, rank=0, **settings):
    config = {
        "wandb": {"project": "p", "entity": "me", "name": "n", "group": "g"} | settings,
        "load_path": "https://me:sesame@host.invalid/step1?token=sesame",
        "canceled_check_interval": 5,
    }
    return WandbSink(config_from_dict(config), "abc123", folder, rank)


def train(folder, sink, steps, **extra):
    log = RunLog(folder)
    log.rewind(steps[0] - 1, "x")
    for step in steps:
        log.append(row(step))
        if sink:
            sink.row(row(step) | extra)
    log.close()


def steps_of(rows):
    return [row["global_step"] for row in rows]


def test_one_run_keeps_every_row_through_a_rollback_and_a_resume(tmp_path, offline, caplog):
    def process_state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        console = sys.stdout.write, sys.stderr.write, sys.excepthook
        return handlers, console, random.getstate(), np.random.get_state()[1].tolist()

    before, sink = process_state(), start(tmp_path)
    train(tmp_path, sink, range(1, 9), **{PER_PARAMETER: 0.25, "data/sources": {"a.npy": 1}})
    sink.event("spike", 8, instances=[{"source": "sesame"}])
    train(tmp_path, sink, range(5, 11))
    sink.event("stop", 10, state="failed", reason="s3://id:sesame@bucket is gone")
    assert process_state() == before
    sink.close()
    sink = start(tmp_path)
    train(tmp_path, sink, range(11, 13))
    sink.close()

    rows = wandb_files.rows(tmp_path)
    assert steps_of(rows) == [*range(1, 9), *range(5, 13)]
    assert all(sent[CE] == row(sent["global_step"])[CE] for sent in rows)
    assert rows[0][PER_PARAMETER] == 0.25
    runs = wandb_files.read(tmp_path, "run")
    assert {(r.run_id, r.project, r.entity, r.run_group, r.display_name) for r in runs} == {
        ("abc123", "p", "me", "g", "n")
    }
    assert all(run.resume for run in runs)  # Or a sync would keep only the last job.
    assert list(runs[-1].tags) == ["watching"]
    assert wandb_files.values(runs[0].config.update)["load_path"] == "https://host.invalid/step1"
    axes = {(at.glob_name, at.step_metric) for at in wandb_files.read(tmp_path, "metric")}
    assert ("*", "global_step") in axes
    assert [at.exit_code for at in wandb_files.read(tmp_path, "exit")] == [1, 0]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"sesame" not in written and b"s3://bucket is gone" in written
    assert not caplog.text


def test_olmos_keys_choose_the_ranks_and_the_steps(tmp_path, offline):
    start(tmp_path, rank=1).close()
    WandbSink(config_from_dict({}), "abc123", tmp_path, 0).row(row(1))
    assert not (tmp_path / "wandb").exists()
    sink = start(tmp_path, rank=1, rank_zero_only=False, log_interval=4)
    train(tmp_path, sink, range(1, 10))
    sink.row(row(10) | {"eval/c4/Perplexity": 9.0})
    sink.close()
    assert steps_of(wandb_files.rows(tmp_path)) == [4, 8, 10]
    assert wandb_files.read(tmp_path, "run")[0].run_id == "abc123-rank1"


def test_a_stuck_client_costs_bounded_memory_and_no_row(tmp_path, offline, monkeypatch, caplog):
    monkeypatch.setattr(wandb_sink, "MAX_QUEUED_BYTES", 10_000)
    sink = start(tmp_path)
    sink._worker.send_signal(signal.SIGSTOP)
    train(tmp_path, sink, range(1, 501))
    waiting = sink._queue.qsize()
    sink._worker.send_signal(signal.SIGCONT)
    sink.close()
    assert waiting < 30 and caplog.text.count("falling behind") == 1
    assert steps_of(wandb_files.rows(tmp_path)) == list(range(1, 501))


@pytest.mark.parametrize(
    ("fate", "words"), [(signal.SIGSTOP, "did not finish"), (signal.SIGKILL, "ended early")]
)
def test_a_hung_or_dead_client_is_only_a_warning(
    tmp_path, offline, monkeypatch, caplog, fate, words
):
    monkeypatch.setattr(wandb_sink, "CLOSE_SECONDS", 0.2)
    sink = start(tmp_path)
    (worker := sink._worker).send_signal(fate)
    train(tmp_path, sink, range(1, 301))
    until(lambda: fate == signal.SIGSTOP or words in caplog.text)
    sink.close()
    assert words in caplog.text and worker.wait(10) == -signal.SIGKILL


def test_with_no_login_rows_are_kept_offline(tmp_path, server, caplog):
    sink = start(tmp_path)
    train(tmp_path, sink, range(1, 4))
    sink.close()
    assert "Cannot log to W&B" in caplog.text and "API key" in caplog.text
    assert steps_of(wandb_files.rows(tmp_path)) == [1, 2, 3]


def test_online_a_resume_sends_what_was_missed_and_obeys_the_cancel_tag(tmp_path, online, caplog):
    sink = start(tmp_path)
    train(tmp_path, sink, range(1, 7))
    sink.close()
    assert (online.tags, sink.cancel_requested) == (["watching"], False)
    train(tmp_path, None, range(7, 9))
    online.tags.append("Cancelled")
    sink = start(tmp_path)
    train(tmp_path, sink, range(9, 11))
    try:
        until(lambda: sink.cancel_requested)
    finally:
        sink.close()
    assert steps_of(online.rows) == [*range(1, 11)]
    assert [sent["_step"] for sent in online.rows] == [*range(10)]
    assert (online.run, online.tags) == ("abc123", ["watching", "Cancelled"])
    sent = b"".join(online.bodies)
    assert b"sesame" not in sent and b"5e5a3e" not in sent


def test_a_login_made_later_brings_the_run_online_with_every_row(tmp_path, server):
    train(tmp_path, None, range(1, 5))
    (tmp_path / "wandb").mkdir()
    script = """
import os, sys
from olmo_resume.runs import history
from olmo_resume.runs.sinks import wandb_worker

job = dict(id="abc123", name="n", project="p", entity="me", group=None, tags=[], config={})
client = wandb_worker.Client(job | dict(folder=os.getcwd(), log_interval=1), sys.stdout)
for row in history.read_rows("."):
    if row["step"] == 3:
        with open(os.environ["NETRC"], "w") as netrc:
            netrc.write(f"machine {sys.argv[1]}\\n  login user\\n  password {'0' * 40}\\n")
        client.reconnect_at = 0
    client.row(row)
client.finish(0)
"""
    host = server.url.removeprefix("http://")
    subprocess.run([sys.executable, "-c", script, host], cwd=tmp_path, check=True, timeout=600)
    assert steps_of(server.rows) == [1, 2, 3, 4]


@pytest.mark.slow
def test_an_outage_at_the_start_loses_no_row(tmp_path, online, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    online.down = True
    sink = start(tmp_path)
    train(tmp_path, sink, range(1, 4))
    sink.close()
    assert "Cannot log to W&B" in caplog.text and online.bodies
    assert steps_of(wandb_files.rows(tmp_path)) == [1, 2, 3]


def test_an_outage_at_the_end_is_announced(tmp_path, online, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    caplog.set_level("INFO")
    sink = start(tmp_path)
    until(lambda: "Logging to W&B at" in caplog.text)
    online.down = True
    train(tmp_path, sink, range(1, 4))
    sink.close()
    assert "did not take the last rows in time" in caplog.text
    assert steps_of(wandb_files.rows(tmp_path)) == [1, 2, 3]


@pytest.mark.parametrize(("mode", "last"), [("offline", 9), ("online", 9), ("offline", 5)])
def test_rows_arrive_though_sigterm_reaches_every_process(tmp_path, request, mode, last):
    server = request.getfixturevalue(mode)
    sink = start(tmp_path)
    train(tmp_path, sink, range(1, 6))
    until(lambda: any(tmp_path.glob("wandb/*run-*/*.wandb")))
    time.sleep(0.5)
    (service,) = psutil.Process(sink._worker.pid).children()
    sink._worker.terminate()
    service.terminate()
    until(lambda: service.status() == psutil.STATUS_ZOMBIE)
    if last > 5:
        train(tmp_path, sink, range(6, last + 1))
    sink.close()
    assert steps_of(server.rows if server else wandb_files.rows(tmp_path)) == [*range(1, last + 1)]
    assert wandb_files.read(tmp_path, "exit")[-1].exit_code == 0


def test_the_summary_has_each_failure_and_its_cost(tmp_path, offline):
    sink = start(failing(tmp_path))
    sink.event("stop", 100, state="failed", reason="Step 101 is not finite.")
    sink.close()
    summary = {}
    for record in wandb_files.read(tmp_path, "summary"):
        summary |= wandb_files.values(record.update)
    assert [summary[f"failures/{key}"] for key in ("count", "seconds", "steps")] == [4, 97, 24]
    assert "wrong rank, which cost 24.0 s and 15 steps: The audit" in summary["failures/0002"]


def test_the_entity_is_the_users_own_and_a_long_tag_is_left_out(tmp_path, online, caplog):
    config = config_from_dict({"wandb": {"project": "p", "tags": ["short", "x" * 70]}})
    sink = WandbSink(config, "abc123", tmp_path, 0)
    train(tmp_path, sink, range(1, 4))
    sink.close()
    assert (steps_of(online.rows), online.tags) == ([1, 2, 3], ["short"])
    assert b"ai2-llm" not in b"".join(online.bodies) and "x" * 70 in caplog.text
