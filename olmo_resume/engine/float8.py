"""Applies the `float8` section to a model, or says why it cannot run here."""

import logging
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module, resources
from typing import Any

import torch
from torch import nn

from olmo_resume.config import TrainConfig
from olmo_resume.config.sections import Float8Config
from olmo_resume.errors import ConfigError, UserError, require
from olmo_resume.model.float8 import ALIGNMENT, Float8Linear, convert

INSTALL = "'torchao>=0.16,<0.19'"
_AMD_WITH_FP8 = ("gfx942", "gfx950", "gfx1200", "gfx1201")
_FIRST_NVIDIA_WITH_FP8 = (8, 9)
_WITHOUT = "Remove float8 from the config and its stages to train in bf16."


def use_float8(
    settings: Float8Config, model: nn.Module, layers: Sequence[nn.Module], device: torch.device
) -> None:
    """Put the linear maps inside `layers` into fp8. The embedding and the head stay in bf16."""
    _check_support(device)
    linears = choose_linears(settings, model, layers, device)
    convert(linears, settings.recipe, emulate=device.type == "cpu")


def check_recipes(configs: Sequence[TrainConfig], device: torch.device) -> None:
    """Refuse a recipe that this machine cannot run. Call it before anything is compiled.

    A first conversion changes how Inductor writes minima and maxima, for the life of the process.
    Made here, it comes first in every job of a run, whichever stage the job begins in.
    """
    for recipe in dict.fromkeys(config.float8.recipe for config in configs if config.float8):
        _check_support(device)
        linear = nn.Linear(2 * ALIGNMENT, 2 * ALIGNMENT, bias=False, device="meta")
        linear.weight = nn.Parameter(torch.ones_like(linear.weight, device=device))
        convert([linear], recipe, emulate=device.type == "cpu")
        try:
            linear(linear.weight).sum().backward()
        except RuntimeError as error:  # The GPU's libraries lack this recipe's kernel.
            raise ConfigError(
                f"float8.recipe: {recipe} failed on small test tensors "
                f"({str(error).splitlines()[0]}). Try the other recipe. {_WITHOUT}"
            ) from None


def compiler_options(settings: Float8Config | None, device: torch.device) -> dict[str, Any]:
    """What Inductor must be told about blocks in this recipe."""
    if settings is None or settings.recipe != "rowwise":
        return {}
    if device.type == "cuda" and not torch.version.hip:
        # With this option torch 2.13 would switch Triton to the CUDA toolkit's math library, for
        # the life of the process. A kernel's bits would then depend on when it was compiled.
        own = resources.files("triton") / "backends/nvidia/lib/libdevice.10.bc"
        os.environ.setdefault("TRITON_LIBDEVICE_PATH", str(own))
    # Without it, rowwise scales after a compiled RMS norm are reported to end in NaN:
    # https://github.com/pytorch/pytorch/issues/150859
    return {"emulate_precision_casts": True}


def choose_linears(
    settings: Float8Config, model: nn.Module, layers: Sequence[nn.Module], device: torch.device
) -> list[nn.Linear]:
    """The modules to convert. Settings that do not fit the model are refused."""
    inside = {module for layer in layers for module in layer.modules()}.difference(layers)
    # A subclass, or a module whose `forward` was replaced, may compute something else.
    linears: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if module in inside
        and type(module) in (nn.Linear, Float8Linear)
        and "forward" not in vars(module)
    }
    if not linears:
        raise ConfigError(
            "float8 acts on each torch.nn.Linear inside the model's layers, and none was found. "
            f"Keep the layers in a ModuleList named layers. {_WITHOUT}"
        )
    excluded = set()
    for pattern in settings.exclude:
        if not (matched := [name for name in linears if fnmatchcase(name, pattern)]):
            raise ConfigError(
                f"float8.exclude: {pattern!r} matches no linear module in the model's layers. "
                f"Their names are like {next(iter(linears))}, and * stands for any text."
            )
        excluded.update(matched)
    if len(excluded) == len(linears):
        raise ConfigError(f"float8.exclude leaves no module in fp8. {_WITHOUT}")
    chosen = {name: linear for name, linear in linears.items() if name not in excluded}
    if device.type != "cpu":
        _check_widths(chosen)
    return list(chosen.values())


def has_fp8(gpu: torch.device) -> bool:
    properties = torch.cuda.get_device_properties(gpu)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0] in _AMD_WITH_FP8
    return (properties.major, properties.minor) >= _FIRST_NVIDIA_WITH_FP8


def _check_support(device: torch.device) -> None:
    if device.type != "cpu" and not has_fp8(device):
        raise ConfigError(
            "float8 needs a GPU that computes in fp8, such as an H100, L40S or MI300X, and this "
            f"one does not. {_WITHOUT}"
        )
    _import_torchao()


def _check_widths(linears: dict[str, nn.Linear]) -> None:
    for name, linear in linears.items():
        if linear.in_features % ALIGNMENT or linear.out_features % ALIGNMENT:
            raise ConfigError(
                f"float8 on a GPU needs widths that are multiples of {ALIGNMENT}, and {name} maps "
                f"{linear.in_features} values to {linear.out_features}. Change the model's widths, "
                f"or add '*.{name.rpartition('.')[2]}' to float8.exclude to keep it in bf16."
            )


def _import_torchao() -> None:
    require("float8", INSTALL, "torchao")
    # Its import has each rank warn of extensions and enums that fp8 training does not use.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        import_module("torchao.float8")
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"float8 needs torchao, and the installed one does not load with torch "
            f"{torch.__version__} ({error}). Run `pip install --upgrade {INSTALL}`."
        ) from None
