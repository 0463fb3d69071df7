"""Chooses the layout, microbatch size and recomputation that fit and move the fewest bytes.

Formulas put the candidates in order, and a rehearsal on fake tensors decides whether one fits.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import FSDPConfig, TrainConfig
from olmo_resume.config.changes import LAYOUT
from olmo_resume.distributed.sums.ordered import nodes_hold_whole_groups
from olmo_resume.distributed.sums.rounds import Assignment
from olmo_resume.errors import UserError
from olmo_resume.model.sizes import expert_parameter_count

GIGABYTES = {"a100-40gb": 40, "a100": 80, "h100": 80, "h200": 141, "mi300x": 192}
_SHARE_OF_MEMORY = 0.85  # The rest is for the allocator and the libraries.
_RECOMPUTED = {None: 0, "one_in_four": 1 / 4, "one_in_two": 1 / 2, "three_in_four": 3 / 4}
_RECOMPUTED["whole_layer"] = 1
# By whether there are several replicas, and whether weights stay gathered for the backward pass.
_STRATEGIES = {
    (False, False): "FULL_SHARD",
    (False, True): "SHARD_GRAD_OP",
    (True, False): "HYBRID_SHARD",
    (True, True): "_HYBRID_SHARD_ZERO2",
}
_REPLICAS = "fsdp.hybrid_sharding_num_model_replicas"


def device_bytes(name: str) -> float:
    if match := re.fullmatch(r"(\d+\.?\d*) ?(gb|gib)", name.lower()):
        return float(match[1]) * (1e9 if match[2] == "gb" else 1 << 30)
    if name.lower().removesuffix("-80gb") in GIGABYTES:
        return GIGABYTES[name.lower().removesuffix("-80gb")] * 1e9
    raise UserError(
        f"--device {name!r} is unknown. Name one of {', '.join(GIGABYTES)}, or its memory, as 80GB."
    )


class Candidate(NamedTuple):
    replicas: int
    stays_gathered: bool
    group_size: int
    pieces: int
    microbatch_size: int
    recomputation: str | None
    expert_ranks: int = 1

    def applied_to(self, config: TrainConfig) -> TrainConfig:
        fsdp = replace(
            config.fsdp or FSDPConfig(precision=None),
            sharding_strategy=_STRATEGIES[self.replicas > 1, self.stays_gathered],
            hybrid_sharding_num_model_replicas=self.replicas if self.replicas > 1 else None,
        )
        return replace(
            config,
            fsdp=fsdp,
            reduce_group_size=self.group_size,
            context_parallel=self.pieces,
            expert_parallel=self.expert_ranks,
            device_train_microbatch_size=self.microbatch_size,
            activation_checkpointing=self.recomputation,
        )


def _settings(config: TrainConfig) -> dict[str, Any]:
    fsdp = config.fsdp or FSDPConfig()
    keys = "reduce_group_size", "context_parallel", "device_train_microbatch_size"
    return {
        "fsdp.sharding_strategy": fsdp.sharding_strategy,
        _REPLICAS: fsdp.hybrid_sharding_num_model_replicas,
        **{key: getattr(config, key) for key in (*keys, "activation_checkpointing")},
        "expert_parallel": config.expert_parallel,
    }


def _changes_bits(key: str, config: TrainConfig) -> bool:
    if key == "activation_checkpointing":
        return config.compile is not None
    keeps_bits = (*LAYOUT, "fsdp.precision")  # That is only ever set to keep the present one.
    return config.determinism != "portable" or key not in keeps_bits


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


@dataclass
class Chooser:
    """`state_bytes` is that of the whole model's weights, gradients and optimizer."""

    config: TrainConfig
    nodes: int
    ranks_per_node: int
    parameters: int
    state_bytes: int

    def __post_init__(self) -> None:
        if self.config.distributed_strategy not in ("fsdp", None):
            raise UserError("plan chooses among FSDP's layouts. Pass --distributed_strategy=fsdp.")
        self.ranks = self.nodes * self.ranks_per_node
        self._rehearsed: dict[Candidate, dict[str, Any]] = {}
        narrow = self.config.precision != "fp32" and self.config.fsdp and self.config.fsdp.precision
        self._itemsize = 2 if narrow else 4  # Of a gathered weight.
        self._in_experts = min(expert_parameter_count(self.config.model), self.parameters)
        # What one instance keeps, with all and with none of its blocks recomputed.
        self._least, self._most = (
            self._rehearse_one_round(Candidate(1, False, 1, 1, 1, kind))["activation_bytes"]
            for kind in ("whole_layer", None)
        )

    def choose(self, capacity_bytes: float) -> dict[str, Any]:
        """The fewest bytes of all; of those that recompute least; of those that keep the bits."""
        budget = capacity_bytes * _SHARE_OF_MEMORY
        costs = {each: self._cost(each) for each in self._candidates()}
        ordered = sorted(costs, key=costs.__getitem__)
        orders = {
            "fewest_bytes": ordered,
            "least_recomputation": sorted(ordered, key=lambda c: (costs[c][0], costs[c][2])),
            "same_bits": [
                c for c in ordered if not any(o["changes_bits"] for o in self._overrides(c))
            ],
        }
        found = {name: self._first_to_fit(order, budget) for name, order in orders.items()}
        return {"budget_bytes": round(budget)} | {
            name: each and {"overrides": self._overrides(each), "per_rank": self._rehearse(each)}
            for name, each in found.items()
        }

    def _candidates(self) -> Iterator[Candidate]:
        config = self.config
        model = self.config.model
        batch_size = self.config.global_train_batch_size
        own_size, cuts = config.device_train_microbatch_size, {config.context_parallel}
        if model.custom is None:
            cuts |= {
                *_divisors(math.gcd(model.n_heads, model.max_sequence_length, self.ranks_per_node))
            }
        sizes = {*_divisors(batch_size), *([own_size] if isinstance(own_size, int) else [])}
        for replicas, pieces, size in itertools.product(
            _divisors(self.nodes), sorted(cuts), sorted(sizes)
        ):
            of_stages = config.later_pieces if replicas > 1 else 1  # The replicas stay as chosen.
            if self.ranks % (replicas * math.lcm(pieces, of_stages)):
                continue
            groups = [config.reduce_group_size]  # First, so that it wins a tie.
            if config.determinism == "portable":
                groups += [self.ranks_per_node, -(-batch_size // (size * replicas)) * pieces]
            kinds = dict.fromkeys([*_RECOMPUTED, config.activation_checkpointing])
            degrees = _divisors(math.gcd(self._experts, self.ranks // replicas))
            for stays, group, kind, degree in itertools.product(
                (False, True), dict.fromkeys(groups), kinds, degrees
            ):
                yield Candidate(replicas, stays, group, pieces, size, kind, degree)

    @property
    def _experts(self) -> int:
        """Those of a layer that can be spread. A user's model may have left them out."""
        model = self.config.model
        spreads = model.custom is None or self.config.expert_parallel > 1
        return model.moe.experts if model.moe and spreads else 1

    def _gathered_bytes(self, each: Candidate) -> int:
        """Of the weights that FSDP gathers."""
        return self._itemsize * (self.parameters - self._in_experts * (each.expert_ranks > 1))

    def _cost(self, each: Candidate) -> tuple[float, ...]:
        """Idle ranks, bytes between nodes, recomputation and all bytes, in that order of weight."""
        config, width = self.config, self.ranks // each.replicas
        ordered, nodes = config.determinism == "portable", self.nodes // each.replicas
        plan = Assignment(self.ranks, each.replicas if ordered else 1, each.group_size, each.pieces)
        count = -(-config.global_train_batch_size // each.microbatch_size)
        terms = count * each.pieces
        waves = -(-terms // (plan.replicas * plan.span))
        last_share = len(plan.share(terms, waves - 1, 0))
        rounds = (waves - 1) * -(-plan.span // plan.width) + -(-last_share // plan.width)
        busy = (
            config.global_train_batch_size
            * each.pieces
            / (rounds * self.ranks * each.microbatch_size)
        )

        gathered = self._gathered_bytes(each)
        gathers = gathered * (1 if each.stays_gathered else 2)
        places = [
            rank // self.ranks_per_node for rank in range(min(width, 2 * self.ranks_per_node))
        ]
        staged = not ordered or nodes_hold_whole_groups(places, each.group_size)
        sums = 4 / self._itemsize * gathered / self.ranks_per_node if staged else gathered
        within = rounds * (gathers / self.ranks_per_node + sums) * (1 - 1 / nodes)
        of_experts, of_experts_between = self._sent_for_experts(each)
        within += rounds * of_experts_between
        across = (
            (waves + 1 if ordered else 2) * 4 * self.parameters / width * (1 - 1 / each.replicas)
        )
        total = rounds * ((gathers + gathered) * (1 - 1 / width) + of_experts) + across
        return -round(busy, 1), round(within + across), _share_recomputed(each), total, each.pieces

    def _sent_for_experts(self, each: Candidate) -> tuple[float, float]:
        """A rank's bytes in one round under `expert_parallel`: in all, and between nodes."""
        config = self.config
        model = self.config.model
        degree = each.expert_ranks
        if degree == 1:
            return 0, 0
        trips = len(model.expert_layers) * (4 + 2 * _share_recomputed(each))
        tokens = trips * self._bytes_of_rows(each, model.d_model)
        width, served = self.ranks // each.replicas, self._in_experts / degree
        weights = served * self._itemsize * (1 if each.stays_gathered else 2)
        group = each.group_size if config.determinism == "portable" else degree
        as_sums = group > 1 and degree % group == 0
        gradients = self._in_experts * (4 / group if as_sums else self._itemsize)
        shards = 0 if degree == width else weights + gradients
        on_its_node = math.gcd(degree, self.ranks_per_node) / degree
        between = tokens * (1 - on_its_node) + shards * (1 - self.ranks_per_node / width)
        return tokens * (1 - 1 / degree) + shards * (1 - 1 / width), between

    def _least_memory(self, each: Candidate) -> float:
        """Memory that it needs for certain."""
        saved = self._most + (self._least - self._most) * _share_recomputed(each)
        state = self.state_bytes * each.replicas / self.ranks
        gathered = self._gathered_bytes(each) if each.stays_gathered else 0
        return state + gathered + saved * _instances(each)

    def _for_an_uneven_load(self, each: Candidate) -> float:
        """What a rank keeps beyond a rehearsal's count, if its experts get twice their share."""
        model = self.config.model
        if each.expert_ranks == 1:
            return 0
        layers = max(len(model.expert_layers) * (1 - _share_recomputed(each)), 1)
        return layers * self._bytes_of_rows(each, model.d_model + model.mlp_width)

    def _bytes_of_rows(self, each: Candidate, width: int) -> float:
        """Of a row so wide for each token of a rank's pass, and each expert that it chooses."""
        model, itemsize = self.config.model, 4 if self.config.precision == "fp32" else 2
        assert model.moe is not None
        return _instances(each) * model.max_sequence_length * model.moe.top_k * width * itemsize

    def _first_to_fit(self, ordered: list[Candidate], budget: float) -> Candidate | None:
        for each in ordered:
            # What a smaller pass needed beyond its floor, this one needs too.
            beyond = [
                figures["peak_bytes"] - self._least_memory(tried)
                for tried, figures in self._rehearsed.items()
                if _instances(tried) <= _instances(each)
                and tried.expert_ranks == each.expert_ranks
                and (each.expert_ranks == 1 or tried.stays_gathered <= each.stays_gathered)
                and _share_recomputed(tried) <= _share_recomputed(each)
            ]
            room = budget - self._for_an_uneven_load(each)
            hopeful = self._least_memory(each) + max(beyond, default=0) <= room
            if hopeful and self._rehearse(each)["peak_bytes"] <= room:
                return each
        return None

    def _rehearse(self, each: Candidate) -> dict[str, Any]:
        if each not in self._rehearsed:
            config = each.applied_to(self.config)
            self._rehearsed[each] = rehearse(config, self.ranks, self.ranks_per_node)
        return self._rehearsed[each]

    def _rehearse_one_round(self, each: Candidate) -> dict[str, Any]:
        config = replace(each.applied_to(self.config), global_train_batch_size=1)
        if "peak_bytes" not in (figures := rehearse(config, self.ranks, self.ranks_per_node)):
            raise UserError(
                "The model's passes depend on values, so plan cannot count its memory. "
                "Leave out --device, and let device_train_microbatch_size: auto measure it."
            )
        return figures

    def _overrides(self, each: Candidate) -> list[dict[str, Any]]:
        own = _settings(self.config)
        chosen = _settings(each.applied_to(self.config))
        if own[_REPLICAS] is None and each.replicas == self.nodes:
            chosen[_REPLICAS] = None  # One for each node, however many a later job has.
        changed = {key: value for key, value in chosen.items() if value != own[key]}
        if self.config.fsdp is None and any(key.startswith("fsdp.") for key in changed):
            changed["fsdp.precision"] = None  # Or the new section would bring its default.
        return [
            {"flag": f"--{key}={'null' if value is None else value}"}
            | {"changes_bits": _changes_bits(key, self.config)}
            for key, value in changed.items()
        ]


def _instances(each: Candidate) -> float:
    return each.microbatch_size / each.pieces


def _share_recomputed(each: Candidate) -> float:
    return _RECOMPUTED.get(each.recomputation, 2 / 3)
