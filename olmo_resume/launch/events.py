"""The `recovery` events of a run: one for each interruption of a job under `launch`."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from olmo_resume.launch.attempt import Interruption, Kind

Source = Literal["memory", "disk"]


class RecoveryEvent(TypedDict):
    kind: Kind
    cause: str
    node: str | None  # The one that it came from, where that is known.
    noticed: float  # Unix time.
    seconds: float  # From the end of the last step before it to the end of the first after it.
    steps: int  # Trained before it, and so trained again.
    source: Source | None  # Of the state that the job went on from. None if the job ended.
    ranks_before: int
    ranks: int


def recovery_events(
    interruptions: Sequence[Interruption],
    *,
    step: int,
    now: float,
    source: Source | None,
    ranks: int,
) -> list[RecoveryEvent]:
    """For a job that has gone on from `step`. Where no step came between several interruptions,
    each is charged the time until the next, and the first the steps."""
    events = []
    for number, each in enumerate(interruptions):
        last_step = each.last_step if number == 0 else None
        later = interruptions[number + 1 :]
        began = last_step.time if last_step else each.time
        ended = later[0].time if later else now
        events.append(
            RecoveryEvent(
                kind=each.kind,
                cause=each.cause,
                node=each.node,
                noticed=each.time,
                seconds=round(max(ended - began, 0.0), 3),
                steps=max(last_step.step - step, 0) if last_step else 0,
                source=source,
                ranks_before=each.ranks,
                ranks=ranks,
            )
        )
    return events
