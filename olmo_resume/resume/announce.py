"""The few lines that tell the user what a start is."""

import json
import logging
from collections.abc import Callable

from olmo_resume.compat.pieces import NO_CHECKSUMS
from olmo_resume.config import TrainConfig
from olmo_resume.config.changes import VOCABULARY
from olmo_resume.data.mixture.forecast import SourceForecast, cautions
from olmo_resume.progress import Progress
from olmo_resume.resume.compare import FRESH_DATA, Continuation
from olmo_resume.resume.find import canonical
from olmo_resume.resume.one_shots import RESETS
from olmo_resume.resume.plan import ResumePlan
from olmo_resume.storage.files import redact

log = logging.getLogger(__name__)

# The model's settings that each fine-tune chooses anew. Any other changes what the weights compute.
_OF_A_FINE_TUNE = (
    *VOCABULARY,
    "_token_id",
    "_dropout",
    "max_sequence_length",
    "flash_attention",
    "init_fn",
    "init_std",
    "init_cutoff_factor",
    "scale_emb_init",
)


def place(start: Progress, *, last_step: int, instances: int) -> str:
    return (
        f"step {start.step:,} of {last_step:,}: epoch {start.epoch}, "
        f"{start.position:,} of {instances:,} instances read, {start.tokens:,} tokens seen"
    )


def unused_load_path(config: TrainConfig, loaded: str) -> None:
    path = config.load_path
    if config.try_load_latest_save and path and canonical(path) != canonical(loaded):
        log.info(
            "load_path, %s, is not loaded: try_load_latest_save takes precedence, and has found "
            "%s. To load it, pass --try_load_latest_save=false, with a new --save_folder unless it "
            "is one of this run's checkpoints.",
            redact(path),
            loaded,
        )


def start(plan: ResumePlan, place: str, *, ranks: int, warn: Callable[..., None]) -> None:
    if plan.continuation is None:
        log.info("Starting from new weights, at %s.", place)
        log.info("%s", plan.reason)
        return
    saved = plan.continuation.saved
    if saved.progress is None:
        log.info("Starting from the weights of %s, at %s.", saved.location, place)
        notes = [note for note in saved.notes if note != NO_CHECKSUMS]  # Published ones have none.
    else:
        log.info("Resuming from %s, at %s.", saved.location, place)
        notes = list(saved.notes)
    if saved.progress is not None or plan.folder.new:
        log.info("%s", plan.reason)
    for note in notes:
        warn("%s", note)
    if growth := plan.continuation.growth:
        log.info("The vocabulary grows: %s. The new rows start near the old ones' mean.", growth)
    if plan.continuation.data.loses_order:
        warn(
            "%s",
            f"THE DATA'S ORDER IS NOT THAT OF {saved.location}: "
            f"{'; '.join(plan.continuation.data.changes.files)}. As in OLMo-core, the epoch goes "
            "on at the same position in a new order, so it will repeat some instances and miss "
            "others.",
        )
    if renamed := plan.continuation.data.renamed:
        old, new = renamed[0]
        warn(
            "%s",
            f"{len(renamed)} DATA FILE(S) HAVE OTHER NAMES than in {saved.location}: {old} is now "
            f"{new}. OLMo recorded nothing of their content, so they are taken for the same. "
            f"{FRESH_DATA}",
        )
    if (before := saved.environment.get("ranks")) not in (None, ranks):
        log.info("It was saved on %d ranks, and goes on with %d.", before, ranks)


def mixture(forecasts: dict[str, SourceForecast], warn: Callable[..., None]) -> None:
    if not forecasts:
        return
    wide = max(len(name) for name in ("source", *forecasts))
    lines = [f"{'source':{wide}}  {'weight':>7}  {'instances':>15}  passes by the end"]
    lines += [
        f"{name:{wide}}  {each.share:7.2%}  {each.instances:15,}  {each.passes:,.2f}"
        for name, each in forecasts.items()
    ]
    log.info("The mixture:\n%s", "\n".join(lines))
    for line in cautions(forecasts):
        warn("%s", line)


def changes(continuation: Continuation) -> None:
    if continuation.saved.progress is None:
        _changes_to_weights_alone(continuation)
    else:
        _changes_to_a_run(continuation)


def _changes_to_weights_alone(continuation: Continuation) -> None:
    """No run came before, so nothing is reset and nothing branches."""
    for key, old, new, _ in continuation.changes:
        if key.startswith("model.") and not key.endswith(_OF_A_FINE_TUNE):
            log.info("%s is %s, and was %s for these weights.", key, *map(json.dumps, (new, old)))
    for key, value in continuation.pending_one_shots.items():
        if key not in RESETS:
            _acts_now(key, value)


def _acts_now(key: str, value: object) -> None:
    log.info("%s: %s acts now. The next checkpoint records that it has.", key, json.dumps(value))


def _changes_to_a_run(continuation: Continuation) -> None:
    changed = {change.key for change in continuation.changes}
    for key, values in continuation.saved.as_trained.items():
        if key in changed:
            continue
        log.info(
            "%s stays %s, as OLMo trained this run whatever its config said (%s). Any other value "
            "changes it, and so does a stage.",
            key,
            json.dumps(values["trained"]),
            json.dumps(values["stated"]),
        )
    if continuation.changes:
        rows = [("setting", "old", "new")]
        rows += [(c.key, json.dumps(c.old), json.dumps(c.new)) for c in continuation.changes]
        wide = [max(len(row[column]) for row in rows) for column in (0, 1)]
        table = "\n".join(f"{key:{wide[0]}}  {old:{wide[1]}}  {new}" for key, old, new in rows)
        log.info("Changed settings, applied from the next step:\n%s", table)
    keeps_order = not continuation.data.loses_order
    if keeps_order and (edits := continuation.data.changes.in_words):
        listed = continuation.data.earlier.table
        places = "" if listed and listed["packs"] else ", and each file goes on where it was"
        log.info("The data has changed%s:\n%s", places, "\n".join(edits))
    for key, value in continuation.pending_one_shots.items():
        _acts_now(key, value)
    for key, value in continuation.applied_one_shots.items():
        log.info("%s: %s has already acted, and does nothing now.", key, json.dumps(value))
    if continuation.branches:
        log.info("The run is now a branch, not an exact continuation.")
    if inexact := continuation.saved.environment.get("inexact"):
        log.info("The data order is exact, but not all of the run's state was saved: %s.", inexact)
    elif continuation.drift and keeps_order:
        log.info(
            "The state and the data order are exact. Later steps agree only to rounding: %s.",
            "; ".join(continuation.drift),
        )
