"""Lets this process run the trainer's GPU branches with no GPU, on tensors that hold no values.

Import it before torch, in a process of its own: it changes both for good. It needs a C compiler.
"""

import ctypes
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

if "torch" in sys.modules:
    raise ImportError("benchmarks.fake_cuda must be imported before torch")

# Autograd asks these whether a device has streams to order, and would then need a driver.
_NO_ACCELERATOR = b"""
int _ZN2at11accelerator14getAcceleratorEb(int checked) { return 0; }
int _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(int type) { return 0; }
"""
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
with tempfile.TemporaryDirectory() as _folder:
    _command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{_folder}/stub.so"]
    subprocess.run(_command, input=_NO_ACCELERATOR, check=True)
    ctypes.CDLL(f"{_folder}/stub.so", ctypes.RTLD_GLOBAL)
gc.set_threshold(20_000)  # At the usual 700, Python searches all of torch's objects too often.

import torch  # noqa: E402
from torch._subclasses import fake_tensor  # noqa: E402

DEVICE = torch.device("cuda", 0)
A100 = SimpleNamespace(multi_processor_count=108, major=8, minor=0)
_CUDA, _META = 1, 14  # Of c10::DeviceType.


def _switch_devices_as_for_meta() -> None:
    """A build for the CPU has no way to switch to a GPU. That of the meta device does nothing."""
    c10 = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib/libc10.so"))
    guards = (ctypes.c_void_p * 16).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_META]


def _flash_attn_func(q, k, v, *, dropout_p, causal, deterministic, window_size=None):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mixed = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, causal)[0]
    return mixed.transpose(1, 2)


@contextmanager
def an_a100() -> Iterator[None]:
    """Inside, torch seems to have an A100, and flash-attn 2 to be installed."""
    _switch_devices_as_for_meta()
    flash = SimpleNamespace(flash_attn_func=_flash_attn_func)
    sys.modules.update({"flash_attn": flash, "flash_attn.flash_attn_interface": flash})
    stream, make_tensor = MagicMock(), torch.tensor
    answers = {
        "is_available": True,
        "is_initialized": True,
        "is_bf16_supported": True,
        "_lazy_init": None,
        "synchronize": None,
        "current_device": 0,
        "device_count": 8,
        "max_memory_allocated": 0,
        "get_device_capability": (A100.major, A100.minor),
        "get_device_properties": A100,
        "current_stream": stream,
        "Stream": stream,
        "Event": stream,
        "stream": nullcontext(),
    }
    stand_ins = {name: lambda *_, _value=value, **__: _value for name, value in answers.items()}
    with (
        patch.multiple(torch.cuda, default_generators=(torch.Generator(),), **stand_ins),
        patch.multiple(
            torch.backends.cuda,
            can_use_flash_attention=lambda _: True,
            can_use_efficient_attention=lambda _: True,
        ),
        patch.object(fake_tensor, "init_gpu_context", lambda _: None),
        patch.object(fake_tensor.FakeTensorMode, "avoid_device_init", True),
        patch.object(torch.Tensor, "record_stream", lambda *_: None),
        patch.object(torch, "tensor", lambda *a, pin_memory=False, **k: make_tensor(*a, **k)),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
