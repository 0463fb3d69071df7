"""What happened to a run, and which of it belongs to its current history."""

from bisect import bisect_left
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from olmo_resume.config.fields import alternatives
from olmo_resume.config.keys import split_key, type_at, value_at, with_value
from olmo_resume.config.stages import optional_section
from olmo_resume.errors import DataError
from olmo_resume.runs.history import EVENTS, read_events, require_logs


class SettingChange(Struct):
    key: str
    old: Any = None
    new: Any = None
    kind: str = "training"

    def __str__(self) -> str:
        if self.kind == "accepted":
            return f"{self.key}: {self.new}"
        old, new = (
            text if len(text) <= 200 else f"{text[:200]}..."
            for text in map(str, (self.old, self.new))
        )
        return f"{self.key}: {old} -> {new}"

    def undo(self, settings: dict[str, Any]) -> None:
        put(settings, self.key, self.old)


def put(settings: dict[str, Any], key: str, value: Any) -> None:
    keys = split_key(key, settings)
    if value is None and type(None) not in alternatives(type_at(keys)):
        keys = optional_section(keys) or keys  # It had no value, since its section was null.
    settings.update(with_value(settings, keys, value))


class Instance(Struct):
    index: int
    loss: float | None = None
    source: str | None = None  # Its file,
    label: str | None = None  # and the name of its source or dataset.
    tokens: list[int] = field(default_factory=list)


class Layer(Struct):
    name: str
    norm: float


class Event(Struct):
    """The fields that the tools use, of every kind of event. docs/run-folder.md describes them."""

    step: int
    event: str
    time: float | None = None
    ranks: int | list[int] | None = None  # How many started, or which were at fault.
    microbatch_size: int | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    data: Any = None
    run_id: str | None = None
    save_id: str | None = None
    checkpoint: str | None = None
    exact: bool | None = None  # None while it is not shown.
    reasons: list[str] = field(default_factory=list)
    changes: list[SettingChange] = field(default_factory=list)
    result: str | None = None
    cause: str | None = None
    detail: str | None = None
    onset: int | None = None
    kind: str | None = None
    metric: str | None = None
    value: float | None = None
    instances: list[Instance] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    to_step: int | None = None
    abandoned: str | None = None
    skip: list[int] | None = None
    batches: list[int] | None = None
    noticed: float | None = None
    seconds: float | None = None
    steps: int | None = None
    state: str | None = None
    reason: str | None = None
    stage: int | None = None
    staged: dict[str, Any] | None = None  # The value in force of each key that a stage sets.
    id: str | None = None
    content: dict[str, Any] | None = None
    scores: dict[str, float] = field(default_factory=dict)  # The log has each as a field.


class Launch:
    """One start of the trainer, and the events until the next."""

    def __init__(self, events: list[Event]) -> None:
        self.events = events
        self.start = events[0]
        self._by_name: dict[str, list[Event]] = {}
        for event in events:
            self._by_name.setdefault(event.event, []).append(event)
        self.resume = next(iter(self.named("resume")), None)
        self.step = (self.resume or self.start).step
        # Its rows are those after this step, as a rollback can go back past the resume.
        rollbacks = (event.to_step for event in self.named("rollback"))
        self.lowest_step = min([self.step, *(step for step in rollbacks if step is not None)])
        self.changes = [
            change
            for event in self.named("change")
            for change in event.changes
            if change.kind not in ("operational", "accepted")  # The last is a failed self-check.
        ]
        self.stages = [event for event in events if event.staged is not None]
        results = {check.result for check in self.named("check")}
        self.verified = results == {"verified"}
        shown = any(event.exact for event in events)
        failed = "mismatch" in results or bool(self.resume and self.resume.reasons)
        self.exact = False if failed else shown or None  # None if it was never shown.

    def named(self, name: str) -> list[Event]:
        return self._by_name.get(name, [])


