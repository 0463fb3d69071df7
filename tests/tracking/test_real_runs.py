"""diff, report and W&B, on what the real trainer writes."""

import os
import shutil
import signal

import pytest

from olmo_resume.commands.diff.compare import diff_runs
from olmo_resume.commands.report.page import write_report
from olmo_resume.train import main
from tests.deadlines import until
from tests.runs import Lab
from tests.tracking import wandb_files
from tests.tracking.logs import CE
from tests.trainer import faults

ACCEPT = "--checkpoint.on_mismatch=branch"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"), max_duration=12)
    lab.train("straight", ranks=1)
    return lab


def forgetting_adam(arguments):
    """A trainer whose restore loses the optimizer's step count."""
    faults.in_hook(
        "on_start", lambda job, _: faults.reset_adams_count(job.trainer.engine.optimizer)
    )
    return faults.main(arguments)


def dying_after_step_13(arguments):
    from olmo_resume.runs.sinks.wandb_sink import WandbSink

    send = WandbSink.row

    def fatal(sink, row):
        send(sink, row)
        if row["step"] == 13:
            os.kill(os.getpid(), signal.SIGKILL)

    WandbSink.row = fatal
    return main(arguments)


@pytest.mark.parametrize(
    ("override", "work", "cause", "words", "finding"),
    [
        ("--save_interval=4", main, None, None, None),
        ("--global_train_batch_size=4", main, "data", "batch_size: 8 -> 4", "smaller batch"),
        ("--optimizer.learning_rate=1e-3", main, "learning rate", "-> 0.001", "changed setting"),
        ("--optimizer.weight_decay=0.5", main, "setting", "0.1 -> 0.5", "changed setting"),
        ("--reset_optimizer_state", main, "learning rate", "reset_optimizer", "changed setting"),
        (ACCEPT, forgetting_adam, "state", "faulty restore", "faulty restore"),
    ],
)
def test_diff_names_what_a_real_resume_changed(
    lab, tmp_path, override, work, cause, words, finding
):
    shutil.copytree(lab / "straight", run := tmp_path / "run", symlinks=True)
    lab.train(run, f"--load_path={run / 'step5'}", override, ranks=1, work=work)
    result = diff_runs(lab / "straight", run)
    (resume,) = result["runs"][1]["resumes"]
    assert (result["first_difference"], result["cause"]) == (cause and 6, cause)
    assert [at["cause"] for at in resume["findings"]][:1] == ([finding] if finding else [])
    assert words in result["detail"] if cause else result["identical"] and resume["verified"]
    (summary,) = write_report([run], tmp_path / "report.html")
    assert (summary["state"], summary["steps_lost"]["restarts"]) == ("finished", 7)


def test_a_killed_and_resumed_run_is_one_wandb_run_with_every_step(tmp_path):
    lab = Lab(tmp_path, wandb={"project": "p"}, checkpoint={"async": False})
    assert lab.start("run", ranks=1, work=dying_after_step_13).wait(300) == [-signal.SIGKILL]
    until(lambda: wandb_files.read(lab / "run", "exit"))
    output = lab.resume("run")
    sent = wandb_files.rows(lab / "run")
    assert {row["global_step"]: row[CE] for row in sent} == {
        row["step"]: row[CE] for row in lab.rows("run")
    }
    assert len(lab.rows("run")) == 30 and "WARNING" not in output
    assert {run.run_id for run in wandb_files.read(lab / "run", "run")} == {
        lab.events("run", "start")[0]["run_id"]
    }
    moment = "optim/exp_avg_sq/transformer.blocks.0.att_proj.weight"
    names = {f"{moment}.{statistic}" for statistic in ("avg", "max", "min", "norm")}
    assert names | {"optim/clipping_rate", "throughput/device/tokens_per_second"} <= set(sent[-1])
