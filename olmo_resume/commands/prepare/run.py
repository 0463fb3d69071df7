"""The whole of `prepare`: check, tokenize this task's share, and publish after the last task."""

import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import tokenizers
import xxhash

from olmo_resume import __version__
from olmo_resume.commands.prepare import outcome
from olmo_resume.commands.prepare import output as out
from olmo_resume.commands.prepare.documents import SEPARATORS, ReadOptions
from olmo_resume.commands.prepare.example import example_in
from olmo_resume.commands.prepare.inputs import list_files, share_out
from olmo_resume.commands.prepare.journal import Journal
from olmo_resume.commands.prepare.result import LISTING, Prepared
from olmo_resume.commands.prepare.task import Task, check_same_kind
from olmo_resume.commands.prepare.templates import TemplateChoice
from olmo_resume.data.chat_template import prints_the_date
from olmo_resume.data.record import FOLDER, Record
from olmo_resume.data.tokenizer import Tokenizer, load_tokenizer, on_disk
from olmo_resume.errors import DataError, UserError

log = logging.getLogger(__name__)


def prepare(
    inputs: Sequence[Path],
    tokenizer: str,
    output: Path,
    *,
    text_field: str | None = None,
    split: str = "file",
    encoding: str | None = None,
    eos_id: int | None = None,
    part_tokens: int = 1 << 29,
    overwrite: bool = False,
    exclude: Sequence[str] = (),
    allow_missing_shards: bool = False,
    validation: float = 0.0,
    special_tokens: bool = False,
    chat_template: str | None = None,
    add_tokens: Sequence[str] = (),
    task: tuple[int, int] = (0, 1),
    report: Callable[[Prepared], object] = lambda prepared: None,
) -> Prepared:
    """Write each document's tokens to `output/part-NNNNN.npy`, in the inputs' order.

    The bytes depend on the arguments alone. No part appears until all are complete. `task` is this
    call's number, and how many calls share the work. A kill before `report` has returned leaves the
    job unfinished, so that the same call reports again and is not refused.
    """
    inputs, output = [Path(each).expanduser() for each in inputs], Path(output).expanduser()
    reading = ReadOptions(text_field=text_field, split=split, encoding=encoding or "utf-8")
    _check_options(reading, part_tokens, validation, output)
    files, left_out = list_files(inputs, output, exclude, allow_missing_shards=allow_missing_shards)
    encoder = _with_tokens(load_tokenizer(tokenizer), tokenizer, add_tokens)
    chats = TemplateChoice(encoder, tokenizer, chat_template, validation, special_tokens)
    is_eos_named = eos_id is not None
    eos_id, size = _choose_eos(encoder, tokenizer, eos_id), encoder.vocab_size
    dtype = "uint16" if size <= 1 << 16 else "uint32"
    if add_tokens:  # Only the copy that goes with the parts has them.
        tokenizer = str(output / FOLDER)
    pad_id = eos_id if encoder.pad_id is None else encoder.pad_id
    result = Prepared([], 0, 0, dtype, tokenizer, size, eos_id, pad_id)
    result = replace(result, left_out=[each._asdict() for each in left_out])

    saved = encoder.backend.to_str().encode()
    versions = __version__, tokenizers.__version__, xxhash.xxh3_128_hexdigest(saved)
    choices = eos_id, is_eos_named, part_tokens, validation, special_tokens, chats.fingerprint
    options = repr((versions, reading, choices))
    stage, (number, tasks) = out.stage_of(output), task
    journals = [
        Journal(stage / f"task-{at}-of-{tasks}", shares, options, dtype, part_tokens)
        for at, shares in enumerate(share_out(files, tasks))
    ]
    job = xxhash.xxh3_128_hexdigest("".join(journal.keys[-1] for journal in journals).encode())
    place = os.path.abspath(os.path.expanduser(tokenizer))
    is_local = add_tokens or (tokenizer != "bytes" and on_disk(place))
    name = place if is_local else encoder.on_hub or tokenizer
    record = Record(job, "whole", name, encoder.fingerprint, size, eos_id, dtype, {})
    record.vocabulary = encoder.vocabulary
    would_add = encoder.backend.encode("").tokens
    encoder.backend.post_processor = None  # It would only work on offsets, and that takes time.

    # Slurm may requeue a task after its end.
    may_repeat = tasks > 1 or (stage.exists() and not overwrite)
    if may_repeat and out.is_published(output, job):
        log.info("The token files were already made.")
    else:
        if not overwrite:
            out.refuse_if_taken(output, job, validation=validation > 0)
        mine = journals[number]
        with out.working_on(mine, output):
            chats.today = out.date_of(output, mine)
            work = Task(mine, encoder, reading, eos_id, dtype, validation, special_tokens, chats)
            work.tokenize()
            mine.seal_parts(eos_id)
            with out.taking_turns(stage):
                work.finish()
                if waiting := _unfinished(journals):
                    report(result := replace(outcome.counted(result, [mine]), waiting_for=waiting))
                    return result
                result = outcome.counted(result, journals)
                check_same_kind(result.read)
                if not result.documents or (validation and not result.validation_documents):
                    mine.marks = []
                    raise DataError(outcome.why_a_split_is_empty(result, files[0]))
                record.kind = result.kind
                if result.holds == "conversations":
                    record.chat_templates = chats.templates
                    record.date = chats.today if prints_the_date(chats.templates) else None
                    encoder.replace_chat_templates(chats.templates)
                    if not is_eos_named:
                        record.eos_id = chats.closing_id(eos_id)
                        result = replace(result, eos_id=record.eos_id)
                kept = {"tokenizer.json": saved} | encoder.side_files(of_the_model=True)
                kept[LISTING] = json.dumps(asdict(result), indent=1, default=str).encode()
                out.publish(output, journals, record, kept)
    result = outcome.published(output, result)
    if result.kind == "chats":
        result = replace(result, example=example_in(output, encoder))
    if would_add and result.holds == "text":
        log.warning("The tokenizer would add %a to each text. Only an EOS was added.", would_add)
    outcome.warn_of_what_was_altered(result, encoder, special_tokens)
    report(result)
    out.remove_stage(output)
    return result


