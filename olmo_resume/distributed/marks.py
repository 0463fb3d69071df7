"""Checksums of what a rank computes in a pass, for an audit to compare. Otherwise none are taken.

Each is taken before the tensor leaves the rank. So where ranks exchange activations, the first mark
to differ is that of the rank which erred, and not of one that it misled.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from olmo_resume.kernels.digests import digest

_marks: list[Tensor] | None = None


@contextmanager
def collecting() -> Iterator[list[Tensor]]:
    """The marks of the passes inside, in their order. Each is an int64 on the device."""
    global _marks
    _marks = []
    try:
        yield _marks
    finally:
        _marks = None


def note(tensors: Iterable[Tensor]) -> None:
    """One mark for all of these, whatever their order."""
    if _marks is not None and (found := [each.detach().contiguous() for each in tensors]):
        total = torch.zeros((), dtype=torch.int64, device=found[0].device)
        digest(total, found, [0] * len(found), [0] * len(found))
        _marks.append(total)


def note_rows(rows: Tensor) -> None:
    """One mark, whatever the order of the rows. A wider sum would cost a copy of them."""
    if _marks is not None:
        bits = rows.detach().view(torch.int16 if rows.element_size() == 2 else torch.int32)
        _marks.append(bits.sum(dtype=bits.dtype).long())
