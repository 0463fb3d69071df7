"""The engine with the model, loss and optimizer that a config describes."""

import copy
import gc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from olmo_resume.checkpoint.source import Description
from olmo_resume.config import TrainConfig
from olmo_resume.data.batch import Batch
from olmo_resume.data.loader import StepData
from olmo_resume.distributed import randomness
from olmo_resume.distributed.digests import Digester, as_hex
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.shards import Shard, shard_of
from olmo_resume.distributed.world import World
from olmo_resume.engine.counts import Counts
from olmo_resume.engine.denominators import TargetCounts
from olmo_resume.engine.engine import Engine
from olmo_resume.engine.float8 import choose_linears
from olmo_resume.engine.kernel_choice import (
    UsableKernels,
    check_fused,
    usable_attention,
    usable_model_kernels,
)
from olmo_resume.engine.measurement import BatchCounts, Measurement, exact_sum
from olmo_resume.engine.named_losses import LossTable
from olmo_resume.engine.parallel import make_plan, shard_model, sharding_settings
from olmo_resume.engine.promise import Promise
from olmo_resume.engine.state_digests import Digests
from olmo_resume.errors import UserError
from olmo_resume.kernels import selection
from olmo_resume.model.build import build_spec
from olmo_resume.model.loss import LossSettings
from olmo_resume.model.named_losses import collecting
from olmo_resume.model.pieces import SequencePiece
from olmo_resume.model.spec import ModelSpec
from olmo_resume.optim.optimizer import Optimizer, OptimizerState


