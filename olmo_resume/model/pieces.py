"""Context parallelism: ranks hold a piece of the sequence each, and trade it for heads to attend.

Outside attention a rank has all heads of its own positions. Inside, it has its own heads of all
positions, so rotations, masks and kernels are those of the whole sequence.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed import marks
from olmo_resume.distributed.collectives import all_to_all

_GROUPS: dict[str, dist.ProcessGroup] = {}  # An operator can take a name, but not a group.


# It waits for a collective of another stream, which a CUDA graph cannot capture.
@torch.library.custom_op("olmo_resume::trade", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _trade(parts: Tensor, group: str) -> Tensor:
    """Send `parts[i]` to rank i, and get that rank's part for this one in its place."""
    received = parts.new_empty(parts.shape)
    sent = parts.contiguous()
    marks.note([sent.view(-1, sent.shape[-1])])
    all_to_all(received, sent, _GROUPS[group])
    return received


def _keep_group(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.group = inputs[1]


_trade.register_fake(lambda parts, group: parts.new_empty(parts.shape))
_trade.register_autograd(
    lambda ctx, gradient: (_trade(gradient, ctx.group), None), setup_context=_keep_group
)


@dataclass(frozen=True)
class SequencePiece:
    """Which of a sequence's `count` equal pieces this rank holds."""

    index: int
    count: int
    group: str

    @classmethod
    def among(cls, group: dist.ProcessGroup) -> "SequencePiece":
        # Named alike on all ranks, so that they can share compiled kernels.
        _GROUPS[name := f"{group.size()} pieces"] = group
        return cls(group.rank(), group.size(), name)

    def of(self, whole: Tensor, dim: int = 1) -> Tensor:
        return whole.chunk(self.count, dim)[self.index]

    def sum(self, counts: Tensor) -> Tensor:
        """Of these integers, over all the pieces."""
        return _trade(counts.expand(self.count, *counts.shape), self.group).sum(0)

    def attend(self, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Call it with all positions of some heads. Shapes are [batch, position, head, element]."""
        # Where query heads that share a key head go to several ranks, each gets a copy of it.
        if (copies := self.count // math.gcd(k.shape[2], self.count)) > 1:
            k, v = (x.unsqueeze(3).expand(-1, -1, -1, copies, -1).flatten(2, 3) for x in (k, v))
        # One trade each: a tensor that attention saves would keep the others' memory alive.
        by_rank = [x.unflatten(2, (self.count, -1)).movedim(2, 0) for x in (q, k, v)]
        mixed = attend(*[_trade(x, self.group).transpose(0, 1).flatten(1, 2) for x in by_rank])
        returned = _trade(mixed.unflatten(1, (self.count, -1)).transpose(0, 1), self.group)
        return returned.movedim(0, 2).flatten(2, 3)
