"""Evaluation during training, with results that do not depend on the number of ranks.

An evaluator is a fixed list of batches. Ranks take them in rounds, and their scores are put back
in the list's order, so no instance is counted twice and no sum changes its order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_resume.config import EvaluatorConfig, TrainConfig
from olmo_resume.data.batch import IGNORED, Batch
from olmo_resume.data.dataset import index_data, open_dataset
from olmo_resume.data.index import DataIndex
from olmo_resume.data.packing.store import PackStore
from olmo_resume.distributed.world import World
from olmo_resume.errors import ConfigError, OlmoResumeError
from olmo_resume.storage.threads import ThreadPool
from olmo_resume.trainer.evaluation import downstream


class Evaluator(Protocol):
    batches: int

    def read(self, number: int) -> Batch: ...

    def blank(self) -> Batch: ...

    def score(self, number: int, batch: Batch, logits: Tensor) -> Any:
        """What `metrics` needs from this batch, as JSON values."""

    def metrics(self, scores: list[Any]) -> dict[str, float]: ...


class LanguageModelEvaluator:
    """The loss on held-out token files."""

    def __init__(
        self,
        config: TrainConfig,
        own: EvaluatorConfig,
        found: DataIndex,
        packs: PackStore | None = None,
    ) -> None:
        self._label, self._dataset = own.label, open_dataset(own.data, config.model, found, packs)
        self.index = found
        self._size, most = _limits(config, own)
        order = torch.arange(len(self._dataset))
        if most is not None and most * self._size < len(order):
            # The instances that OLMo's sampler gives on one rank.
            seed = config.seed if own.data.seed is None else own.data.seed
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(seed))
            order = order[: most * self._size].clone()
        self._order = order.numpy()
        self.batches = -(-len(order) // self._size)

    def read(self, number: int) -> Batch:
        indices = self._order[number * self._size : (number + 1) * self._size]
        return self._dataset.read(indices)

    def blank(self) -> Batch:
        return self._dataset.blank(self._size)

    def score(self, number: int, batch: Batch, logits: Tensor) -> list[tuple[str, float, float]]:
        """Each instance's label, and its loss and its number of targets, both per position."""
        # A row at a time, so that the batch's logits never exist in fp32.
        sums = [
            F.cross_entropy(row.float(), labels, ignore_index=IGNORED, reduction="none").sum()
            for row, labels in zip(logits, batch.labels, strict=True)
        ]
        targets = batch.targets_by_instance()
        positions = max(logits.shape[1] - 1, 1)
        rows = zip(batch.indices.tolist(), torch.stack(sums).tolist(), targets, strict=True)
        return [
            (self._dataset.label_of(index) or self._label, total / positions, count / positions)
            for index, total, count in rows
        ]

    def metrics(self, scores: list[Any]) -> dict[str, float]:
        """The mean over each label's targets, which is NaN if it has none."""
        metrics = {}
        for label, (losses, weights) in sorted(_by_label(scores).items()):
            mean = math.fsum(losses) / (math.fsum(weights) or math.nan)
            metrics[f"eval/{label}/CrossEntropyLoss"] = mean
            metrics[f"eval/{label}/Perplexity"] = math.inf if mean > 709 else math.exp(mean)
        return metrics


def _by_label(scores: list[Any]) -> dict[str, tuple[list[float], list[float]]]:
    found: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for label, loss, weight in (instance for score in scores for instance in score):
        found[label][0].append(loss)
        found[label][1].append(weight)
    return found


def _condensed(scores: list[Any]) -> list[Any]:
    """As many batches' scores with exactly the same sums, small enough for a checkpoint."""
    instances = [
        (label, *terms)
        for label, sums in _by_label(scores).items()
        for terms in zip_longest(*map(_few_terms, sums), fillvalue=0.0)
    ]
    return [instances, *([] for _ in scores[1:])]


def _few_terms(values: list[float]) -> list[float]:
    """The rounded sum, and then in turn what the rounding has left out."""
    terms = [math.fsum(values)]
    while terms[-1] and math.isfinite(terms[-1]):
        terms.append(math.fsum([*values, *(-term for term in terms)]))
    return terms


def _limits(config: TrainConfig, own: EvaluatorConfig) -> tuple[int, int | None]:
    """The batch size, and the most batches to take."""
    most = own.subset_num_batches
    most = config.eval_subset_num_batches if most is None else most
    return own.device_eval_batch_size or config.device_eval_batch_size, most if most > 0 else None


