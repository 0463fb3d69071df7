"""OLMo's downstream tasks, through the optional package ai2-olmo-eval."""

import difflib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from olmo_resume.config import TrainConfig
from olmo_resume.data.batch import Batch
from olmo_resume.data.tokenizer import open_tokenizer
from olmo_resume.errors import ConfigError, machine_fault

_CONTEXT_TOKENS = 2048  # OLMo's, whatever the model could take.
_load_tokenizer = lru_cache(1)(open_tokenizer)


def check_tasks(labels: Sequence[str]) -> None:
    """Refuse a missing package or an unknown task, before any task is built."""
    if not labels:
        return
    try:
        import olmo_eval
    except ImportError as error:
        raise ConfigError(
            f"The downstream evaluator {labels[0]} needs ai2-olmo-eval ({error}). Install it with "
            "`pip install ai2-olmo-eval`, or leave evaluators out with --evaluators='[]'."
        ) from None
    logging.getLogger("olmo_eval").setLevel(logging.WARNING)  # It prints sample documents.
    known = olmo_eval.list_tasks()
    for label in labels:
        if label not in known:
            nearest = difflib.get_close_matches(label, known, 1)
            raise ConfigError(
                f"evaluators: ai2-olmo-eval has no task {label}. "
                + (f"Did you mean {nearest[0]}? " if nearest else "")
                + "olmo_eval.list_tasks() names them all."
            )


class _TaskTokenizer:
    """What the package's tasks use of a tokenizer."""

    bos_token_id = None

    def __init__(self, config: TrainConfig) -> None:
        identifier, model = config.tokenizer.identifier, config.model
        self._tokenizer = _load_tokenizer(identifier)
        if self._tokenizer.vocab_size > model.vocab_size:
            raise ConfigError(
                f"The tokenizer {identifier} has {self._tokenizer.vocab_size:,} tokens, but "
                f"model.vocab_size is {model.vocab_size:,}. Downstream evaluators need the "
                "model's own: set tokenizer.identifier."
            )
        # Padding comes last, where no scored position can see it, so any valid id will do.
        self.pad_token_id = 0
        self.decode = self._tokenizer.decode

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode_batch([text])[0]


class Task:
    """An evaluator that scores each answer to each question of one task."""

    def __init__(self, config: TrainConfig, label: str, size: int, most: int | None) -> None:
        import olmo_eval

        self._label, self._size = label, size
        self._context = min(_CONTEXT_TOKENS, config.model.max_sequence_length)
        tokenizer: Any = _TaskTokenizer(config)
        try:
            self._task = olmo_eval.build_task(label, tokenizer, model_ctx_len=self._context)
        except (AssertionError, OSError, KeyError) as error:
            raise machine_fault(error) or ConfigError(
                f"ai2-olmo-eval cannot build the task {label} with this tokenizer "
                f"({type(error).__name__}: {error}). Leave that evaluator out."
            ) from None
        self._kind = self._task.metric_type
        samples = self._task.samples
        count = len(samples) if most is None else min(most * size, len(samples))
        while count < len(samples) and samples[count]["doc_id"] == samples[count - 1]["doc_id"]:
            count += 1  # A question is scored with all of its answers, or not at all.
        self._samples = samples[:count]
        self.batches = -(-count // size)
        self._check()

    def _check(self) -> None:
        if self._kind not in ("acc", "len_norm", "f1", "ce_loss", "bpb"):
            raise ConfigError(
                f"The task {self._label} is scored by {self._kind}, which OLMo's trainer does not "
                "support either. Leave that evaluator out."
            )
        longest = max(sample["cont_len"] for sample in self._samples)
        if longest > self._context:
            raise ConfigError(
                f"The task {self._label} has an answer of {longest:,} tokens, and the context "
                f"holds {self._context:,}. Leave it out, or raise model.max_sequence_length."
            )

    def _collate(self, number: int) -> dict[str, Tensor]:
        return self._task.collate_fn(self._samples[number * self._size : (number + 1) * self._size])

    def read(self, number: int) -> Batch:
        ids = self._collate(number)["input_ids"]
        return replace(Batch.blank(*ids.shape), input_ids=ids)

    def blank(self) -> Batch:
        return Batch.blank(self._size, min(128, self._context))

    def _metric(self) -> Any:
        from olmo_eval import ICLMetric

        return ICLMetric(self._kind)

    def score(self, number: int, batch: Batch, logits: Tensor) -> dict[str, list]:
        fields = self._collate(number)
        metric = self._metric()
        if self._kind == "len_norm":  # Classic OLMo does not count an answer's leading space.
            fields["cont_str_len"] = fields["cont_str_len_no_leading_space"]
        # Only the answers' logits leave the device, and they are scored in fp32.
        spans = zip(logits, fields["ctx_len"].tolist(), fields["cont_len"].tolist(), strict=True)
        answers = [row[start - 1 : start - 1 + count].float().cpu() for row, start, count in spans]
        metric.update({**fields, "ctx_len": torch.ones_like(fields["ctx_len"])}, answers)
        return metric.metric_state

    def metrics(self, scores: list[dict[str, list]]) -> dict[str, float]:
        metric, kind = self._metric(), self._kind
        for score in scores:
            for name, values in score.items():
                getattr(metric, name).extend(values)
        # Through the class: the instance's own method would gather from the ranks again.
        value = type(metric).compute(metric)[f"{kind}_v1"]
        family = f"downstream_{kind}" if kind in ("ce_loss", "bpb") else "downstream"
        return {f"eval/{family}/{self._label}_{kind}": float(value)}
