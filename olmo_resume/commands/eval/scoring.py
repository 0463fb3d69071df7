"""Runs the evaluators on saved weights. Nothing is written."""

import gc
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.source import Source
from olmo_resume.commands.export.writing import open_any
from olmo_resume.compat.detect import foreign_checkpoints
from olmo_resume.compat.ema import WithEMA, averages_in
from olmo_resume.compat.huggingface.hub import is_hub_name
from olmo_resume.compat.huggingface.reader import FORMAT as HUGGING_FACE
from olmo_resume.compat.olmo.writer import config_of
from olmo_resume.config import OptimizerConfig, TrainConfig, config_to_dict, stage_configs
from olmo_resume.config.consent import (
    datasets_of_evaluators,
    require_consent,
    typed_in,
    with_variables,
)
from olmo_resume.config.loader import with_overrides
from olmo_resume.config.secrets import reconciled
from olmo_resume.config.sections import FSDPConfig
from olmo_resume.data.checks import against_settings, against_training
from olmo_resume.distributed.world import World, join_world
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError, OlmoResumeError
from olmo_resume.resume.compare import refuse_other_model
from olmo_resume.resume.saved import SavedRun
from olmo_resume.storage import hub
from olmo_resume.storage.files import redact
from olmo_resume.trainer.evaluation.evaluators import build_evaluators, evaluate, indexes_of
from olmo_resume.trainer.main import prepare_process
from olmo_resume.trainer.preflight.model import check_documents
from olmo_resume.trainer.preflight.tokenizers import TokenizerCheck

log = logging.getLogger(__name__)

# What is scored. It comes from `--config`, or else from the newest of the checkpoints.
_THE_TEST = "evaluators", "eval_subset_num_batches", "device_eval_batch_size", "tokenizer", "seed"
_NEEDED = ("model", "evaluators", "tokenizer")


def checkpoints_of(run: str) -> list[str]:
    """One location for each saved step of a run's history, oldest first."""
    found = [] if run.startswith("hf://") else Catalog([layout.find(run)]).current
    by_step = {} if found else dict(reversed(list(foreign_checkpoints(run))))
    by_step |= {checkpoint.step: checkpoint.location for checkpoint in reversed(found)}
    return [by_step[step] for step in sorted(by_step)] or [run]


@dataclass(frozen=True)
class Scored:
    run: str  # As the user named it.
    location: str
    step: int | None
    scores: dict[str, float]


@dataclass(frozen=True)
class Request:
    """What to score each checkpoint with."""

    overrides: Sequence[str] = ()
    given: TrainConfig | None = None  # That of `--config`.
    ema: str | None = None
    import_code: bool = False


def evaluate_runs(
    runs: Mapping[str, Sequence[str]], request: Request
) -> Iterator[Scored | OlmoResumeError]:
    """The scores of each run's checkpoints, or the error that ended that run's turn.

    Under torchrun this process is one of the ranks. All meet each error, so they go on together.
    """
    first = _settings_before_meeting(next(iter(runs.values()))[-1], request)
    prepare_process(replace(first, determinism="portable"))  # Another checkpoint may need it.
    with join_world(first.hang_timeout) as world:
        session = _Session(request, world)
        for run, locations in runs.items():
            try:
                yield from session.score(run, locations)
            except OlmoResumeError as error:
                yield error


def _settings_before_meeting(location: str, request: Request) -> TrainConfig:
    # Ranks fetch a hub model between them, so they must meet before any can read its settings.
    if not (is_hub_name(location) and int(os.environ.get("WORLD_SIZE", "1")) > 1):
        with suppress(OlmoResumeError):  # It recurs, and is reported, in that run's turn.
            return _settings(open_any(location), request.given, request.overrides)
    return TrainConfig()


class _Session:
    """Keeps a model for as long as the checkpoints fit it."""

    def __init__(self, request: Request, world: World) -> None:
        self._request, self._world = request, world
        self._scorer: _Scorer | None = None
        self._first_test: tuple[str, list[object]] | None = None

    def score(self, run: str, locations: Sequence[str]) -> Iterator[Scored]:
        ema, world = self._request.ema, self._world
        with world.raise_on_all_ranks():
            usual = config_of(open_any(locations[-1]))
        # What a run accepted says nothing of a score.
        usual = replace(usual, tokenizer=replace(usual.tokenizer, on_mismatch="refuse"))
        for location in locations:
            with world.raise_on_all_ranks():
                source = open_any(location)
                if ema is not None and location != locations[-1] and not averages_in(source):
                    continue  # The average began later.
                source = source if ema is None else WithEMA(source, ema)
                config = self._config_for(source, usual)
            if location == locations[-1]:
                self._warn_of_another_test(run, config)
            hub.pin(source.description.environment.get("hub", {}))
            if self._scorer is None or self._scorer.engine.config != config:
                self._scorer = None
                gc.collect()  # Two models may not fit.
                self._scorer = _Scorer(config, world)
            progress, scores = source.description.progress, self._scorer.score(source)
            yield Scored(run, redact(source.location), progress.step if progress else None, scores)

    def _config_for(self, source: Source, newest: TrainConfig) -> TrainConfig:
        request = self._request
        config = _settings(source, request.given, request.overrides, newest)
        if not request.import_code:
            _check_code_is_given(source, config, request.given, request.overrides)
        where = redact(source.location)
        return with_variables(config, where, needed=_NEEDED, consent=request.import_code)

    def _warn_of_another_test(self, run: str, config: TrainConfig) -> None:
        test: list[object] = [config.evaluators, config.eval_subset_num_batches]
        first_run, first_test = self._first_test = self._first_test or (run, test)
        if test != first_test and self._world.rank == 0:
            log.warning(
                "%s has other evaluators than %s. To score all alike, pass --config.",
                redact(run),
                redact(first_run),
            )


