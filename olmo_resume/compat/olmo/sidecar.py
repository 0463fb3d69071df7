"""What our own unsharded checkpoints hold beyond OLMo's files, so that they resume exactly."""

import base64
import dataclasses
import itertools
import json
import zlib
from pathlib import Path

from olmo_resume.checkpoint.layout import SIDECAR
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.compat.stored import Span, damaged, reading
from olmo_resume.progress import Progress

_VERSION = 1
FURTHER_TENSORS = "olmo_resume.pt"  # Those that OLMo's files have no place for.


def _checksum(content: object) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_sidecar(
    source: Source, folder: Path, head: Head | None, names: dict[str, str] | None
) -> None:
    """A save into a run folder has a `head`. It comes first, as a listing reads no further.

    `names` gives our name for each in model.pt, and says that there are further tensors.
    """
    states = itertools.takewhile(lambda s: s is not None, map(source.rank_state, itertools.count()))
    content = {
        "description": dataclasses.asdict(source.description),
        "rank_states": [base64.b64encode(state or b"").decode() for state in states],
    } | ({"names": names} if names else {})
    content = json.loads(json.dumps(content))  # As the reader will see it.
    document = {"version": _VERSION, "crc32": _checksum(content), "content": content}
    document = ({"head": dataclasses.asdict(head)} if head else {}) | document
    (folder / SIDECAR).write_text(json.dumps(document, indent=1))


def read_sidecar(location: str) -> tuple[Description, list[bytes], dict[str, str] | None]:
    with reading(location):
        document = json.loads(Span.of_file(location).read())
        if document["version"] != _VERSION:
            raise damaged(location, "it was written by another version of olmo-resume")
        content = document["content"]
        if document["crc32"] != _checksum(content):
            raise damaged(location, "it does not match its checksum")
        fields = content["description"]
        progress = fields.pop("progress")
        description = Description(Progress(**progress) if progress else None, **fields)
        rank_states = [base64.b64decode(state) for state in content["rank_states"]]
        return description, rank_states, content.get("names")
