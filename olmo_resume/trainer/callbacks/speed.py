"""How fast the run goes, and where its time is spent."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

from olmo_resume.config import TrainConfig
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.trainer.callbacks.base import Callback, Step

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
_BETWEEN_STEPS = ("checkpoint", "evaluation", "audit")


def peak_flops(device_name: str) -> float | None:
    return next((peak * 1e12 for name, peak in _PEAK_TFLOPS.items() if name in device_name), None)


class Stopwatch:
    """Adds up the time spent on each activity since the last step."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.step_began = time.perf_counter()

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Less the time of any other that is timed inside it."""
        began = time.perf_counter()
        counted = sum(self.seconds.values())
        yield
        inside = sum(self.seconds.values()) - counted
        self.seconds[activity] += time.perf_counter() - began - inside


class Speedometer(Callback):
    """Saves, evaluations and audits are reported on the next row, apart from training's speed."""

    def __init__(
        self, config: TrainConfig, engine: TransformerEngine, device_name: str, stopwatch: Stopwatch
    ) -> None:
        self._stopwatch, world = stopwatch, engine.world
        self._ranks, self._on_gpu = world.size, world.device.type == "cuda"
        self._peak = config.speed_monitor.gpu_flops_available or peak_flops(device_name)
        self._window: deque[float] = deque(maxlen=config.speed_monitor.window_size)
        self._steps = 0
        self._tokens = config.global_train_batch_size * config.model.max_sequence_length
        self._flops_per_token = engine.flops_per_token

    def on_start(self, number: int) -> None:
        self._stopwatch.step_began = time.perf_counter()

    def after_step(self, step: Step) -> None:
        now, spent = time.perf_counter(), self._stopwatch.seconds
        seconds = now - self._stopwatch.step_began - sum(spent[name] for name in _BETWEEN_STEPS)
        self._stopwatch.step_began = now
        self._steps += 1
        if self._steps == 2:
            self._window.clear()  # The first step also paid for warming up.
        self._window.append(seconds)
        steps_per_second = len(self._window) / sum(self._window)
        per_device = steps_per_second * self._tokens / self._ranks
        gigaflops = step.tokens * self._flops_per_token / 1e9
        metrics = {
            "total_tokens": step.tokens,
            "total_training_Gflops": gigaflops,
            "total_training_log_Gflops": math.log(gigaflops),
            "tokens_per_second": per_device * self._ranks,
            "device/tokens_per_second": per_device,
            "device/batches_per_second": steps_per_second,
            "step_seconds": seconds,
            **{f"{name}_seconds": spent[name] for name in ("data", *_BETWEEN_STEPS)},
            "time": time.time(),
        }
        if self._peak:
            metrics["mfu"] = per_device * self._flops_per_token / self._peak
        spent.clear()
        for name, value in metrics.items():
            step.log(f"throughput/{name}", value)
        memory = "System/Peak GPU Memory (MB)" if self._on_gpu else "System/Peak Memory (MB)"
        step.log(memory, step.peak_bytes / 1e6)
