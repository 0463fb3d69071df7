"""Gathers what a plan needs to know of a checkpoint. It builds no trainer. Collective."""

from dataclasses import replace

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Source
from olmo_resume.config.in_force import StageConfig
from olmo_resume.config.passed import Passed
from olmo_resume.errors import ConfigError
from olmo_resume.model.spec import ModelShapes
from olmo_resume.resume import one_shots
from olmo_resume.resume.compare import Candidate, changed_settings, continuation_of, may_edit_data
from olmo_resume.resume.saved import SavedRun
from olmo_resume.resume.stages import stage_of
from olmo_resume.resume.steering import Steering
from olmo_resume.trainer.data.compare import compare_data
from olmo_resume.trainer.job import Job


def read_saved(job: Job, source: Source) -> SavedRun:
    upgrade.stages(source, job.first_stage.declared.stages)
    return SavedRun.of(source)


def candidate_of(
    job: Job, source: Source, saved: SavedRun, *, own: bool, replaying: Steering | None = None
) -> Candidate:
    """At the checkpoint's stage, or before the first if the steps are to count from 0 again."""

    def at(stage: StageConfig) -> Candidate:
        config, data = stage.config, job.files.open(stage.config)
        job.beat("building the model")
        shapes = _shapes(job, stage, saved)
        environment = job.environment | job.engines.kernels(config).choose(saved.environment)
        change = compare_data(
            source,
            saved,
            data,
            changes=changed_settings(saved, config, environment),
            may_edit=may_edit_data(saved, config, own=own, replaying=replaying),
            warn=job.recorder.warn,
        )
        return Candidate(
            saved=saved,
            stage=stage,
            shapes=shapes,
            index=data.index,
            data=change,
            environment=environment,
            own=own,
            replaying=replaying,
        )

    stage, refusal = stage_of(saved, job.first_stage, own=own)
    if refusal and not one_shots.restarts_the_count(one_shots.set_in(stage.config)):
        raise ConfigError(refusal)
    job.files.take_packs_from(saved.index, stage.config)
    job.files.read_as_in(source.description, stage.config)
    candidate = at(stage)
    if continuation_of(candidate).restarts_count:
        packs_anew = job.files.distrust_packs()
        if job.files.read_as_in(None, stage.config) or packs_anew or stage.number:
            return at(stage.after(Passed(), stage.as_trained))
    elif refusal:
        raise ConfigError(refusal)
    elif candidate.data.changes.files and job.files.distrust_packs():
        return at(stage)
    return candidate


def _shapes(job: Job, stage: StageConfig, saved: SavedRun) -> ModelShapes:
    """A callback's `on_model` may add buffers. The load checks that it has added these."""
    shapes, theirs = job.engines.shapes(stage.config), saved.weights
    ours = shapes.parameters | shapes.buffers
    if not job.users.defines("on_model") or not ours.keys() < theirs.keys():
        return shapes
    further = {name: shape for name, shape in theirs.items() if name not in ours}
    return replace(shapes, buffers=shapes.buffers | further)
