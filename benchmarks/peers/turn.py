"""A rank's side of taking turns. It imports only torch, so that any environment can run it."""

import json
import os
import resource
import socket
import time

import torch


def join_group() -> torch.device:
    """Join the ranks that the benchmark started, for the trainers that leave that to a script."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


class Turn:
    """Call `wait` at one fixed point of the training loop: all that lies between is timed."""

    def __init__(self, parameters: int) -> None:
        self._line = socket.socket(fileno=int(os.environ["TURN_SOCKET"]))
        self._parameters, self._steps_left = parameters, 0
        self._started = time.perf_counter(), time.process_time()

    def wait(self) -> None:
        if self._steps_left == 0:
            self.report(finished=False)
            granted = self._line.recv(1)
            if not granted:
                os._exit(0)  # The benchmark has enough steps, and wants no final checkpoint.
            self._steps_left, self._started = granted[0], (time.perf_counter(), time.process_time())
        self._steps_left -= 1

    def report(self, finished: bool) -> None:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak_bytes = torch.cuda.max_memory_allocated()
        report = {
            "seconds": time.perf_counter() - self._started[0],
            "cpu_seconds": time.process_time() - self._started[1],
            "peak_bytes": peak_bytes,
            "parameters": self._parameters,
            "threads": torch.get_num_threads(),
            "finished": finished,
        }
        self._line.sendall(json.dumps(report).encode() + b"\n")
