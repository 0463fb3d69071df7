"""Decides from the nodes' reports what the job does next. No files, sockets or clock of its own."""

import logging
import re
import signal
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from olmo_resume.launch.attempt import GOES_ON, Interruption, Kind, Moment
from olmo_resume.launch.protocol import (
    WOULD_RECUR,
    Node,
    Order,
    Outcome,
    Phase,
    Policy,
    Report,
    has_saved,
)

log = logging.getLogger(__name__)

# Given each node's ranks: the share of a step that they are busy, or None if they cannot be used.
Busy = Callable[[tuple[int, ...]], float | None]

MAX_FAILURES_IN_A_ROW = 5  # Without getting further.
_FAILURES_TO_LEAVE_OUT = 3  # Of those, on one node.
SECONDS_TO_REPORT = 15.0  # For ranks that have met a fault which would recur.
_SECONDS_TO_STOP = 120.0
_SECONDS_TO_GATHER_JOINERS = 1.0


def line_up(last: Sequence[Node], available: Sequence[Node], host: Node) -> list[Node]:
    """The nodes in the order in which to use them.

    Rank 0, which holds the run folder, is on the one node that the job cannot lose. Others keep
    their places, where their snapshots are, and newcomers fill the gaps. One with an unusual
    count of ranks, as after the loss of a GPU, is the likeliest not to fit, and comes last.
    """

    def by_name(node: Node) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", node.name)] + [node.id]

    present = set(available)
    new = sorted(present - set(last), key=by_name)
    lineup = []
    for node in last:
        if node in present:
            lineup.append(node)
        elif new:
            lineup.append(new.pop(0))
    usual = statistics.mode(node.ranks for node in available or [host])
    return sorted([*lineup, *new], key=lambda node: (node != host, node.ranks != usual))


def _ranks(nodes: Sequence[Node]) -> int:
    return sum(node.ranks for node in nodes)


def _shape(nodes: Sequence[Node]) -> tuple[int, ...]:
    return tuple(node.ranks for node in nodes)


def _count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"


