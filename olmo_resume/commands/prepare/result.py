"""What `prepare` did, as data and in words."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from olmo_resume.commands.prepare.documents import FileRead
from olmo_resume.data.record import FOLDER

LISTING = "inputs.json"
_SHOWN = 100


@dataclass(frozen=True)
class Prepared:
    """What was written, and the settings that a config needs to train on it.

    `paths`, `documents` and `tokens` are those to train on, without the held-out ones.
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
    read: list[FileRead] = field(default_factory=list)
    left_out: list[dict[str, str]] = field(default_factory=list)
    waiting_for: list[int] = field(default_factory=list)  # Tasks. No file appears before them.

    def listing(self) -> Iterator[str]:
        for file in self.read[:_SHOWN]:
            empty = f"; left out {file.empty:,} with no text" if file.empty else ""
            yield f"Read {file.path} as {file.format}: {file.documents:,} document(s){empty}."
        for each in self.left_out[:_SHOWN]:
            yield f"Left out {each['path']}: {each['reason']}."
        if self.paths and max(len(self.read), len(self.left_out)) > _SHOWN:
            yield (
                f"In all, {len(self.read):,} files were read and {len(self.left_out):,} left out. "
                f"{self.paths[0].parent / FOLDER / LISTING} lists them."
            )
        yield "Blanks at the ends of documents were removed, and a text file's line ends made \\n."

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
