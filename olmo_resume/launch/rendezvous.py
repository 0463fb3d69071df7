"""Keeps a node in touch with its job, through torch's store and rendezvous.

torch's rendezvous gathers the first nodes. Those that have met need not meet again, which would
cost seconds, and 15 more to miss one that has died. From then on each sends a heartbeat with its
report, and the agent that hosts the store answers with the `Coordinator`'s order.
"""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from olmo_resume.errors import OlmoResumeError, UserError
from olmo_resume.launch.coordinator import Coordinator
from olmo_resume.launch.endpoint import Endpoint
from olmo_resume.launch.protocol import Node, Order, Phase, Policy, Report
from olmo_resume.launch.signed import Key

log = logging.getLogger(__name__)

_CALM_SECONDS, _HURRIED_SECONDS = 0.1, 0.02  # Between heartbeats: while training, and otherwise.
_SECONDS_BEFORE_PROBING = 0.4
_SECONDS_TO_CONNECT = 60.0
_SECONDS_TO_PART = 3.0
_HOST_PATIENCE = 3  # Its loss ends the job, so it may be silent for that many times as long.


class Stopwatch:
    """Counts only time in which this process ran. After a suspension, nobody looks overdue."""

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, 1.0)
        return self._seconds


def serve_store(listener: socket.socket, endpoint: Endpoint) -> dist.TCPStore:
    """The store takes the socket over."""
    return dist.TCPStore(
        endpoint.host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        timeout=timedelta(seconds=_SECONDS_TO_CONNECT),
    )


def open_store(
    endpoint: Endpoint, listener: socket.socket | None, seconds: float, give_up: Callable[[], bool]
) -> dist.Store:
    """Host the job's store on `listener`, or else wait for the node that does."""
    if listener:
        return serve_store(listener, endpoint)
    deadline, said = time.monotonic() + seconds, False
    while True:
        try:
            socket.create_connection((endpoint.host, endpoint.port), 2.0).close()
            break
        except OSError as error:
            problem = f"No node answers at --rdzv-endpoint {endpoint} ({error.strerror or error})."
        if give_up() or time.monotonic() > deadline:
            raise OlmoResumeError(f"{problem} Check it, and start a node on that host.")
        if not said:
            log.info("%s Waiting up to %g s.", problem, seconds)
            said = True
        time.sleep(0.2)
    # Its socket is open from the start, and is served once its imports are done.
    return dist.TCPStore(endpoint.host, endpoint.port, timeout=timedelta(seconds=seconds))


def agree_on_job(
    store: dist.Store, key: Key, name: str, settings: Any, *, hosts: bool
) -> tuple[str, Any]:
    """The token of the job's snapshots, and the settings of the node that hosts it."""
    if hosts:
        store.set("order", key.dumps(Order()))
        store.set("job", key.dumps((name, uuid.uuid4().hex, settings)))
    store.wait(["job"], timedelta(seconds=_SECONDS_TO_CONNECT))
    theirs, job_id, their_settings = key.loads(store.get("job"))
    if theirs != name:
        raise UserError(
            f"The job at that --rdzv-endpoint has the --rdzv-id {theirs!r}, and this node has "
            f"{name!r}. Give each job a port of its own."
        )
    return key.token(job_id), their_settings


def is_under_way(store: dist.Store, key: Key) -> bool:
    return key.loads(store.get("order")).phase is not Phase.MEET


class _SignedBackend(C10dRendezvousBackend):
    """The state of torch's rendezvous is a pickle too."""

    def __init__(self, store: dist.Store, key: Key) -> None:
        super().__init__(store, "olmo-resume")
        self._job_key = key

    def get_state(self) -> tuple[bytes, Any] | None:
        found = super().get_state()
        return found and (self._job_key.verify(found[0]), found[1])

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        found = super().set_state(self._job_key.sign(state), token)
        return found and (self._job_key.verify(found[0]), found[1], found[2])


class Host:
    """The part of the agent that hosts the store: it hears every node, and gives the orders."""

    def __init__(
        self,
        store: dist.Store,
        key: Key,
        endpoint: Endpoint,
        policy: Policy,
        coordinator: Coordinator,
    ) -> None:
        self._store = store
        self._key = key
        self._endpoint = endpoint
        self._policy = policy
        self._coordinator, self._stopwatch = coordinator, Stopwatch()
        self._reports: dict[str, Report] = {}
        self._heard: dict[str, tuple[bytes, float]] = {}
        self._probed_at: dict[str, float] = {}
        self._dead: set[str] = set()
        self._order = Order()
        self._attempt_store: dist.TCPStore | None = None
        self.all_have_parted = False

    def lead(self) -> None:
        now = self._stopwatch.read()
        ids = self._store.get("nodes").decode().split()
        for each, text in zip(ids, self._store.multi_get(ids), strict=True):
            if text != self._heard.get(each, (b"",))[0]:
                self._heard[each], self._reports[each] = (text, now), self._key.loads(text)[1]
                self._dead.discard(each)  # A firewall may have refused the probe.
        lost = {each: why for each in self._reports if (why := self._why_lost(each, now))}
        order = self._coordinator.update(self._reports, lost, time.time())
        if order.attempt > self._order.attempt:  # A new store, so that no key outlives its ranks.
            self._attempt_store = serve_store(self._endpoint.listen(), self._endpoint)
        order = replace(order, store_port=self._attempt_store.port if self._attempt_store else 0)
        if order != self._order:
            self._order = order
            self._store.set("order", self._key.dumps(order))
            self._store.add("orders", 1)
        self.all_have_parted = all(r.gone or each in lost for each, r in self._reports.items())

    def _why_lost(self, each: str, now: float) -> str | None:
        silence = now - self._heard[each][1]
        is_due = now - self._probed_at.get(each, 0.0) > _SECONDS_BEFORE_PROBING
        is_in_doubt = _SECONDS_BEFORE_PROBING < silence <= self._policy.silence_seconds
        if is_in_doubt and is_due and each not in self._dead:
            self._probed_at[each] = now
            node = self._reports[each].node
            threading.Thread(target=self._probe, args=[node], daemon=True).start()
        if each in self._dead:
            return "its agent has ended"
        if silence > self._policy.silence_seconds:
            return f"it has been silent for {self._policy.silence_seconds:g} s"
        return None

    def _probe(self, node: Node) -> None:
        """A host that refuses the agent's port has no agent, so there is no need to wait."""
        try:
            socket.create_connection((node.address, node.port), _SECONDS_BEFORE_PROBING).close()
        except ConnectionRefusedError:
            self._dead.add(node.id)
        except OSError:
            pass


