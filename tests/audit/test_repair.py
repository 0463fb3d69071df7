"""Real jobs with a wrong rank, against the run on sound hardware."""

import itertools
import json
import signal
from functools import partial

import pytest
import torch.distributed as dist

from olmo_resume import Callback
from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.commands.main import main
from olmo_resume.launch.left_out import left_out
from tests.audit.wrong import entry
from tests.launch.nodes import Nodes
from tests.runs import Lab, assert_same_run, exact_rows
from tests.trainer import faults

DROPOUT = {"residual_dropout": 0.1, "n_layers": 1}
HALF_RATE = "--optimizer.learning_rate=1.5e-3"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    lab = Lab(folder, model=DROPOUT, max_duration=12, save_interval=2, audit={"interval": 5})
    lab.train("sound", ranks=1)
    return lab


def wrong(**args):
    return f"--callbacks={json.dumps([entry(**args)])}"


def audits(lab, name):
    return [(e["step"], e["result"], e.get("ranks")) for e in lab.events(name, "audit")]


def failed_checks(lab, name):
    return [event for event in lab.events(name, "check") if event["result"] != "verified"]


def test_a_wrong_rank_is_named_at_the_next_audit_and_the_next_start_repairs_the_run(lab):
    """It errs only in the backward pass. One checkpoint is kept, here and in the remote folder."""
    keeps = "--save_num_checkpoints_to_keep=1", f"--remote_save_folder={lab / 'remote'}"
    fault = wrong(ranks=[1], step=7, backward=True)
    output = lab.train("named", *keeps, fault, ranks=3, exit_code=1)
    (event,) = lab.events("named", "audit")
    assert (event["step"], event["ranks"], event["to_step"], event["steps"]) == (10, [1], 5, 6)
    assert f"rank 1 on {event['hosts'][0]} (cpu) gave other bits than the other ranks" in output
    assert list(left_out(lab / "named")) == event["hosts"]
    assert list(local_steps(lab / "named")) == [4] and len(lab.rows("named")) == 5

    assert "though it was left out" in lab.resume("named", *keeps)
    assert_same_run(lab / "sound", lab / "named")
    assert failed_checks(lab, "named") == [] and lab.status("named")["audited_step"] == 12
    assert list(local_steps(lab / "named")) == [12]


def test_the_last_step_is_audited_and_two_ranks_are_both_suspects(lab):
    flags = "--audit.interval=auto", "--stop_at=3"
    output = lab.train("last", *flags, wrong(ranks=[0], step=3), exit_code=1)
    assert audits(lab, "last") == [(3, "undecided", [0, 1])] and "too few ranks" in output
    assert list(local_steps(lab / "last")) == [0]


def test_a_folders_first_checkpoint_is_audited_so_that_a_repair_has_one_to_return_to(lab):
    lab.train("first", "--no_pre_train_checkpoint", wrong(ranks=[0], step=1), exit_code=1)
    assert audits(lab, "first") == [(2, "undecided", [0, 1])] and not local_steps(lab / "first")


@pytest.mark.slow
def test_a_rollback_that_a_wrong_rank_would_cause_is_never_made(lab):
    flags = "--spikes.action=rollback", "--audit.interval=auto"
    fault = wrong(ranks=[2], step=4, factor=1e300)
    lab.train("spiked", *flags, "--spikes.recheck=false", fault, ranks=3, exit_code=1)
    assert audits(lab, "spiked") == [(3, "failed", [2])]
    lab.resume("spiked", *flags, ranks=1)
    assert lab.events("spiked", "rollback") == []
    assert exact_rows(lab / "spiked") == exact_rows(lab / "sound")


def test_a_change_of_settings_among_the_spoiled_steps_is_repeated_at_its_step(lab):
    change = HALF_RATE, "--reset_optimizer_state"
    lab.train("changed", f"--load_path={lab / 'sound/step8'}", *change, ranks=1)
    fault = wrong(ranks=[1], step=7)

    def run(*flags, **options):
        return lab.resume("repeated", *flags, **options)

    run(fault, work=partial(faults.killed_after, 9), exit_code=-signal.SIGKILL)
    run(fault, *change, exit_code=1)
    assert audits(lab, "repeated") == [(9, "undecided", [0, 1])]
    other_code = "--callbacks=[{name: examples.new_callback.CautiousSteps}]"
    assert "--stop_at=8, and then" in run(*change, other_code, ranks=1, exit_code=2)
    assert "The steps up to 8 are trained again" in run(*change)
    expected = exact_rows(lab / "sound")[:8] + exact_rows(lab / "changed")
    assert exact_rows(lab / "repeated") == expected and failed_checks(lab, "repeated") == []


