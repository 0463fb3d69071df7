"""Whether a user's model may be cut along the sequence: only attention may look across it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from olmo_resume.model.pieces import SequencePiece

_LENGTH = 16
_ROUNDING = 0.05  # Of 16-bit logits, relative to their length.


class _Unattending(SequencePiece):
    """Under it, attention passes nothing on."""

    def attend(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.zeros_like(q)


def obstacle(logits_of: Callable[..., Tensor], embedding: nn.Module, length: int) -> str | None:
    """What forbids the cut, if anything. `logits_of(ids, piece)` runs the model with no dropout."""
    half = min(length, _LENGTH) // 2
    ids = torch.arange(2 * half)[None] % 2
    whole = _Unattending(0, 1, "")

    def poison(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, torch.tensor([half], device=embedded.device), torch.nan)

    # A NaN passes even through a gate that is still zero.
    with embedding.register_forward_hook(poison):
        reached = logits_of(ids, whole).isnan().any(-1)
    expected = logits_of(ids, whole)[0, half:].float()
    alone = logits_of(ids, _Unattending(1, 2, ""))[0].float()
    if expected.isfinite().all() and reached.sum() > 1:
        return "mixes positions outside the built-in attention"
    # The median, since rounding may send some token to another expert.
    if ((alone - expected).norm(dim=-1) / expected.norm(dim=-1)).median() > _ROUNDING:
        return "treats a token by its place in the tensor, which a piece would shift"
    return None