class Membership:
    """This node's part in the job. A thread of its own talks to the store, which may freeze."""

    def __init__(
        self, store: dist.Store, key: Key, first: Report, policy: Policy, host: Host | None
    ) -> None:
        self.store = store
        self._key = key
        self._policy = policy
        self._host = host
        self.report = first
        self._order = Order()
        self._orders_seen = 0
        self._read_order()
        self._lock = threading.Lock()
        self._changed, self._sent = threading.Event(), first
        self._beats = self._beats_seen = 0
        self._stopwatch, self._beat_seen_at = Stopwatch(), 0.0
        self._error: Exception | None = None
        self._publish(first)
        store.append("nodes", f"{first.node.id} ")  # type: ignore[attr-defined]
        threading.Thread(target=self._keep_in_touch, name="heartbeat", daemon=True).start()
        if self._order.phase is Phase.MEET:
            threading.Thread(target=self._meet, name="rendezvous", daemon=True).start()

    def update(self, **changes: Any) -> None:
        """Change this node's report. It is sent at once, unless it only tells of a step."""
        with self._lock:
            before, self.report = self.report, replace(self.report, **changes)
        if before != self.report and changes.keys() != {"work"}:
            self._changed.set()

    def order(self) -> Order:
        """The newest. It raises if the job's host is lost."""
        now = self._stopwatch.read()
        if self._beats != self._beats_seen:
            self._beats_seen, self._beat_seen_at = self._beats, now
        is_silent = now - self._beat_seen_at > _HOST_PATIENCE * self._policy.silence_seconds
        if self._order.phase is Phase.END or not (self._error or is_silent):
            return self._order
        if self._error and not isinstance(self._error, dist.DistError):
            raise self._error
        raise OlmoResumeError(
            "The node at --rdzv-endpoint is lost, or has ended the job without this one. Start "
            "the job again: it resumes from its newest checkpoint on disk."
        )

    def part(self) -> None:
        """Say so. The host stays until the others have read its last order."""
        self.update(gone=True)
        deadline = time.monotonic() + _SECONDS_TO_PART
        while time.monotonic() < deadline and not self._error:
            if self._host.all_have_parted if self._host else self._sent.gone:
                return
            time.sleep(_HURRIED_SECONDS)

    def _publish(self, report: Report) -> None:
        self.store.set(report.node.id, self._key.dumps((self._beats, report)))

    def _read_order(self) -> None:
        """Only a new one: it lists every node, and every node asks ten times a second."""
        if (count := self.store.add("orders", 0)) != self._orders_seen:
            self._order, self._orders_seen = self._key.loads(self.store.get("order")), count

    def _exchange(self) -> None:
        self._publish(report := self.report)
        if self._host:
            self._host.lead()
        self._read_order()
        self._sent = report

    def _keep_in_touch(self) -> None:
        try:
            while self._host or not self._sent.gone:
                self._changed.clear()
                self._beats += 1
                self._exchange()
                is_stopping = self._order.phase is Phase.STOP
                self._changed.wait(_HURRIED_SECONDS if is_stopping else _CALM_SECONDS)
        except Exception as error:
            self._error = error

    def _meet(self) -> None:
        policy = self._policy
        if policy.max_nodes > 1:
            log.info("Node %s waits for the job's other nodes.", self.report.node.name)
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Each attempt has its own.
        timeout = RendezvousTimeout(
            join=timedelta(seconds=policy.start_seconds + policy.last_call_seconds),
            last_call=timedelta(seconds=policy.last_call_seconds),
        )
        # It is closed by the first to leave it. The coordinator tells of any other end.
        with suppress(RendezvousError, dist.DistError):
            store = self.store.clone()  # type: ignore[attr-defined]
            handler = DynamicRendezvousHandler.from_backend(
                run_id="olmo-resume",
                store=store,
                backend=_SignedBackend(store, self._key),
                min_nodes=policy.min_nodes,
                max_nodes=policy.max_nodes,
                local_addr=self.report.node.address,
                timeout=timeout,
            )
            try:
                handler.next_rendezvous()
                self.update(met=True)
            except UserError as error:
                self._error = error
            finally:
                handler.shutdown()