@pytest.mark.slow
def test_a_resume_on_a_wrong_rank_names_it_and_blames_no_code(lab):
    lab.train("moved", "--stop_at=3", ranks=1)
    lab.resume("moved", wrong(ranks=[0]), ranks=3, exit_code=1)
    assert audits(lab, "moved") == [(3, "failed", [0])] and failed_checks(lab, "moved") == []
    assert list(local_steps(lab / "moved")) == [0, 2, 3]


@pytest.mark.slow
def test_steps_that_a_node_spoiled_before_it_went_are_trained_again(lab):
    """The job is killed between audits. The next has other nodes, and they pass an audit after
    the very step that shows the difference."""
    killed = {"work": partial(faults.killed_after, 9), "exit_code": -signal.SIGKILL}
    on = {name: {"environment": {"OLMO_RESUME_NODE": name}} for name in ("old", "new")}
    lab.train("gone", wrong(ranks=[1], step=7), **killed, **on["old"])
    lab.resume("gone", "--audit.interval=9", **on["new"])
    assert audits(lab, "gone") == [(8, "not covered", None), (9, "failed", None)]
    assert_same_run(lab / "sound", lab / "gone")
    assert failed_checks(lab, "gone") == []


def test_under_launch_the_node_is_left_out_and_the_job_goes_on(lab, capsys):
    """It hosts the rendezvous. The run has no checkpoint from before its first audit."""
    flags = "--nnodes=2:3", "--recovery.interval=1", "--no_pre_train_checkpoint"
    with Nodes(lab, "launched", *flags, wrong(nodes=["a"], step=7)) as nodes:
        nodes.start("a", "b", "c")
        assert nodes.end("a", "b", "c") == [0, 0, 0], nodes.output()
    assert [(e["step"], e["nodes"]) for e in nodes.events("audit")] == [(10, ["a"])]
    assert [(e["kind"], e["ranks"]) for e in nodes.events("recovery")] == [("node left out", 2)]
    assert list(left_out(nodes.run)) == ["a"]
    assert_same_run(lab / "sound", nodes.run)

    assert main(["status", str(nodes.run), "--json"]) == 0
    status, rows = json.loads(capsys.readouterr().out), lab.rows("launched")
    assert [(each["kind"], each["steps"]) for each in status["failures"]] == [("wrong rank", 6)]
    trained = sum(row["throughput/step_seconds"] for row in rows)
    elapsed = rows[-1]["throughput/time"] - nodes.events("start")[0]["time"]
    assert status["training_share"] == pytest.approx(trained / elapsed)


class Drifts(Callback):
    """Ranks that have run different numbers of microbatches differ, though all are sound."""

    changes_training = False

    def on_model(self, model):
        calls = itertools.count()

        def drift(module, inputs, output):
            return output * (1 + 0.01 * next(calls))

        model.transformer.ln_f.register_forward_hook(drift)
        if dist.get_rank() == 2:
            next(calls)


@pytest.mark.slow
def test_code_that_does_not_repeat_itself_gets_no_rank_accused(lab):
    lab.train("drifting", f"--callbacks=[{{name: {__name__}.Drifts}}]", "--stop_at=1", ranks=3)
    assert audits(lab, "drifting") == [(1, "not repeatable", None)]


class CountsPasses(Callback):
    changes_training = False

    def __init__(self):
        self.passes, self.sizes = 0, []

    def on_model(self, model):
        model.transformer.ln_f.register_forward_hook(self.count)

    def count(self, module, inputs, output):
        self.passes += 1
        self.sizes.append(len(output))

    def after_step(self, step):
        step.log("passes", self.passes + len(self.sizes))


def test_audits_mislead_no_callback_and_name_a_slow_rank(lab):
    callbacks = [entry(ranks=[1], factor=1, seconds=0.06), {"name": f"{__name__}.CountsPasses"}]
    output = lab.train("slow", "--audit.interval=1", f"--callbacks={json.dumps(callbacks)}")
    assert [(result, ranks) for _, result, ranks in audits(lab, "slow")] == [("slow", [1])]
    assert "The slowest in each of the last 8 steps was rank 1 on " in output
    rows = exact_rows(lab / "slow")
    assert [row.pop("passes") for row in rows] == [4 * step for step in range(1, 13)]
    assert rows == exact_rows(lab / "sound")
