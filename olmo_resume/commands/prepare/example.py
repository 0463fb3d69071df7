"""The first chat that was written, as text, so that a wrong template or mask can be seen."""

from pathlib import Path

import numpy as np

from olmo_resume.data.record import ENDS_DTYPE, FOLDER, MASK_DTYPE, read_record
from olmo_resume.data.tokenizer import Tokenizer

MARKS = "⟦", "⟧"
_MOST_STRETCHES, _MOST_CHARACTERS = 12, 400


def example_in(folder: Path, tokenizer: Tokenizer) -> str | None:
    if (record := read_record(folder)) is None:
        return None
    name, content = next(iter(record.contents.items()))
    if not (content.ends and content.mask):
        return None
    (length,) = np.fromfile(folder / FOLDER / content.ends.name, ENDS_DTYPE, 1)
    ids = np.fromfile(folder / name, record.dtype, length)
    mask = np.fromfile(folder / FOLDER / content.mask.name, MASK_DTYPE, length) != 0
    stretches = np.split(np.arange(length), np.flatnonzero(np.diff(mask)) + 1)
    shown = []
    for places in stretches[:_MOST_STRETCHES]:
        text = _shortened(tokenizer.decode(ids[places].tolist()))
        shown.append(text.join(MARKS) if mask[places[0]] else text)
    return "".join(shown) + (" [...]" if len(stretches) > _MOST_STRETCHES else "")


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]} [...] {text[-half:]}" if len(text) > _MOST_CHARACTERS + 8 else text
