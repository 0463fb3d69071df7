"""How fast the run goes, and where its time is spent."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from olmo_resume.config import TrainConfig
from olmo_resume.distributed.world import World
from olmo_resume.model.sizes import flops_per_token

# The makers' dense 16-bit figures, in TFLOP/s. The first name that matches wins.
_PEAK_TFLOPS = {
    "A100": 312.0,
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H100": 989.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "L40S": 362.0,
    "MI300X": 1307.0,
}


def peak_flops(device_name: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAK_TFLOPS.items() if name in device_name), None)


class Speedometer:
    def __init__(self, config: TrainConfig, world: World, device_name: str) -> None:
        self._ranks, self._on_gpu = world.size, world.device.type == "cuda"
        self._tokens = config.global_train_batch_size * config.model.max_sequence_length
        self._flops_per_token = flops_per_token(config.model)
        self._peak = config.speed_monitor.gpu_flops_available or peak_flops(device_name)
        self._window: deque[float] = deque(maxlen=config.speed_monitor.window_size)
        self._steps, self._last = 0, time.perf_counter()
        self._paused = {"checkpoint": 0.0, "evaluation": 0.0}
        self.data_seconds = 0.0

    @contextmanager
    def paused(self, reason: str) -> Iterator[None]:
        """Time in here is reported on the next row, apart from the speed of training."""
        began = time.perf_counter()
        yield
        self._paused[reason] += time.perf_counter() - began

    def after_step(self, total_tokens: int, peak_bytes: int) -> dict[str, float]:
        now = time.perf_counter()
        seconds, self._last = now - self._last - sum(self._paused.values()), now
        self._steps += 1
        if self._steps == 2:
            self._window.clear()  # The first step also paid for warming up.
        self._window.append(seconds)
        steps_per_second = len(self._window) / sum(self._window)
        per_device = steps_per_second * self._tokens / self._ranks
        gigaflops = total_tokens * self._flops_per_token / 1e9
        metrics = {
            "total_tokens": total_tokens,
            "total_training_Gflops": gigaflops,
            "total_training_log_Gflops": math.log(gigaflops),
            "tokens_per_second": per_device * self._ranks,
            "device/tokens_per_second": per_device,
            "device/batches_per_second": steps_per_second,
            "step_seconds": seconds,
            "data_seconds": self.data_seconds,
            **{f"{reason}_seconds": spent for reason, spent in self._paused.items()},
            "time": time.time(),
        }
        if self._peak:
            metrics["mfu"] = per_device * self._flops_per_token / self._peak
        self._paused, self.data_seconds = dict.fromkeys(self._paused, 0.0), 0.0
        memory = "System/Peak GPU Memory (MB)" if self._on_gpu else "System/Peak Memory (MB)"
        return {f"throughput/{k}": value for k, value in metrics.items()} | {
            memory: peak_bytes / 1e6
        }
