"""What a job decides, with nodes that are only their reports."""

from dataclasses import replace

import pytest

from olmo_resume.commands.launch.layout import busy_share, busy_share_when_fitted
from olmo_resume.config import load_config
from olmo_resume.launch.attempt import GOES_ON, Moment, Status
from olmo_resume.launch.coordinator import Coordinator, line_up
from olmo_resume.launch.protocol import Node, Outcome, Phase, Policy, Report, Work
from tests.runs import Lab


class Job:
    """Its first node is the host. Each has one rank."""

    def __init__(
        self,
        names,
        busy=lambda shape: 1.0,
        *,
        fitted=None,
        keeps_shape=False,
        takes_snapshots=True,
        left_out=(),
        **policy,
    ):
        self.reports, self.lost, self.now = {}, {}, 0.0
        for name in names:
            self.add(name, left_out=dict.fromkeys(left_out, "it is wrong"))
        policy = Policy(**{"min_nodes": 1, "max_nodes": len(names)} | policy)
        host = self.reports[names[0]].node
        self.coordinator = Coordinator(
            host,
            policy,
            busy,
            busy_when_fitted=fitted,
            keeps_shape=keeps_shape,
            takes_snapshots=takes_snapshots,
            now=0.0,
        )
        self.change(names[0], met=True)
        self.settle()

    def add(self, name, **fields):
        self.reports[name] = Report(Node(name, name, "127.0.0.1", 1, 1), **fields)

    def change(self, name, **fields):
        self.reports[name] = replace(self.reports[name], **fields)

    def work(self, name, **fields):
        work = self.reports[name].work
        work = work if work.attempt == self.order.attempt else Work(self.order.attempt)
        self.change(name, work=replace(work, **fields))

    def train(self, step):
        self.work(self.active[0], first_step=0, last_step=Moment(step, self.now))
        self.settle()

    def fail(self, name, exit_code=-9):
        self.work(
            name, outcome=Outcome(exit_code, f"{name} failed.", self.now, self.active.index(name))
        )
        self.settle()

    def end_in_order(self, exit_code=GOES_ON):
        for name in self.active:
            self.work(name, outcome=Outcome(exit_code))
        self.settle()

    def lose(self, *names):
        self.lost |= dict.fromkeys(names, "it is silent")
        self.settle()

    def settle(self, seconds=10):
        """Let time pass, with each node that is not lost doing as it is told."""
        for _ in range(seconds):
            self.now += 1
            order = self.coordinator.update(self.reports, self.lost, self.now)
            for name in self.reports.keys() - self.lost.keys():
                if not order.is_running or name not in self.active:
                    self.change(name, done_with=order.attempt)

    @property
    def order(self):
        return self.coordinator.order

    @property
    def active(self):
        return [node.name for node in self.order.active]

    @property
    def end(self):
        return (self.order.exit_code, self.order.reason) if self.order.phase is Phase.END else None


def test_a_spare_takes_the_lost_nodes_place_and_the_host_keeps_rank_0():
    job = Job(["n9", "n10", "n2", "n1", "n11"], max_nodes=4)
    assert job.active == ["n9", "n1", "n2", "n10"]
    job.train(7)
    job.lose("n1")
    assert job.active == ["n9", "n11", "n2", "n10"]
    (lost,) = job.order.interruptions
    assert (lost.kind, lost.node, lost.last_step.step) == ("node lost", "n1", 7)


def test_nodes_that_the_layout_cannot_use_wait_until_enough_have_come():
    job = Job("abcd", lambda shape: None if len(shape) % 2 else 1.0, max_nodes=9)
    job.lose("b")
    assert (job.active, [node.name for node in job.order.idle]) == (["a", "c"], ["d"])
    job.train(1)
    assert job.order.phase is Phase.RUN
    job.add("e")
    job.settle()
    assert job.order.phase is Phase.PAUSE
    job.end_in_order()
    assert job.active == ["a", "c", "d", "e"]
    assert [each.kind for each in job.order.interruptions] == ["node joined"] * 2


def test_a_node_that_joins_as_another_dies_is_used_at_once():
    job = Job("ab", max_nodes=3)
    job.add("c")
    job.lose("b")
    assert (job.order.attempt, job.active) == (1, ["a", "c"])


@pytest.mark.parametrize("options", [{"min_nodes": 3}, {"keeps_shape": True}])
def test_too_few_nodes_wait_for_more_and_then_end_the_job(options):
    job = Job("abc", wait_seconds=30, **options)
    job.lose("b")
    assert job.order.phase is Phase.STOP
    job.add("d")
    job.settle()
    assert job.active == ["a", "d", "c"]
    job.lose("c")
    job.settle(30)
    assert job.end[0] == 1 and "Too few nodes remain: 2" in job.end[1]


def test_a_job_ends_once_it_would_be_too_idle_but_not_for_how_it_began(tmp_path):
    config = load_config(Lab(tmp_path, global_train_batch_size=16).config)  # 8 microbatches.
    job = Job("abcdefgh", busy_share(config), max_idle=0.4, wait_seconds=1)
    job.lose("h")
    assert job.end[0] == 1 and "idle for 43% of each step" in job.end[1]
    job = Job("abcdefg", busy_share(config), max_idle=0.3)
    job.lose("g")
    assert len(job.active) == 6 and job.end is None