def _unfinished(journals: Sequence[Journal]) -> list[int]:
    """The tasks that the output waits for, and a word on those that it would wait for in vain."""
    changed = [number for number, journal in enumerate(journals) if journal.load()]
    if changed:
        log.warning(
            "%d task(s), such as %d/%d, ran with other inputs, options or versions than this one. "
            "All must have the same command.",
            len(changed),
            changed[0],
            len(journals),
        )
    waiting = [number for number, journal in enumerate(journals) if not journal.is_finished]
    counts = {path.name.split("-")[-1] for path in journals[0].folder.parent.glob("task-*")}
    if waiting and (others := sorted(counts - {str(len(journals))})):
        log.warning(
            "Other tasks ran with --task I/%s, and their work does not count toward I/%d.",
            others[0],
            len(journals),
        )
    return waiting


def _check_options(reading: ReadOptions, part_tokens: int, validation: float, output: Path) -> None:
    if reading.split not in SEPARATORS:
        raise UserError(f"--split must be one of {', '.join(SEPARATORS)}.")
    if part_tokens < 1:
        raise UserError("--part-tokens must be at least 1.")
    if not 0 <= validation < 1:
        raise UserError("--validation is the share of documents to hold out, such as 0.01 or 1%.")
    try:
        "".encode(reading.encoding)
    except LookupError:
        raise UserError(f"There is no encoding {reading.encoding!r}. Try cp1252.") from None
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. Give --output a folder.")
    if output.parts and output.parts[0].endswith(":"):
        raise UserError("--output must be a local folder. Upload it afterwards, hidden files too.")


def _with_tokens(encoder: Tokenizer, name: str, tokens: Sequence[str]) -> Tokenizer:
    new = [token for token in tokens if token not in encoder.added]
    for token in new:
        if not token.strip() or encoder.backend.token_to_id(token) is not None:
            raise UserError(
                f"--add-tokens: {token!a} is blank, or an ordinary token of {name}. Choose another "
                "text, such as '<|user|>'."
            )
    return encoder.with_special_tokens(new) if new else encoder


def _choose_eos(encoder: Tokenizer, name: str, chosen: int | None) -> int:
    eos_id = encoder.eos_id if chosen is None else chosen
    if eos_id is None or not 0 <= eos_id < encoder.vocab_size:
        special = sorted(encoder.special.items(), key=lambda pair: pair[1])[:8]
        raise UserError(
            f"Pass --eos-id with the token that ends a document in {name}: "
            f"an id from 0 to {encoder.vocab_size - 1}. Its special tokens: "
            f"{', '.join(f'{number} {token!a}' for token, number in special) or 'none'}."
        )
    if eos_id not in encoder.added.values():
        token = encoder.backend.id_to_token(eos_id)
        log.warning("Documents end with id %d, %a, which is an ordinary token.", eos_id, token)
    return eos_id
