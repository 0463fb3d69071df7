"""The model and optimizer on this rank, and the passes that are run through them."""

import math
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.config import TrainConfig
from olmo_resume.data.batch import Batch, Makeup
from olmo_resume.data.loader import StepData
from olmo_resume.distributed import norms
from olmo_resume.distributed.digests import Digester, as_hex
from olmo_resume.distributed.randomness import keyed, undisturbed
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.transfer import Fetch, send
from olmo_resume.distributed.world import World
from olmo_resume.engine.parallel import build_model, make_plan
from olmo_resume.model.init import initial_rows
from olmo_resume.model.loss import LossSettings
from olmo_resume.optim.optimizer import Optimizer
from olmo_resume.progress import Progress


@dataclass(frozen=True)
class Measurement:
    """What a step's forward and backward passes found. All ranks hold the same, but for `marks`."""

    loss: float
    z_loss: float
    instance_losses: np.ndarray  # Each instance's mean, in the order of the global batch.
    norms: dict[str, float]
    total_norm: float
    makeup: Makeup
    data_digest: str
    flagged: bool  # Some rank has a request or an error to share.
    peak_bytes: int
    marks: tuple[Sequence[Tensor], ...]  # Traces of this rank's own work, earliest stage first.

    @property
    def finite(self) -> bool:
        return all(map(math.isfinite, (self.loss, self.z_loss, self.total_norm)))


class Digests:
    """The digests of the state as it is now, on their way to the host."""

    def __init__(self, local: Tensor, optimizer_state: dict[str, Any]) -> None:
        self.local, self._optimizer_state = local, optimizer_state
        total = local.clone()
        dist.all_reduce(total)
        self._total = Fetch(total)

    def get(self) -> dict[str, str]:
        weights, moments = self._total.get().tolist()
        return {"weights": as_hex(weights), "optimizer": as_hex(moments, self._optimizer_state)}


