"""One node of a job that recovers: torch's elastic agent, with ranks that are forked warm.

torch's loop starts the ranks, watches them, and has them stopped and started again when one fails
or the rendezvous has news. `_Attempts` stands for the rendezvous there, and follows the job's
orders. How often to try again is the job's affair, so the loop's own count has no limit.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    Worker,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import (
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from olmo_resume.checkpoint.memory.client import Holder, Holders
from olmo_resume.checkpoint.memory.server import SnapshotServer
from olmo_resume.config import TrainConfig
from olmo_resume.errors import OlmoResumeError
from olmo_resume.launch import left_out
from olmo_resume.launch.attempt import GOES_ON, PAUSE, Attempt
from olmo_resume.launch.coordinator import SECONDS_TO_REPORT
from olmo_resume.launch.endpoint import Endpoint
from olmo_resume.launch.forks import ForkServer, Rank
from olmo_resume.launch.protocol import (
    WOULD_RECUR,
    Node,
    Order,
    Outcome,
    Phase,
    Policy,
    Work,
    has_saved,
)
from olmo_resume.launch.rendezvous import Membership, Stopwatch
from olmo_resume.storage.retry import TRAINED_VARIABLE

log = logging.getLogger(__name__)

_MONITOR_SECONDS, _HURRIED_SECONDS = 0.05, 0.01
_SECONDS_TO_LISTEN = 10.0  # After that, a rank is taken to have no handler for signals.
_SECONDS_TO_DIE = 60.0
_SECONDS_BETWEEN_LOOKS = 2.0  # At left-out/.


@dataclass(frozen=True)
class NodeParts:
    """What an agent works with."""

    arguments: tuple[str, ...]
    config: TrainConfig | None  # None for a script whose arguments are no config.
    fitted_config: Callable[[tuple[int, ...]], TrainConfig | None]  # To each node's ranks.
    endpoint: Endpoint
    policy: Policy
    membership: Membership
    forks: ForkServer
    snapshots: SnapshotServer
    gpus: int
    hosts: bool
    received: Callable[[], int | None]  # The first signal that asked this node to stop.

    @property
    def node(self) -> Node:
        return self.membership.report.node


def outcome_of(ranks: Sequence[Rank], node_name: str) -> Outcome | None:
    """How a node's ranks have ended. None while some run, and none has failed."""
    failed = [rank for rank in ranks if rank.exit_code not in (None, 0, GOES_ON)]
    if not failed:
        codes = [rank.exit_code for rank in ranks if rank.exit_code is not None]
        return Outcome(max(codes)) if len(codes) == len(ranks) else None
    # The others may only have missed one that was killed.
    rank = min(failed, key=lambda r: (r.exit_code not in WOULD_RECUR, (r.exit_code or 0) > 0))
    code, name = rank.exit_code or 1, f"Rank {rank.number} on {node_name}"
    if code < 0:
        known = {each.value: each.name for each in signal.Signals}
        cause = f"{name} was killed by {known.get(-code, -code)}."
        return Outcome(code, cause, time.time(), rank.number)
    if rank.status and rank.status.exit_code and rank.status.reason:
        return Outcome(code, rank.status.reason, time.time(), rank.culprit)
    return Outcome(code, f"{name} exited with {code}.", time.time(), rank.number)


