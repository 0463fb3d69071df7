"""Counts what the tasks wrote, and says what they altered or could not use."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from olmo_resume.commands.prepare import output as out
from olmo_resume.commands.prepare.documents import FileRead
from olmo_resume.commands.prepare.encoded import Count, Counts, count_in
from olmo_resume.commands.prepare.journal import Journal
from olmo_resume.commands.prepare.result import LISTING, Prepared
from olmo_resume.data.record import FOLDER
from olmo_resume.data.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def counted(result: Prepared, journals: Sequence[Journal]) -> Prepared:
    """The result as these tasks' journals have it."""
    read = [file for journal in journals for mark in journal.marks for file in mark.read]
    totals = [journal.last.totals for journal in journals]
    omitted: Counts = {}
    notes: Counts = {}
    for each in totals:
        for counts, more in ((omitted, each.omitted), (notes, each.notes)):
            for reason, count in more.items():
                count_in(counts, reason, count)
    is_masked = any(each.targets != each.tokens for each in totals)
    return replace(
        result,
        read=read,
        documents=sum(each.documents[0] for each in totals),
        tokens=sum(each.tokens[0] for each in totals),
        targets=sum(each.targets[0] for each in totals),
        validation_documents=sum(each.documents[1] for each in totals),
        validation_tokens=sum(each.tokens[1] for each in totals),
        unknown_tokens=sum(each.unknown for each in totals),
        kind="chats" if is_masked else "text",
        omitted=omitted,
        notes=notes,
    )


def published(output: Path, result: Prepared) -> Prepared:
    """The result as the output folder has it."""
    listing = json.loads((output / FOLDER / LISTING).read_bytes())
    found: dict[str, Any] = {key: n for key, n in listing.items() if isinstance(n, int)}
    for key, folder in (("paths", output), ("validation_paths", output / "validation")):
        # Another command may have made the files in validation/.
        record = out.record_in(folder) if found[key.replace("paths", "tokens")] else None
        found[key] = [folder / name for name in (record.parts if record else ())]
    for key in ("omitted", "notes"):
        found[key] = msgspec.convert(listing[key], dict[str, Count])
    read = msgspec.convert(listing["read"], list[FileRead])
    return replace(result, read=read, kind=listing["kind"], **found)


def why_a_split_is_empty(result: Prepared, first: Path) -> str:
    if result.omitted and not (result.documents or result.validation_documents):
        advice = "Mend them"
        if any("template" in reason for reason in result.omitted):
            advice += ", or name another template with --chat-template"
        return f"No record can be trained on. {' '.join(result.omissions())} {advice}."
    if result.documents:
        return (
            f"None of the {result.documents:,} document(s) of {first} and any other input was "
            "held out. Raise --validation or leave it out, or cut plain text into documents with "
            "--split."
        )
    if result.validation_documents:
        return (
            f"All {result.validation_documents:,} document(s) of {first} and any other input were "
            "held out. Lower --validation, or cut plain text into documents with --split."
        )
    return f"There is no text in {first} or any other input. Check them."


def warn_of_what_was_altered(result: Prepared, encoder: Tokenizer, special_tokens: bool) -> None:
    if encoder.turned_off:
        log.warning("The tokenizer's %s was turned off.", " and ".join(encoder.turned_off))
    if blank := [file.path for file in result.read if not file.documents]:
        log.warning("%d file(s), such as %a, hold no text.", len(blank), blank[0])
    if empty := sum(file.empty for file in result.read):
        log.warning("%s record(s) with no text were left out.", f"{empty:,}")
    for line in (*result.omissions(), *result.remarks()):
        log.warning("%s", line)
    if result.unknown_tokens:
        log.warning(
            "%s of the tokens are the unknown token: the tokenizer lacks what stood there.",
            f"{result.unknown_tokens:,}",
        )
    if not special_tokens and (quoting := sum(file.quoting_eos for file in result.read)):
        log.warning(
            "%s document(s) hold %a, which stayed text. If it separates documents there, pass "
            "--special-tokens.",
            f"{quoting:,}",
            encoder.backend.id_to_token(result.eos_id),
        )
