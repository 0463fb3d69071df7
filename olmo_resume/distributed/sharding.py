"""Shards a module with FSDP2, and runs a step's microbatches through it in rounds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from olmo_resume.distributed import collectives
from olmo_resume.distributed.calls import CallOrder
from olmo_resume.distributed.passes import Passes
from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.distributed.sums.ordered import Exchange, OrderedSum
from olmo_resume.distributed.sums.replicas import ReplicatedSum
from olmo_resume.distributed.sums.rounds import Assignment
from olmo_resume.distributed.torch_versions import notice_unfrozen_parameters, outdated
from olmo_resume.distributed.world import World


@dataclass(frozen=True)
class Layout:
    """How a model is spread over the ranks."""

    reduce_group_size: int | None = 8  # None leaves the order of sums to the stock collectives.
    replicas: int = 1  # Copies of the sharded model.
    pieces: int = 1  # Of each microbatch, along the sequence. Each is a term of the sum.
    compute_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype = torch.float32  # In which gradients are added.
    reshard_after_forward: bool = True
    reshard_between_rounds: bool = True
    sync_replicas_each_round: bool = False

    def assignment(self, ranks: int) -> Assignment:
        if self.reduce_group_size is None:
            return Assignment(ranks, pieces=self.pieces)
        return Assignment(ranks, self.replicas, self.reduce_group_size, self.pieces)


class ShardedModel:
    """Each of `units`, and then the rest of `module`, is gathered and reduced as one.

    A `regular` module calls each unit once in every pass, and uses every parameter.
    """

    def __init__(
        self,
        module: nn.Module,
        units: Sequence[nn.Module],
        world: World,
        layout: Layout,
        *,
        regular: bool = False,
    ) -> None:
        self.module, self.world, self.layout = module, world, layout
        self.assignment = layout.assignment(world.size)
        self.exchange = self._holders = None
        # Under ordered sums FSDP2 sees only this rank's replica, and so sends no all-reduce.
        mesh = world.mesh(layout.replicas, own_replica=self.assignment.replicas > 1)
        if self.assignment.replicas > 1:
            self._holders = world.subgroup(layout.replicas, stride=self.assignment.width)
            collectives.connect(self._holders, world.device)
        if layout.reduce_group_size is not None:
            self.exchange = Exchange(world, mesh.get_group(), self.assignment)
        # Ordered sums widen the gradients as they add them, which loses no bit.
        sent_as = layout.reduce_dtype if self.exchange is None else layout.compute_dtype
        # Activations keep the dtype that the model gave them, wherever the units' edges fall.
        policy = MixedPrecisionPolicy(layout.compute_dtype, sent_as, cast_forward_inputs=False)
        self._units: list[Any] = [*units, module]
        for unit in self._units:
            # The root's parameters are the first that the backward pass needs.
            reshard = layout.reshard_after_forward and unit is not module and mesh.size() > 1
            fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
            self._replace_collectives(unit)
        self.passes = None if regular else Passes(self._units, CallOrder(world))
        if any(parameter.is_meta for parameter in module.parameters()):
            self._allocate()
        self._parameters = dict(module.named_parameters())
        self.parameters = {name: shard_of(p) for name, p in self._parameters.items()}
        self._trainable = self.trainable
        self._views_checked = False

    def _allocate(self) -> None:
        """Give the shards memory, and no values. Buffers keep theirs."""
        buffers = [(each, dict(each._buffers)) for each in self.module.modules()]
        self.module.to_empty(device=self.world.device)
        for each, own in buffers:
            each._buffers.update(own)

    def _replace_collectives(self, unit: Any) -> None:
        unit.set_custom_all_gather(collectives.AllGather())
        if self.assignment.width > 1:  # Losses are already divided by the global batch.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if self.exchange is None:
            unit.set_custom_reduce_scatter(collectives.ReduceScatter())
            if self.layout.replicas > 1:  # FSDP2's all-reduce already waits for those before it.
                unit.set_all_reduce_hook(collectives.note_launch)
            return
        summer = OrderedSum(self.exchange)
        if self._holders is not None:
            summer = ReplicatedSum(self.exchange, self._holders)
        unit.set_custom_reduce_scatter(summer)
        if self.assignment.width == 1:
            unit.set_all_reduce_hook(summer.on_one_rank)

    @property
    def trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters.items()}

    def set_trainable(self, trainable: Mapping[str, bool]) -> None:
        for name, parameter in self._parameters.items():
            parameter.requires_grad_(trainable[name])

    @property
    def buffers(self) -> dict[str, Tensor]:
        """Those that `state_dict` would hold. Every rank has all of each."""
        unsaved = self.unsaved_buffers
        return {name: each for name, each in self.module.named_buffers() if name not in unsaved}

    @property
    def unsaved_buffers(self) -> set[str]:
        return {
            f"{prefix}.{name}".lstrip(".")
            for prefix, module in self.module.named_modules()
            for name in module._non_persistent_buffers_set
        }

    def rounds(self, terms: int) -> Iterator[int | None]:
        """Yield this rank's term for each round; run one forward and backward for each.

        A term is a microbatch, or one of its `layout.pieces`. None means that none is left for
        this rank. It must still run both passes, to join the collectives, with a gradient of zero.
        """
        root, layout, rank = self._units[-1], self.layout, self.world.rank
        if self._trainable != (trainable := self.trainable):
            self._trainable = trainable
            for unit in self._units:
                notice_unfrozen_parameters(unit)
        for number, now in enumerate(self.assignment.rounds(terms, rank)):
            if number == 0 or self.exchange is not None:  # Ordered sums keep their own totals.
                for parameter in self._parameters.values():
                    parameter.grad = None
            if self.exchange is not None:
                self.exchange.now, self.exchange.terms = now, terms
            if not layout.reshard_between_rounds:
                root.set_reshard_after_backward(now.ends_step)
            if layout.replicas > 1 and self.exchange is None:
                root.set_requires_all_reduce(now.ends_step or layout.sync_replicas_each_round)
            term, passes = self.assignment.term(now, rank), self.passes
            idle = term is None
            with passes.round(first_of_step=number == 0, idle=idle) if passes else nullcontext():
                yield term
        if self.exchange is not None:
            self.exchange.finish()
        if not self._views_checked:
            self._check_views()

    def gather_for(self, loss: Tensor) -> None:
        """Call it with a loss that arises inside a unit, and is not among the unit's outputs."""
        if self.passes:
            self.passes.gather_for(loss)

    def _check_views(self) -> None:
        """An FSDP that moved the shards at its first pass would leave the updates unseen."""
        self._views_checked = True
        for name, parameter in self._parameters.items():
            then, now = self.parameters[name].local, shard_of(parameter).local
            if then.numel() and then.untyped_storage() is not now.untyped_storage():
                raise outdated("its FSDP moves the shards once training has begun")

    def gradients(self) -> dict[str, Shard]:
        """This rank's shards of the summed gradients, after `rounds` has run out."""
        gradients: dict[str, Any] = {name: p.grad for name, p in self._parameters.items()}
        with torch.no_grad():
            return {
                name: self.parameters[name].holding(gradient.to_local())
                for name, gradient in gradients.items()
                if gradient is not None
            }

    def uses(self, names: Iterable[str]) -> list[int]:
        """1 for each parameter that this rank's microbatches used. For the rest it sent zeros."""
        passes = self.passes
        return [int(not passes or id(self._parameters[name]) in passes.used) for name in names]

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            self._parameters[name].grad = None

    def start_checksums(self) -> None:
        """Have the sums note what each rank sends, so that a fault can be traced to it."""
        if self.exchange is not None:
            size, device = self.exchange.ranks, self.world.device
            self.exchange.checksums = torch.zeros(size, dtype=torch.int32, device=device)

    def checksums(self) -> list[Tensor]:
        """Of what this rank has sent, as the others received it. A collective."""
        if self.exchange is None or self.exchange.checksums is None:
            return []
        by_sender = self.exchange.checksums.long()
        dist.all_reduce(by_sender, group=self.exchange.replica)
        return [by_sender[self.exchange.rank]]

    def reshard(self) -> None:
        """Drop gathered weights. A forward pass with no backward leaves some, soon to be stale."""
        for unit in self._units:
            unit.reshard()
