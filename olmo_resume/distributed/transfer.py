"""Moves small values between host and device without making either wait."""

from collections.abc import Sequence

import torch
from torch import Tensor


def signed(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def send(values: Sequence[int], device: torch.device) -> Tensor:
    host = torch.tensor([signed(v) for v in values], pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


class Fetch:
    """A copy to the host that starts now. `get` waits only if the device has not yet got there."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def get(self) -> Tensor:
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self._copy
