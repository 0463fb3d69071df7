"""The `local` format: each rank's slice of FSDP's flat parameters, as it lay in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from olmo_resume.compat.olmo.names import bare, state_by_name
from olmo_resume.compat.olmo.state import MOMENTS, SCALARS, Contents, described_by_config
from olmo_resume.compat.pieces import ForeignSource, PiecedTensor, TensorPiece
from olmo_resume.compat.stored import Span, Stored, damaged, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.storage import remote
from olmo_resume.storage.threads import in_threads


@dataclass
class _Rank:
    """What one rank's two files hold."""

    shards: list[tuple[str, str, tuple[int, ...], TensorPiece]]  # Kind, name and the whole shape.
    scalars: list[tuple[str, str, float, str]]


def open_local(location: str) -> ForeignSource:
    found = Contents(location)
    found.read_rank_counters()
    index = found.path("metadata.yaml")
    with reading(index):
        ranks = yaml.safe_load(Span.of_file(index).read())["world_size"]
        assert found.counters is not None
        saved = found.counters.values.get("world_size", ranks)
        if ranks != saved or not 0 < ranks <= 1 << 16:
            raise damaged(index, f"it says {ranks} ranks, and train/rank0.pt says {saved}")
        numbers = range(ranks)
    found.has_optimizer = any(
        in_threads(lambda rank: remote.exists(found.path("optim", f"rank{rank}.pt")), numbers)
    )
    for rank in in_threads(lambda rank: _read_rank(found, rank), numbers):
        for kind, name, shape, piece in rank.shards:
            empty = PiecedTensor(shape, piece.stored().dtype)
            tensor = found.tensors.setdefault((kind, name), empty)
            if shape != tensor.shape:
                raise damaged(piece.file, f"its {name} is {shape}, and another rank's is not")
            assert tensor.pieces is not None
            tensor.pieces.append(piece)
        for scalar in rank.scalars:
            found.add_scalar(*scalar)
    found.notes.append(
        "Its model/rankN.pt files carry no step, so one from another save of the same model "
        "cannot be detected."
    )
    return described_by_config(found, "local")


def _read_rank(found: Contents, rank: int) -> _Rank:
    result, weights = _Rank([], []), {}
    model = TorchFile.open(found.path("model", f"rank{rank}.pt"))
    with reading(model.location):
        for module in model.content["modules"]:
            for handle in module["handles"]:
                flat = model.tensor(handle["flat_param.data"])
                slices = dict(_slices(handle, flat))
                for index, fqn in enumerate(handle["flat_param._fqns"]):
                    name = bare(f"{module['name']}.{fqn}".lstrip("."))
                    shape = handle["flat_param._shapes"][index]
                    piece = slices.get(index, TensorPiece(0, 0, model.location, flat))
                    weights[name] = shape, piece
                    result.shards.append(("model", name, shape, piece))
    if not found.has_optimizer:
        return result
    file = TorchFile.open(found.path("optim", f"rank{rank}.pt"))
    with reading(file.location):
        if rank == 0:
            found.groups = file.content.get("param_groups", ())
        for name, state in state_by_name(file.content).items():
            shape, weight = weights[name]
            for key, value in state.items():
                if key in SCALARS:
                    result.scalars.append((key, name, file.number(value), file.location))
                elif key in MOMENTS:
                    moment = file.tensor(value)
                    if moment.numel != weight.stop - weight.start:
                        fault = f"its {key} of {name} does not fit the shard in {model.location}"
                        raise damaged(file.location, fault)
                    piece = TensorPiece(weight.start, weight.stop, file.location, moment)
                    result.shards.append((key, name, shape, piece))
                else:
                    found.left_out.add(key)
    return result


def _slices(handle: dict[str, Any], flat: Stored) -> Iterator[tuple[int, TensorPiece]]:
    """This rank's piece of each parameter of which it has one, by the parameter's index."""
    file = flat.span.location
    if "flat_param._shard_indices" in handle:  # As torch 2.0 wrote it.
        first_index, offset = handle["flat_param._shard_indices"][0], 0
        for count, (first, last) in enumerate(handle["flat_param._shard_param_offsets"]):
            yield first_index + count, TensorPiece(first, last + 1, file, flat, offset)
            offset += last + 1 - first
        return
    for index, info in enumerate(handle["flat_param._shard_param_infos"]):
        in_shard, offset, _, first, last = info.args
        if in_shard:
            yield index, TensorPiece(first, last + 1, file, flat, offset)
