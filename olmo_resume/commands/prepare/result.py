"""What `prepare` did, as data and in words."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from olmo_resume.commands.prepare.documents import FileRead
from olmo_resume.commands.prepare.encoded import Counts
from olmo_resume.commands.prepare.example import MARKS
from olmo_resume.commands.prepare.records import Holds
from olmo_resume.data.record import FOLDER, Kind

LISTING = "inputs.json"
_SHOWN = 100
_STRIPPED = "Blanks at the ends of documents were removed, and a text file's line ends made \\n."


@dataclass(frozen=True)
class Prepared:
    """What was written, and the settings that a config needs to train on it.

    `paths`, `documents`, `tokens` and `targets` are those to train on, without the held-out ones.
    """

    paths: list[Path]
    documents: int
    tokens: int
    dtype: str
    tokenizer: str
    vocab_size: int
    eos_id: int
    pad_id: int
    validation_paths: list[Path] = field(default_factory=list)
    validation_documents: int = 0
    validation_tokens: int = 0
    unknown_tokens: int = 0
    kind: Kind = "text"
    targets: int = 0
    example: str | None = None  # The first chat, with its targets marked.
    omitted: Counts = field(default_factory=dict)  # Records that were read and left out.
    notes: Counts = field(default_factory=dict)  # On records that were kept.
    read: list[FileRead] = field(default_factory=list)
    left_out: list[dict[str, str]] = field(default_factory=list)
    waiting_for: list[int] = field(default_factory=list)  # Tasks. No file appears before them.

    @property
    def holds(self) -> Holds | None:
        return next((file.holds for file in self.read if file.holds), None)

    def omissions(self) -> Iterator[str]:
        for reason, (count, first) in sorted(self.omitted.items()):
            yield f"Left out {count:,} record(s), each because {reason}. The first is {first}."

    def remarks(self) -> Iterator[str]:
        for remark, (count, first) in sorted(self.notes.items()):
            yield f"{count:,} record(s) {remark}. The first is {first}."

    def listing(self) -> Iterator[str]:
        for file in self.read[:_SHOWN]:
            found = f"{file.documents:,} document(s)"
            if file.field:
                found = f'{file.documents:,} record(s) of {file.holds}, in "{file.field}"'
            if file.empty:
                found += f"; left out {file.empty:,} with no text"
            if file.title_lines:
                found += f"; left out {file.title_lines} line(s) above its header"
            yield f"Read {file.path} as {file.format}: {found}."
        yield from self.omissions()
        yield from self.remarks()
        for each in self.left_out[:_SHOWN]:
            yield f"Left out {each['path']}: {each['reason']}."
        if self.paths and max(len(self.read), len(self.left_out)) > _SHOWN:
            yield (
                f"In all, {len(self.read):,} files were read and {len(self.left_out):,} left out. "
                f"{self.paths[0].parent / FOLDER / LISTING} lists them."
            )
        if self.holds == "text":
            yield _STRIPPED
        if self.example:
            yield f"The first document, with its targets between {' and '.join(MARKS)}:"
            yield from (f"    {line}" for line in self.example.splitlines())
            yield f"{self.targets / self.tokens:.1%} of the tokens are targets ({self.targets:,})."

    def config_lines(self) -> str:
        def quoted(text: object) -> str:
            return json.dumps(str(text).replace("${", "\\${"), ensure_ascii=False)

        def data(paths: list[Path], indent: str) -> list[str]:
            lines = ["data:", f"  memmap_dtype: {self.dtype}", "  paths:"]
            return [indent + line for line in (*lines, *(f"    - {quoted(p)}" for p in paths))]

        lines = [
            "model:",
            f"  vocab_size: {self.vocab_size}",
            f"  embedding_size: {-(-self.vocab_size // 128) * 128}",
            f"  eos_token_id: {self.eos_id}",
            f"  pad_token_id: {self.pad_id}",
            "tokenizer:",
            f"  identifier: {quoted(self.tokenizer)}",
            *data(self.paths, ""),
        ]
        if self.validation_paths:
            lines += ["evaluators:", "  - label: validation", *data(self.validation_paths, "    ")]
        return "\n".join(lines)
