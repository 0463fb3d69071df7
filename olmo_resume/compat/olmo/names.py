"""The ways in which classic OLMo has spelled the names of its parameters."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)(\.|$)")
_GROUPED = re.compile(r"transformer\.block_groups\.(\d+)\.(\d+)\.")
_BLOCK = re.compile(r"transformer\.blocks\.(\d+)\.")
_SHARED_NORM = re.compile(r"(transformer\.blocks\.\d+\.)norm(\.weight|\.bias)")


def bare(name: str) -> str:
    """Drop what FSDP, DDP, activation checkpointing, compilation and `hf_olmo` add."""
    return _WRAPPERS.sub("", name).removeprefix("module.").removeprefix("model.")


def current_names(names: Iterable[str]) -> dict[str, list[str]]:
    """Map each bare name to ours. The one norm of an old block becomes two."""
    matches = {name: _GROUPED.match(name) for name in names}
    group_size = 1 + max((int(match[2]) for match in matches.values() if match), default=0)
    renamed = {}
    for name, match in matches.items():
        new = name
        if match:
            block = int(match[1]) * group_size + int(match[2])
            new = f"transformer.blocks.{block}.{name[match.end() :]}"
        norm = _SHARED_NORM.fullmatch(new)
        renamed[name] = [f"{norm[1]}{x}_norm{norm[2]}" for x in ("attn", "ff")] if norm else [new]
    return renamed


def grouped(name: str, group_size: int) -> str:
    """The name that OLMo gives the parameter under this `block_group_size`."""
    if group_size == 1 or not (match := _BLOCK.match(name)):
        return name
    group, index = divmod(int(match[1]), group_size)
    return f"transformer.block_groups.{group}.{index}.{name[match.end() :]}"


def state_by_name(optimizer: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """An optimizer's state under bare names, also where it was saved under numbers."""
    state = optimizer.get("state", {})
    names: dict[int, str] = {}
    if any(isinstance(key, int) for key in state):
        for group in optimizer["param_groups"]:
            names.update(zip(group["params"], group["param_names"], strict=True))
    return {bare(names[key] if isinstance(key, int) else key): state[key] for key in state}
