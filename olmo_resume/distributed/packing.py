"""Nested Python state with tensors in it, as JSON and named tensors, and back. Nothing is pickled.

Plain JSON is its own outline. Anything else is an object with one key, such as `$tuple`.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.errors import UserError
from olmo_resume.storage.safetensors import DTYPES

SPECS = "$tensors"  # The key under which an outline describes its tensors.
_SEQUENCES: dict[str, Any] = {"$tuple": tuple, "$size": torch.Size, "$set": set}
_MAPPINGS: dict[str, Any] = {"$ordered": OrderedDict, "$counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}


class Packed(dict[str, Any]):
    """An outline, which carries this rank's shards to the checkpoint's writer."""

    tensors: Mapping[str, Shard] = {}

    def carrying(self, tensors: Mapping[str, Shard]) -> "Packed":
        self.tensors = tensors
        return self


class Room(NamedTuple):
    """Empty tensors to load into, and what to call once they are full."""

    tensors: dict[str, Shard]
    finish: Callable[[], Any]


def pack(state: Mapping[str, Any], name: Callable[[str], str], what: str, primary: bool) -> Packed:
    """`name` turns the keys that lead to a tensor into its name. `what` is for messages.

    `primary` says whether this rank is the one to save the tensors that are not sharded.
    """
    specs: dict[str, Any] = {}
    tensors: dict[str, Shard] = {}
    seen: dict[int, tuple[str, Any]] = {}  # Holding each value keeps its id from being used again.

    def refuse(path: str, problem: str) -> UserError:
        return UserError(f"{what} cannot be saved: its {path or 'state'} {problem}")

    def add(value: Any, path: str) -> str:
        if id(value) in seen:
            return seen[id(value)][0]
        key = name(path)
        while key in specs:
            key += "'"
        try:
            tensors[key], specs[key] = _describe(value, primary)
        except (TypeError, ValueError) as error:
            raise refuse(path, str(error)) from None
        seen[id(value)] = key, value
        return key

    def walk(value: Any, path: str) -> Any:
        kind, prefix = type(value), path and f"{path}/"
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return {"$tensor": add(value, path)}
        if isinstance(value, Mapping):
            items = [[walk(k, path), walk(v, f"{prefix}{k}")] for k, v in value.items()]
            if kind in _TAGS or not all(type(k) is str and k[:1] != "$" for k in value):
                return {_TAGS.get(kind, "$dict"): items}
            return dict(items)
        if kind in (list, deque) or kind in _TAGS:
            ordered = sorted(value, key=repr) if kind is set else value
            items = [walk(item, f"{prefix}{index}") for index, item in enumerate(ordered)]
            if kind is deque:
                return {"$deque": [items, value.maxlen]}
            return items if kind is list else {_TAGS[kind]: items}
        if kind in (bytes, torch.dtype):
            return {"$bytes": value.hex()} if kind is bytes else {"$dtype": _dtype_name(value)}
        raise refuse(
            path,
            f"is a {kind.__name__}. Use numbers, text, None, tensors and NumPy arrays, in lists, "
            "tuples, sets and dicts.",
        )

    if not isinstance(state, Mapping):
        raise refuse("", f"is a {type(state).__name__}. Return a dict.")
    outline = walk(state, "")
    return Packed(outline | ({SPECS: specs} if specs else {})).carrying(tensors)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(value: Any, primary: bool) -> tuple[Shard, dict[str, Any]]:
    spec: dict[str, Any] = {}
    if not isinstance(value, Tensor):
        spec["numpy"] = [value.dtype.str, isinstance(value, np.generic)]
        if value.dtype.kind not in "biuf":
            raise TypeError(f"holds NumPy's {value.dtype}. Use numbers.")
        unsigned = value.dtype.kind == "u"  # As in the states of NumPy's generators.
        value = torch.from_numpy(
            np.array(value).view(f"i{value.itemsize}" if unsigned else value.dtype)
        )
    spec |= {"shape": list(value.shape), "dtype": _dtype_name(value.dtype)}
    if spec["dtype"] not in DTYPES or value.layout != torch.strided:
        raise TypeError(f"is a {value.layout} tensor of {value.dtype}. Use one of {list(DTYPES)}.")
    if isinstance(value, DTensor):
        if not all(place.is_replicate() or place.is_shard(0) for place in value.placements):
            raise ValueError(f"is a DTensor placed as {value.placements}. Take its full_tensor().")
        shard = shard_of(value)
        spec["sharded"] = value.placements[-1].is_shard(0)
        return shard.holding(shard.local.contiguous()), spec
    spec["on_host"] = value.device.type == "cpu"
    if not value.is_contiguous() and all(value.stride()):
        spec["strides"] = list(value.stride())  # A matrix product's bits depend on them.
    return Shard(value.detach().contiguous(), tuple(value.shape), primary=primary), spec


def absent(outline: Mapping[str, Any]) -> dict[str, Shard]:
    """The outline's tensors, as a rank that holds none of their rows names them."""
    return {
        name: Shard(
            torch.empty(0, *spec["shape"][1:], dtype=getattr(torch, spec["dtype"])),
            tuple(spec["shape"]),
            primary=False,
        )
        for name, spec in outline.get(SPECS, {}).items()
    }


def unpack(outline: Mapping[str, Any], device: torch.device, mesh: DeviceMesh | None) -> Room:
    """`finish` returns the state. Tensors that were sharded are so again, over `mesh`."""
    specs = outline.get(SPECS, {})
    made = {name: _empty(spec, device, mesh) for name, spec in specs.items()}

    def finish() -> Any:
        values = {name: _as_saved(made[name], spec) for name, spec in specs.items()}
        return _fill({key: item for key, item in outline.items() if key != SPECS}, values)

    return Room({name: shard_of(tensor) for name, tensor in made.items()}, finish)


def _empty(spec: Mapping[str, Any], device: torch.device, mesh: DeviceMesh | None) -> Tensor:
    shape, dtype = spec["shape"], getattr(torch, spec["dtype"])
    if "sharded" not in spec:
        return torch.empty(shape, dtype=dtype, device="cpu" if spec["on_host"] else device)
    assert mesh is not None
    places: list[Any] = [dtensor.Replicate()] * mesh.ndim
    if spec["sharded"]:
        places[-1] = dtensor.Shard(0)
    return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=places)


def _as_saved(tensor: Tensor, spec: Mapping[str, Any]) -> Any:
    if "numpy" in spec:
        array = tensor.numpy().view(spec["numpy"][0])
        return array[()] if spec["numpy"][1] else array
    if "strides" in spec:
        return tensor.new_empty_strided(tensor.shape, spec["strides"]).copy_(tensor)
    return tensor


def _fill(outline: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(outline, list):
        return [_fill(item, tensors) for item in outline]
    if not isinstance(outline, dict):
        return outline
    tag = next(iter(outline)) if len(outline) == 1 else ""
    inner: Any = outline.get(tag)
    if tag == "$tensor":
        return tensors[inner]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_fill(inner, tensors))
    if tag == "$dict" or tag in _MAPPINGS:
        return _MAPPINGS.get(tag, dict)(dict(_fill(inner, tensors)))
    if tag == "$deque":
        return deque(*_fill(inner, tensors))
    if tag == "$bytes":
        return bytes.fromhex(inner)
    if tag == "$dtype":
        return getattr(torch, inner)
    return {key: _fill(item, tensors) for key, item in outline.items()}
