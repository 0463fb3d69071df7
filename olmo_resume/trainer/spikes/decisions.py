"""`rollbacks.json`, which carries a rollback over a kill that comes before the next save."""

import json
import logging
from pathlib import Path

from olmo_resume.storage.files import write_atomically
from olmo_resume.trainer.resume.folder import RunFolder
from olmo_resume.trainer.steering import Rollback, Steering

log = logging.getLogger(__name__)

DECISIONS = "rollbacks.json"


def adopt_decisions(folder: RunFolder, steering: Steering, step: int, continues: bool) -> None:
    """Take up the rollbacks that were decided after the checkpoint of `step` was saved.

    Those that cannot be taken up are dropped. That loses only time: if the spike is still there,
    the run meets it again and decides the same.
    """
    known = steering.rollbacks
    written = folder.world.on_rank_zero(lambda: read_decisions(folder.path))
    later = written[len(known) :]
    ahead = all(each["branch"] == steering.branch and each["to_step"] >= step for each in later)
    if continues and later and ahead and written[: len(known)] == known:
        steering.rollbacks = written
        log.info("The rollback that was decided at step %d still holds.", later[-1]["onset"])
    elif written != known:
        write_decisions(folder, known)


def write_decisions(folder: RunFolder, decisions: list[Rollback]) -> None:
    with folder.world.together():
        if folder.recorder.keeps_folder:
            write_atomically(folder.path / DECISIONS, json.dumps(decisions, indent=1))


def read_decisions(run_folder: Path) -> list[Rollback]:
    try:
        with (run_folder / DECISIONS).open("rb") as file:
            found = json.loads(file.read(1 << 20))
        types = Rollback.__annotations__
        if all({key: type(value) for key, value in each.items()} == types for each in found):
            return list(found)
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        pass
    return []
