"""Exact resume for a model and a training loop of your own."""

import logging
import math
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from olmo_resume.checkpoint import upgrade
from olmo_resume.checkpoint.source import Description, Source
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import TrainConfig
from olmo_resume.data.order import EpochOrder
from olmo_resume.distributed import randomness
from olmo_resume.distributed.determinism import choose_kernels, describe_environment
from olmo_resume.distributed.norms import clip_factor
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.packing import SPECS
from olmo_resume.distributed.sharding import Layout, ShardedModel
from olmo_resume.distributed.world import join_world, local_device
from olmo_resume.engine.buffers import CacheWatch
from olmo_resume.engine.engine import Engine
from olmo_resume.engine.kernel_choice import check_fused
from olmo_resume.engine.promise import Promise
from olmo_resume.engine.stateful import Stateful, save_parts
from olmo_resume.engine.user_part import UserPart
from olmo_resume.errors import CheckpointError, TrainingError, UserError
from olmo_resume.kernels import selection
from olmo_resume.launch.process import borrowed_process
from olmo_resume.launch.stopping import StopWatcher
from olmo_resume.model.experts.block import BALANCE_LOSS, Z_LOSS
from olmo_resume.model.experts.mixture import ExpertBlocks
from olmo_resume.model.named_losses import collecting
from olmo_resume.optim.user_optimizers import UserOptimizers
from olmo_resume.progress import Progress
from olmo_resume.resume.folder.run_folder import locked
from olmo_resume.trainer.preflight.optimizer_trial import try_user_optimizer
from olmo_resume.trainer.preflight.ranks import describe_devices

log = logging.getLogger(__name__)

