"""Puts into the run's log which files its steps read, and how each source fares."""

import json
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import xxhash

from olmo_resume.data.index import DataIndex, IndexedFile
from olmo_resume.data.loader import StepData
from olmo_resume.data.mixture.state import MixtureState, to_json
from olmo_resume.engine.measurement import Measurement
from olmo_resume.runs import history
from olmo_resume.runs.recorder import Recorder
from olmo_resume.trainer.callbacks.base import Callback, Step
from olmo_resume.trainer.data.files import TrainingData

_OF_A_FILE = ("path", "count", "instances", "sample", "whole", "source", "mask", "packs")


@dataclass
class DataLog(Callback):
    """A `data` event opens each stretch of steps. Only the first with its id holds the content."""

    data: TrainingData
    mixture: MixtureState
    recorder: Recorder

    def before_rollback(self) -> None:
        self.data.files.logged_order = None

    def after_step(self, step: Step) -> None:
        data = self.data
        if data.files.logged_order is data.order or not data.index.files:
            return
        data.files.logged_order = data.order
        earlier = history.read_events(self.recorder.log.folder) if self.recorder.log else ()
        known = {e.get(key) for e in earlier if e["event"] == "data" for key in ("id", "data")}
        edits, data.files.edits = data.files.edits, []
        old = edits[0][0] if edits else None
        if old and not old.sources and old.fingerprint not in known and step.number > 1:
            self._log(step, old, None, known)  # The log has no list of what came before.
        told = [line for _, lines in edits for line in lines]
        detail = {"detail": "; ".join(told)} if told else {}
        self._log(step, data.index, to_json(self.mixture.current), known, **detail)

    def _log(self, step: Step, index: DataIndex, mixture: Any, known: set, **fields: Any) -> None:
        content = {"survey": replace(index, files=list(map(_brief, index.files))).to_json()}
        content["mixture"] = mixture
        name = xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
        fields |= {"id": name, "data": index.fingerprint}
        fields |= {} if name in known else {"content": content}
        self.recorder.event("data", step.number - 1, **fields)


def _brief(file: IndexedFile) -> IndexedFile:
    found = cast(IndexedFile, {key: file.get(key) for key in _OF_A_FILE if key in file})
    if "mask" in file:
        found["mask"] = _brief(file["mask"])
    return found


def count_sources(
    data: TrainingData, tokens: dict[str, int], batch: StepData, measured: Measurement
) -> dict[str, float]:
    """Add the step to each source's `tokens`, and return the sources' part of its row."""
    if (table := data.table) is None:
        return {}
    sources, row = table.sources_of(batch.indices), {}
    counts = np.bincount(sources, minlength=len(table.names)).tolist()
    losses = np.bincount(sources, measured.instance_losses, len(table.names)).tolist()
    weights = np.bincount(sources, measured.target_shares, len(table.names)).tolist()
    for name, count, loss, weight in zip(table.names, counts, losses, weights, strict=True):
        if weight:
            row[f"sources/{name}/loss"] = loss / weight
        tokens[name] = tokens.get(name, 0) + count * data.index.sequence_length
        row[f"sources/{name}/tokens"] = tokens[name]
    return row
