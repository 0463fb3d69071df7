"""A checkpoint with its moving average in the place of its weights."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from olmo_resume.checkpoint.source import Source
from olmo_resume.distributed.shards import Shard
from olmo_resume.errors import CheckpointError

_OF_THE_RAW_WEIGHTS = ("optimizer", "owned_optimizer", "digests", "probe")


def averages_in(source: Source) -> dict[str, dict[str, str]]:
    """By label, the name of the tensor that holds each parameter's average."""
    parts = source.description.parts
    # The state of a callback that the run has left out is kept, but is of an earlier step.
    current = [
        parts.get(n, {}) for n, e in parts.get("callbacks", {}).items() if "left_out_after" not in e
    ]
    return {
        part["ema"]: {f"model/{name}": leaf["$tensor"] for name, leaf in part["average"].items()}
        for part in current
        if part.keys() >= {"ema", "average"} and part["average"]
    }


class WithEMA(Source):
    """Buffers are the model's own. An empty `label` means the only average that there is."""

    def __init__(self, source: Source, label: str) -> None:
        found, saved = averages_in(source), source.description
        if not found:
            raise CheckpointError(
                f"{source.location} holds no EMA. Leave out --ema, or name a checkpoint of a run "
                "that has olmo_resume.EMA under callbacks, from its `start` step on."
            )
        if label not in found and (label or len(found) > 1):
            raise CheckpointError(
                f"{source.location} holds averages labelled {', '.join(found)}. "
                "Choose one with --ema-label."
            )
        self._source, self._names = source, found[label or next(iter(found))]
        self.location = source.location
        self.format = source.format
        self.notes = source.notes
        self.specs = {n: spec for n, spec in source.specs.items() if n.startswith("model/")}
        parts = {
            name: part
            for name, part in saved.parts.items()
            if name not in _OF_THE_RAW_WEIGHTS and not name.startswith("callback")
        }
        self.description = replace(saved, run_id=None, parts=parts)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self._source.read_rows(self._names.get(name, name), start, stop)

    def load(self, targets: Mapping[str, Shard]) -> None:
        self._source.load({self._names.get(name, name): s for name, s in targets.items()})
