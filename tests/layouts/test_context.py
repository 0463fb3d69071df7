"""Context parallelism has the same bits on any rank count, and follows uncut sequences."""

import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from olmo_resume import build_transformer
from olmo_resume.commands.replay.rerun import replay
from olmo_resume.config import config_from_dict
from olmo_resume.data.batch import Rows, assemble, document_lengths
from olmo_resume.data.loader import StepData
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError
from olmo_resume.progress import Progress
from olmo_resume.trainer.preflight.model import check_cut
from tests.layouts.watching import notes, watched
from tests.ranks import on_ranks
from tests.runs import LENGTH, SETTINGS, Lab, assert_same_run, merged

NO_DROPOUT = {f"{place}_dropout": 0.0 for place in ("attention", "residual", "embedding")}
EXPERTS = {"name": "examples.new_block.build_model", "args": {"balance": 0.0}}
VARIANTS = {
    "plain": {},
    "windows, and one key head": {"model": {"sliding_windows": [5, -1], "n_kv_heads": 1}},
    "three key heads": {"model": {"d_model": 48, "n_heads": 6, "n_kv_heads": 3}},
    "ALiBi": {"model": {"rope": False, "alibi": True, "n_heads": 4, "sliding_windows": [5, -1]}},
    "learned positions": {"model": {"rope": False, "weight_tying": True}, "fused_loss": True},
    "a mean over targets": {
        "loss_denominator": "targets",
        "activation_checkpointing": "whole_layer",
    },
    "experts": {"model": {"custom": EXPERTS}, "activation_checkpointing": "fine_grained"},
}


def engine_of(world, pieces, changes):
    settings = merged(SETTINGS, {"model": NO_DROPOUT, "context_parallel": pieces})
    engine = TransformerEngine(config_from_dict(merged(settings, changes)), world)
    engine.initialize()
    return engine


