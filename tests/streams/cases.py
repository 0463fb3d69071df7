"""The layouts whose streams are checked, and the faults that the checks must find."""

from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from olmo_resume.checkpoint.snapshot import Snapshot
from olmo_resume.distributed import collectives
from olmo_resume.distributed.owners import Owners
from olmo_resume.distributed.sums.replicas import ReplicatedSum
from olmo_resume.model import loss, transformer
from tests.streams.device import Stream

RANKS_PER_NODE, LENGTH = 4, 64
# Every rank count here divides these sizes: FSDP would pad a fake shard anew at its first pass.
SETTINGS = (
    "--model.n_layers=2",
    "--model.d_model=384",
    "--model.n_heads=6",
    "--model.mlp_hidden_size=768",
    "--model.embedding_size=100608",
    f"--model.max_sequence_length={LENGTH}",
    "--fsdp.sharding_strategy=FULL_SHARD",
    f"--reduce_group_size={RANKS_PER_NODE}",
)
HYBRID = "--fsdp.sharding_strategy=HYBRID_SHARD"
EXPERTS = "--model.moe={experts: 8, top_k: 2, shared_experts: 1}", "--expert_parallel=4"


class Layout(NamedTuple):
    ranks: int
    microbatches: int
    overrides: tuple[str, ...] = ()


# Each has two rounds. The last rank is idle in the second, and under hybrid sharding its replica.
LAYOUTS = {
    "one rank": Layout(1, 2),
    "uneven": Layout(6, 9),
    "two stages": Layout(8, 13),
    "hybrid": Layout(8, 11, (HYBRID,)),
    "context parallel": Layout(8, 7, ("--context_parallel=2",)),
    "muon": Layout(24, 25, ("--optimizer.name=muon",)),
    "stock hybrid": Layout(8, 13, (HYBRID, "--determinism=fixed")),
    "replicas of one rank": Layout(
        2, 3, (HYBRID, "--fsdp.hybrid_sharding_num_model_replicas=2", "--reduce_group_size=1")
    ),
    "replicas of two nodes": Layout(
        16, 21, (HYBRID, "--fsdp.hybrid_sharding_num_model_replicas=2")
    ),
    "experts": Layout(8, 13, EXPERTS),
    "hybrid experts": Layout(8, 11, (*EXPERTS, HYBRID, "--activation_checkpointing=one_in_two")),
    "all together": Layout(
        8, 7, (HYBRID, "--context_parallel=2", "--activation_checkpointing=whole_layer")
    ),
}


class Fault(NamedTuple):
    layout: str
    found_as: str
    planted: Callable


def _nothing(*_):
    pass


def _capture_on_a_stream_that_does_not_wait(self, *arguments, capture=Snapshot.capture):
    with torch.cuda.stream(torch.cuda.Stream()):
        capture(self, *arguments)


def _send_to_every_rank(self, sent, sends, receives):
    received = sent.new_empty(sum(receives))
    dist.all_to_all_single(received, sent, receives, sends, group=self.group)
    return received


def _trade_only_if_busy(self, now, trade=ReplicatedSum._trade):
    if now.first < now.end:
        trade(self, now)


def _loss_by_autograd(hidden, weight, bias, _, labels, settings):
    return loss.losses_from_logits(torch.nn.functional.linear(hidden, weight), labels, settings)


FAULTS = {
    "memory is not kept for a stream": Fault(
        "one rank", "reuse", lambda: patch.object(torch.Tensor, "record_stream", _nothing)
    ),
    "a save does not wait for the update": Fault(
        "one rank",
        "race",
        lambda: patch.object(Snapshot, "capture", _capture_on_a_stream_that_does_not_wait),
    ),
    "a save does not wait for its copy": Fault(
        "one rank", "early read", lambda: patch.object(Stream, "synchronize", _nothing)
    ),
    "collectives do not wait for each other": Fault(
        "two stages",
        "two communicators",
        lambda: patch.object(collectives, "note_launch", _nothing),
    ),
    "owners send to every rank": Fault(
        "muon", "empty part", lambda: patch.object(Owners, "_send_and_receive", _send_to_every_rank)
    ),
    "the head's backward pass reads its weight": Fault(
        "uneven", "freed memory", lambda: patch.object(transformer, "project", _loss_by_autograd)
    ),
    "an idle replica does not trade": Fault(
        "hybrid",
        "another order",
        lambda: patch.object(ReplicatedSum, "_trade", _trade_only_if_busy),
    ),
}
