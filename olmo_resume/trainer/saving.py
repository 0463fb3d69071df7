"""When the run saves, and what goes into a checkpoint."""

from typing import Any

from olmo_resume.checkpoint.source import Description
from olmo_resume.config import config_to_dict
from olmo_resume.distributed.randomness import capture_rank
from olmo_resume.trainer import selfcheck, unsharded
from olmo_resume.trainer.run import Run


def describe(run: Run, *, probe: bool = False) -> Description:
    """Everything but the tensors. With `probe`, also what a resume needs to check itself."""
    parts: dict[str, Any] = {name: part.state_dict() for name, part in run.parts.items()}
    epoch = run.progress.epoch
    parts["order"] = run.world.on_rank_zero(
        lambda: {"epoch": epoch, "checksum": run.order.checksum(epoch)}
    )
    parts["digests"] = run.digests.get()
    if probe and (found := selfcheck.take_probe(run)):
        parts["probe"] = found
    if run.owes_evaluation:
        parts["owes_evaluation"] = True
    config = config_to_dict(run.config)
    return Description(run.progress, run.run_id, config, run.survey, dict(run.environment), parts)


def save(run: Run, *, ephemeral: bool = False, probe: bool = False) -> None:
    run.beat("save")
    selfcheck.settle_row(run)
    run.recorder.sync()
    run.store.save(
        describe(run, probe=probe),
        run.engine.tensors,
        capture_rank(run.world.device),
        ephemeral=ephemeral,
        protect_from=run.earliest_rollback,
    )
    run.saved = run.progress


def save_unsharded(run: Run) -> None:
    selfcheck.settle_row(run)
    path = unsharded.save(run, describe(run))
    run.recorder.event("save", run.progress.step, format="unsharded", checkpoint=str(path))


def save_if_due(run: Run, asked: bool) -> None:
    """Make the saves that the step just taken calls for."""
    config, step = run.config, run.progress.step

    def due(interval: int | None, kept: int = -1) -> bool:
        return interval is not None and kept != 0 and step % interval == 0

    if asked or due(config.save_interval, config.save_num_checkpoints_to_keep):
        save(run)
    elif due(config.save_interval_ephemeral):
        save(run, ephemeral=True)
    if due(config.save_interval_unsharded, config.save_num_unsharded_checkpoints_to_keep):
        save_unsharded(run)


def record_notices(run: Run) -> None:
    """Log the saves and uploads that have finished behind the run."""
    for notice in run.store.poll():
        run.recorder.event(notice.event, notice.step, **notice.fields)
        if notice.event == "save":
            run.recorder.standing["saved_step"] = notice.step
            run.recorder.status("running", notice.step, None)