class _LeftOut:
    """Keeps the node's report up with the run's `left-out/`, which the user may change any time."""

    def __init__(self, parts: NodeParts) -> None:
        self.folder = parts.config.save_folder if parts.config else None
        self._membership = parts.membership
        self._lock = threading.Lock()  # So that no older reading replaces a newer.
        threading.Thread(target=self._keep_reading, name="left-out", daemon=True).start()

    def read(self) -> None:
        with self._lock, suppress(OSError):  # While its disk is away, the last reading holds.
            if self.folder:
                self._membership.update(left_out=left_out.left_out(self.folder))

    def _keep_reading(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            self.read()


class _Attempts(RendezvousHandler):
    """Gives this node its place in each attempt of the job. Without one, it waits as a spare."""

    def __init__(self, parts: NodeParts) -> None:
        self._parts = parts
        self.order = Order()  # That began the attempt.
        self.is_over = False  # For this node.
        self.leaving = False  # A signal has stopped this node, and the job may go on.
        self._idle_because: str | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        parts, membership = self._parts, self._parts.membership
        while (order := membership.order()).phase is not Phase.END and not self.leaving:
            membership.update(signalled=parts.received() is not None)
            if order.attempt > membership.report.done_with:
                if parts.node not in (*order.active, *order.idle):
                    parts.snapshots.holdings.clear()  # The job has gone on without it.
                if order.is_running and parts.node in order.active:
                    self.order = order
                    self.is_over = False
                    self._idle_because = None
                    place = RendezvousStoreInfo(parts.endpoint.host, order.store_port)
                    index = order.active.index(parts.node)
                    return RendezvousInfo(membership.store, index, len(order.active), place)
                membership.update(done_with=order.attempt)
            if order.is_running:
                self._say_why_idle(order)
            # After a failure it stays, so that what only its memory holds can still be saved.
            is_needed = order.phase is Phase.STOP and parts.node in order.active
            self.leaving = membership.report.signalled and not (parts.hosts or is_needed)
            time.sleep(_HURRIED_SECONDS if order.phase is Phase.STOP else _MONITOR_SECONDS)
        raise RendezvousGracefulExitError

    def _say_why_idle(self, order: Order) -> None:
        node, config = self._parts.node, self._parts.config
        reasons = {**order.left_out, **self._parts.membership.report.left_out}
        if node in order.active or self._idle_because == (why := reasons.get(node.name, "spare")):
            return
        self._idle_because = why
        if node.name not in reasons:
            log.info("Node %s waits as a spare.", node.name)
            return
        record = left_out.record_of(config.save_folder, node.name) if config else None
        advice = f" To use it again, remove {record}." if record and record.exists() else ""
        log.warning("Node %s runs no ranks: %s.%s", node.name, why.rstrip("."), advice)

    def num_nodes_waiting(self) -> int:
        """Once an attempt is over, all of its nodes wait for the next."""
        return len(self.order.active) if self.is_over else 0

    def is_closed(self) -> bool:
        return self.leaving or self._parts.membership.order().phase is Phase.END

    def set_closed(self) -> None:
        self.leaving = True

    def shutdown(self) -> bool:
        self._parts.membership.part()
        return True

    def get_backend(self) -> str:
        return "c10d"

    def get_run_id(self) -> str:
        return self._parts.membership.report.node.id


class NodeAgent(SimpleElasticAgent):
    def __init__(self, parts: NodeParts) -> None:
        self._parts, self._attempts = parts, _Attempts(parts)
        self._left_out = _LeftOut(parts)
        self._stopwatch, self._started_at = Stopwatch(), 0.0
        self._suspended_at: float | None = None
        self._outcome: Outcome | None = None
        self._has_trained = False
        spec = WorkerSpec(
            role="trainer",
            local_world_size=parts.node.ranks,
            rdzv_handler=self._attempts,
            entrypoint="olmo_resume.train",
            max_restarts=sys.maxsize,
            monitor_interval=_MONITOR_SECONDS,
        )
        super().__init__(spec)

    def run_to_the_end(self) -> Order | None:
        """Return the job's last order, or None if this node has left a job that goes on."""
        try:
            self.run()
            order = self._parts.membership.order()
        finally:
            self._attempts.shutdown()
        return order if order.phase is Phase.END else None

    def _assign_worker_ranks(
        self, store: Any, group_rank: int, group_world_size: int, spec: WorkerSpec
    ) -> list[Worker]:
        """From the order. torch's way waits on the store, for nodes that may die meanwhile."""
        counts = [node.ranks for node in self._attempts.order.active]
        first = sum(counts[:group_rank])
        total = sum(counts)
        return [
            Worker(local, first + local, first + local, total, total)
            for local in range(spec.local_world_size)
        ]

    def _config_under(self, order: Order) -> TrainConfig | None:
        """A layout that never fitted is a mistake, which the first attempt's ranks refuse."""
        parts = self._parts
        if not order.attempt:
            return parts.config
        config = parts.fitted_config(tuple(node.ranks for node in order.active))
        if config and config != parts.config and parts.hosts:
            log.warning("To fit these nodes, expert_parallel is %d.", config.expert_parallel)
        return config

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        parts, order = self._parts, self._attempts.order
        current = Attempt(
            number=order.attempt,
            arguments=parts.arguments,
            config=self._config_under(order),
            holders=Holders(
                active=tuple(Holder(n.name, n.address, n.port) for n in order.active),
                idle=tuple(Holder(n.name, n.address, n.port) for n in order.idle),
                token=parts.snapshots.token,
                attempt=order.attempt,
            ),
            gpus=parts.gpus,
            began=order.began,
            interruptions=order.interruptions,
        )
        environments = [self._environment(worker_group, each) for each in worker_group.workers]
        parts.forks.start(current, environments)
        self._started_at = self._stopwatch.read()
        self._suspended_at = None
        self._outcome = None
        return {local: rank.pid for local, rank in enumerate(parts.forks.ranks)}

    def _environment(self, group: WorkerGroup, worker: Worker) -> dict[str, str]:
        """As torchrun sets it."""
        variables = {
            "RANK": worker.global_rank,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_RANK": worker.local_rank,
            "LOCAL_WORLD_SIZE": len(group.workers),
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "MASTER_ADDR": group.master_addr,
            "MASTER_PORT": group.master_port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_RUN_ID": self._parts.snapshots.token[:8],
            "TORCHELASTIC_RESTART_COUNT": self._attempts.order.attempt,
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
            left_out.NAME_VARIABLE: self._parts.node.name,
            TRAINED_VARIABLE: "1" if self._has_trained else "",
        }
        return {name: str(value) for name, value in variables.items()}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        order = self._parts.membership.order()
        goes_on = order.is_running and order.attempt == self._attempts.order.attempt
        self._look_at_ranks()
        self._pass_on_signals(order.phase if goes_on else Phase.STOP)
        self._attempts.is_over = not goes_on or self._outcome is not None
        has_failed = self._outcome is not None and self._outcome.exit_code not in (0, GOES_ON)
        return RunResult(WorkerState.FAILED if has_failed else WorkerState.HEALTHY)

    def _look_at_ranks(self) -> None:
        parts, ranks = self._parts, self._parts.forks.ranks
        parts.forks.refresh()
        self._outcome = outcome_of(ranks, parts.node.name) or self._suspension()
        self._report_work()

    def _report_work(self) -> None:
        first, number = self._parts.forks.ranks[0], self._attempts.order.attempt
        self._left_out.folder = first.folder or self._left_out.folder
        self._has_trained |= first.last_step is not None
        work = Work(number, first.first_step, first.last_step, first.status, self._outcome)
        self._parts.membership.update(work=work)

    def _suspension(self) -> Outcome | None:
        """The other ranks would wait for hang_timeout, and a rank that is alone for good."""
        parts, now = self._parts, self._stopwatch.read()
        rank = next((rank for rank in parts.forks.ranks if rank.suspended), None)
        self._suspended_at = (self._suspended_at or now) if rank else None
        limit = parts.policy.silence_seconds
        if rank and self._suspended_at and now - self._suspended_at > limit:
            cause = f"Rank {rank.number} on {parts.node.name} has been frozen for {limit:g} s."
            return Outcome(-signal.SIGSTOP, cause, time.time(), rank.number)
        return None

    def _pass_on_signals(self, phase: Phase) -> None:
        received = self._parts.received()
        self._parts.membership.update(signalled=received is not None)
        number = received or {Phase.PAUSE: PAUSE, Phase.SAVE: signal.SIGTERM}.get(phase)
        is_late = self._stopwatch.read() - self._started_at > _SECONDS_TO_LISTEN
        for rank in self._parts.forks.ranks:
            if number and (rank.listening or is_late):
                rank.send(number)

    def _stop_workers(self, worker_group: WorkerGroup, *_: object, **__: object) -> None:
        parts, membership = self._parts, self._parts.membership
        would_recur = self._outcome is not None and self._outcome.exit_code in WOULD_RECUR
        grace_seconds = SECONDS_TO_REPORT if would_recur else membership.order().grace_seconds
        if grace_seconds:
            self._wait_for_ranks(grace_seconds)
            self._look_at_ranks()
        for rank in parts.forks.ranks:
            rank.send(signal.SIGKILL)
        if not self._wait_for_ranks(_SECONDS_TO_DIE):
            raise OlmoResumeError(
                f"A rank on {parts.node.name} has outlived SIGKILL by {_SECONDS_TO_DIE:g} s, so "
                "this node leaves the job. Check its GPUs and file systems."
            )
        self._report_work()
        self._left_out.read()
        in_order = self._outcome is not None and self._outcome.exit_code == GOES_ON
        may_leave = in_order and has_saved(membership.report.work.status) and not parts.hosts
        signalled = parts.received() is not None
        membership.update(
            done_with=self._attempts.order.attempt,
            signalled=signalled,
            gone=signalled and may_leave,
        )
        self._attempts.leaving = membership.report.gone

    def _wait_for_ranks(self, seconds: float) -> bool:
        forks, deadline = self._parts.forks, time.monotonic() + seconds
        while any(rank.exit_code is None for rank in forks.ranks):
            if time.monotonic() > deadline:
                return False
            time.sleep(_HURRIED_SECONDS)
            forks.refresh()
        return True

    def _shutdown(self, *_: object, **__: object) -> None:
        self._parts.forks.close()
