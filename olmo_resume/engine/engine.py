"""The exact step, and the save and restore of its state, for any module, loss and optimizer."""

import resource
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.distributed import norms, randomness, waits
from olmo_resume.distributed.digests import Digester, as_hex
from olmo_resume.distributed.sharding import ShardedModel
from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.distributed.transfer import Fetch, send
from olmo_resume.engine.buffers import BufferWatch, compare_buffers, keeping_buffers
from olmo_resume.engine.counts import Counts, CountTable
from olmo_resume.engine.promise import Promise
from olmo_resume.engine.stateful import Stateful, load_parts, save_parts, tensors_in
from olmo_resume.engine.trainable import Trainable
from olmo_resume.errors import UserError
from olmo_resume.model.counts import Tally, counting, counting_inside
from olmo_resume.optim.rules import RuleSet
from olmo_resume.progress import Progress

# Runs one microbatch forward. It returns what to differentiate, and the losses to report or None.
# It is given None when this rank has no microbatch left, and its gradient must then be zero.
Loss = Callable[[int | None], tuple[Tensor, Tensor | None]]


OptimizerT = TypeVar("OptimizerT", bound=RuleSet)


@dataclass(frozen=True)
class Sums:
    """What a step's passes add up to. All ranks hold the same, but for `marks`."""

    losses: np.ndarray  # A row for each kind of loss, in the order of the global batch.
    norms: dict[str, float]  # Of each parameter's gradient.
    total_norm: float
    counts: list[int]
    named_counts: Counts  # What the forward passes gave to `add_count`.
    peak_bytes: int
    marks: tuple[Sequence[Tensor], ...]  # Traces of this rank's own work, earliest stage first.