@pytest.mark.parametrize("exit_code", [GOES_ON, -9, 1, 2])
def test_a_job_that_gives_up_tries_once_to_save_on_the_nodes_that_remain(exit_code):
    job = Job("abc", min_nodes=3, wait_seconds=1)
    job.train(7)
    job.lose("b")
    assert (job.order.phase, job.active) == (Phase.SAVE, ["a", "c"])
    job.end_in_order(exit_code)
    assert job.end[0] == 1 and "Too few nodes remain: 2" in job.end[1]


def test_a_job_whose_last_save_finishes_the_run_has_not_failed():
    job = Job("ab", min_nodes=2, wait_seconds=1)
    job.train(7)
    job.lose("b")
    job.end_in_order(0)
    assert job.end == (0, "")


@pytest.mark.parametrize("options", [{"takes_snapshots": False}, {"keeps_shape": True}])
def test_a_job_gives_up_at_once_if_it_has_no_snapshot_that_it_could_save(options):
    job = Job("ab", min_nodes=2, wait_seconds=1, **options)
    job.train(7)
    job.lose("b")
    assert job.end[0] == 1 and job.order.attempt == 0


def test_expert_parallel_yields_only_when_no_nodes_that_remain_can_run_it(tmp_path):
    config = load_config(Lab(tmp_path, model={"moe": {"experts": 8}}, expert_parallel=4).config)
    job = Job("abcde", busy_share(config), fitted=busy_share_when_fitted(config), max_idle=0.5)
    assert len(job.active) == 4
    job.lose("d", "e")
    assert job.active == ["a", "b", "c"] and job.end is None


def test_the_layout_must_suit_every_stage(tmp_path):
    stages = [{"at": 5, "set": {"context_parallel": 2}}]
    busy = busy_share(load_config(Lab(tmp_path, stages=stages).config))
    assert [busy((1,) * count) is not None for count in (1, 2, 3)] == [False, True, False]


@pytest.mark.parametrize("exit_code", [2, 3])
def test_a_fault_that_would_recur_ends_the_job_with_its_own_code(exit_code):
    job = Job("ab")
    job.work("a", outcome=Outcome(1))
    job.fail("b", exit_code)
    assert (job.end, job.order.attempt) == ((exit_code, ""), 0)


def test_a_refusal_of_fewer_ranks_is_no_mistake_of_the_users():
    job = Job("ab")
    job.train(3)
    job.lose("b")
    job.fail("a", 2)
    assert job.end[0] == 1 and "cannot go on with 1 rank." in job.end[1]


def test_a_joiner_that_the_ranks_refuse_is_left_out_until_it_is_started_again():
    job = Job("a", max_nodes=2)
    job.train(1)
    job.add("b")
    job.settle()
    job.end_in_order()
    job.fail("a", 2)
    job.train(2)
    assert (job.active, job.order.phase) == (["a"], Phase.RUN)
    job.lose("b")
    job.reports["b2"] = Report(job.reports["b"].node._replace(id="b2"))
    job.settle()
    assert job.order.phase is Phase.PAUSE


def test_a_node_that_lacks_a_gpu_is_the_one_that_waits():
    a, b, c = (Node(name, name, "", 1, ranks) for name, ranks in zip("abc", (8, 7, 8), strict=True))
    assert line_up((), [a, b, c], a) == [a, c, b]


def test_failures_are_put_up_with_only_while_the_run_gets_further():
    job = Job("a")
    for step in range(1, 60):
        job.train(step)
        job.fail("a")
    for _ in range(4):
        assert job.end is None
        job.train(59)
        job.fail("a", 1)
    assert job.order.phase is Phase.SAVE
    job.end_in_order()
    assert job.end == (1, "5 attempts in a row got no further. a failed.")


def test_max_restarts_counts_failures_and_not_joins():
    job = Job("a", max_nodes=2, max_restarts=1)
    job.train(1)
    job.add("b")
    job.settle()
    job.end_in_order()
    job.fail("b")
    assert job.end is None
    job.fail("b")
    assert job.order.phase is Phase.SAVE
    job.end_in_order()
    assert job.end[0] == 1 and "--max-restarts" in job.end[1]


def test_a_node_that_fails_again_and_again_is_left_out():
    job = Job("abc")
    for _ in range(3):
        assert job.active == ["a", "b", "c"]
        job.fail("b", 1)
    assert job.active == ["a", "c"] and job.end is None


def test_a_host_that_is_left_out_runs_no_ranks_and_still_stops_the_job():
    job = Job("abc", left_out="c")
    job.change("b", left_out={"a": "it is wrong"})
    job.end_in_order()
    assert job.active == ["b"]
    assert [each.cause for each in job.order.interruptions] == ["Node a is left out: it is wrong."]
    job.change("a", signalled=True)
    job.settle()
    assert job.order.phase is Phase.SAVE
    job.end_in_order()
    assert job.end == (0, "")


def test_a_run_that_was_stopped_is_not_trained_on_after_a_failure():
    job = Job("ab")
    job.work("a", status=Status("stopped", 5, "the file STOP", None), outcome=Outcome(0))
    job.lose("b")
    assert job.end == (0, "")


def test_a_signal_during_a_pause_ends_the_job_only_once_it_has_saved():
    job = Job("ab")
    job.change("a", signalled=True)
    for state, end in (("running", None), ("preempted", (0, ""))):
        job.work("a", status=Status(state, 5, None, None))
        job.end_in_order()
        assert job.end == end
