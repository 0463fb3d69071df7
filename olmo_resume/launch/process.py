"""Puts back what a run changes in a process that goes on living afterwards."""

import atexit
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from olmo_resume.distributed import randomness
from olmo_resume.distributed.determinism import REPEATABLE
from olmo_resume.errors import UserError
from olmo_resume.kernels import selection
from olmo_resume.launch.stopping import SIGNALS


@contextmanager
def borrowed_process(device: torch.device) -> Iterator[None]:
    if dist.is_initialized():
        raise UserError(
            "This process is already in a process group, and ExactRun makes its own. Leave the "
            "other ExactRun first, or remove the call of init_process_group."
        )
    if device.type == "cuda":
        torch.cuda.init()  # Its generators exist only afterwards.
    with ExitStack() as undo, randomness.undisturbed(device):
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                undo.callback(signal.signal, number, signal.getsignal(number) or signal.SIG_DFL)
            undo.callback(atexit.unregister, signal.signal)
        undo.callback(_set_variables, {name: os.environ.get(name) for name in REPEATABLE})
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        flags = (
            (torch.backends.cudnn, "benchmark"),
            (torch.utils.deterministic, "fill_uninitialized_memory"),
        )
        for holder, name in flags:
            undo.callback(setattr, holder, name, getattr(holder, name))
        undo.callback(selection.use, ())
        undo.callback(_leave_group)
        yield


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def _leave_group() -> None:
    """After an error, the other ranks may never come, and NCCL's orderly way waits for them."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        dist.distributed_c10d._abort_process_group()
    elif dist.is_initialized():
        dist.destroy_process_group()
