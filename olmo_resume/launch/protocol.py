"""What the agents of a job tell each other.

Each keeps one `Report` in the job's store, and the one that hosts the store keeps one `Order`
there. Both say how things stand and not what has changed, so a node that has missed some catches
up by reading the last.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from olmo_resume.launch.attempt import Interruption, Moment, Status

WOULD_RECUR = (2, 3)  # The exit codes of faults that another attempt would meet too.


def has_saved(status: Status | None) -> bool:
    """Of ranks that ended in good order. After a pause, only the agents' memory has their step."""
    return status is None or status.state == "preempted"


class Node(NamedTuple):
    id: str  # New for each agent.
    name: str  # The same from job to job.
    address: str
    port: int  # Of its snapshot server.
    ranks: int


class Outcome(NamedTuple):
    """How a node's ranks ended by themselves."""

    exit_code: int  # Negative for a signal.
    cause: str = ""
    time: float = 0.0
    rank: int | None = None  # The one at fault, which may be another node's.


@dataclass(frozen=True)
class Work:
    """What a node's ranks have done in one attempt."""

    attempt: int = -1
    first_step: int | None = None
    last_step: Moment | None = None
    status: Status | None = None
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Report:
    node: Node
    met: bool = False  # It has seen torch's rendezvous complete.
    done_with: int = -1  # It has no ranks of this attempt or an earlier one, and will start none.
    work: Work = Work()
    signalled: bool = False
    gone: bool = False  # Its last word.
    left_out: Mapping[str, str] = field(default_factory=dict)  # As its run folder says.


class Phase(Enum):
    MEET = auto()
    RUN = auto()
    PAUSE = auto()  # The ranks are to end after this step, with a snapshot.
    SAVE = auto()  # The ranks are to end after this step, with a save.
    STOP = auto()  # The attempt is over.
    END = auto()  # The job is over.


@dataclass(frozen=True)
class Order:
    phase: Phase = Phase.MEET
    attempt: int = -1
    active: tuple[Node, ...] = ()  # In the order of their ranks.
    idle: tuple[Node, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    store_port: int = 0  # Of the attempt's own store, beside the job's.
    began: Moment | None = None
    interruptions: tuple[Interruption, ...] = ()
    grace_seconds: float = 0.0  # For which a STOP lets the ranks end by themselves.
    exit_code: int = 0
    reason: str = ""  # Why the job ended, where its ranks have not said so.
    last_step: int = 0

    @property
    def is_running(self) -> bool:
        return self.phase in (Phase.RUN, Phase.PAUSE, Phase.SAVE)


@dataclass(frozen=True)
class Policy:
    """The options of `launch` that say what the job puts up with."""

    min_nodes: int = 1
    max_nodes: int = 1
    max_restarts: int | None = None
    max_idle: float = 1.0  # The share of each step for which a shrunken job's ranks may be idle.
    last_call_seconds: float = 15.0  # For latecomers, once the first `min_nodes` have come.
    wait_seconds: float = 120.0  # For more nodes, when too few remain.
    silence_seconds: float = 10.0  # After which a node counts as lost.

    @property
    def start_seconds(self) -> float:
        """For the first nodes, whose imports may be slow."""
        return max(600.0, self.wait_seconds)
