"""Tries the model under each stage's settings, so that none fails weeks into the run."""

import gc
import json
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from olmo_resume.config import TrainConfig
from olmo_resume.config.dump import plain
from olmo_resume.config.imports import last_frame
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.keys import value_at
from olmo_resume.config.stages import STAGED
from olmo_resume.data.batch import Batch
from olmo_resume.distributed import randomness
from olmo_resume.distributed.world import World
from olmo_resume.engine.parallel import make_plan
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError, OlmoResumeError, UserError, machine_fault
from olmo_resume.model.spec import Shapes
from olmo_resume.trainer.preflight.model import try_model

_REACHES_THE_MODEL = (*STAGED["engine"], "data.generate_attention_mask")


@dataclass(frozen=True)
class StageTrial:
    stage: str  # Its name, for a message.
    shapes: Shapes
    error: str | None = None


def try_stages(first: StageConfig, world: World) -> list[StageTrial]:
    """Build the model and run a pass for each stage that changes it. Collective.

    Call it before the run's own model is built, so that the device never holds two.
    """
    if first.config.model.custom is None:
        return []
    trials, tried = [], {_model_settings(first.config)}
    for name, config in first.to_come:
        if (settings := _model_settings(config)) not in tried:
            tried.add(settings)
            trials.append(_try(name, config, world))
            if trials[-1].error:
                # A model that fails under the first settings too may need a callback's `on_model`.
                return [] if _try("", first.config, world).error else trials
    return trials


def check_later_layouts(first: StageConfig, engine: TransformerEngine) -> None:
    """Refuse now, and not at its stage, a layout or an fp8 recipe that cannot run here."""
    for later in first.each_changing("engine"):
        try:
            make_plan(later, engine.world)
            engine.check_float8(later)
        except ConfigError as error:
            raise ConfigError(f"One of the config's stages cannot run here. {error}") from None


def refuse_failed_stages(trials: Sequence[StageTrial], engine: TransformerEngine) -> None:
    """`engine` is the run's own, whose weights each stage must be able to take over."""
    shapes = engine.spec.shapes.weights  # As in the trials, before any callback's `on_model`.
    for trial in trials:
        if trial.error:
            raise ConfigError(f"{trial.stage} cannot run with this model. {trial.error}")
        for name in sorted(shapes.keys() | trial.shapes.keys()):
            if (now := shapes.get(name)) != (later := trial.shapes.get(name)):
                raise ConfigError(
                    f"{trial.stage} cannot run with this model: it would change "
                    f"{name.removeprefix('model/')} from {now or 'nothing'} to "
                    f"{later or 'nothing'}. Give the model the same parameters and saved buffers "
                    "in every stage, or remove the setting from the stage."
                )


def _try(name: str, config: TrainConfig, world: World) -> StageTrial:
    try:
        with randomness.undisturbed(world.device):
            return StageTrial(name, shapes=_run_a_pass(config, world))
    except UserError as error:
        return StageTrial(name, shapes={}, error=str(error))
    except Exception as error:  # The user's code may raise anything.
        if isinstance(error, OlmoResumeError | torch.distributed.DistError) or machine_fault(error):
            raise
        cause = f"{type(error).__name__} at {last_frame(error)}: {str(error)[:300].rstrip('.')}"
        advice = "Mend the model, or remove the setting from the stage."
        return StageTrial(name, shapes={}, error=f"It raised {cause}. {advice}")
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _run_a_pass(config: TrainConfig, world: World) -> Shapes:
    engine = TransformerEngine(config, world)
    engine.check_kernels()
    engine.use_kernels({})
    engine.initialize()
    blank = Batch.blank(
        size=1,
        length=config.model.max_sequence_length,
        attention_mask=config.data.generate_attention_mask,
        doc_lens=config.data.generate_doc_lengths,
        packed=bool(config.data.packing),
    )
    try_model(engine, blank)
    return engine.spec.shapes.weights


def _model_settings(config: TrainConfig) -> str:
    values = plain(config)
    return json.dumps([value_at(values, key) for key in _REACHES_THE_MODEL])