_SECONDS_FOR_A_LAST_SAVE = 300.0
_HOW_TO_WAIVE = 'give ExactRun determinism="off"'


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, and on any number of ranks."""

    loss: float  # The mean over the global batch.
    grad_norm: float  # Before clipping.
    indices: list[int]  # The instances of the global batch.
    stop_requested: bool  # A signal came, on any rank: finish the step, save and leave.
    counts: Mapping[str, Tensor]  # What the batch's forward passes gave to `add_count`.


class _Parts(dict[str, Stateful]):
    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, part in self.items():
            part.load_state_dict(state[name])


class ExactRun:
    """A context manager that joins the job's ranks and owns `save_folder`.

    Inside it, build the model, then call `shard`, `restore`, and for each step `backward` and
    the optimizer's `step`. Every rank makes every call.

    Args:
        save_folder: Where checkpoints go, on a disk that all ranks share.
        instances: The size of the data set, which is shuffled anew for each epoch.
        batch_size: Instances in a step, over all ranks.
        microbatch_size: Instances in one forward pass.
        seed: Of the initial weights, the data order and dropout.
        keep: How many checkpoints to keep; -1 for all.
        determinism: `portable` refuses code whose state no checkpoint can hold, such as batch
            norm's. `off` accepts it, and allows the fastest kernels.
    """

    def __init__(
        self,
        save_folder: str | os.PathLike[str],
        *,
        instances: int,
        batch_size: int,
        microbatch_size: int,
        seed: int = 0,
        keep: int = -1,
        determinism: str = "portable",
    ) -> None:
        if not 1 <= microbatch_size <= batch_size <= instances or seed < 0:
            raise UserError(
                "ExactRun needs 1 <= microbatch_size <= batch_size <= instances and a seed of 0 "
                f"or more, and got {microbatch_size}, {batch_size}, {instances} and {seed}."
            )
        if determinism not in ("portable", "off"):
            raise UserError(f"ExactRun's determinism is 'portable' or 'off', not {determinism!r}.")
        self._determinism = determinism
        self._folder = Path(save_folder).expanduser()
        self._config = TrainConfig(save_folder=str(self._folder), save_num_checkpoints_to_keep=keep)
        self._data = {"instances": instances, "seed": seed}
        self._batch_size, self._microbatch_size = batch_size, microbatch_size
        self._progress = Progress()
        self._sharded: Engine[UserOptimizers] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(borrowed_process(local_device()))
            self._watcher = StopWatcher()
            choose_kernels(deterministic=self._determinism != "off")
            torch.set_num_threads(1)  # torchrun's own choice depends on the number of ranks.
            world = self._world = stack.enter_context(join_world())
            self._promise = Promise(self._determinism, world.rank, _HOW_TO_WAIVE)
            self._environment = describe_environment(world.device) | {"ranks": world.size}
            self._environment |= describe_devices(
                world, self._environment, self._determinism, _HOW_TO_WAIVE
            )
            selection.use(check_fused(world))  # Those that it calls all equal their twins.
            self._store = CheckpointStore(self._config, world)
            with world.raise_on_all_ranks():
                if world.rank == 0:
                    self._store.check_folder = stack.enter_context(locked(self._folder))
            self._watcher.configure(self._config, self._folder, rank=1)  # Signals, and no files.
            order = EpochOrder(self._folder / "train_data", **self._data, spare=None)
            self._order = stack.enter_context(closing(order))
            randomness.seed_rank(world.device, self._data["seed"])  # All ranks build one model.
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        try:
            if error[0] is None:
                self._store.close()
            else:  # The other ranks may not be leaving, so nothing here may wait for them for long.
                if failure := self._store.linger(_SECONDS_FOR_A_LAST_SAVE):
                    if isinstance(error[1], SystemExit) and not error[1].code:
                        raise failure from None
                    log.error("%s", failure)
        finally:
            self._cleanup.__exit__(*error)

    @property
    def step(self) -> int:
        """The number of steps taken so far, over all jobs."""
        return self._progress.step

    @property
    def rank(self) -> int:
        return self._world.rank

    @property
    def device(self) -> torch.device:
        return self._world.device

    def shard(self, model: nn.Module, units: Sequence[nn.Module] = ()) -> None:
        """Shard an fp32 model in place. Each of `units`, such as a block, is gathered by itself."""
        if any(p.is_meta or p.dtype != torch.float32 or not p.ndim for p in model.parameters()):
            raise UserError(
                "ExactRun.shard needs initialized fp32 parameters of one dimension or more. "
                "For lower precision, use torch.autocast in the loss function."
            )
        self._experts = ExpertBlocks(model)
        sharded = ShardedModel(model, units, self._world, Layout())
        self._sharded = Engine(sharded, self._data["seed"], self._promise)
        self._sharded.seed_generators(0)
        self._caches = CacheWatch(sharded, self._promise)

    def restore(
        self, optimizer: Optimizer | Sequence[Optimizer], *more: Optimizer, **parts: Any
    ) -> bool:
        """Name what is saved, and load the newest good checkpoint. False if there is none yet.

        Each part, such as a scheduler, has `state_dict` and `load_state_dict`.
        """
        given = [*optimizer] if isinstance(optimizer, Sequence) else [optimizer]
        given += [*more, *(part for part in parts.values() if isinstance(part, Optimizer))]
        self._optimizers = given
        self._parts = _Parts({k: v for k, v in parts.items() if not isinstance(v, Optimizer)})
        self._check_arguments()
        engine = self._engine
        self._user = UserPart(self._parts, "user", "What was passed to ExactRun.restore")
        self._user.attach(self._world, engine.mesh, self._promise)
        self._run_id = self._store.run_id() or self._world.broadcast(uuid.uuid4().hex)
        engine.optimizer = UserOptimizers(
            self._optimizers, engine.model, owners=Owners.of(engine.mesh), seed=engine.seed
        )
        with self._world.raise_on_all_ranks():
            self._try_optimizers()
        restored = bool(self._store.restore_newest(self._load))
        engine.optimizer.replace_steps(lambda: self.step)
        self._user.state_dict()  # A part that cannot be saved is found now.
        return restored

    def _try_optimizers(self) -> None:
        for each in self._engine.optimizer.each:
            label = type(each.optimizer).__name__
            found = try_user_optimizer(each)
            if found.inexact:
                self._promise.report(*found.inexact)
            for key in found.unread if self.rank == 0 else ():
                log.warning("%s does not read group[%r], so no scheduler can set it.", label, key)

    def _check_arguments(self) -> None:
        for each in self._optimizers:
            if not isinstance(each, Optimizer):
                raise UserError(
                    f"ExactRun.restore got a {type(each).__name__} as an optimizer. Pass all else "
                    "by name, as in restore(optimizer, scheduler=scheduler)."
                )
            if any(group.get("fused") for group in each.param_groups):
                raise UserError(
                    "A fused optimizer rounds by position in a shard. Pass foreach=True."
                )
        for name, part in self._parts.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise UserError(
                    f"ExactRun.restore got a {type(part).__name__} as {name}. Wrap it in a class "
                    "that has state_dict and load_state_dict."
                )

    def backward(
        self, loss_of: Callable[[Tensor], Tensor], *, max_grad_norm: float | None = None
    ) -> StepResult:
        """Set `.grad` for the next global batch, and count the step.

        `loss_of` takes a microbatch's instance numbers, and returns the sum of their losses.
        The built-in model's routers add their own, and their biases move here.
        """
        engine, size = self._engine, self._batch_size
        start = self._progress.aligned(size, self._data["instances"])
        indices = self._order.batch(start.epoch, start.position, size).tolist()
        microbatches = torch.tensor(indices).split(self._microbatch_size)

        def loss(index: int | None) -> tuple[Tensor, Tensor]:
            key = "loss", self._data["seed"], start.epoch, start.position, index or 0
            instances = microbatches[index or 0]
            with (
                randomness.python_and_numpy_keyed(*key),
                collecting(engine.model.gather_for, only=(BALANCE_LOSS, Z_LOSS)) as routers,
            ):
                total = loss_of(instances)
            objective = total + len(instances) * routers.weighted
            return objective * (0.0 if index is None else 1 / size), total.detach()

        def vote() -> list[int]:
            self._watcher.note_step()
            return [self._watcher.request() is not None]

        if hasattr(engine, "optimizer"):
            self._user.check_early()
        engine.model.reshard()  # In case the caller has evaluated since.
        with self._caches.watching():
            sums = engine.backward(start, loss, (1, len(microbatches)), 1, vote)
        mean, norm = sum(sums.losses[0].tolist()) / size, sums.total_norm
        if not math.isfinite(mean + norm):
            raise TrainingError(f"Step {self.step + 1} has loss {mean} and gradient norm {norm}.")
        if max_grad_norm is not None:
            engine.scale_gradients(clip_factor(norm, max_grad_norm))
        self._experts.move_biases(sums.named_counts)
        self._progress = start.after_step(size, 0)
        return StepResult(mean, norm, indices, any(sums.counts), sums.named_counts)

    def save(self) -> None:
        """Copy the state, and write it in the background. Call it after the optimizer's step."""
        engine = self._restored_engine
        saved = save_parts({"user": self._user, "trainable": engine.trainable})
        saved["schedulers"] = engine.optimizer.schedulers(self._parts)
        description = Description(
            progress=self._progress,
            run_id=self._run_id,
            config={},
            data=self._data,
            environment=self._environment,
            parts=saved,
        )
        engine.save(self._store, description, ephemeral=False)

    def digest(self) -> str:
        """16 hex digits that stand for the weights and the optimizers' state."""
        return self._restored_engine.digest()

    @property
    def _engine(self) -> Engine[UserOptimizers]:
        if self._sharded is None:
            raise UserError("Call ExactRun.shard before restore, backward and save.")
        return self._sharded

    @property
    def _restored_engine(self) -> Engine[UserOptimizers]:
        if not hasattr(self._sharded, "optimizer"):
            raise UserError("Call ExactRun.restore before save, so that it knows the optimizer.")
        return self._engine

    def _difference(self, source: Source) -> str | None:
        """In words, the first thing that is not as it was when that checkpoint was saved."""
        saved, engine = source.description, self._engine
        if saved.data != self._data:
            return "seed or number of instances"
        ours = {name: shard.shape for name, shard in engine.weights.items()}
        if ours != {n: spec.shape for n, spec in source.specs.items() if n.startswith("model/")}:
            return "model"
        if difference := engine.optimizer.difference(saved.parts):
            return difference
        if saved.parts.get("user", {}).keys() - {SPECS} != self._parts.keys():
            return "set of parts"
        now = engine.optimizer.schedulers(self._parts)
        then = saved.parts.get("schedulers", {})
        if any(now.get(name, optimizer) != optimizer for name, optimizer in then.items()):
            return "optimizer for a scheduler"
        return None

    def _load(self, source: Source) -> bool:
        engine = self._engine
        upgrade.group_members(source, list(engine.optimizer.settings().values()))
        engine.optimizer = engine.optimizer.in_saved_order(source.description.parts)
        upgrade.exact_run(
            source,
            by_owners=engine.optimizer.whole_tensor_parts,
            unsaved=engine.model.unsaved_buffers,
            trainable=engine.trainable.state_dict(),
        )
        saved = source.description
        if difference := self._difference(source):
            raise CheckpointError(
                f"{source.location} was saved with another {difference}. "
                "Put that back, or choose another save_folder."
            )
        self._progress, fresh = saved.progress or Progress(), self._user.outline()
        regrouped = {
            name: engine.optimizer.regrouped(saved.parts, name=name, part=part, fresh=fresh[name])
            for name, part in self._parts.items()
        }
        parts = saved.parts | {"user": saved.parts["user"] | regrouped}
        source.description = replace(saved, parts=parts)
        generators = engine.load(source, {"trainable": engine.trainable, "user": self._user})
        self._user.check_loaded()
        engine.seed_generators(self.step, generators)
        if source.drift and self.rank == 0:
            log.warning(
                "%s is loaded whole, but later bits differ from those of the code that saved "
                "it: %s.",
                source.location,
                "; ".join(source.drift),
            )
        return True