class TransformerEngine(Engine[Optimizer]):
    digests: Digests  # As of the last `take_digests` or `update`.
    kernels: UsableKernels  # As `check_kernels` found them.

    def __init__(self, config: TrainConfig, world: World, spec: ModelSpec | None = None) -> None:
        """`spec` is the config's model, if that is built already."""
        self.config, self.promise = config, Promise(config.determinism, world.rank)
        self._shard(world, spec)
        self._spoiled = torch.zeros((), dtype=torch.int64, device=world.device)
        self.build_optimizer()

    def build_optimizer(self, state: OptimizerState | None = None) -> None:
        """From the config. It takes over `state`, if that is given."""
        self.optimizer = Optimizer(
            self.config.optimizer,
            self.model.parameters,
            fused=self.config.determinism == "off",
            roles=self.spec.shapes.roles,
            frozen=self.spec.shapes.frozen,
            owners=Owners.of(self.mesh),
            world=self.world,
            seed=self.config.seed,
            state=state,
        )

    def _shard(self, world: World, spec: ModelSpec | None = None) -> None:
        config, pieces = self.config, self.config.context_parallel
        self.plan = make_plan(config, world)
        self.piece = SequencePiece.among(world.subgroup(pieces)) if pieces > 1 else None
        if spec is None:
            with world.raise_on_all_ranks():
                spec = build_spec(config)
        self.spec, self._named = spec, LossTable(world, spec.loss_names)
        super().__init__(shard_model(spec, config, world, self.plan), config.seed, self.promise)

    @property
    def flops_per_token(self) -> float:
        return self.spec.flops_per_token

    def keeps_model_under(self, config: TrainConfig) -> bool:
        """Whether `successor` would keep the sharded model, with its compiled graphs."""
        plan = make_plan(config, self.world)
        return (
            self.spec.serves(config)
            and replace(plan, notes=()) == replace(self.plan, notes=())
            and sharding_settings(config) == sharding_settings(self.config)
            # The attention kernels are checked on documents only if a run has any.
            and config.data.masks_documents == self.config.data.masks_documents
        )

    def successor(
        self, config: TrainConfig, on_model: Callable[[Self], None] = lambda _: None
    ) -> Self:
        """The engine of another config, with this one's state. This one cannot be used again.

        If it has a new model, `on_model` is called with it before that gets the state.
        """
        keeps_model = self.keeps_model_under(config)
        engine = copy.copy(self)
        vars(self).clear()  # Whoever still holds it must not keep its model on the device.
        engine.config = config
        if keeps_model:
            engine.plan = make_plan(config, engine.world)
            engine.build_optimizer(engine.optimizer.state)
        else:
            engine._rebuild(on_model)
        return engine

    def _rebuild(self, on_model: Callable[[Self], None]) -> None:
        """Build the model anew from the config, around the same state, as a resume would.

        The weights wait on the host, so that the device never holds two models.
        """
        held = {name: shard.local.to("cpu") for name, shard in self.weights.items()}
        trainable, optimizer_state = self.trainable.state_dict(), self.optimizer.state
        del self.optimizer, self.model, self.trainable, self.spec
        if self.config.compile:
            torch.compiler.reset()  # A resume would begin with no graphs too.
        gc.collect()
        torch.cuda.empty_cache()  # NCCL makes a new layout's buffers outside torch's allocator.
        with randomness.undisturbed(self.world.device):
            self._shard(self.world)
            self.check_kernels()
        self.build_optimizer(optimizer_state)
        on_model(self)
        self.trainable.load_state_dict(trainable)
        self._take_back(held)
        self.spec.forget_initial_values()

    def _take_back(self, held: dict[str, Tensor]) -> None:
        weights = self.weights
        with self.world.raise_on_all_ranks():
            for name in sorted(held.keys() | weights.keys()):
                if (
                    name not in held
                    or name not in weights
                    or held[name].shape != weights[name].local.shape
                ):
                    raise UserError(
                        f"A stage builds the model anew, and {name.removeprefix('model/')} is not "
                        "as it was. Have on_model add the same saved buffers in every stage, or "
                        "register this one with persistent=False."
                    )
        for name, shard in weights.items():
            shard.local.copy_(held.pop(name))

    def check_kernels(self) -> None:
        self.kernels = UsableKernels(
            fused=check_fused(self.world),
            attention=usable_attention(self.config, self.world, self.plan),
            of_the_model=usable_model_kernels(self.spec, self.world, self.plan),
        )

    def check_float8(self, later: TrainConfig) -> None:
        """Refuse a later stage whose `float8` does not fit this model."""
        if later.float8:
            choose_linears(later.float8, self.spec.module, self.spec.layers, self.world.device)

    def use_kernels(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Use those that this environment records, or else the fastest. Return the new record."""
        choice = self.kernels.choose(recorded)
        selection.use(self.kernels.fused_under(choice))
        self.spec.use_attention(choice["attention"])
        self.spec.use_kernels(choice["kernels"])
        return choice

    def initialize(self) -> None:
        with self.world.raise_on_all_ranks():
            self.spec.initialize(self.model.parameters)

    def local_digests(self, *, buffers: bool = False) -> Tensor:
        found = super().local_digests(buffers=buffers)
        return found if buffers else self._with_updated_buffers(found)

    def _with_updated_buffers(self, local: Tensor) -> Tensor:
        """Every rank digests its own copy, so that damage to any shows. A replica's first rank
        takes away what the others add, and so the sum does not depend on their number."""
        if buffers := self.spec.updated_buffers:
            shards = {f"model/{name}": shard_of(each) for name, each in buffers.items()}
            width = self.world.size // self.plan.layout.replicas
            times = 1 if self.world.rank % width else 2 - width
            local[0] += Digester(shards, self.world.device).local() * times
        return local

    def contents(self, description: Description) -> tuple[Description, dict[str, Shard]]:
        environment = description.environment | self.spec.record
        return super().contents(replace(description, environment=environment))

    def take_digests(self) -> None:
        """Call it after each change to the weights or the optimizer, but for an update."""
        self._share_digests(self.local_digests())

    def digests_less(self, local: Tensor) -> dict[str, str]:
        """The last digests without some rows, of whose own this rank has the parts `local`."""
        return self._digests_of(self.digests.local - local).get()

    def _share_digests(self, local: Tensor) -> None:
        self.digests = self._digests_of(local)

    def _digests_of(self, local: Tensor) -> Digests:
        counts, replicas = self.optimizer.state_dict(), self.plan.layout.replicas
        return Digests(local, self._spoiled, counts, self.world, replicas)

    def check_memory(self) -> None:
        """Compare the state with its digests, without a wait. Later `digests` carry the verdict."""
        self._spoiled |= (self.local_digests() != self.digests.local).any()

    def renew_digests(self) -> None:
        """Have `digests` carry the verdict on a state that was to stay as it is."""
        self._share_digests(self.digests.local)

    def require_intact(self) -> dict[str, str]:
        """Return the digests, or raise `HardwareFault` if the state no longer has them."""
        self.check_memory()
        self.renew_digests()
        return self.digests.get()

    def forget_damage(self) -> None:
        """The state is about to be replaced."""
        self._spoiled.zero_()

    def update(
        self,
        gradients: Mapping[str, Shard],
        factors: Mapping[str, float],
        learning_rate: float,
        counts: Counts | None = None,
    ) -> None:
        """`counts` are those of the measurement that gave the gradients."""
        self.spec.after_update(counts or Counts())
        local = self.optimizer.step(gradients, factors, learning_rate)
        self._share_digests(self._with_updated_buffers(local))

    def forward(
        self, batch: Batch, loss: LossSettings | None = None, piece: SequencePiece | None = None
    ) -> Any:
        """The logits, or with `loss` the losses: of whole sequences, or of a piece of them."""
        batch, dtype, lengths = batch.to(self.world.device), self.plan.autocast, batch.doc_lens
        with torch.autocast(self.world.device.type, dtype, enabled=dtype is not None):
            return self.spec.forward(
                batch.input_ids,
                attention_mask=batch.attention_mask,
                attention_bias=batch.attention_bias,
                # FSDP would move a tensor to the device, and the model needs these on the host.
                # Through a list, since `numpy()` gives no values while tensors are faked.
                doc_lens=None if lengths is None else np.array(lengths.tolist(), np.int32),
                position_ids=batch.position_ids,
                unpadded=batch.unpadded,
                labels=None if loss is None else batch.labels,
                loss=loss,
                piece=piece,
            )

    @property
    def _z_multiplier(self) -> float:
        if not self.config.softmax_auxiliary_loss:
            return 0.0
        multiplier = self.config.auxiliary_loss_multiplier
        return 1e-4 if multiplier is None else multiplier

    def loss_settings(self, scale: float, divisors: Tensor | None = None) -> LossSettings:
        return LossSettings(scale, self._z_multiplier, bool(self.config.fused_loss), divisors)

    def uncompiled(self) -> AbstractContextManager[Any]:
        return torch.compiler.set_stance("force_eager") if self.config.compile else nullcontext()

    def objective(
        self, batch: Batch, settings: LossSettings, share: float
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The objective, each instance's losses, and the named ones, of weight `share`."""
        with collecting(self.model.gather_for) as named:
            found = self.forward(batch, settings, self.piece)
        reported = torch.stack([found.ce, found.z])
        if not named.values:
            return found.objective, reported, {}
        pieces = self.config.context_parallel
        values = {name: value / pieces for name, value in named.values.items()}
        return found.objective + share / pieces * named.weighted, reported, values

    def measure(
        self,
        data: StepData,
        microbatch_size: int,
        blank: Batch,
        loss_scale: float = 1.0,
        flag: Callable[[], bool] = lambda: False,
    ) -> Measurement:
        """Run the step's forward and backward passes."""
        size, length = len(data.indices), self.config.model.max_sequence_length
        packed, table = blank.position_ids is not None, self._named
        packs = size if packed else 0
        table.begin_step()
        counted_here = {} if self.piece and self.piece.index else data.microbatches
        targets = None
        if self.config.divides_by_targets:
            targets = TargetCounts(
                counted_here,
                width=microbatch_size,
                groups=self.config.loss_groups,
                device=self.world.device,
            )

        def loss(index: int | None) -> tuple[Tensor, Tensor | None]:
            real = None if index is None else data.microbatches.get(index)
            # After a failed read too, the pieces of one microbatch must be of one shape.
            batch = real or blank.first(size - (index or 0) * microbatch_size)
            divisors = targets.of_microbatch(index or 0, len(batch.labels)) if targets else None
            scale = loss_scale if targets else loss_scale / (size * length)
            count = 0 if real is None else len(batch.labels)
            objective, reported, named = self.objective(
                batch, self.loss_settings(scale, divisors), loss_scale * count / size
            )
            if index is None or real is None:
                return objective, None
            table.note(slice(index * microbatch_size, index * microbatch_size + count), named)
            return objective, reported

        def own_counts() -> list[int]:
            return BatchCounts.of(
                counted_here,
                width=microbatch_size,
                packs=packs,
                flag=flag(),
                named_losses=table.counts(),
            ).flat()

        def mean(each: np.ndarray, factor: float = 1.0) -> float:
            if targets:
                return factor * targets.mean(each)
            return factor * exact_sum(each) / (size * length)

        if self.config.spikes.recheck:
            self.model.start_checksums()
        sums = self.backward(
            data.start,
            loss,
            shape=(2, size),
            width=microbatch_size,
            counts=own_counts,
            loss_scale=loss_scale,
            more_losses=partial(table.rows, size),
        )
        ce, z = sums.losses[:2]
        counts = BatchCounts.from_flat(sums.counts, packs=packs)
        return Measurement(
            loss=mean(ce),
            z_loss=self._z_multiplier and mean(z, self._z_multiplier),
            instance_losses=ce / length,
            norms=sums.norms,
            total_norm=sums.total_norm,
            totals=counts.totals,
            data_digest=as_hex(counts.digest, data.indices.tolist()),
            flagged=counts.flags > 0,
            peak_bytes=sums.peak_bytes,
            marks=sums.marks,
            named_losses=table.means(sums.losses[2:], counts.named_losses),
            counts=sums.named_counts,
            target_shares=np.array(counts.targets) / length if packed else None,
            metrics=self.spec.metrics(data.start.step + 1, sums.named_counts),
        )
