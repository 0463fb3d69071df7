"""Each spike as one story: what rose, why, what was done, and the text that was trained on."""

import logging
from functools import cache
from typing import Any

from olmo_resume.commands.report.run import Run
from olmo_resume.config.consent import read_run_config
from olmo_resume.data.index import DataIndex
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs.text import printable
from olmo_resume.runs.timeline import Event, Timeline

log = logging.getLogger(__name__)

_CHARACTERS_A_POINT = 2


def facts(run: Run) -> dict[str, Any]:
    """The texts of many spikes would outweigh the rest of the page, so each has its share."""
    spikes = describe_spikes(run.timeline, run.tokenizer)
    instances = [instance for spike in spikes for instance in spike.get("instances", ())]
    most = _CHARACTERS_A_POINT * run.points // max(len(instances), 1)
    for instance in instances:
        if len(instance["text"]) > most:
            instance |= {"text": instance["text"][:most], "cut": True}
    return {"spikes": spikes}


def describe_spikes(timeline: Timeline, tokenizer: str | None) -> list[dict[str, Any]]:
    """A spike is logged at its onset, again once its outcome is known, and again if run again."""
    spikes: list[dict[str, Any]] = []
    open_by_onset: dict[int, dict[str, Any]] = {}
    named, recorded = cache(lambda: _find_tokenizer(timeline, tokenizer)), {}

    def decoder(step: int) -> tuple[str | None, Tokenizer | None]:
        """The one that made the step's files, unless it is gone or the user names another."""
        index = DataIndex.from_json((timeline.data_of(step) or {}).get("survey", {}))
        if tokenizer is not None or (known := KnownTokenizer.recorded_in(index)) is None:
            return named()
        if known.fingerprint not in recorded:
            recorded[known.fingerprint] = known.open()
        found = recorded[known.fingerprint]
        return (known.identifier, found) if found else named()

    for event in (event for launch in timeline.launches for event in launch.events):
        onset = event.step if event.onset is None else event.onset
        if event.event == "spike":
            if onset not in open_by_onset:
                spikes.append(open_by_onset.setdefault(onset, {"step": onset}))
            fields = {
                **{key: getattr(event, key) for key in ("metric", "cause", "detail")},
                "value": None if event.value is None else f"{event.value:.4g}",
                "layers": [{"name": at.name, "norm": f"{at.norm:.4g}"} for at in event.layers],
                "instances": _instances(event, *decoder(onset)) if event.instances else None,
            }
            spike = open_by_onset[onset]
            spike |= {key: value for key, value in fields.items() if value and key not in spike}
            spike["kind"] = event.kind  # The onset has the evidence, and the last has the outcome.
        elif event.event in ("rollback", "change"):
            if event.event == "rollback" and onset in open_by_onset:
                open_by_onset[onset]["action"] = describe_rollback(event)
            # From here on, a spike at the same step is another spike.
            fork = event.step if event.to_step is None else event.to_step
            open_by_onset = {step: at for step, at in open_by_onset.items() if step <= fork}
    return spikes


def describe_rollback(event: Event) -> str:
    skipped = f", skipping batches {event.skip[0]} to {event.skip[-1]}" if event.skip else ""
    return f"Rolled back from step {event.step} to {event.to_step}{skipped}."


def _instances(event: Event, name: str | None, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    described = []
    for instance in event.instances:
        text, decoded_with = " ".join(map(str, instance.tokens)), None
        if tokenizer and all(0 <= token < tokenizer.vocab_size for token in instance.tokens):
            text, decoded_with = printable(tokenizer.decode(instance.tokens)), name
        described.append(
            {
                "index": instance.index,
                "loss": None if instance.loss is None else f"{instance.loss:.4g}",
                "source": instance.source,
                "label": instance.label,
                "text": text,
                "tokenizer": decoded_with,
            }
        )
    return described


def _find_tokenizer(timeline: Timeline, name: str | None) -> tuple[str | None, Tokenizer | None]:
    if name is not None:
        return name, load_tokenizer(name)
    try:
        name = read_run_config(timeline.folder).tokenizer.identifier
        return name, load_tokenizer(name)
    except OlmoResumeError as error:
        log.warning("Spikes show token ids; pass --tokenizer to see their text. %s", error)
        return None, None
