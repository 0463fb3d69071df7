"""Checks the contents of an OLMo checkpoint, in any format, and makes one source of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from olmo_resume.checkpoint.source import Description
from olmo_resume.compat.olmo import config as olmo_config
from olmo_resume.compat.olmo.names import bare, current_names
from olmo_resume.compat.pieces import ForeignSource, PiecedTensor
from olmo_resume.compat.stored import damaged, reading
from olmo_resume.compat.torch_file import TorchFile
from olmo_resume.errors import CheckpointError
from olmo_resume.progress import Progress
from olmo_resume.storage import remote
from olmo_resume.storage.files import redact
from olmo_resume.storage.threads import in_threads

MOMENTS = ("exp_avg", "exp_avg_sq")
SCALARS = ("step", "grad_norm_exp_avg")
_COUNTERS = (
    "global_step",
    "global_data_step",
    "epoch",
    "global_train_examples_seen_this_epoch",
    "global_train_examples_seen",
    "global_train_tokens_seen",
    "world_size",
)


@dataclass(frozen=True)
class Counters:
    """The numbers in one rank's trainer state, which every rank of one save shares."""

    file: str
    values: dict[str, int]

    @classmethod
    def of(cls, file: str, state: Mapping[str, Any]) -> "Counters":
        with reading(file):
            values = {key: state[key] for key in _COUNTERS if state.get(key) is not None}
        valid = all(type(value) is int and value >= 0 for value in values.values())
        if not valid or "global_step" not in values:
            raise damaged(file, "it does not hold OLMo's trainer state")
        return cls(file, values)

    def must_equal(self, first: "Counters") -> None:
        for key in _COUNTERS:
            if (mine := self.values.get(key)) != (theirs := first.values.get(key)):
                fault = f"its {key} is {mine}, against {theirs} in {first.file}"
                raise damaged(self.file, f"{fault}, so the two come from different saves")


@dataclass
class Contents:
    """Filled in by a format's reader, under the names that the checkpoint uses."""

    location: str
    tensors: dict[tuple[str, str], PiecedTensor] = field(default_factory=dict)  # By kind and name.
    counters: Counters | None = None
    has_optimizer: bool = False
    counts: dict[str, tuple[int, str]] = field(default_factory=dict)  # With the file of each.
    averages: dict[str, float] = field(default_factory=dict)
    groups: Iterable[Mapping[str, Any]] = ()  # The optimizer's, read only as far as is needed.
    notes: list[str] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)  # Kinds of optimizer state, such as a fork's.

    def path(self, *parts: str) -> str:
        return remote.join(self.location, *parts)

    def add(self, kind: str, name: str, tensor: PiecedTensor) -> None:
        if self.tensors.setdefault((kind, bare(name)), tensor) is not tensor:
            raise damaged(self.location, f"it holds the {kind} of {bare(name)} twice")

    def add_scalar(self, key: str, name: str, value: float, file: str) -> None:
        if key != "step":
            self.averages[bare(name)] = float(value)
            return
        count, other = next(iter(self.counts.values()), (int(value), file))
        if value != count or count < 0:
            fault = f"Adam's step count for {name} is {value:g}, against {count} in {other}"
            raise damaged(file, f"{fault}, so they come from different saves")
        self.counts[bare(name)] = (count, file)

    def read_rank_counters(self) -> None:
        """Read `train/rankN.pt` and compare the ranks. As in OLMo, rank 0's alone is enough."""

        def read(rank: int) -> Counters | None:
            file = self.path("train", f"rank{rank}.pt")
            if rank and not remote.exists(file):
                return None
            return Counters.of(file, TorchFile.open(file).content)

        first = self.counters = read(0)
        assert first is not None
        ranks = range(1, min(first.values.get("world_size", 1), 1 << 16))
        others = [other for other in in_threads(read, ranks) if other]
        for other in others:
            other.must_equal(first)
        if absent := len(ranks) - len(others):
            self.notes.append(
                f"{absent} of its {len(ranks) + 1} train/rankN.pt files are missing, so it could "
                "not be checked that every rank saved the same step."
            )


