"""The trainer's part under `launch`: when to take snapshots, and the record of each recovery."""

import logging
import math
import time
from functools import cache
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from olmo_resume.checkpoint.memory.source import IN_MEMORY
from olmo_resume.distributed import randomness
from olmo_resume.launch import attempt
from olmo_resume.launch.events import Source, recovery_events
from olmo_resume.launch.left_out import NodeLeftOut, left_out, node_name, record_of
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.trainer.callbacks.base import Callback, Step

if TYPE_CHECKING:
    from olmo_resume.trainer.job import Job

log = logging.getLogger(__name__)

SHARE_OF_TIME = 0.012  # That snapshots may take under `auto`.


def name_the_folder(folder: RunFolder) -> None:
    """Collective. If a script chose it, the agents only now learn which nodes it leaves out."""
    attempt.report_folder(str(folder.path))
    known = {name for names in folder.on_each_disk(left_out) for name in names}
    for name in sorted(known.intersection(folder.world.gather(node_name()))):
        raise NodeLeftOut(f"Node {name} is left out: see {record_of(folder.path, name)}.")


def steps_between_snapshots(cost_seconds: float, step_seconds: float) -> int:
    return max(math.ceil(cost_seconds / (SHARE_OF_TIME * step_seconds)), 1)


class Snapshots:
    """Its methods are collective. The step's row must be written before a snapshot.

    Under `auto` the ranks compare their clocks only when the next one may be due.
    """

    def __init__(self, job: "Job") -> None:
        self._job = job
        self._last_step: int | None = None
        self._last_at = self._cost_seconds = 0.0
        self._gap = self._next_look = 1  # In steps after the last.
        self._waits_for_a_save = False  # After one has failed, as for want of memory.

    @property
    def _interval(self) -> int | str | None:
        return self._job.trainer.config.recovery.interval

    @property
    def _is_on(self) -> bool:
        job = self._job
        return self._interval is not None and job.store.holders is not None and job.recorder.is_open

    def is_due(self, *, saves_too: bool) -> bool:
        """One comes before each save, so that no recovery finds a later state on the disk.

        Another follows an attempt's first step, as the last may have lost some of its copies.
        """
        step = self._job.state.progress.step
        if not self._is_on:
            return False
        if saves_too or self._waits_for_a_save:
            return saves_too
        if self._last_step is None or step <= self._last_step:  # After a rollback.
            return True
        if isinstance(self._interval, int):
            return step % self._interval == 0
        return step - self._last_step >= self._next_look and self._is_affordable(step)

    def _is_affordable(self, step: int) -> bool:
        job, steps = self._job, step - (self._last_step or 0)
        writer = job.store.snapshots
        # On a CPU, what is done behind training takes its processor.
        behind = writer.cost.background if job.world.device.type == "cpu" else 0.0
        own = [writer.busy, self._cost_seconds + behind, time.monotonic() - self._last_at]
        worst = torch.tensor(own, dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX, group=job.world.control)
        busy, cost_seconds, elapsed_seconds = worst.tolist()
        if busy:
            self._next_look = steps + 1 + steps // 4
            return False
        self._gap = self._next_look = steps_between_snapshots(cost_seconds, elapsed_seconds / steps)
        return steps >= 0.9 * self._gap

    def take(self, *, saves_too: bool = False, asked: bool = False) -> None:
        """With `asked`, it notes that its step is to be saved whatever the intervals say."""
        if not self._is_on:
            return
        job, writer = self._job, self._job.store.snapshots
        job.beat("snapshot")
        writer.wait()
        self._waits_for_a_save = writer.failed and not saves_too
        if self._waits_for_a_save:
            return
        began = time.monotonic()
        job.recorder.sync()  # The node that writes the rows may be the one that is lost.
        description, tensors = job.trainer.engine.contents(job.checkpointer.describe())
        job.store.snapshot(
            description,
            tensors,
            randomness.capture_rank(job.world.device),
            ephemeral=not asked,
            kept=job.users.kept_step == job.state.progress.step,
        )
        self._last_step, self._last_at = job.state.progress.step, time.monotonic()
        self._cost_seconds, self._next_look = self._last_at - began - writer.cost.setup, self._gap

    def wait(self) -> bool:
        """Whether the last one counts."""
        if self._is_on:
            self._job.store.snapshots.wait()
        return self._is_on and not self._job.store.snapshots.failed


@cache
def _unrecorded(interruptions: tuple[attempt.Interruption, ...]) -> list[attempt.Interruption]:
    """One list for the attempt, though a repair may make several jobs in it."""
    return list(interruptions)


class RecoveryLog(Callback):
    """Tells the agent of each step, and records what the last interruptions cost."""

    def __init__(self, job: "Job", current: attempt.Attempt) -> None:
        self._job, self._interruptions = job, _unrecorded(current.interruptions)
        self._first_step: int | None = None

    @property
    def _source(self) -> Source:
        began_with = self._job.began_with
        return "memory" if began_with and began_with.saved.location == IN_MEMORY else "disk"

    def on_start(self, number: int) -> None:
        if self._first_step is not None:
            return
        job, self._first_step = self._job, number
        is_on = job.trainer.config.recovery.interval is not None
        if is_on and self._source == "disk" and attempt.trained_before():
            why = job.store.snapshot_problem or "the nodes hold no snapshot that is as recent"
            job.recorder.warn("The job goes on from the disk, at step %d: %s.", number, why)

    def after_step(self, step: Step) -> None:
        self._record()
        if self._job.world.leads_node:
            attempt.report_step(step.number)

    def close(self) -> None:
        if self._interruptions and self._first_step is not None and self._job.recorder.is_open:
            self._record()
            attempt.report_step(self._first_step)

    def _record(self) -> None:
        job, step = self._job, self._first_step or 0
        interruptions = list(self._interruptions)
        self._interruptions.clear()
        if not interruptions:
            return
        events = recovery_events(
            interruptions, step=step, now=time.time(), source=self._source, ranks=job.world.size
        )
        for event in events:
            job.recorder.event("recovery", step, **event)
        log.info(
            "Recovered from %s in %.1f s, with %d step(s) to train again.",
            self._source,
            sum(event["seconds"] for event in events),
            sum(event["steps"] for event in events),
        )
