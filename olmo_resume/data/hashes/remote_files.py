"""Files in buckets and on web servers, which are known by their ETags and seldom read whole."""

from collections.abc import Mapping

from olmo_resume.data.arrays import ArrayFile
from olmo_resume.data.corpus import CONCURRENT_READS
from olmo_resume.data.hashes.claims import Findings, copy_of, is_local
from olmo_resume.data.index import IndexedFile
from olmo_resume.storage.threads import in_threads

MOST_FETCHED_BYTES = 2 << 30


def worth_fetching(found: Findings) -> list[IndexedFile]:
    """Those that a hash would vouch for, unless that takes a large download."""
    files = [
        file for file in found.unproven if not is_local(file) and copy_of(file) in found.claims
    ]
    size_bytes = sum(ArrayFile.from_index(file["path"], file).size_bytes for file in files)
    return files if size_bytes <= MOST_FETCHED_BYTES else []


def replaced(found: Findings, arrays: Mapping[str, ArrayFile]) -> list[str]:
    """An objection, if a file has a new ETag and no mirror still gives it the old one."""
    paths: list[str] = []

    def look(path: str) -> None:
        if not paths and not arrays[path].is_served_as(found.earlier_etags[path]):
            paths.append(path)

    in_threads(look, found.earlier_etags, CONCURRENT_READS)
    if not paths:
        return []
    return [
        f"{len(found.earlier_etags):,} file(s), such as {paths[0]}, have a new ETag or date, so "
        "they were uploaded again, and only their samples are known to be the same"
    ]
