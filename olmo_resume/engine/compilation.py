"""Compiles a model's layers so that their bits do not depend on the process that runs them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch._inductor
from torch import nn

from olmo_resume.config import CompileConfig
from olmo_resume.errors import ConfigError

_MOST_GRAPHS = 4096
# Each of the compiler's choices that it would otherwise make by timing.
NOTHING_TIMED = {"deterministic": True} | dict.fromkeys(
    (
        "max_autotune",
        "max_autotune_gemm",
        "max_autotune_pointwise",
        "shape_padding",
        "coordinate_descent_tuning",
        "dynamic_scale_rblock",
        "benchmark_fusion",
        "benchmark_combo_kernel",
        "triton.autotune_pointwise",
        "triton.multi_kernel",
    ),
    False,
)


def compile_layers(
    layers: Sequence[nn.Module],
    settings: CompileConfig,
    *,
    repeatable: bool,
    needed: Mapping[str, Any],
) -> None:
    """`needed` are options of Inductor's that the layers need under any settings."""
    if settings.backend not in torch.compiler.list_backends(exclude_tags=()):
        known = ", ".join(torch.compiler.list_backends())
        raise ConfigError(f"compile.backend {settings.backend!r} is unknown. Choose from {known}.")
    if settings.dynamic and repeatable:
        raise ConfigError(
            "compile.dynamic fits each kernel to the first shape that a process happens to run, so "
            "a resume could compute other bits. Remove it, or pass --determinism=off."
        )
    # Past the limit, or after an error, layers would run uncompiled in this process alone.
    dynamo: Any = torch._dynamo.config
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = _MOST_GRAPHS
    # Layers share graphs. By default, each would get the hooks of whichever was compiled first.
    dynamo.skip_nnmodule_hook_guards = False
    if repeatable:
        dynamo.suppress_errors, dynamo.fail_on_recompile_limit_hit = False, True
    # Left at None, the compiler would make a shape dynamic once it had seen it change.
    options: dict[str, Any] = dataclasses.asdict(settings) | {"dynamic": bool(settings.dynamic)}
    ours = {**needed, **(NOTHING_TIMED if repeatable else {})}
    if ours and settings.backend == "inductor":
        # As options, which reach the thread that compiles the backward pass. Globals may not.
        of_mode = torch._inductor.list_mode_options(settings.mode or "default")
        options |= {"mode": None, "options": of_mode | ours}
    for layer in layers:
        layer.compile(**options)