class Engine:
    def __init__(self, config: TrainConfig, world: World) -> None:
        self.config, self.world, self.plan = config, world, make_plan(config, world)
        self.model = build_model(config, world, self.plan)
        self.weights = {f"model/{name}": shard for name, shard in self.model.parameters.items()}
        self.optimizer = Optimizer(
            config.optimizer, self.model.parameters, fused=config.determinism == "off"
        )
        self._digesters = [
            Digester(s, world.device) for s in (self.weights, self.optimizer.moments)
        ]
        self._z_multiplier = 0.0
        if config.softmax_auxiliary_loss:
            multiplier = config.auxiliary_loss_multiplier
            self._z_multiplier = 1e-4 if multiplier is None else multiplier

    @property
    def tensors(self) -> dict[str, Shard]:
        return self.weights | self.optimizer.moments

    def initialize(self) -> None:
        for name, shard in self.model.parameters.items():
            if rows := len(shard.local):
                span = shard.first_row, shard.first_row + rows
                shard.local.copy_(
                    initial_rows(self.config.model, self.config.seed, name, shard.shape, *span)
                )

    def local_digests(self) -> Tensor:
        return torch.stack([digester.local() for digester in self._digesters])

    def digests(self) -> Digests:
        return Digests(self.local_digests(), self.optimizer.state_dict())

    def forward(self, batch: Batch, loss: LossSettings | None = None) -> Any:
        """The logits, or with `loss` the losses."""
        batch, dtype = batch.to(self.world.device), self.plan.autocast
        with torch.autocast(self.world.device.type, dtype, enabled=dtype is not None):
            return self.model.module(
                batch.input_ids,
                attention_mask=batch.attention_mask,
                attention_bias=batch.attention_bias,
                # FSDP would move a tensor to the device, and the model needs these on the host.
                doc_lens=None if batch.doc_lens is None else batch.doc_lens.numpy(),
                labels=None if loss is None else batch.labels,
                loss=loss,
            )

    def loss_settings(self, scale: float) -> LossSettings:
        return LossSettings(scale, self._z_multiplier, bool(self.config.fused_loss))

    def dropout_of(self, start: Progress, microbatch: int) -> Any:
        """The context in which that microbatch draws its masks, on whichever rank."""
        key = "dropout", self.config.seed, start.epoch, start.position, microbatch
        return keyed(self.world.device, *key)

    @contextmanager
    def observing(self, *, compiled: bool = True) -> Iterator[None]:
        """For forward passes that must leave no trace in training."""
        eager = self.config.compile is not None and not compiled
        stance = torch.compiler.set_stance("force_eager") if eager else nullcontext()
        try:
            with torch.no_grad(), undisturbed(self.world.device), stance:
                yield
        finally:
            self.model.reshard()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.module.eval()
        try:
            with self.observing():
                yield
        finally:
            self.model.module.train()

    def probe(self, batch: Batch, start: Progress) -> list[float]:
        """Each instance's mean loss, were this the first microbatch at `start`. A collective."""
        # Compiling a forward-only graph would take longer than a preemption allows.
        with self.observing(compiled=False), self.dropout_of(start, 0):
            sums = self.forward(batch, self.loss_settings(1.0)).ce.tolist()
        return [total / self.config.model.max_sequence_length for total in sums]

    def measure(
        self,
        data: StepData,
        microbatch_size: int,
        blank: Batch,
        loss_scale: float = 1.0,
        flag: Callable[[], bool] = lambda: False,
    ) -> Measurement:
        """Run the step's forward and backward passes, and wait for the device once."""
        size, length = len(data.indices), self.config.model.max_sequence_length
        settings = self.loss_settings(loss_scale / (size * length))
        losses = torch.zeros(2, size, device=self.world.device)
        if self.config.spikes.recheck:
            self.model.start_checksums()
        for index in self.model.rounds(-(-size // microbatch_size)):
            batch = blank if index is None else data.microbatches.get(index, blank)
            with self.dropout_of(data.start, index or 0):
                found = self.forward(batch, settings)
                found.objective.backward()
            if index is not None and batch is not blank:
                first = index * microbatch_size
                losses[:, first : first + microbatch_size] = torch.stack([found.ce, found.z])
            del found

        gradients = self.model.gradients()
        shards = list(gradients.values())
        squares, exponents = norms.square_sums(shards)
        loss_bits = losses.view(torch.int32).flatten().long()
        # Each loss and each peak is held by one rank and is zero on the others, so a sum gathers.
        peaks = [0] * self.world.size
        peaks[self.world.rank] = peak_bytes(self.world.device)
        batches = data.microbatches.values()
        makeup = [sum(batch.makeup[i] for batch in batches) for i in range(len(Makeup._fields))]
        counts = [flag(), sum(batch.digest for batch in batches), *makeup]
        parts = [squares, loss_bits, send(peaks, losses.device), send(counts, losses.device)]
        totals = torch.cat(parts)
        dist.all_reduce(totals)
        fetched = Fetch(torch.cat([totals, exponents])).get()

        sums, bits, all_peaks, all_counts, agreed = fetched.split([*map(len, parts), len(shards)])
        flags, digest, *makeup = all_counts.tolist()
        ce, z = bits.int().view(torch.float32).view(2, size).double().numpy()
        each = [n / loss_scale for n in norms.norms_from(shards, sums.tolist(), agreed.tolist())]
        return Measurement(
            loss=_exact_sum(ce) / (size * length),
            z_loss=self._z_multiplier and self._z_multiplier * _exact_sum(z) / (size * length),
            instance_losses=ce / length,
            norms=dict(zip(gradients, each, strict=True)),
            total_norm=norms.total_norm(each),
            makeup=Makeup(*makeup),
            data_digest=as_hex(digest, data.indices.tolist()),
            flagged=flags > 0,
            peak_bytes=max(all_peaks.tolist()),
            marks=([loss_bits], self.model.checksums(), [squares]),
        )


def _exact_sum(values: np.ndarray) -> float:
    """Rounded once, so that it has no order."""
    return math.fsum(values) if np.isfinite(values).all() else math.nan


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
