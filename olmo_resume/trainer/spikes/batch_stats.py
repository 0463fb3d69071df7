"""What this run's batches are usually made of, so that an unusual one can be described."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from olmo_resume.data.batch import BatchTotals
from olmo_resume.engine.stateful import StatefulFields
from olmo_resume.trainer.spikes.detector import noise_of

_STEPS_KEPT = 64
_UNUSUAL_SIGMAS = 4.0
_UNUSUAL_SOURCE_NATS = 12.0  # A batch so lopsided comes by chance less than once in e**12.
_SOURCES_SHOWN = 4
_FEATURES = {
    "data/real_token_fraction": "the share of real tokens",
    "data/mean_document_length": "the mean document length",
    "data/masked_instances": "the number of filtered instances",
}


def describe_batch(totals: BatchTotals, sources: Mapping[str, int], length: int) -> dict[str, Any]:
    largest = sorted(sources.items(), key=lambda source: -source[1])[:_SOURCES_SHOWN]
    return {
        "data/batch_size": totals.instances,
        "data/masked_instances": totals.masked_instances,
        "data/real_token_fraction": totals.real_tokens / (totals.instances * length),
        "data/mean_document_length": totals.real_tokens / max(totals.documents, 1),
        "data/sources": dict(largest),
    }


def _spread_out(key: str, value: float) -> float:
    """Put a feature on a scale where its noise is about even."""
    return math.log(value + (1e-3 if key == "data/real_token_fraction" else 1))


@dataclass
class BatchStats(StatefulFields):
    features: dict[str, list[float]] = field(default_factory=dict)
    sources: dict[str, int] = field(default_factory=dict)  # Instances so far, by file.
    last_indices: list[int] = field(default_factory=list)  # The last calm first microbatch,
    last_loss: float = 0.0  # and its mean loss then.

    def observe(self, batch: Mapping[str, Any], sources: Mapping[str, int]) -> None:
        for key in _FEATURES:
            self.features[key] = [*self.features.get(key, []), batch[key]][-_STEPS_KEPT:]
        for source, count in sources.items():
            self.sources[source] = self.sources.get(source, 0) + count

    def rename_sources(self, names: Mapping[str, str]) -> None:
        """The same files may lie elsewhere on this node, or since the save."""
        counts, self.sources = self.sources, {}
        for old, count in counts.items():
            new = names.get(old, old)
            self.sources[new] = self.sources.get(new, 0) + count

    def departures(self, batch: Mapping[str, Any], sources: Mapping[str, int]) -> list[str]:
        """In words, each way in which the batch is unlike those before it."""
        found = []
        for key, history in self.features.items():
            if len(history) < 4:
                continue
            past = [_spread_out(key, value) for value in history]
            least = 0.3 if key == "data/masked_instances" else 0.05
            distance = abs(_spread_out(key, batch[key]) - median(past))
            if distance > _UNUSUAL_SIGMAS * noise_of(past, least):
                found.append(
                    f"{_FEATURES[key]} went from {median(history):.3g} to {batch[key]:.3g}"
                )
        size = sum(sources.values())
        seen = sum(self.sources.values())
        for source, count in sources.items():
            usual, share = (self.sources.get(source, 0) + 1) / (seen + 2), count / size
            surprise = count * math.log(share / usual)
            if count < size:
                surprise += (size - count) * math.log((1 - share) / (1 - usual))
            if share > usual and surprise > _UNUSUAL_SOURCE_NATS:
                found.append(
                    f"{source} gave {share:.0%} of the instances, not its usual {usual:.0%}"
                )
        return found
