"""Makes the ranks agree on a request to save or stop, and on an error that only some have met."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from olmo_resume.distributed.world import World
from olmo_resume.launch.stopping import Request, StopWatcher

_PRECEDENCE = ("stopped", "preempted", "paused")


class Requests:
    def __init__(
        self,
        world: World,
        watcher: StopWatcher,
        cancelled: Callable[[], bool],
        overdue: Callable[[], bool],
        errors: Callable[[], Sequence[Exception | None]],
    ) -> None:
        self._world, self._watcher = world, watcher
        self._cancelled = cancelled
        self._overdue = overdue
        self._errors = errors
        self.agreed: Request | None = None

    def own(self) -> Request | None:
        if self._cancelled():
            return Request(False, "stopped", "the run was cancelled by a tag in W&B")
        timed = Request(True, "stopped", "save_every has passed") if self._overdue() else None
        return self._watcher.request() or timed

    def vote(self) -> bool:
        """Whether this rank has anything to share. It travels with the step's sums, at no cost."""
        self._watcher.note_step()
        return any(self._errors()) or self.own() is not None

    def share(self, seen: Request | None = None) -> None:
        """Collective. Raise any rank's error, and agree on the strongest request."""
        error = next(filter(None, self._errors()), None)
        errors, requests = zip(*self._world.gather((error, seen or self.own())), strict=True)
        if error := next(filter(None, errors), None):
            raise error
        self.add(filter(None, requests))

    def add(self, requests: Iterable[Request]) -> None:
        """Take requests that all ranks hold. A stop outranks a save, and a user's a preemption."""
        if held := [request for request in (self.agreed, *requests) if request]:
            first = min(held, key=lambda r: (r.save_only, _PRECEDENCE.index(r.state)))
            self.agreed = replace(first, needs_disk=any(request.needs_disk for request in held))

    def acknowledge(self) -> None:
        """The agreed request has been met."""
        if self.agreed is not None:
            self._watcher.acknowledge(self.agreed)
        self.agreed = None
