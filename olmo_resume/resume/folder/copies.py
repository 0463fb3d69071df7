"""A copy of a run's folder, which goes its own way while the original is still there.

The two have one id, so by default they would go on sharing their uploads and their W&B run.
"""

from contextlib import suppress
from pathlib import Path

from olmo_resume.config import TrainConfig
from olmo_resume.config.consent import read_run_config
from olmo_resume.distributed.digests import as_hex
from olmo_resume.errors import OlmoResumeError, UserError
from olmo_resume.resume.find import canonical
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.runs import history
from olmo_resume.runs.sinks.wandb_sink import give_own_id
from olmo_resume.storage.files import redact


def refuse_the_originals_uploads(folder: RunFolder) -> None:
    """A branch there would become the original's history too. Collective."""
    if not (remote := folder.config.remote_save_folder):
        return
    for original in filter(None, folder.on_each_disk(_original_of)):
        theirs = original.remote_save_folder
        if theirs and canonical(theirs) == canonical(remote):
            raise UserError(
                f"{folder.path} is a copy of {original.save_folder}, which uploads to "
                f"{redact(remote)} too, so this start would change that run's history. Pass "
                "another --remote_save_folder, or null for none. If the run has moved here for "
                f"good, rename {original.save_folder}."
            )


def leave_the_originals_wandb_run(folder: RunFolder, branch: str) -> None:
    """Call this before config.yaml is written anew. Collective."""
    if folder.config.wandb and any(folder.on_each_disk(_original_of)):
        folder.on_each_disk(lambda path: give_own_id(path, as_hex(branch)[:8]))


def _original_of(folder: Path) -> TrainConfig | None:
    """The config of the folder that the last job ran in, if that is another and holds this run."""
    with suppress(OlmoResumeError, OSError):
        before = Path(read_run_config(folder).save_folder or folder)
        if not before.samefile(folder) and _run_id(before) == (_run_id(folder) or ""):
            return read_run_config(before)
    return None


def _run_id(folder: Path) -> str | None:
    starts = (each for each in reversed(history.read_events(folder)) if each["event"] == "start")
    return next(starts, {}).get("run_id")