class Coordinator:
    """Runs in the agent that hosts the job's store. `update` moves `order` on."""

    def __init__(
        self,
        host: Node,
        policy: Policy,
        busy: Busy,
        *,
        busy_when_fitted: Busy | None = None,
        keeps_shape: bool,
        takes_snapshots: bool,
        now: float,
    ) -> None:
        """With `keeps_shape`, the run's bits depend on its ranks, so all attempts have the same.

        `busy_when_fitted` is for a job that has lost so many nodes that its layout must yield.
        """
        self._busy_when_fitted = busy_when_fitted or busy
        self.order = Order()
        self._host = host
        self._policy = policy
        self._busy = busy
        self._keeps_shape = keeps_shape
        self._takes_snapshots = takes_snapshots
        self._since = self._now = now  # Of the present phase; of this update.
        self._reports: Mapping[str, Report] = {}
        self._lost: Mapping[str, str] = {}
        self._losses: dict[Node, tuple[str, float]] = {}  # In this attempt.
        self._judged, self._waiting_said = True, False
        self._joiners: tuple[Node, ...] = ()
        self._joiners_since = self._not_before = now
        self._unrecorded: list[Interruption] = []
        self._began: Moment | None = None
        self._last_step: Moment | None = None
        self._stepped = False  # In this attempt.
        self._furthest = -1  # The step of the failure that got furthest,
        self._blamed: list[str | None] = []  # and the node of each failure since.
        self._restarts = 0
        self._gives_up: str | None = None  # Why. A last attempt may still save.
        self._unfit: dict[Node, str] = {}  # Left out until their agents are started again.
        self._proven: set[Node] = set()  # They have trained in this job.
        self._widest: tuple[Node, ...] = ()

    def update(self, reports: Mapping[str, Report], lost: Mapping[str, str], now: float) -> Order:
        """`reports` has each node's last, by id. `lost` says why some count as lost."""
        self._reports = reports
        self._lost = lost
        self._now = now
        if self.order.phase is Phase.MEET:
            self._meet()
        elif self.order.phase is not Phase.END:
            self._follow_attempt()
            if self.order.is_running:
                self._watch()
            elif self._all_have_stopped():
                if not self._judged:
                    self._judged, self._since = True, now
                    self._judge()
                if self.order.phase is Phase.STOP:
                    self._go_on()
        return self.order

    @property
    def _host_is_signalled(self) -> bool:
        return self._reports[self._host.id].signalled

    def _enter(self, phase: Phase, *, grace_seconds: float = 0.0) -> None:
        self.order = replace(self.order, phase=phase, grace_seconds=grace_seconds)
        self._since = self._now

    def _end(self, exit_code: int, reason: str = "") -> None:
        step = self._last_step or self._began
        self.order = replace(
            self.order,
            phase=Phase.END,
            exit_code=exit_code,
            reason=reason,
            began=self._began,
            interruptions=tuple(self._unrecorded),
            last_step=step.step if step else 0,
        )

    # The nodes.

    def _present(self) -> list[Report]:
        return [r for r in self._reports.values() if not (r.gone or r.node.id in self._lost)]

    def _left_out(self) -> dict[str, str]:
        found = (item for report in self._present() for item in report.left_out.items())
        unfit = {node.name: why for node, why in self._unfit.items() if node.id not in self._lost}
        return unfit | dict(found)

    def _available(self) -> list[Node]:
        order, left_out = self.order, self._left_out()
        return [
            report.node
            for report in self._present()
            if report.node.name not in left_out
            if order.is_running or report.done_with >= order.attempt
        ]

    def _choose(self, available: Sequence[Node]) -> tuple[Node, ...]:
        """The most of them that the layout can use."""
        lineup = tuple(line_up(self.order.active, available, self._host))
        for busy in (self._busy, self._busy_when_fitted) if self._widest else (self._busy,):
            for count in range(min(len(lineup), self._policy.max_nodes), 0, -1):
                shape = _shape(lineup[:count])
                if self._keeps_shape and self._widest and shape != _shape(self._widest):
                    continue
                if busy(shape) is not None:
                    return lineup[:count]
        return ()

    def _outcomes(self) -> dict[Node, Outcome]:
        works = ((node, self._reports[node.id].work) for node in self.order.active)
        return {n: w.outcome for n, w in works if w.attempt == self.order.attempt and w.outcome}

    # An attempt.

    def _meet(self) -> None:
        if any(report.met for report in self._reports.values()):
            self._enter(Phase.STOP)
            self._go_on()
        elif self._host_is_signalled:
            self._end(128 + signal.SIGTERM, "The job was stopped before its nodes had met.")
        elif self._now - self._since > self._policy.start_seconds + self._policy.last_call_seconds:
            self._end(
                1,
                f"Only {len(self._present())} of the {self._policy.min_nodes} nodes that --nnodes "
                "asks for have come. Start the others, with the same --rdzv-endpoint.",
            )

    def _follow_attempt(self) -> None:
        if self._judged:
            return
        outcomes = self._outcomes()
        for node in self.order.active:
            report = self._reports[node.id]
            if (work := report.work).attempt == self.order.attempt:
                if self._began is None and work.first_step is not None:
                    self._began = Moment(work.first_step, self._now)
                if work.last_step and node == self.order.active[0]:
                    self._last_step, self._stepped = work.last_step, True
                    self._unrecorded.clear()
                    self._proven.update(self.order.active)
            if node in outcomes and outcomes[node].exit_code == 0:
                continue  # Its work is done, whatever becomes of it.
            if report.gone and node not in outcomes:
                self._losses.setdefault(node, ("its agent has given up", self._now))
            elif node.id in self._lost and not report.gone:
                self._losses.setdefault(node, (self._lost[node.id], self._now))

    def _watch(self) -> None:
        codes = [outcome.exit_code for outcome in self._outcomes().values()]
        if self._losses:
            self._enter(Phase.STOP)
        elif any(code in WOULD_RECUR for code in codes):
            self._enter(Phase.STOP, grace_seconds=SECONDS_TO_REPORT)
        elif len(codes) == len(self.order.active) or set(codes) - {0, GOES_ON}:
            self._enter(Phase.STOP)
        elif self._host_is_signalled and self._host not in self.order.active:
            self._enter(Phase.SAVE)
        elif self.order.phase is Phase.RUN and self._stepped:
            self._admit_joiners()

    def _admit_joiners(self) -> None:
        available, active = self._available(), self.order.active
        chosen = self._choose(available) if len(available) > len(active) else ()
        joiners = tuple(node for node in chosen if node not in active)
        if _ranks(chosen) <= _ranks(active):
            joiners = ()
        if joiners != self._joiners:
            self._joiners, self._joiners_since = joiners, self._now
        elif joiners and self._now - self._joiners_since >= _SECONDS_TO_GATHER_JOINERS:
            self._enter(Phase.PAUSE)

    def _all_have_stopped(self) -> bool:
        if self._judged:
            return True
        present = [report for report in self._present() if report.node in self.order.active]
        late = [report.node for report in present if report.done_with < self.order.attempt]
        if late and self._now - self._since < _SECONDS_TO_STOP:
            return False
        for node in late:
            self._losses.setdefault(node, ("it has not stopped its ranks", self._now))
        return True

    # Between attempts.

    def _judge(self) -> None:
        """End the job, or note why it needs another attempt."""
        outcomes = self._outcomes()
        codes = {outcome.exit_code for outcome in outcomes.values()}
        failures = {n: each for n, each in outcomes.items() if each.exit_code not in (0, GOES_ON)}
        recurring = [each for each in failures.values() if each.exit_code in WOULD_RECUR]
        work = self._reports[self.order.active[0].id].work
        status = work.status if work.attempt == self.order.attempt else None
        if self._gives_up and codes != {0}:
            self._end(1, self._gives_up)
        elif recurring and not self._losses:
            self._judge_refusal(recurring[0])
        elif codes == {0} and len(outcomes) == len(self.order.active):
            self._end(0)
        elif status and status.state == "stopped":  # Another attempt would train on.
            first = outcomes.get(self.order.active[0])
            is_clean = first is not None and first.exit_code == 0
            if not is_clean:
                log.error("Step %d is saved, but the stopped job then failed.", status.step)
            self._end(0 if is_clean else 1)
        elif status and status.state == "preempted" and status.exit_code == 1:
            self._end(1)  # Its time is up, and its uploads are for the next job.
        elif self._losses or failures:
            self._note_failure(failures)
        elif self._host_is_signalled and has_saved(status):
            self._end(1 if status and status.exit_code else 0)
        else:
            self._note_orderly_end()

    def _judge_refusal(self, outcome: Outcome) -> None:
        """It ends the job with its own code, unless a change of nodes brought it about."""
        ranks = _ranks(self.order.active)
        is_refusal = outcome.exit_code == 2 and not self._stepped
        newcomers = [node for node in self.order.active if node not in self._proven]
        if is_refusal and self._proven and newcomers:  # As for other devices, or missing files.
            for node in newcomers:
                self._unfit[node] = "the ranks refused to start with it"
                cause = f"Node {node.name} is left out of this job. {outcome.cause}"
                self._note("node left out", cause, node, outcome.time)
        elif is_refusal and ranks < _ranks(self._widest):
            self._end(1, f"The run cannot go on with {_count(ranks, 'rank')}. {outcome.cause}")
        else:
            self._end(outcome.exit_code)

    def _note(self, kind: Kind, cause: str, node: Node | None, time: float) -> None:
        name = node.name if node else None
        ranks = _ranks(self.order.active)
        self._unrecorded.append(Interruption(kind, cause, name, time, self._last_step, ranks))
        is_fault = kind in ("rank failed", "node lost", "node left out")
        log.log(logging.WARNING if is_fault else logging.INFO, "%s", cause)

    def _note_failure(self, failures: Mapping[Node, Outcome]) -> None:
        for node, (why, time) in self._losses.items():
            self._note("node lost", f"Node {node.name} is lost: {why}.", node, time)
        if self._losses:
            self._count_failure(None)
            return
        # Ranks that exit by themselves may only have missed one that was killed.
        first = min(failures.values(), key=lambda each: (each.exit_code > 0, each.time))
        node_of_rank = [node for node in self.order.active for _ in range(node.ranks)]
        blamed = None if first.rank is None else node_of_rank[first.rank]
        self._note("rank failed", first.cause, blamed, first.time)
        self._count_failure(blamed)
        if blamed and self.order.phase is Phase.STOP:  # It has not given up.
            self._leave_out_if_unfit(blamed)
        if first.exit_code > 0:  # As after a storage fault, which may pass.
            self._not_before = self._now + 2 ** (len(self._blamed) - 1) - 1

    def _count_failure(self, blamed: Node | None) -> None:
        step = self._last_step.step if self._last_step else -1
        if step > self._furthest:
            self._furthest, self._blamed = step, []
        self._blamed.append(blamed.name if blamed else None)
        self._restarts += 1
        cause, limit = self._unrecorded[-1].cause, self._policy.max_restarts
        if limit is not None and self._restarts > limit:
            self._give_up(
                f"The job has used its {_count(limit, 'restart')} (--max-restarts). {cause}"
            )
        elif len(self._blamed) >= MAX_FAILURES_IN_A_ROW:
            self._give_up(f"{len(self._blamed)} attempts in a row got no further. {cause}")

    def _give_up(self, reason: str) -> None:
        """Snapshots go with the job, so the nodes that remain get one try at saving the last."""
        nodes = self._choose(self._available())
        # A node that leaves has had the job save, and one that is left out has spoiled the steps.
        kinds = {each.kind for each in self._unrecorded} - {"node left", "node left out"}
        if self._gives_up or not (self._takes_snapshots and self._last_step and kinds and nodes):
            self._end(1, self._gives_up or reason)
            return
        self._gives_up = reason
        log.warning("The job gives up, and first saves what its snapshots hold.")
        self._begin(nodes)

    def _leave_out_if_unfit(self, node: Node) -> None:
        rest = [other for other in self._available() if other != node]
        if self._blamed.count(node.name) >= _FAILURES_TO_LEAVE_OUT and not self._obstacle(rest):
            self._unfit[node] = "its ranks fail again and again"
            log.warning("Node %s is left out of this job: %s.", node.name, self._unfit[node])

    def _note_orderly_end(self) -> None:
        left_out = self._left_out()
        before = len(self._unrecorded)
        for node in self.order.active:
            if node.name in left_out:
                cause = f"Node {node.name} is left out: {left_out[node.name].rstrip('.')}."
                self._note("node left out", cause, node, self._now)
                self._furthest = -1  # The run goes back, and is no less healthy for that.
            elif self._reports[node.id].signalled:
                self._note("node left", f"Node {node.name} was asked to stop.", node, self._now)
        for node in self._joiners:
            self._note("node joined", f"Node {node.name} joins the job.", node, self._now)
        if len(self._unrecorded) == before:
            self._note("signal", "A rank was signalled, and its agent was not.", None, self._now)
            self._count_failure(None)

    def _obstacle(self, available: Sequence[Node]) -> str | None:
        """Why the job cannot go on with these nodes."""
        policy, chosen = self._policy, self._choose(available)
        if len(available) < policy.min_nodes:
            names = ", ".join(sorted(self._left_out()))
            advice = f" Left out: {names}. See left-out/ in the run folder." if names else ""
            return (
                f"Too few nodes remain: {len(available)}, where --nnodes asks for "
                f"{policy.min_nodes}.{advice}"
            )
        if not self._widest:
            return None  # If none of them fit, the ranks say best what is wrong.
        if not chosen:
            needs = "determinism: fixed" if self._keeps_shape else "the run's layout"
            return f"Too few nodes remain: {len(available)}, which {needs} cannot use."
        idle, widest_idle = (
            1 - (self._busy_when_fitted(_shape(n)) or 0) for n in (chosen, self._widest)
        )
        if _ranks(chosen) < _ranks(self._widest) and idle > max(policy.max_idle, widest_idle):
            return (
                f"The {_count(_ranks(chosen), 'rank')} that remain would be idle for {idle:.0%} "
                "of each step, which is more than --max-idle allows."
            )
        return None

    def _go_on(self) -> None:
        """Begin the next attempt, or wait for the nodes that it needs."""
        available = self._available()
        if obstacle := self._obstacle(available):
            alone = self._policy.max_nodes == 1 and len(self._reports) == 1
            patience = 0.0 if alone or self._host_is_signalled else self._policy.wait_seconds
            if self._now - self._since >= patience:
                self._give_up(obstacle)
            elif not self._waiting_said:
                self._waiting_said = True
                log.warning("%s Waiting up to %g s for more.", obstacle, patience)
        elif self._now >= self._not_before:
            everyone = line_up((), available, self._host)[: self._policy.max_nodes]
            self._begin(self._choose(available) or tuple(everyone))

    def _begin(self, active: tuple[Node, ...]) -> None:
        self.order = Order(
            phase=Phase.SAVE if self._gives_up else Phase.RUN,
            attempt=self.order.attempt + 1,
            active=active,
            idle=tuple(report.node for report in self._present() if report.node not in active),
            left_out=self._left_out(),
            began=self._began,
            interruptions=tuple(self._unrecorded),
        )
        self._widest = max(self._widest, active, key=_ranks)
        self._losses, self._joiners = {}, ()
        self._judged = self._stepped = self._waiting_said = False
        spares = len(self._available()) - len(active)
        log.info(
            "%s with %s on %s%s.",
            "Saving" if self._gives_up else "Going on" if self.order.attempt else "Starting",
            _count(_ranks(active), "rank"),
            _count(len(active), "node"),
            f", and {_count(spares, 'spare')}" if spares else "",
        )
