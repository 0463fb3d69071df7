"""`rollbacks.json`, which carries a rollback over a kill that comes before the next save."""

import json
import logging
from pathlib import Path

from olmo_resume.checkpoint.branches import run_tag
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.resume.folder import logs
from olmo_resume.resume.folder.run_folder import RunFolder
from olmo_resume.resume.steering import Rollback
from olmo_resume.runs import jsonl

log = logging.getLogger(__name__)

DECISIONS = "rollbacks.json"


def written_decisions(folder: RunFolder, catalog: Catalog) -> list[list[Rollback]]:
    """Each disk's, and the remote folder's. Collective."""
    found = folder.on_each_disk(read_decisions)
    run = run_tag(catalog.run_id)
    if (remote := folder.store.remote) and not catalog.outage:
        uploaded = folder.world.on_rank_zero(lambda: logs.read_uploaded(remote.url, run, DECISIONS))
        found.append(_parse(uploaded, f"The uploaded {DECISIONS}"))
    return found


def write_decisions(folder: RunFolder, decisions: list[Rollback]) -> None:
    if any(written != decisions for written in folder.on_each_disk(read_decisions)):
        folder.write(DECISIONS, json.dumps(decisions, indent=1))


def read_decisions(run_folder: Path) -> list[Rollback]:
    with jsonl.reading(run_folder / DECISIONS) as file:
        return _parse(file.read(1 << 20), str(run_folder / DECISIONS))


def _parse(content: bytes, name: str) -> list[Rollback]:
    try:
        found = json.loads(content)
        types = Rollback.__annotations__
        if all({key: type(value) for key, value in each.items()} == types for each in found):
            return list(found)
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    if content:
        log.warning("%s is damaged. A rollback since the last save will be decided anew.", name)
    return []