class Timeline:
    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder)
        require_logs(self.folder)
        groups: list[list[Event]] = []
        for record in read_events(self.folder):
            if record["event"] == "evaluation":
                record["scores"] = {k: v for k, v in record.items() if k.startswith("eval/")}
            try:
                event = msgspec.convert(record, Event)
            except (msgspec.ValidationError, UnicodeError) as error:
                raise DataError(
                    f"{self.folder / EVENTS} has a damaged event at step {record['step']}: "
                    f"{error}. Restore the file from a copy, or remove that line."
                ) from error
            if event.event == "start" or not groups:
                groups.append([])
            groups[-1].append(event)
        self.launches = [Launch(group) for group in groups]
        self.current = _current_history(self.launches)
        # For each of those, the lowest step that it or a later one went on from.
        lowest = accumulate((launch.lowest_step for launch in reversed(self.current)), min)
        self._lowest_steps = list(lowest)[::-1]
        self._data_by_id: dict[str | None, dict[str, Any]] = {}
        self._plain_data: list[tuple[Any, dict[str, Any]]] = []  # Each with its fingerprint.
        for event in (event for launch in self.launches for event in launch.named("data")):
            if event.content:
                self._data_by_id.setdefault(event.id, event.content)
                if not event.content.get("mixture"):
                    self._plain_data.append((event.data, event.content))

    def launch_of(self, step: int) -> Launch | None:
        """The launch that wrote the row which the log now has for this step."""
        earlier = bisect_left(self._lowest_steps, step)
        return self.current[earlier - 1] if earlier else None

    def stage_of(self, step: int) -> Event | None:
        """The event that says which stage this step was in. None if the run had no stages."""
        launch = self.launch_of(step)
        events = reversed(launch.stages) if launch else ()
        return next((event for event in events if event.step < step), None)

    def data_of(self, step: int) -> dict[str, Any] | None:
        """The index of the files that this step read, and its mixture, if the log has them."""
        if (launch := self.launch_of(step)) is None:
            return None
        if opening := next((e for e in reversed(launch.named("data")) if e.step < step), None):
            return self._data_by_id.get(opening.id)
        # This job logged no files, but the one that edited them may have.
        return next((each for data, each in self._plain_data if data == launch.start.data), None)

    def rewind(self, settings: dict[str, Any], step: int) -> None:
        """Turn config.yaml's settings into those that were in force at this step."""
        for change in self.changes_after(step):
            change.undo(settings)
        stage = self.stage_of(step)
        for key, value in ((stage and stage.staged) or {}).items():
            if value_at(settings, key) != value:
                put(settings, key, value)
        settings["stages"] = []

    def changes_after(self, step: int) -> list[SettingChange]:
        """Newest first. config.yaml is the last launch's: undo these to get the step's settings."""
        later = (launch for launch in reversed(self.current) if launch.lowest_step >= step)
        return [change for launch in later for change in launch.changes]


def _current_history(launches: list[Launch]) -> list[Launch]:
    """The launches whose steps lead to the last one's.

    Each goes on from the launch that saved its checkpoint, or if that is unknown, from the one
    before it. It undoes the work that came after the step at which it resumed.
    """
    goes_on_from: dict[Launch, Launch | None] = {}
    saved_by: dict[str | None, Launch] = {}
    last: Launch | None = None
    for launch in launches:
        earlier = saved_by.get(launch.resume.save_id if launch.resume else None, last)
        while earlier and not _survives_resume(earlier, launch.step):
            earlier = goes_on_from[earlier]
        goes_on_from[launch], last = earlier, launch
        saved_by |= {save.save_id: launch for save in launch.named("save") if save.save_id}
    current = []
    while last:
        current.append(last)
        last = goes_on_from[last]
    return current[::-1]


def _survives_resume(launch: Launch, resumed_step: int) -> bool:
    if launch.lowest_step == resumed_step:  # No step is left, but it may have saved its changes.
        return any(save.step == resumed_step for save in launch.named("save"))
    return launch.lowest_step < resumed_step
