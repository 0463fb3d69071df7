"""Lets a run that took llm.c or LitGPT headers for tokens go on as it began.

The first release and OLMo read such files raw, and their checkpoints' positions count in that
reading. A survey describes these files both ways.
"""

from olmo_resume.data.identity import Survey, fingerprint
from olmo_resume.data.mixture.listing import sizes_of


def samples_of(survey: Survey) -> frozenset[str]:
    """What `with_headers_as_tokens` needs in order to read every such file raw."""
    return frozenset(f["unparsed"]["sample"] for f in survey.get("files", []) if "unparsed" in f)


def with_headers_as_tokens(survey: Survey, samples: frozenset[str]) -> Survey:
    """The survey in which each file whose raw reading has one of these samples is read so."""
    if not samples & samples_of(survey):
        return survey
    files = [
        file | file["unparsed"] if file.get("unparsed", {}).get("sample") in samples else file
        for file in survey["files"]
    ]
    length = survey["sequence_length"] * survey.get("chunk_size", 1)
    mixed = "sources" in survey
    digest = fingerprint(length if mixed else survey["sequence_length"], files, mixed)
    found = survey | {"files": files, "fingerprint": digest}
    return found | {"instances": sum(sizes_of(found))}


def read_raw(survey: Survey) -> list[str]:
    """The files whose headers are trained on."""
    return [f["path"] for f in survey.get("files", []) if "unparsed" in f and not f["offset_bytes"]]
