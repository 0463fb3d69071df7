"""Has Inductor write and compile its code for an H100, with no GPU. It needs a CUDA build of torch.

Import it before torch, in a process of its own.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from benchmarks import fake_cuda

# isort: split

_FOLDER = tempfile.TemporaryDirectory()
os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{_FOLDER.name}/inductor"
os.environ["TRITON_CACHE_DIR"] = f"{_FOLDER.name}/triton"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"

import torch  # noqa: E402
import torch._functorch.config  # noqa: E402
import triton  # noqa: E402
from torch._dynamo.device_interface import CudaInterface  # noqa: E402
from torch._functorch import partitioners  # noqa: E402
from torch._inductor.fx_passes import joint_graph  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from torch._inductor.runtime import triton_helpers  # noqa: E402
from torch._inductor.runtime.benchmarking import benchmarker  # noqa: E402
from torch._inductor.runtime.triton_heuristics import CachingAutotuner  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402

H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


class Stop(BaseException):
    """Ends a compilation, whose code could not run. The compiler would catch an `Exception`."""


@dataclass
class Written:
    """What the compiler did with one call."""

    sources: list[str] = field(default_factory=list)  # Of the forward and the backward pass.
    kernels: list[CachingAutotuner] = field(default_factory=list)
    private_generators: list[str] = field(default_factory=list)  # The operators that get one.
    timings: int = 0  # Taken while compiling.


@contextmanager
def an_h100() -> Iterator[None]:
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda *_: 0,
    )
    triton.runtime.driver.set_active(driver)
    state = torch.zeros(16, dtype=torch.uint8)
    answers = {
        "get_device_properties": H100,
        "get_device_capability": (H100.major, H100.minor),
        "get_device_name": H100.name,
        "get_rng_state": state,
        "set_rng_state": None,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
    }
    interface = {
        "is_available": True,
        "is_bf16_supported": True,
        "current_device": 0,
        "get_device_properties": H100,
    }
    with ExitStack() as stack:
        stack.enter_context(fake_cuda.an_a100())
        stack.enter_context(patch.multiple(torch.cuda, **_functions(answers)))
        stack.enter_context(patch.multiple(CudaInterface, **_functions(interface)))
        worker = _functions({"get_device_properties": H100})
        stack.enter_context(patch.multiple(CudaInterface.Worker, **worker))
        stack.enter_context(patch.object(triton_helpers, "set_driver_to_gpu", lambda: None))
        # These two passes need real tensors. They match patterns, and fold uniform constants.
        stack.enter_context(torch._inductor.config.patch(joint_graph_constant_folding=False))
        stack.enter_context(patch.object(joint_graph, "lazy_init", lambda *_, **__: None))
        yield


def _functions(answers: dict[str, Any]) -> dict[str, Any]:
    return {name: lambda *_, _value=value, **__: _value for name, value in answers.items()}


@contextmanager
def writing() -> Iterator[Written]:
    """Call one compiled module inside. The call ends once both passes have been written."""
    written = Written()

    def write(graph: GraphLowering) -> Any:
        written.sources.append(source := graph.codegen()[0].value)
        for name, text in re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", source, re.S):
            kernel = getattr(torch._inductor.codecache.PyCodeCache.load(text), name)
            written.kernels.append(kernel)
        if graph.is_backward:
            raise Stop
        return SimpleNamespace(call=lambda _: None, key="", __file__=__file__)

    def give_a_generator(forward: Any, backward: Any, node: Any, *_: Any, **__: Any) -> None:
        written.private_generators.append(str(node.target))
        raise Stop

    def time(*_: Any, **__: Any) -> None:
        written.timings += 1
        raise Stop

    torch.compiler.reset()
    torch._inductor.codecache.PyCodeCache.cache_clear()  # A compiled kernel forgets its choices.
    with (
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        patch.object(GraphLowering, "compile_to_module", write),
        patch.object(partitioners, "apply_graphsafe_rng_functionalization", give_a_generator),
        patch.multiple(type(benchmarker), benchmark=time, benchmark_gpu=time, benchmark_cpu=time),
    ):
        try:
            yield written
        except Stop:
            return
    raise RuntimeError("Nothing was compiled.")