def _settings(
    source: Source,
    given: TrainConfig | None,
    overrides: Sequence[str],
    newest: TrainConfig | None = None,
) -> TrainConfig:
    """The checkpoint's settings, any of which a fork's model may read, less what only trains."""
    saved = config_of(source)
    arithmetic = given if given and (_has_one_precision(given) or not saved.precision) else saved
    config = replace(
        saved,
        stages=[],
        callbacks=[],
        sinks=[],
        float8=None,
        precision=arithmetic.precision,
        fsdp=arithmetic.fsdp,
        **{key: getattr(given or newest or saved, key) for key in _THE_TEST},
        optimizer=OptimizerConfig(learning_rate=saved.optimizer.learning_rate),  # Little state.
    )
    if given and _is_same_model(given, saved):  # The file has the secrets that were not stored.
        config = replace(config, model=replace(config.model, custom=given.model.custom))
    if config.fsdp is not None:  # The replicas of a hybrid layout may not fit these ranks.
        config = replace(config, fsdp=replace(config.fsdp, sharding_strategy="FULL_SHARD"))
    ranks = int(os.environ.get("WORLD_SIZE", "1"))  # They need not be those that trained it.
    if ranks % config.context_parallel:
        config = replace(config, context_parallel=1)
    config = replace(config, expert_parallel=math.gcd(config.expert_parallel, ranks))
    if config.single.device == "cuda":
        config = replace(config, single=replace(config.single, device="auto"))
    if config.distributed_strategy == "single" and ranks > 1:
        config = replace(config, distributed_strategy="fsdp", fsdp=FSDPConfig(precision=None))
    if source.format == HUGGING_FACE and config.tokenizer == TrainConfig().tokenizer:
        # It states none, and comes with its own.
        config = replace(config, tokenizer=replace(config.tokenizer, identifier=source.location))
    config = replace(config, precision=config.precision or "fp32")
    config = with_overrides(config, overrides)
    if not config.evaluators:
        raise ConfigError(
            f"{source.location} names no evaluators. Pass a config that has some as --config, or "
            "an override such as --evaluators='[{label: held, data: {paths: [held.npy]}}]'."
        )
    return config


def _has_one_precision(config: TrainConfig) -> bool:
    """Otherwise only each checkpoint can say which was in force."""
    return bool(config.precision) and len({each.precision for each in stage_configs(config)}) == 1


def _is_same_model(given: TrainConfig, saved: TrainConfig) -> bool:
    ours, theirs = (config_to_dict(each)["model"]["custom"] for each in (given, saved))
    return reconciled(theirs, ours) == ours


def _check_code_is_given(
    source: Source, config: TrainConfig, given: TrainConfig | None, overrides: Sequence[str]
) -> None:
    names = typed_in(overrides)
    if given and given.model.custom and given.model.custom == config.model.custom:
        names.add(given.model.custom.name)
    datasets = [] if given else datasets_of_evaluators(config)
    require_consent(config, redact(source.location), names, datasets)


class _Scorer:
    def __init__(self, config: TrainConfig, world: World) -> None:
        self.evaluators = build_evaluators(config, world)
        self.engine = TransformerEngine(config, world)
        self.engine.check_kernels()

    def score(self, source: Source) -> dict[str, float]:
        """With the kernels and threads that trained it, so the scores are those in its log."""
        engine, environment = self.engine, source.description.environment
        for note in source.notes if engine.world.rank == 0 else ():
            log.info("%s: %s", source.location, note)
        advice = "Leave out the overrides of the model's shape."
        refuse_other_model(SavedRun.of(source), engine.spec.shapes.weights, advice)
        with engine.world.raise_on_all_ranks():
            for line in self._doubts(source) if engine.world.rank == 0 else ():
                log.warning("%s", line)
        torch.set_num_threads(engine.config.threads or environment.get("threads", 1))
        torch.use_deterministic_algorithms(engine.config.determinism != "off")
        engine.use_kernels(environment)
        with engine.world.raise_on_all_ranks():
            source.load(engine.weights)
        for number, evaluator in enumerate(self.evaluators):
            check_documents(engine, evaluator.blank(), f"evaluators.{number}.data")
        with engine.evaluating():
            scores = evaluate(
                self.evaluators, engine.forward, engine.world, idle=engine.model.blank
            )
        return scores or {}

    def _doubts(self, source: Source) -> Iterator[str]:
        """Raises if the scores would mean nothing."""
        config = self.engine.config
        ids = TokenizerCheck.of_checkpoint(config, source)
        yield from ids.score_tasks(config)
        for number, index in indexes_of(self.evaluators).items():
            yield from ids.score_on(index)
            own, key = config.evaluators[number], f"evaluators.{number}.data"
            yield from against_settings(index, own.data, config.model, key)
            yield from against_training(index, source.description.data_index, own.label)
