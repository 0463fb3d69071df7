"""The collectives of a forward or backward pass, which run on a GPU one at a time.

A collective's kernel holds the device until its peers run theirs. If two communicators each have
one queued, two GPUs may start them in opposite orders and wait for each other for good. RCCL is
reported to do so even when all ranks launched them in one order. NCCL and RCCL themselves order
only the collectives of one communicator. So two rules hold here:

1. Every rank launches its collectives in one order. They follow from the model and the layout,
   and a rank with no microbatch launches them too.
2. Each waits, on the device, for the end of the one that its rank launched before.

Take the earliest collective that has not ended. By 1 it is also the earliest on each of its
ranks, and by 2 no later one has begun there. All that was queued before it, on any stream, needs
only collectives that have ended. So it starts on all of its ranks, and ends.

Collectives between passes need nothing from this module. They use the main stream, which waits
for the others at the end of a backward pass, as they wait for it at the start of a forward pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed import torch_versions

_WARM_UP_ELEMENTS = 1 << 24  # Enough for NCCL to use every channel to each peer.
_last_ended: torch.cuda.Event | None = None


@contextmanager
def one_at_a_time(tensor: Tensor) -> Iterator[None]:
    """Around a collective on `tensor`, in the current stream. The host never waits."""
    if tensor.is_cuda and _last_ended is not None:
        torch.cuda.current_stream().wait_event(_last_ended)
    yield
    note_launch(tensor)


def note_launch(tensor: Tensor) -> None:
    """Have the next collective wait for what the current stream holds now."""
    global _last_ended
    if tensor.is_cuda:
        _last_ended = torch.cuda.current_stream().record_event()


def all_to_all(
    received: Tensor, sent: Tensor, group: dist.ProcessGroup, *, background: bool = False
) -> dist.Work | None:
    """Send every rank an equal part. On a CPU, `background` returns the work to wait for.

    A GPU needs none: the collective is queued in the current stream, like a kernel.
    """
    in_thread = background and not sent.is_cuda
    with one_at_a_time(sent):
        return dist.all_to_all_single(received, sent, group=group, async_op=in_thread)


def all_gather(
    whole: Tensor, part: Tensor, group: dist.ProcessGroup, *, background: bool = False
) -> dist.Work | None:
    in_thread = background and not part.is_cuda
    with one_at_a_time(part):
        return torch_versions.all_gather(whole, part, group=group, async_op=in_thread)


def connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL allocates its buffers for a peer on first use: better now than at a pass's peak."""
    if device.type == "cuda" and group.size() > 1:
        rows = torch.zeros(group.size(), _WARM_UP_ELEMENTS // group.size(), device=device)
        all_to_all(torch.empty_like(rows), rows, group)
        all_gather(rows.view(-1), rows[group.rank()], group)


class _ForFSDP:
    def allocate(self, size: Sequence[Any], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_ForFSDP):
    """FSDP2's gather of a unit's weights."""

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        all_gather(output_tensor, input_tensor, group)


class ReduceScatter(_ForFSDP):
    """FSDP2's stock sum of a unit's gradients."""

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        with one_at_a_time(input_tensor):
            torch_versions.reduce_scatter(output_tensor, input_tensor, op=op, group=group)
