"""Ways to look inside a step: the two profilers, and dumps of each module's tensors."""

import cProfile
import logging
import pstats
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from olmo_resume.config import TrainConfig
from olmo_resume.trainer.callbacks.base import Callback, Step

log = logging.getLogger(__name__)

_FIRST_PROFILED, _PROFILED_STEPS = 6, 3  # Counted from this start, so that warming up is over.


class Profiler(Callback):
    """For rank 0 alone."""

    def __init__(self, config: TrainConfig, model: Callable[[], torch.nn.Module]) -> None:
        self._config = config
        self._model = model
        self._folder = Path(config.save_folder)
        self._profilers = ExitStack()
        self._traces = ExitStack()

    def on_start(self, number: int) -> None:
        self._first = number + _FIRST_PROFILED

    def before_step(self, number: int) -> None:
        config, folder = self._config, self._folder
        self._traces.close()  # The last batch may have led to no step.
        if number == self._first:
            self._profilers.close()
            if config.torch_profiling:
                self._profilers.enter_context(_torch_profile(folder / "profiler", number))
            if config.python_profiling:
                self._profilers.enter_context(_python_profile(folder / "profiler", number))
        if number in (config.module_outputs_save_steps or ()):
            self._traces.enter_context(_traced(self._model(), folder / "traces" / f"step{number}"))

    def after_step(self, step: Step) -> None:
        self._traces.close()
        if step.number == self._first + _PROFILED_STEPS - 1:
            self._profilers.close()

    def close(self) -> None:
        self._traces.close()
        self._profilers.close()


def _new(path: Path) -> Path:
    """An earlier file of that name may be linked to one in a copy of the run."""
    path.unlink(missing_ok=True)
    return path


@contextmanager
def _torch_profile(folder: Path, step: int) -> Iterator[None]:
    with torch.profiler.profile() as profile:
        yield
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(_new(folder / f"step{step}.chrome_trace.json.gz")))
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    _new(folder / f"step{step}.torch.txt").write_text(profile.key_averages().table(order, 50))
    log.info("Wrote torch's profile to %s.", folder)


@contextmanager
def _python_profile(folder: Path, step: int) -> Iterator[None]:
    with cProfile.Profile() as profile:
        yield
    folder.mkdir(exist_ok=True)
    with _new(folder / f"step{step}.python.txt").open("w") as file:
        pstats.Stats(profile, stream=file).sort_stats("cumulative").print_stats(100)
    log.info("Wrote Python's profile to %s.", folder)


@contextmanager
def _traced(model: torch.nn.Module, folder: Path) -> Iterator[None]:
    """Save each module's first input and output of the step. Compiled blocks are seen whole."""
    seen = set()

    def dump(name: str, _module: torch.nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if torch.compiler.is_compiling() or name in seen:
            return
        seen.add(name)
        for kind, value in (("input", inputs[0] if inputs else None), ("output", output)):
            if isinstance(value, torch.Tensor):
                torch.save(value.detach().to("cpu", copy=True), _new(folder / f"{name}_{kind}.pt"))

    folder.mkdir(parents=True, exist_ok=True)
    compiled = tuple(f"{n}." for n, m in model.named_modules() if m._compiled_call_impl is not None)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not name.startswith(compiled):  # A hook in there would change the compiled kernels.
                hooks.enter_context(module.register_forward_hook(partial(dump, name or "model")))
        yield
