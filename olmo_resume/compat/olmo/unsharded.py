"""OLMo's unsharded checkpoints: `model`, `optim` and `train`, as .pt or safetensors files."""

import base64
import dataclasses
import math
from typing import Any

import msgspec

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.layout import SIDECAR
from olmo_resume.compat.olmo import sidecar
from olmo_resume.compat.olmo.names import bare, state_by_name
from olmo_resume.compat.olmo.state import (
    MOMENTS,
    SCALARS,
    Contents,
    Counters,
    assemble,
    described_by_config,
)
from olmo_resume.compat.pickles import unpickle
from olmo_resume.compat.pieces import NO_CHECKSUMS, ForeignSource, PiecedTensor
from olmo_resume.compat.safetensors_file import read_safetensors
from olmo_resume.compat.stored import Span, Stored, damaged, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.data.vocabulary import KnownTokenizer
from olmo_resume.storage import remote

FORMAT = "unsharded"
TOKENIZER_RECORD = "trained_with.json"  # Beside bare weights that `export` wrote.


class _NestedSafetensors:
    """A nested dictionary that OLMo has flattened into safetensors, with pickles for keys."""

    checksummed = False

    def __init__(self, location: str) -> None:
        self.location = location
        self.content: dict[Any, Any] = {}
        with reading(location):
            for key, value in read_safetensors(location).items():
                path: tuple[Any, ...] = (key,)
                pickled = False
                if "." not in key:  # Base 64 has no dots, and a parameter's plain name does.
                    path, pickled = unpickle(base64.urlsafe_b64decode(key), location)
                parent = self.content
                for step in path[:-1]:
                    parent = parent.setdefault(step, {})
                parent[path[-1]] = unpickle(value.span.read(), location) if pickled else value

    def tensor(self, value: Stored) -> Stored:
        return value

    def number(self, value: Any) -> float:
        return value.read().item() if isinstance(value, Stored) else value


def _open(found: Contents, stem: str) -> TorchFile | _NestedSafetensors | None:
    if remote.exists(location := found.path(f"{stem}.safetensors")):
        if remote.exists(found.path(f"{stem}.pt")):
            found.notes.append(f"Its {stem}.pt is passed over for {stem}.safetensors.")
        return _NestedSafetensors(location)
    if remote.exists(location := found.path(f"{stem}.pt")):
        return TorchFile.open(location)
    return None


def open_unsharded(location: str) -> ForeignSource:
    found = Contents(location)
    model = _open(found, "model")
    optimizer = _open(found, "optim")
    if model is None:
        raise damaged(location, "it has neither model.pt nor model.safetensors")
    with reading(model.location):
        for name, value in model.content.items():
            found.add("model", name, PiecedTensor.whole(model.tensor(value)))
    if optimizer:
        found.has_optimizer = True
        with reading(optimizer.location):
            found.groups = optimizer.content.get("param_groups", ())
            for name, state in state_by_name(optimizer.content).items():
                for key, value in state.items():
                    if key in MOMENTS:
                        found.add(key, name, PiecedTensor.whole(optimizer.tensor(value)))
                    elif key in SCALARS:
                        found.add_scalar(key, name, optimizer.number(value), optimizer.location)
                    else:
                        found.left_out.add(key)
    if trainer := _open(found, "train") or _open(found, "other"):
        found.counters = Counters.of(trainer.location, trainer.content)
    elif optimizer:
        raise damaged(location, "it has optimizer state, but train.pt is missing")
    if not all(file.checksummed for file in (model, optimizer) if file):
        found.notes.append(NO_CHECKSUMS)
    if remote.exists(found.path(SIDECAR)):
        return _described_by_sidecar(found)
    if optimizer:
        found.notes.append("Its weights carry no step, so another save's cannot be detected.")
    fault = None
    if _first_moment_is_lost(found):
        fault = (
            "Adam's first moment was lost when it was saved, and exp_avg is a copy of exp_avg_sq. "
            "A sharded checkpoint of this step, if there is one, has both"
        )
        found.notes.append(f"{fault}.")
    source = described_by_config(found, FORMAT)
    source.optimizer_fault = fault
    if remote.exists(record := found.path(TOKENIZER_RECORD)):
        with reading(record):
            known = msgspec.json.decode(Span.of_file(record).read(), type=KnownTokenizer)
        source.description = dataclasses.replace(
            source.description, data={"tokenizer": known.plain()}
        )
    return source


def _first_moment_is_lost(found: Contents) -> bool:
    """Seen in checkpoints that FSDP gathered on CPUs, where both moments share one buffer."""
    for (kind, name), second in found.tensors.items():
        if kind == "exp_avg_sq" and (first := found.tensors.get(("exp_avg", name))):
            count = min(math.prod(first.shape), math.prod(second.shape), 64)
            sample = first.elements(0, count)
            return bool(sample.any()) and sample.equal(second.elements(0, count))
    return False


def _described_by_sidecar(found: Contents) -> ForeignSource:
    description, rank_states, names = sidecar.read_sidecar(found.path(SIDECAR))
    saved = description.progress
    if names:
        tensors = _with_further_tensors(found, names)
        source = ForeignSource(found.location, FORMAT, description, tensors, found.notes)
        agree = saved and found.counters and found.counters.values["global_step"] == saved.step
    else:
        source = assemble(found, FORMAT, description.config)
        agree = (
            saved and dataclasses.replace(saved, fast_forwarded=0) == source.description.progress
        )
    if saved and not agree:
        raise damaged(found.location, f"train.pt and {SIDECAR} are not of the same save")
    source.description, source.rank_states = description, rank_states
    upgrade.checkpoint(source)
    return source


def _with_further_tensors(found: Contents, names: dict[str, str]) -> dict[str, PiecedTensor]:
    """Those of a model, an optimizer or callbacks that are not OLMo's."""
    ours = {bare(theirs): name for theirs, name in names.items()}
    if ours.keys() != {name for _, name in found.tensors}:
        raise damaged(found.location, f"model.pt and {SIDECAR} are not of the same save")
    if not remote.exists(location := found.path(sidecar.FURTHER_TENSORS)):
        raise damaged(found.location, f"{sidecar.FURTHER_TENSORS} is missing")
    tensors = {f"{kind}/{ours[name]}": tensor for (kind, name), tensor in found.tensors.items()}
    file = TorchFile.open(location)
    with reading(location):
        return tensors | {n: PiecedTensor.whole(file.tensor(v)) for n, v in file.content.items()}