def build_evaluators(
    config: TrainConfig, world: World, packs: PackStore | None = None
) -> list[Evaluator]:
    """Collective. Whatever is wrong with an evaluator is found here, before training."""
    if not config.evaluators:
        return []
    indexes: dict[int, DataIndex] = {}
    with world.raise_on_all_ranks():
        downstream.check_tasks([own.label for own in config.evaluators if own.type != "lm"])
        for number, own in enumerate(config.evaluators):
            if own.type == "lm" and world.leads_node:
                indexes[number] = _index(config, own, packs)
    by_node = [found for found in world.gather(indexes) if found]
    evaluators: list[Evaluator] = []
    with world.raise_on_all_ranks():
        for number, own in enumerate(config.evaluators):
            if own.type != "lm":
                evaluators.append(downstream.Task(config, own.label, *_limits(config, own)))
                continue
            if len({found[number].fingerprint for found in by_node}) > 1:
                raise ConfigError(
                    f"The nodes see different data for the evaluator {own.label}. "
                    "Give every node the same files."
                )
            evaluators.append(
                LanguageModelEvaluator(config, own, by_node[world.node][number], packs)
            )
    return evaluators


def indexes_of(evaluators: Sequence[Evaluator]) -> dict[int, DataIndex]:
    """The data of those that read token files, by their place in the config."""
    return {n: e.index for n, e in enumerate(evaluators) if isinstance(e, LanguageModelEvaluator)}


def _index(config: TrainConfig, own: EvaluatorConfig, packs: PackStore | None) -> DataIndex:
    try:
        return index_data(own.data, config.model, packs)
    except OlmoResumeError as error:
        raise type(error)(f"Evaluator {own.label}: {error}") from None


@dataclass
class Tally:
    """How far an evaluation has come. Any number of ranks can go on from it."""

    finished: int = 0  # Evaluators,
    metrics: dict[str, float] = field(default_factory=dict)  # and what they found.
    scores: list[Any] = field(default_factory=list)  # Of the next one's first batches.


def evaluate(
    evaluators: Sequence[Evaluator],
    forward: Callable[[Batch], Tensor],
    world: World,
    should_stop: Callable[[], bool | None] = lambda: False,
    tally: Tally | None = None,
    *,
    idle: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> dict[str, float] | None:
    """Collective. Every rank calls `forward` equally often, and gets the same metrics.

    None means that `should_stop`, which is asked after each round, cut it short at `tally`.
    A rank that has no batch left runs a blank, inside `idle`.
    """
    tally = tally or Tally()
    for evaluator in evaluators[tally.finished :]:
        scores = _score_own_batches(evaluator, len(tally.scores), forward, world, should_stop, idle)
        for others in world.gather(scores):
            scores |= others
        tally.scores += [scores[number] for number in sorted(scores)]
        if len(tally.scores) < evaluator.batches:
            if isinstance(evaluator, LanguageModelEvaluator) and tally.scores:
                tally.scores = _condensed(tally.scores)
            return None
        tally.metrics |= evaluator.metrics(tally.scores)
        tally.finished, tally.scores = tally.finished + 1, []
    return tally.metrics


def _score_own_batches(
    evaluator: Evaluator,
    start: int,
    forward: Callable[[Batch], Tensor],
    world: World,
    should_stop: Callable[[], bool | None],
    idle: Callable[[], AbstractContextManager[None]],
) -> dict[int, Any]:
    scores, error, reader = {}, None, ThreadPool(1)

    def read(number: int) -> Batch | None:
        return evaluator.read(number) if number < evaluator.batches and not error else None

    try:
        coming = reader.submit(read, start + world.rank)
        for first in range(start, evaluator.batches, world.size):
            number = first + world.rank
            try:
                batch = coming.result()
            except OlmoResumeError as met:  # This rank must still join the others' forwards.
                batch, error = None, met
            coming = reader.submit(read, number + world.size)
            if batch is None:
                with idle():
                    forward(evaluator.blank().to(world.device))
            else:
                batch = batch.to(world.device)
                scores[number] = evaluator.score(number, batch, forward(batch))
            if should_stop():
                break
    finally:
        reader.close()
    world.raise_first(error)
    return scores