def assemble(found: Contents, format: str, config: dict[str, Any]) -> ForeignSource:
    weights = [name for kind, name in found.tensors if kind == "model"]
    if "transformer.wte.weight" not in weights:
        raise CheckpointError(
            f"{redact(found.location)} is not a checkpoint of classic OLMo: it has no "
            "transformer.wte.weight. Convert it to a Hugging Face model, and load that."
        )
    # Under these strategies several ranks save the same shard.
    strategy = (config.get("fsdp") or {}).get("sharding_strategy") or ""
    replicated = "HYBRID" in strategy or strategy == "NO_SHARD"
    for (kind, name), tensor in found.tensors.items():
        tensor.check_pieces(f"{kind}/{name}", found.location, replicated=replicated)
        if name not in weights or not tensor.dtype.is_floating_point:
            raise damaged(found.location, f"its {kind}/{name} does not belong to the model")
    if found.left_out:
        kinds = ", ".join(sorted(map(ascii, found.left_out))[:10])
        found.notes.append(f"Its optimizer also holds {kinds}, which is not loaded.")
    if any(tensor.dtype.itemsize > 4 for tensor in found.tensors.values()):
        found.notes.append("Its float64 tensors are rounded to float32.")
    progress = _progress(found.counters, config) if found.counters else None
    names, parts = current_names(weights), {}
    if found.has_optimizer:
        parts["optimizer"] = {
            "updates": _check_optimizer(found, weights, config, progress),
            "grad_norm_averages": {
                new: value for name, value in found.averages.items() for new in names[name]
            },
        }
    tensors = {
        f"{kind}/{new}": tensor
        for (kind, name), tensor in found.tensors.items()
        for new in names[name]
    }
    description = Description(progress, config=config, parts=parts)
    return ForeignSource(found.location, format, description, tensors, found.notes)


def _check_optimizer(
    found: Contents, weights: list[str], config: dict[str, Any], progress: Progress | None
) -> int:
    """See that every weight has all of its state, and return the count of updates."""
    kinds = {kind for kind, _ in found.tensors}
    if kinds == {"model"} and not found.counts:  # Saved before the first update.
        lion = config.get("optimizer", {}).get("name") == "lionw"
        for kind in MOMENTS[:1] if lion else MOMENTS:
            for name in weights:
                weight = found.tensors["model", name]
                found.add(kind, name, PiecedTensor(weight.shape, weight.dtype, None))
        found.notes.append("Its optimizer has taken no step, so the moments start at zero.")
        return 0
    adam = "exp_avg_sq" in kinds or bool(found.counts)
    for name in weights:
        for kind in MOMENTS if adam else MOMENTS[:1]:
            moment = found.tensors.get((kind, name))
            if moment is None or moment.shape != found.tensors["model", name].shape:
                raise damaged(found.location, f"the {kind} of {name} is missing or misshapen")
        if adam and name not in found.counts:
            raise damaged(found.location, f"Adam's step count for {name} is missing")
    if not adam:  # LionW keeps no count, and needs none.
        return progress.step if progress else 0
    count = found.counts[weights[0]][0]
    # A run that began with the olmo_core checkpointer counts one ahead.
    if progress and count - progress.step not in (0, 1):
        found.notes.append(
            f"Adam has counted {count:,} steps and the trainer {progress.step:,}. That is normal "
            "if one of them was ever reset; if not, these files come from different saves."
        )
    return count


def _progress(counters: Counters, config: dict[str, Any]) -> Progress:
    values = counters.values
    position = values.get(
        "global_train_examples_seen_this_epoch", values.get("global_train_examples_seen")
    )
    tokens = values.get("global_train_tokens_seen")
    if position is None or tokens is None:  # Old trainers counted batches only.
        if not config:
            raise damaged(counters.file, "it is so old that config.yaml must lie beside it")
        batches = values.get("global_data_step", values["global_step"])
        instances = batches * config["global_train_batch_size"]
        position = instances if position is None else position
        tokens = instances * config["model"]["max_sequence_length"] if tokens is None else tokens
    return Progress(values["global_step"], values.get("epoch", 0), position, tokens)


def described_by_config(found: Contents, format: str) -> ForeignSource:
    """Assemble a checkpoint that OLMo itself wrote."""
    config = olmo_config.read_config(found.location, found.notes)
    with reading(found.location):
        as_trained = olmo_config.correct(config, iter(found.groups)) if found.counters else {}
    source = assemble(found, format, config)
    if as_trained:
        source.description.parts["as_trained"] = as_trained
    return source
