"""Shards a module with FSDP2, and runs a step's microbatches through it in rounds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from olmo_resume.distributed import collectives, marks
from olmo_resume.distributed.calls import CallOrder
from olmo_resume.distributed.experts import ExpertRanks, SpreadLayer
from olmo_resume.distributed.passes import Passes
from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.distributed.sums.experts import ExpertSums
from olmo_resume.distributed.sums.ordered import Exchange, OrderedSum
from olmo_resume.distributed.sums.replicas import ReplicatedSum
from olmo_resume.distributed.sums.rounds import Assignment
from olmo_resume.distributed.torch_versions import (
    before_reducing,
    notice_unfrozen_parameters,
    outdated,
)
from olmo_resume.distributed.world import World


@dataclass(frozen=True)
class Layout:
    """How a model is spread over the ranks."""

    reduce_group_size: int | None = 8  # None leaves the order of sums to the stock collectives.
    replicas: int = 1  # Copies of the sharded model.
    pieces: int = 1  # Of each microbatch, along the sequence. Each is a term of the sum.
    expert_ranks: int = 1  # That serve a layer's experts between them.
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

    A `regular` module calls each unit once in every pass, and uses every parameter. Each of
    `expert_layers` has stacks of experts as its children, and takes a `SpreadLayer` as `spread`.
    """

    def __init__(
        self,
        module: nn.Module,
        units: Sequence[nn.Module],
        world: World,
        layout: Layout,
        *,
        regular: bool = False,
        expert_layers: Sequence[Any] = (),
    ) -> None:
        self.module = module
        self.world = world
        self.layout = layout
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
        self._exchanges = [self.exchange] if self.exchange else []
        self.expert_ranks: ExpertRanks | None = None
        self._expert_sums: ExpertSums | None = None
        self._expert_layers = list(expert_layers) if layout.expert_ranks > 1 else []
        if self._expert_layers:
            self._spread_experts(mesh, in_order=regular)
        spread = {weight for layer in self._expert_layers for weight in layer.parameters()}
        self._units: list[Any] = [*units, module]
        for unit in self._units:
            # The root's parameters are the first that the backward pass needs.
            reshard = layout.reshard_after_forward and unit is not module and mesh.size() > 1
            fully_shard(
                unit,
                mesh=mesh,
                mp_policy=policy,
                reshard_after_forward=reshard,
                ignored_params=spread or None,
            )
            self._replace_collectives(unit)
        self.passes = None if regular else Passes(self._units, CallOrder(world))
        if any(parameter.is_meta for parameter in module.parameters()):
            self._allocate()
        self._parameters = dict(module.named_parameters())
        self.parameters = {name: shard_of(p) for name, p in self._parameters.items()}
        self._trainable = self.trainable
        self._views_checked = self._marks_gradients = False

    def _spread_experts(self, mesh: DeviceMesh, *, in_order: bool) -> None:
        """Shard their weights as FSDP2 would, and take their gathers and sums over from it."""
        world = self.world
        layout = self.layout
        replica = mesh.get_group(mesh.ndim - 1)
        ranks = self.expert_ranks = ExpertRanks(world.subgroup(layout.expert_ranks), replica)
        collectives.connect(ranks.group, world.device)
        if self.exchange is None:
            exchange, holders = None, mesh.get_group(0) if mesh.ndim > 1 else None
        else:  # One of their own, since their sums run in another stream than FSDP2's.
            exchange, holders = Exchange(world, replica, self.assignment), self._holders
            self._exchanges.append(exchange)
        self._expert_sums = ExpertSums(ranks, exchange, holders)
        for layer in self._expert_layers:
            stacks = list(layer.children())
            for stack in stacks:
                stack.weight = _sharded_like(stack.weight, mesh)
            layer.spread = SpreadLayer(
                stacks,
                ranks,
                add_gradients=self._expert_sums.add,
                reshard_after_forward=layout.reshard_after_forward,
            )
        if in_order:
            SpreadLayer.run_in_order([layer.spread for layer in self._expert_layers])

    def _allocate(self) -> None:
        """Give the shards memory, and no values. Buffers keep theirs."""
        buffers = [(each, dict(each._buffers)) for each in self.module.modules()]
        self.module.to_empty(device=self.world.device)
        for each, own in buffers:
            for name, buffer in own.items():
                each._buffers[name] = None if buffer is None else buffer.to(self.world.device)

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
        root = self._units[-1]
        layout = self.layout
        rank = self.world.rank
        if self._trainable != (trainable := self.trainable):
            self._trainable = trainable
            for unit in self._units:
                notice_unfrozen_parameters(unit)
        self._reshard_experts()
        if self._expert_sums:
            self._expert_sums.begin_step()
        for number, now in enumerate(self.assignment.rounds(terms, rank)):
            if number == 0 or self.exchange is not None:  # Ordered sums keep their own totals.
                for parameter in self._parameters.values():
                    parameter.grad = None
            for exchange in self._exchanges:
                exchange.now, exchange.terms = now, terms
            if not layout.reshard_between_rounds:
                root.set_reshard_after_backward(now.ends_step)
            if layout.replicas > 1 and self.exchange is None:
                root.set_requires_all_reduce(now.ends_step or layout.sync_replicas_each_round)
            term, passes = self.assignment.term(now, rank), self.passes
            idle = term is None
            with passes.round(first_of_step=number == 0, idle=idle) if passes else nullcontext():
                yield term
            self._reshard_experts()
            if self._expert_sums:
                self._expert_sums.end_round()
        if self.exchange is not None:
            self.exchange.finish()
        if self._expert_sums:
            self._expert_sums.end_step()
        if not self._views_checked:
            self._check_views()

    def blank(self) -> AbstractContextManager[None]:
        """Around the passes of a microbatch whose results nobody reads."""
        return self.expert_ranks.idle() if self.expert_ranks else nullcontext()

    @contextmanager
    def marking(self, *, expert_shift: int) -> Iterator[list[Tensor]]:
        """Around an audit's round: the marks of this rank's own work, before any is summed."""
        if not self._marks_gradients:
            self._marks_gradients = True
            for unit in self._units:
                before_reducing(unit, _mark_gradients)
        if self.expert_ranks:
            self.expert_ranks.shift = expert_shift
        with marks.collecting() as found:
            yield found
        if self.expert_ranks:
            self.expert_ranks.shift = 0
        self.drop_gradients(self._parameters)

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
        if not self.passes:
            return [1 for _ in names]
        # All ranks run a layer of spread experts together, and it has a gradient only if they did.
        spread = {id(weight) for layer in self._expert_layers for weight in layer.parameters()}
        used = self.passes.used | spread
        return [int(id(self._parameters[name]) in used) for name in names]

    def drop_gradients(self, names: Iterable[str]) -> None:
        for name in names:
            self._parameters[name].grad = None

    def start_checksums(self) -> None:
        """Have the sums note what each rank sends, so that a fault can be traced to it."""
        for exchange in self._exchanges:
            size, device = exchange.ranks, self.world.device
            exchange.checksums = torch.zeros(size, dtype=torch.int32, device=device)

    def checksums(self) -> list[Tensor]:
        """Of this rank's terms, as those who added them received them. A collective."""
        if self.exchange is None or self.exchange.checksums is None:
            return []
        noted = [each.checksums for each in self._exchanges if each.checksums is not None]
        by_sender = torch.stack(noted).sum(0, dtype=torch.int64)
        dist.all_reduce(by_sender, group=self.exchange.replica)
        return [by_sender[self.exchange.rank]]

    def reshard(self) -> None:
        """Drop gathered weights. A forward pass with no backward leaves some, soon to be stale."""
        for unit in self._units:
            unit.reshard()
        self._reshard_experts()

    def _reshard_experts(self) -> None:
        for layer in self._expert_layers:
            layer.spread.reshard()


def _mark_gradients(parameters: list[tuple[Tensor, Tensor]]) -> bool:
    marks.note(whole.grad for _, whole in parameters if whole.grad is not None)
    return True


def _sharded_like(weight: nn.Parameter, mesh: DeviceMesh) -> nn.Parameter:
    """With no values yet."""
    places = [*[dtensor.Replicate()] * (mesh.ndim - 1), dtensor.Shard(0)]
    rows = dtensor.empty(weight.shape, dtype=weight.dtype, device_mesh=mesh, placements=places)
    return nn.Parameter(rows, weight.requires_grad)