def microbatch(number, size):
    """Documents cross the cut, and the first instance has targets in only one piece."""
    ids = np.random.default_rng(number).integers(0, 99, (size, LENGTH))
    ids[:, [3 + number, 12]] = 99
    counted = np.ones(ids.shape, bool)
    counted[0, : LENGTH // 2 + 1] = False
    rows = Rows(ids, label_mask=counted, doc_lens=document_lengths(ids, 99))
    return assemble(rows, np.arange(size), pad_id=100, eos_id=99)


def one_step(world, pieces, changes, unread=False):
    engine, sizes = engine_of(world, pieces, changes), (2, 2, 1)
    mine = [] if unread else engine.model.assignment.microbatches(len(sizes), world.rank)
    data = StepData(Progress(), np.arange(5), {n: microbatch(n, sizes[n]) for n in mine})
    blank = replace(microbatch(0, 2), labels=torch.full((2, LENGTH), -100))
    measured = engine.measure(data, 2, blank)
    return measured, {name: each.local for name, each in engine.model.gradients().items()}


class Smeared(nn.Module):
    def __init__(self, block, kind):
        super().__init__()
        self.block, self.kind, self.gate = block, kind, nn.Parameter(torch.zeros(1))

    def forward(self, x, *context):
        places = torch.arange(x.shape[1])[:, None] * torch.arange(x.shape[2])
        x = x + (self.gate * x.roll(1, 1) if self.kind == "mixes" else places.sin())
        return self.block(x, *context)


def smeared(config, kind):
    model = build_transformer(config)
    model.transformer.blocks[1] = Smeared(model.transformer.blocks[1], kind)
    return model


def wrapped(config):
    return nn.Sequential(build_transformer(config))


def compare_with_whole_sequences(world):
    for name, changes in VARIANTS.items():
        (whole, expected), (cut, found) = (one_step(world, n, changes) for n in (1, 2))
        assert (cut.totals, cut.data_digest) == (whole.totals, whole.data_digest), name
        assert cut.instance_losses == pytest.approx(whole.instance_losses, rel=1e-5), name
        assert (cut.loss, cut.z_loss) == pytest.approx((whole.loss, whole.z_loss), rel=1e-6), name
        assert cut.named_losses == pytest.approx(whole.named_losses, rel=0.3), name
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    one_step(world, 2, {}, unread=world.rank == 1)  # It must not hang.

    check_cut(engine_of(world, 2, VARIANTS["experts"]))
    for kind, words in (("mixes", "mixes positions"), ("counts", "by its place")):
        custom = {"name": f"{__name__}.smeared", "args": {"kind": kind}}
        with pytest.raises(ConfigError, match=words):
            check_cut(engine_of(world, 2, {"model": {"custom": custom}}))
    with pytest.raises(ConfigError, match="own head and forward"):
        engine_of(world, 2, {"model": {"custom": {"name": f"{__name__}.wrapped"}}})


def test_pieces_follow_whole_sequences_or_the_model_is_refused():
    on_ranks(2, compare_with_whole_sequences)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    sizes = {"context_parallel": 2, "global_train_batch_size": 7, "reduce_group_size": 3}
    more = {"data": {"generate_doc_lengths": True}, "checkpoint": {"on_mismatch": "stop"}}
    return Lab(tmp_path_factory.mktemp("context"), **sizes, **more, max_duration=6, save_interval=2)


def replicas(count):
    return (
        "--fsdp.sharding_strategy=HYBRID_SHARD",
        f"--fsdp.hybrid_sharding_num_model_replicas={count}",
    )


def test_two_four_and_six_ranks_give_the_same_bits(lab, tmp_path):
    lab.train("straight", ranks=2)
    lab.resume("moved", ranks=4, work=partial(watched, tmp_path, 3), exit_code=-signal.SIGKILL)
    for rank, found in enumerate(notes(tmp_path, 4)):
        assert (found["positions"], found["attended"]) == (LENGTH // 2, [LENGTH, 1])
        assert set(found["sent"]) == {"0 1 2 3", "0 1" if rank < 2 else "2 3"}
    lab.resume("moved", *replicas(3), ranks=6, ranks_per_node=2)
    assert_same_run(lab / "straight", lab / "moved")

    replayed = replay(lab / "moved", 5)
    assert (replayed["identical"], replayed["ranks"]) == (True, 2)


def test_other_counts_are_refused_with_those_that_fit(lab):
    assert "Start it on 2 or 4 ranks" in lab.train("refused", ranks=3, exit_code=2)
    with pytest.raises(ConfigError, match=r"must divide model.n_heads \(2\). Choose from 1, 2\."):
        config_from_dict(SETTINGS | {"context_parallel": 4})
    with pytest.raises(ConfigError, match="needs several ranks"):
        config_from_dict(SETTINGS | {"context_parallel": 2, "distributed_strategy": "single"})
    later = "--context_parallel=1", "--stages=[{at: 3, set: {context_parallel: 2}}]"
    output = lab.train("refused", *later, *replicas(2), ranks=2, exit_code=2)
    assert "stages cannot run here" in output and "4 ranks, or pass --fsdp" in output


@pytest.mark.slow
def test_a_stage_lengthens_and_cuts_the_sequence_as_a_resume_would(lab):
    later = {"model.max_sequence_length": 2 * LENGTH, "context_parallel": 2}
    flags = "--context_parallel=1", "--data.on_change=continue", "--global_train_batch_size=4"
    lab.train("staged", *flags, f"--stages=[{{at: 3, set: {later}}}]", ranks=4)
    lab.train("by-hand", *flags, "--stop_at=3", ranks=1)
    lab.resume("by-hand", *flags, *(f"--{key}={value}" for key, value in later.items()), ranks=2)
    assert_same_run(lab / "by-hand", lab / "staged")


@pytest.mark.slow
def test_compiled_pieces_have_the_same_bits_on_two_and_four_ranks(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("OLMO_RESUME_COMPILE_CACHE", str(tmp_path))
    flags = (
        "--compile={backend: aot_eager, fullgraph: true}",
        "--activation_checkpointing=whole_layer",
    )
    for ranks in (2, 4):
        lab.train(f"compiled-{ranks}", *flags, "--stop_at=2", ranks=ranks)
    assert_same_run(lab / "compiled-2", lab / "compiled-4")
