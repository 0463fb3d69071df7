"""Which run a cooldown, or any other run that began in a new folder, went on from."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs import history
from olmo_resume.runs.timeline import Event, Timeline


@dataclass(frozen=True)
class Fork:
    trunk: int  # Its place in the list of runs.
    step: int


def first_resume(timeline: Timeline) -> Event | None:
    """The load with which this folder's history began."""
    return timeline.current[0].resume if timeline.current else None


def with_trunks(given: Sequence[Timeline]) -> tuple[list[Timeline], dict[int, Fork]]:
    """The runs, then those of their trunks that were not given; and each one's fork, by place."""
    timelines, forks = list(given), {}
    for index, timeline in enumerate(timelines):  # It grows, since a trunk may have a trunk.
        resume = first_resume(timeline)
        first = next(history.read_rows(timeline.folder), None)
        if not (resume and first and first["step"] > resume.step > 0):
            continue
        trunk = next((each for each in timelines if _saved(each, resume)), None)
        if trunk is None and (trunk := _on_disk(timeline, resume)):
            timelines.append(trunk)
        if trunk:
            forks[index] = Fork(timelines.index(trunk), resume.step)
    return timelines, forks


def _on_disk(timeline: Timeline, resume: Event) -> Timeline | None:
    """Where the checkpoint was, or else beside this run, in case both have moved."""
    then = Path(resume.checkpoint or "").parent
    for folder in then, Path(os.path.abspath(timeline.folder)).parent / then.name:
        with suppress(OlmoResumeError, OSError):
            if _saved(trunk := Timeline(folder), resume):
                return trunk
    return None


def _saved(timeline: Timeline, resume: Event) -> bool:
    """Whether that checkpoint is of this run's history, and not of a branch that it gave up."""
    launch, found = timeline.launch_of(resume.step), False
    for event in launch.events if launch else ():
        if event.event == "save" and event.step == resume.step:
            found |= _is_same_checkpoint(event, resume)
        elif event.event == "rollback" and (event.to_step or 0) < resume.step:
            found = False
    return found and next(history.read_rows(timeline.folder, last=resume.step), None) is not None


def _is_same_checkpoint(save: Event, resume: Event) -> bool:
    if resume.save_id:
        return save.save_id == resume.save_id
    paths = save.checkpoint, resume.checkpoint  # An unsharded one has no id.
    return all(paths) and len({os.path.abspath(path or "") for path in paths}) == 1