class Engine(Generic[OptimizerT]):
    """Every rank makes every call."""

    optimizer: OptimizerT  # Set by the owner, since an optimizer is built on the sharded model.

    def __init__(self, model: ShardedModel, seed: int, promise: Promise | None = None) -> None:
        self.model = model
        self.world = model.world
        self.seed = seed
        self.promise = promise or Promise(rank=self.world.rank)
        self.trainable = Trainable(model)
        self._count_table, self._steps = CountTable(self.world), 0

    @property
    def mesh(self) -> DeviceMesh:
        self.model.reshard()
        return cast(DTensor, next(self.model.module.parameters())).device_mesh

    @property
    def weights(self) -> dict[str, Shard]:
        whole = {name: shard_of(b, self.world.rank) for name, b in self.model.buffers.items()}
        return {f"model/{name}": s for name, s in (self.model.parameters | whole).items()}

    @property
    def tensors(self) -> dict[str, Shard]:
        return self.weights | self.optimizer.moments

    def dropout_of(self, start: Progress, term: int) -> AbstractContextManager[None]:
        """The context in which that microbatch, or piece, draws its masks, on whichever rank."""
        key = "dropout", self.seed, start.epoch, start.position, term
        return randomness.keyed(self.world.device, *key)

    def _counting(self, tally: Tally, term: int | None) -> AbstractContextManager[None]:
        if term is None:
            return nullcontext()
        is_first_piece = term % self.model.layout.pieces == 0
        return counting(tally) if is_first_piece else counting_inside(self.model.module, tally)

    def backward(
        self,
        start: Progress,
        loss: Loss,
        shape: tuple[int, int],
        width: int,
        counts: Callable[[], list[int]],
        loss_scale: float = 1.0,
        more_losses: Callable[[], Tensor] | None = None,
    ) -> Sums:
        """Sum the gradients of the batch at `start`, and wait for the device once.

        The reported losses form a table of `shape`, of which each microbatch fills `width`
        columns. After the passes, `more_losses` gives further rows of it, and then `counts` gives
        integers to add over the ranks. Where microbatches are cut into pieces, `loss` runs this
        rank's piece, and the pieces' tables are added.
        """
        if self.model.passes and self._steps.bit_count() == 1:  # Long before the first save.
            compare_buffers(self.model, self.promise)
        self._steps += 1
        pieces = self.model.layout.pieces
        losses = torch.zeros(shape, device=self.world.device)
        tally = Tally(self.world.device)
        watch = BufferWatch(self.model, self.promise)
        for term in self.model.rounds(-(-shape[1] // width) * pieces):
            index = None if term is None else term // pieces
            blank = self.model.blank() if term is None else nullcontext()
            with self.dropout_of(start, term or 0), blank:
                with self._counting(tally, term):
                    objective, reported = loss(index)
                objective.backward()
            if index is not None and reported is not None:
                losses[:, index * width : (index + 1) * width] = reported
            del objective, reported

        if more_losses is not None:
            losses = torch.cat([losses, more_losses()])
        gradients = self.model.gradients()
        if not (shards := list(gradients.values())):
            raise UserError("No parameter has a gradient. Leave at least one unfrozen.")
        squares, exponents = norms.square_sums(shards)
        by_piece = losses.new_zeros(pieces, *losses.shape)
        by_piece[self.world.rank % pieces] = losses
        loss_bits = by_piece.view(torch.int32).flatten().long()
        # Each loss and each peak is held by one rank and is zero on the others, so a sum gathers.
        peaks = [0] * self.world.size
        peaks[self.world.rank] = peak_bytes(self.world.device)
        integers = peaks, counts(), self.model.uses(gradients)
        on_device = squares, loss_bits, self._count_table.flatten(tally.sums), watch.changes()
        totals = torch.cat(
            [*on_device, send([n for each in integers for n in each], losses.device)]
        )
        with waits.timed(on_device=totals.is_cuda):
            dist.all_reduce(totals)
        fetched = Fetch(torch.cat([totals, exponents])).get()

        sizes = [len(each) for each in (*on_device, *integers, shards)]
        sums, bits, tallies, changes, all_peaks, all_counts, uses, agreed = fetched.split(sizes)
        if any(changes.tolist()):
            watch.report()
        each = [n / loss_scale for n in norms.norms_from(shards, sums.tolist(), agreed.tolist())]
        by_name = dict(zip(gradients, each, strict=True))
        unused = [name for name, used in zip(gradients, uses.tolist(), strict=True) if not used]
        self.model.drop_gradients(unused)  # Plain torch would have none.
        for name in unused:
            del by_name[name]
        return Sums(
            losses=np.add.reduce(
                bits.int().view(torch.float32).view(by_piece.shape).double().numpy()
            ),
            norms=by_name,
            total_norm=norms.total_norm(each),
            counts=all_counts.tolist(),
            named_counts=self._count_table.totals(tallies, tally.sums),
            peak_bytes=max(all_peaks.tolist()),
            marks=([loss_bits], self.model.checksums(), [squares]),
        )

    def scale_gradients(self, factor: float) -> None:
        if factor != 1.0 and (shards := self.model.gradients().values()):
            torch._foreach_mul_([each.local for each in shards], factor)

    def gradient_norms(self) -> dict[str, float]:
        """Of the gradients as they are now. Unlike those of `backward`, these cost a wait."""
        if not (gradients := self.model.gradients()):
            return {}
        shards = list(gradients.values())
        squares, exponents = norms.square_sums(shards)
        dist.all_reduce(squares)
        each = norms.norms_from(shards, squares.tolist(), exponents.tolist())
        return dict(zip(gradients, each, strict=True))

    def local_digests(self, *, buffers: bool = False) -> Tensor:
        """This rank's parts of the digests of the weights and of the optimizer's state."""
        parameters = {f"model/{name}": shard for name, shard in self.model.parameters.items()}
        held = self.weights if buffers else parameters, self.optimizer.moments
        own = (  # Each replica digests its own copy.
            {name: replace(s, primary=s.primary or s.replicas > 1) for name, s in shards.items()}
            for shards in held
        )
        found = torch.stack([Digester(shards, self.world.device).local() for shards in own])
        found[1] += self.optimizer.local_digest()
        return found

    def digest(self) -> str:
        """Of the weights, the buffers and the optimizer's state together."""
        total = self.local_digests(buffers=True).sum() * next(iter(self.weights.values())).primary
        dist.all_reduce(total)
        return as_hex(int(total))

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with randomness.undisturbed(self.world.device), keeping_buffers(self.model.module):
            yield

    @contextmanager
    def observing(self) -> Iterator[None]:
        """For forward passes that must leave no trace in training."""
        try:
            with torch.no_grad(), self.leaving_no_trace():
                yield
        finally:
            self.model.reshard()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.module.modules()}
        self.model.module.eval()
        try:
            with self.observing():
                yield
        finally:
            for module, training in modes.items():  # A fork may keep some in evaluation mode.
                module.training = training

    def contents(self, description: Description) -> tuple[Description, dict[str, Shard]]:
        """The description with the optimizer's further parts, and all the tensors to save."""
        compare_buffers(self.model, self.promise)
        parts = description.parts | save_parts(self.optimizer.parts)
        environment = description.environment | self.promise.record
        described = replace(description, parts=parts, environment=environment)
        return described, self.tensors | tensors_in(parts)

    def save(self, store: CheckpointStore, description: Description, **options: Any) -> None:
        """Copy the tensors and this rank's generators, for the store to write."""
        generators = randomness.capture_rank(self.world.device)
        store.save(*self.contents(description), generators, **options)

    def load(
        self,
        source: Source,
        parts: Mapping[str, Stateful],
        *,
        weights: bool = True,
        moments: bool = True,
    ) -> bytes | None:
        """Load the parts and the tensors. Return this rank's generators, for `seed_generators`."""
        with self.world.raise_on_all_ranks():
            rooms = load_parts({**parts, **(self.optimizer.parts if moments else {})}, source)
        with self.world.raise_on_all_ranks():
            further = {name: shard for room in rooms for name, shard in room.tensors.items()}
            held = (self.weights if weights else {}) | (self.optimizer.moments if moments else {})
            source.load(held | further)
        with self.world.raise_on_all_ranks():
            for room in rooms:
                room.finish()
        with self.world.raise_on_all_ranks():
            generators = source.rank_state(self.world.rank)
        return generators

    def seed_generators(self, step: int, saved: bytes | None = None) -> None:
        """Set the generators that users' own code draws from. A new rank has none saved."""
        randomness.seed_rank(self.world.device, self.seed, self.world.rank, step)
        if saved:
            randomness.restore_rank(self.world.device, saved)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
