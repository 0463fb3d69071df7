"""Turns a config's strategy, precision and kernel settings into a sharded model."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from olmo_resume.config import FSDPConfig, TrainConfig
from olmo_resume.config.experts import nearest_divisors
from olmo_resume.distributed.sharding import Layout, ShardedModel
from olmo_resume.distributed.sums.ordered import nodes_hold_whole_groups
from olmo_resume.distributed.sums.rounds import Assignment
from olmo_resume.distributed.world import World
from olmo_resume.engine.compilation import compile_layers
from olmo_resume.engine.float8 import compiler_options, use_float8
from olmo_resume.errors import ConfigError
from olmo_resume.model.attention.choice import candidates
from olmo_resume.model.ends import gather_for_forward_only, plain_ends
from olmo_resume.model.spec import ModelSpec

_DTYPES = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


@dataclass(frozen=True)
class Plan:
    """What the settings come to on these ranks."""

    determinism: str  # The promise that can be kept, which may be less than the one asked for.
    layout: Layout
    autocast: torch.dtype | None
    attention: tuple[str, ...]  # The kernels that would do, the cheapest first.
    notes: tuple[str, ...]


def make_plan(config: TrainConfig, world: World) -> Plan:
    fsdp, notes = config.fsdp or FSDPConfig(precision=None), []
    uses_fsdp = config.distributed_strategy in ("fsdp", None)
    strategy = fsdp.sharding_strategy if uses_fsdp else "NO_SHARD"
    determinism = config.determinism
    replicas = _count_replicas(config, fsdp, strategy, world)
    if strategy == "NO_SHARD" and replicas < world.size:
        notes.append(
            "Every rank holds the whole model through a step. To keep the portable promise, "
            "gradients and optimizer state are still sharded, and are added after each microbatch."
        )
    _check_pieces(config.context_parallel, world.size, replicas if "HYBRID" in strategy else 1)
    _check_expert_ranks(config, world.size, replicas)

    autocast, ordered = _DTYPES.get(config.precision or "fp32"), determinism == "portable"
    compute_dtype = autocast if uses_fsdp and fsdp.precision is not None else None
    reduce_dtype = torch.float32
    if compute_dtype is not None and fsdp.precision == "pure":
        if ordered:
            notes.append("fsdp.precision is pure, but ordered sums add gradients in fp32.")
        else:
            reduce_dtype = compute_dtype
    if ordered and replicas == 1 and 1 < len(set(world.nodes)) < world.size:
        notes += _note_on_traffic(config, world)
    if ordered and 1 < config.expert_parallel < world.size // replicas:
        notes += _note_on_experts(config, world)

    attention, line = candidates(
        config.model,
        world.device,
        autocast or torch.float32,
        deterministic=config.determinism != "off",
        documents=config.data.masks_documents,
        compiler_recomputes=bool(config.compile and config.activation_checkpointing),
    )
    if line:
        notes.append(f"{line} Using {attention[0]}.")
    layout = Layout(
        reduce_group_size=config.reduce_group_size if ordered else None,
        replicas=replicas,
        pieces=config.context_parallel,
        expert_ranks=config.expert_parallel,
        compute_dtype=compute_dtype,
        reduce_dtype=reduce_dtype,
        reshard_after_forward=strategy in ("FULL_SHARD", "HYBRID_SHARD"),
        reshard_between_rounds=strategy != "NO_SHARD" and world.size > 1,
        sync_replicas_each_round=bool(config.ddp and config.ddp.grad_sync_mode == "micro_batch"),
    )
    notes += notes_on_rounds(config, layout.assignment(world.size))
    return Plan(determinism, layout, autocast, tuple(attention), tuple(notes))


def _count_replicas(config: TrainConfig, fsdp: FSDPConfig, strategy: str, world: World) -> int:
    if config.distributed_strategy == "single" and world.size > 1:
        raise ConfigError(
            f"distributed_strategy is single, but {world.size} ranks were started. "
            "Start one, or pass --distributed_strategy=fsdp."
        )
    if "HYBRID" not in strategy:
        return world.size if strategy == "NO_SHARD" and config.determinism != "portable" else 1
    replicas = fsdp.hybrid_sharding_num_model_replicas or len(set(world.nodes))
    if world.size % replicas:
        raise ConfigError(
            f"Hybrid sharding cannot split {world.size} ranks into {replicas} equal replicas. "
            "Set fsdp.hybrid_sharding_num_model_replicas to a divisor of the rank count."
        )
    return replicas


def _check_pieces(pieces: int, ranks: int, replicas: int) -> None:
    if ranks % (step := pieces * replicas):
        near = " or ".join(str(n) for n in (ranks // step * step, -(-ranks // step) * step) if n)
        where = f" in each of {replicas} replicas" if replicas > 1 else ""
        or_else = "" if ranks % pieces else ", or pass --fsdp.sharding_strategy=FULL_SHARD"
        raise ConfigError(
            f"context_parallel: {pieces} needs a multiple of {pieces} ranks{where}, and this job "
            f"has {ranks}. Start it on {near} ranks{or_else}."
        )


def _check_expert_ranks(config: TrainConfig, ranks: int, replicas: int) -> None:
    degree = config.expert_parallel
    width = ranks // replicas
    moe = config.model.moe
    if moe is None or width % degree == 0:
        return
    fitting = " or ".join(map(str, nearest_divisors(math.gcd(moe.experts, width), degree)))
    if replicas > 1:
        where, or_else = f" in each of {replicas} replicas", "use fewer replicas"
        if width == 1:  # As under DDP, where no setting counts them.
            or_else = "shard the model, with fsdp and FULL_SHARD"
    else:
        step = math.lcm(degree, config.context_parallel)
        near = " or ".join(str(n) for n in (ranks // step * step, -(-ranks // step) * step) if n)
        where, or_else = "", f"start it on {near} ranks"
    free = ", which changes no bit" if config.determinism == "portable" else ""
    raise ConfigError(
        f"expert_parallel: {degree} needs a multiple of {degree} ranks{where}, and this job has "
        f"{ranks}. Pass --expert_parallel={fitting}{free}, or {or_else}."
    )


def _note_on_experts(config: TrainConfig, world: World) -> list[str]:
    degree, size = config.expert_parallel, config.reduce_group_size
    if len(set(world.nodes)) == 1 or degree % size == 0:
        return []
    return [
        f"expert_parallel ({degree}) is no multiple of reduce_group_size ({size}), so the experts' "
        "gradients travel once for each microbatch, not for each group. The bits are the same."
    ]


def notes_on_rounds(config: TrainConfig, assignment: Assignment) -> list[str]:
    if not isinstance(size := config.device_train_microbatch_size, int):
        return []
    count = -(-config.global_train_batch_size // size)
    replicas = assignment.replicas
    notes = []
    if (busy := assignment.busy(count)) < 1:
        groups = f", in groups of {assignment.group_size}," if replicas > 1 else ""
        notes.append(
            f"{count} microbatches{groups} do not divide among {assignment.ranks} ranks, so the "
            f"ranks are idle for {1 - busy:.0%} of each step."
        )
    best = -(-count // replicas) * assignment.pieces
    if (
        replicas > 1
        and best != assignment.group_size
        and (busy < 1 or best > assignment.group_size)
    ):
        notes.append(
            f"A run begun with --reduce_group_size={best} has one group for each of {replicas} "
            "replicas, which sends the least between them."
        )
    wider = [replace(assignment, replicas=n) for n in range(replicas, 0, -1)]
    busiest = max((x for x in wider if replicas % x.replicas == 0), key=lambda x: x.busy(count))
    if busiest.replicas != replicas:
        notes.append(
            f"--fsdp.hybrid_sharding_num_model_replicas={busiest.replicas} changes no bit and "
            f"keeps the ranks busy for {busiest.busy(count):.0%} of each step, but sends more."
        )
    return notes


def _note_on_traffic(config: TrainConfig, world: World) -> list[str]:
    per_node = world.nodes.count(0)
    if nodes_hold_whole_groups(world.nodes, config.reduce_group_size):
        return []
    return [
        f"Nodes of {per_node} ranks do not hold whole groups of {config.reduce_group_size}, so "
        "gradients cross the network once for each rank, not for each node. The bits are the "
        f"same; a run begun with --reduce_group_size={per_node} is faster on such nodes."
    ]


def shard_model(spec: ModelSpec, config: TrainConfig, world: World, plan: Plan) -> ShardedModel:
    """The model's shards, with no values in them yet. No rank ever holds the whole."""
    spec.use_attention(plan.attention[0])
    prepare_layers(config, world, plan, spec.module, spec.layers)
    units = spec.units()
    ends = plain_ends(spec.module, units)
    sharded = ShardedModel(
        spec.module,
        units,
        world,
        plan.layout,
        regular=spec.regular,
        expert_layers=spec.expert_layers,
    )
    gather_for_forward_only(ends)
    if spec.regular and plan.layout.expert_ranks > 1:
        # The host waits for the device in each layer, so it is not ahead to gather the next.
        layers: list[Any] = [layer for layer in spec.layers if layer in units]
        for layer, following in pairwise(layers):
            layer.set_modules_to_forward_prefetch([following])
    return sharded


def sharding_settings(config: TrainConfig) -> list[object]:
    """What `shard_model` reads of a config, besides what is in its plan and its spec."""
    return [config.float8, config.compile, config.fsdp]


def prepare_layers(
    config: TrainConfig, world: World, plan: Plan, model: nn.Module, layers: list[nn.Module]
) -> None:
    if config.float8 is not None:
        use_float8(config.float8, model, layers, world.device)
    if config.compile is not None:
        needed = compiler_options(config.float8, world.device)
        compile_layers(layers, config.compile, repeatable=plan.determinism != "off", needed=needed)
