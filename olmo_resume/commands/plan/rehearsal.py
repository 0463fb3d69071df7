"""One rank's step at full size, on fake tensors and a fake process group.

The trainer's own sharding, ordered sums, norms, update and digests run, with no values and no
memory behind them. What they would allocate and send is counted.
"""

import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from olmo_resume.config import TrainConfig
from olmo_resume.data.batch import Batch
from olmo_resume.distributed import experts
from olmo_resume.distributed.norms import square_sums
from olmo_resume.distributed.sums.rounds import Assignment, Round
from olmo_resume.distributed.torch_versions import allow_fake_collectives, forget_meshes
from olmo_resume.distributed.world import World
from olmo_resume.engine.parallel import notes_on_rounds
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import UserError
from olmo_resume.kernels import selection
from olmo_resume.model.attention.varlen import backward_workspace_bytes
from olmo_resume.model.build import build_spec

MOST_RANKS = 65_536
_PROCESSORS = 132  # An H100's. Attention's backward pass needs more memory on more of them.
_KINDS = ("weights", "sums", "heads", "tokens")
_NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


def rehearse(
    config: TrainConfig, ranks: int, ranks_per_node: int = 8, notes: list[str] | None = None
) -> dict[str, Any]:
    """Rank 0's memory, and the bytes that a rank sends in one step, on average over the ranks.

    Memory is that of tensors, without the compiler: a device's allocator and libraries add theirs.
    The built-in routers are taken to spread the tokens evenly. Another model whose passes depend on
    values gets only the sizes of its state.
    `notes` gains what the trainer would say of idle ranks and of its groups.
    """
    if not 1 <= ranks <= MOST_RANKS or ranks_per_node < 1:
        raise UserError(f"Cannot rehearse {ranks:,} ranks. Give from 1 to {MOST_RANKS:,}.")
    # As on a GPU, attention is to keep no scores for its dropout, and no mask for documents.
    model = replace(config.model, attention_dropout=0.0, flash_attention=not config.model.alibi)
    # fp8 keeps and sends what bf16 does. The wider copies in which a CPU emulates it would mislead.
    config = replace(config, compile=None, float8=None, model=model)
    size, batch_size = config.device_train_microbatch_size, config.global_train_batch_size
    size = min(size, batch_size) if isinstance(size, int) else 1
    terms = -(-batch_size // size) * config.context_parallel
    nodes = tuple(rank // ranks_per_node for rank in range(ranks))
    spec, stepped = build_spec(config), True
    with fake_rank(nodes, torch.device("cpu")) as world:
        with _Ledger(nodes) as ledger:
            engine = TransformerEngine(config, world, spec)
            if engine.plan.autocast == torch.bfloat16:  # As on a GPU, where the widths suit.
                spec.use_kernels(spec.kernel_checks(torch.device("cuda"), torch.bfloat16))
            rounds = sum(1 for _ in engine.model.assignment.rounds(terms, 0))
            try:
                _step(engine, size, terms, ledger)
            except _NEEDS_VALUES:
                stepped = False
        owned = {k: v for part in engine.optimizer.parts.values() for k, v in part.tensors.items()}
        weights, moments = (
            sum(shard.local.nbytes for shard in shards.values())
            for shards in (engine.weights, engine.optimizer.moments | owned)
        )
    if notes is not None:
        notes += notes_on_rounds(config, engine.plan.layout.assignment(ranks))
    state = {"microbatch_size": size, "rounds": rounds, "weight_bytes": weights}
    if not stepped:  # An optimizer that makes its state at its first step has none yet.
        return state if engine.optimizer.parts else state | {"optimizer_bytes": moments}
    sharded, sent = engine.model, ledger.sent
    trained = sum(sharded.parameters[name].numel for name, yes in sharded.trainable.items() if yes)
    gradient_bytes = trained * engine.plan.layout.reduce_dtype.itemsize
    of_experts = {
        "token_bytes_sent": round(sent["tokens"]),
        "token_bytes_between_nodes": round(sent["tokens between"]),
        "weight_bytes_between_nodes": round(sent["weights between"]),
    }
    figures = {
        "optimizer_bytes": moments,
        "activation_bytes": ledger.saved_bytes,
        "peak_bytes": ledger.peak_bytes,
        "largest_allocation_bytes": ledger.largest_bytes,
        "bytes_sent": round(sum(sent[kind] for kind in _KINDS)),
        "bytes_sent_between_nodes": round(sum(sent[f"{kind} between"] for kind in _KINDS)),
        "gradient_bytes_between_nodes": round(sent["sums between"]),
        "the_same_bytes_by_a_ring": round(rounds * gradient_bytes * _ring_shares(nodes)[1]),
    }
    return state | figures | (of_experts if spec.expert_layers else {})


class _FakeWorld(World):
    def mesh(self, replicas: int = 1, *, own_replica: bool = False) -> DeviceMesh:
        with unset_fake_temporarily():  # A mesh is a tensor of ranks, whose values are needed.
            return super().mesh(replicas, own_replica=own_replica)


@contextmanager
def fake_rank(nodes: tuple[int, ...], device: torch.device, rank: int = 0) -> Iterator[World]:
    """Inside, this process is one rank of a job, with fused kernels and tensors of no values."""
    store = FakeStore()
    allow_fake_collectives()
    dist.init_process_group("fake", store=store, rank=rank, world_size=len(nodes))
    selection.use(selection.NAMES)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # With more, a CPU runs each expert's activation by itself.
    try:
        group: Any = dist.group.WORLD
        with FakeTensorMode(allow_non_fake_inputs=True):
            yield _FakeWorld(rank, len(nodes), device, nodes, tuple(map(str, nodes)), group, store)
    finally:
        torch.set_num_threads(threads)
        selection.use(())
        dist.destroy_process_group()
        forget_meshes()


class _OneOfEachKind(Assignment):
    """Rounds of a kind hold and send the same, so one is run and counted for all."""

    def counted(self, terms: int) -> dict[Round, int]:
        kinds: dict[object, list[Round]] = defaultdict(list)
        for number, now in enumerate(super().rounds(terms, 0)):
            kinds[number == 0, now.ends_wave, now.ends_step].append(now)
        return {alike[0]: len(alike) for alike in kinds.values()}

    def rounds(self, terms: int, rank: int) -> Iterator[Round]:
        return iter(self.counted(terms))


def _step(engine: TransformerEngine, size: int, terms: int, ledger: "_Ledger") -> None:
    config, model = engine.config, engine.model
    with unset_fake_temporarily():  # The documents' lengths are read on the host.
        batch = Batch.blank(
            size,
            config.model.max_sequence_length,
            attention_mask=config.data.generate_attention_mask,
            doc_lens=config.data.generate_doc_lengths,
            packed=bool(config.data.packing),
        )
    if engine.model.passes:
        engine.model.passes.calls.ranks = 1  # No other rank will say which units it calls.
    model.assignment = sampled = _OneOfEachKind(**vars(model.assignment))
    repeats, ledger.replicas = list(sampled.counted(terms).values()), model.layout.replicas
    for number, _ in enumerate(model.rounds(terms)):
        ledger.repeats = repeats[number]
        with ledger.forward_pass():
            objective = engine.forward(batch, engine.loss_settings(1.0), engine.piece).objective
        objective.backward()
        if model.exchange:
            model.exchange.finish()  # So that what is in flight counts for this round.
    gradients = engine.model.gradients()
    square_sums(list(gradients.values()))
    engine.update(gradients, dict.fromkeys(gradients, 0.5), 1.0)


def _ring_shares(nodes: Sequence[int]) -> tuple[float, float]:
    """The share of a whole tensor that the average member of a ring sends: in all, and off node."""
    sent = 1 - 1 / len(nodes)
    places = len(set(nodes))
    return sent, sent * places / len(nodes) if places > 1 else 0.0


class _Ledger(TorchDispatchMode):
    """Counts the storage that operators return, for as long as it lives, and the collectives."""

    def __init__(self, nodes: Sequence[int]) -> None:
        super().__init__()
        self.peak_bytes = self.largest_bytes = self._live_bytes = 0
        self.sent: Any = Counter()
        self.repeats = self.replicas = 1
        self.saved_bytes = 0  # What a forward pass keeps for the backward pass, but for weights.
        self._nodes = nodes
        self._sizes: dict[int, int] = {}
        self._resized: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        saved: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                saved.add(tensor.untyped_storage())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield
        self.saved_bytes = sum(storage.nbytes() for storage in saved)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operators on this rank's shard.
        if operator is torch.ops.aten._local_scalar_dense.default:
            return 1  # Adam reads its step count.
        if operator.namespace == "c10d":
            self._send(operator.__name__, args)
        elif operator.name() == "olmo_resume::trade":
            size, nodes = self.repeats * args[0].nbytes, self._nodes[: len(args[0])]
            self.sent["heads"] += size * (1 - 1 / len(nodes))
            self.sent["heads between"] += size * (1 - nodes.count(0) / len(nodes))
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._hold(tensor.untyped_storage())
        if operator.name() == "olmo_resume::attention_backward":
            inside = backward_workspace_bytes(args[0], _PROCESSORS)
            self.peak_bytes = max(self.peak_bytes, self._live_bytes + inside)
        # FSDP frees and regathers weights by resizing their storage, which no operator sees.
        if "split_with_sizes_copy" in operator.__name__:
            self._resized.update(tensor.untyped_storage() for tensor in kwargs["out"])
        if self._live_bytes > self.peak_bytes or operator.namespace == "fsdp":
            for storage in self._resized:
                self._hold(storage)
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        size = storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self._live_bytes += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.largest_bytes = max(self.largest_bytes, size)

    def _release(self, key: int) -> None:
        self._live_bytes -= self._sizes.pop(key)

    def _send(self, name: str, args: Sequence[Any]) -> None:
        group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
        ranks = dist.get_process_group_ranks(group)
        nodes = [self._nodes[rank] for rank in ranks]
        size = self.repeats * max(t.nbytes for t in tree_leaves(args) if torch.is_tensor(t))
        sent, between = _ring_shares(nodes)
        if "alltoall" in name:
            between = 1 - nodes.count(0) / len(nodes)
        elif name.startswith("send"):
            return  # Every rank receives about alike, but not every one sends so.
        elif name.startswith("recv"):
            sent, between = 1.0, float(nodes[args[2]] != 0)
        elif "allreduce" in name:
            size *= 2  # A reduce-scatter, and then an all-gather.
        in_one_replica = ranks[-1] < len(self._nodes) // self.replicas
        kind = "weights" if "allgather" in name and in_one_replica else "sums"
        if _is_within(experts):
            kind = "tokens" if "alltoall" in name else "weights"
        self.sent.update({kind: size * sent, f"{kind} between": size * between})


def _is_within(module: ModuleType) -> bool:
    """Whether its code made this call. Tokens and weights may share a communicator with sums."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is not vars(module):
        frame = frame.f_back
    return frame is not None
