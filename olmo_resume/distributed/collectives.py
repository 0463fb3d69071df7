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

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.distributed import torch_versions, waits

_WARM_UP_ELEMENTS = 1 << 24  # Enough for NCCL to use every channel to each peer.
_last_ended: torch.cuda.Event | None = None
_side_stream: torch.cuda.Stream | None = None

Finish = Callable[[], object]  # Waits for a collective that has been launched.


@contextmanager
def one_at_a_time(tensor: Tensor) -> Iterator[None]:
    """Around a collective on `tensor`, in the current stream. The host never waits."""
    if tensor.is_cuda and _last_ended is not None:
        torch.cuda.current_stream().wait_event(_last_ended)
    with waits.timed(on_device=tensor.is_cuda):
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


def uneven_all_to_all(
    received: Tensor,
    sent: Tensor,
    group: dist.ProcessGroup,
    *,
    from_each: list[int],
    to_each: list[int],
) -> Finish:
    """Send each rank its number of rows."""
    with one_at_a_time(sent):
        work = dist.all_to_all_single(
            received, sent, from_each, to_each, group=group, async_op=not sent.is_cuda
        )
    return work.wait if work else lambda: None


def send_and_receive(
    sends: Sequence[tuple[int, Tensor]],
    receives: Sequence[tuple[int, Tensor]],
    group: dist.ProcessGroup,
) -> Finish:
    """Each is a peer in the group, and a tensor. Those between two ranks are paired in order.

    Only these peers hear from this rank, where an all-to-all would send the others empty parts.
    """
    own = group.rank()
    kept = (tensor for peer, tensor in sends if peer == own)
    for into in (tensor for peer, tensor in receives if peer == own):
        into.copy_(next(kept))
    sends, receives = ([pair for pair in each if pair[0] != own] for each in (sends, receives))
    if not (sends or receives):
        return lambda: None
    example = [*sends, *receives][0][1]
    # On a shared GPU the backend is gloo, which sends only from hosts.
    wire = torch.device("cpu") if dist.get_backend(group) == "gloo" else example.device
    transfers, staged = [], []
    for peer, into in receives:
        if not (into.is_contiguous() and into.device == wire):
            staged.append((into, into.new_empty(into.shape, device=wire)))
            into = staged[-1][1]
        transfers.append(dist.P2POp(dist.irecv, into, group=group, group_peer=peer))
    for peer, tensor in sends:
        tensor = tensor.to(wire).contiguous()
        transfers.append(dist.P2POp(dist.isend, tensor, group=group, group_peer=peer))
    with one_at_a_time(example):
        works = dist.batch_isend_irecv(transfers)
        while example.is_cuda and works:  # It is the stream that waits.
            works.pop().wait()

    def finish() -> None:
        for work in works:
            work.wait()
        transfers.clear()  # They kept the tensors alive.
        for into, arrived in staged:
            into.copy_(arrived)

    return finish


class Background:
    """Collectives that run beside the pass: on a GPU in a side stream, on a CPU in gloo's threads.

    `start` launches them. The tensors that it holds keep their memory until `wait`, which must be
    called: the allocator does not know that another stream uses them.
    """

    def __init__(self, device: torch.device, start: Callable[[], Finish]) -> None:
        global _side_stream
        self._start: object = start
        self._finish: Finish | None
        if device.type != "cuda":
            self._finish = start()
            return
        _side_stream = _side_stream or torch.cuda.Stream(priority=-1)
        _side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(_side_stream):
            start()()
        ended = _side_stream.record_event()
        self._finish = lambda: torch.cuda.current_stream().wait_event(ended)

    def wait(self) -> None:
        """On a GPU, the host does not."""
        if self._finish is not None:
            with waits.timed(on_device=False):
                self._finish()
        self._start = self._finish = None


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
