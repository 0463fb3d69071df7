"""Every launch that the checks make compiles for the A100, the H100 and the MI300X."""

import re
from contextlib import suppress

import pytest
import torch

from olmo_resume.kernels import selection
from olmo_resume.kernels.kernel import Mismatch

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def launches(monkeypatch, check):
    """The kernels that a check would launch, each with its arguments. None of them runs."""
    import triton

    found = []
    monkeypatch.setattr(triton.JITFunction, "run", lambda self, *a, **k: found.append((self, a, k)))
    monkeypatch.setattr("olmo_resume.kernels.kernel.expect_close", lambda *_: None)
    monkeypatch.setattr("olmo_resume.kernels.adamw.expect_close", lambda *_: None)
    with suppress(Mismatch):
        check(torch.device("cpu"))
    return found


def compiled(kernel, arguments, options, target):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    given = dict(zip(kernel.arg_names, arguments, strict=False))
    constants = {name: value for name, value in given.items() if value is None}
    constants |= {name: options[name] for name in kernel.arg_names if name not in given}
    types = {n: "constexpr" if n in constants else mangle_type(given[n]) for n in kernel.arg_names}
    settings = {
        name: options[name] for name in ("num_warps", "enable_fp_fusion") if name in options
    }
    source = triton.compiler.ASTSource(kernel, types, constexprs=constants)
    return triton.compile(source, target=GPUTarget(*TARGETS[target]), options=settings)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles(monkeypatch, tmp_path, target):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    names = set()
    for operator, check in selection.CHECKS.items():
        if operator.name == "add_product":  # The vendor's, not Triton's.
            continue
        for kernel, arguments, options in launches(monkeypatch, check):
            code = compiled(kernel, arguments, options, target).asm
            names.add(kernel.__name__)
            assert code["hsaco" if target == "gfx942" else "cubin"]
            if target == "gfx942":
                assert re.search(r"vgpr_spill_count:\s+0", code["amdgcn"])
            elif operator.name not in selection.ROUNDING:
                # Either would make other bits than the twin's.
                assert not re.search(r"fma\.|\.ftz", code["ptx"]), kernel.__name__
    assert len(names) == len(selection.NAMES) - 1
