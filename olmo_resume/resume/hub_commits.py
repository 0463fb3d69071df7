"""Keeps a run to the commits of the Hugging Face Hub that it began with."""

import os
from contextlib import suppress
from typing import Any

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.catalog import Catalog
from olmo_resume.checkpoint.manifest import read_manifest
from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.compat.huggingface import reader as hf_reader
from olmo_resume.compat.olmo.sidecar import read_sidecar
from olmo_resume.config import TrainConfig, stage_configs
from olmo_resume.distributed.world import World
from olmo_resume.errors import OlmoResumeError, StorageError
from olmo_resume.storage import hub, remote


def pin_recorded_commits(config: TrainConfig, world: World) -> None:
    """A user's model and the tasks are built before a checkpoint is chosen, so look ahead.

    Collective.
    """
    evaluators = (own for each in stage_configs(config) for own in each.evaluators)
    if not config.model.custom and all(own.type == "lm" for own in evaluators):
        return
    places = []
    if config.try_load_latest_save or not config.save_overwrite:
        places += [
            (config.save_folder, world.leads_node),
            (config.remote_save_folder, not world.rank),
        ]
    for place, reads in (*places, (config.load_path, not world.rank)):
        found = world.gather(_commits_in(place) if place and reads else None)
        if (recorded := next((each for each in found if each is not None), None)) is not None:
            return hub.pin(recorded)


def _commits_in(place: str) -> dict[str, str] | None:
    """Those of the newest checkpoint there. Whatever is wrong with it, its loading will say."""
    if place.startswith(hub.SCHEME):
        return None
    with suppress(OlmoResumeError, OSError):
        for each in Catalog([layout.find(place)]).current:
            with suppress(OlmoResumeError):
                return _description(each.location).environment.get("hub", {})
        if remote.exists(remote.join(place, layout.SIDECAR)):
            return _description(place).environment.get("hub", {})
    return None


def _description(location: str) -> Description:
    if remote.exists(sidecar := remote.join(location, layout.SIDECAR)):
        return read_sidecar(sidecar)[0]
    return read_manifest(location).description


def describe_origin(source: Source | None) -> dict[str, Any]:
    """For the environment: each hub name's commit, and the published model behind the weights."""
    saved = source.description.environment if source else {}
    published = saved.get("published_model")
    if source and source.format == hf_reader.FORMAT:
        place = source.location
        published = os.path.abspath(place) if os.path.isdir(place) else hub.at_its_commit(place)
    recorded = saved.get("hub", {})
    used = hub.commits()
    for name in sorted(recorded.keys() & used) if source and source.description.run_id else ():
        if recorded[name] != used[name]:
            raise StorageError(
                f"The run began with commit {recorded[name]} of {name}, but its checkpoints could "
                f"not be read in time, and this job has taken {used[name]}. Start it again."
            )
    found = {"hub": recorded | used, "published_model": published}
    return {key: value for key, value in found.items() if value}
