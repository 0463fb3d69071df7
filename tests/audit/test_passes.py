"""Which rank an audit names, in each layout. One launch of four ranks tries them all."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from olmo_resume.config import config_from_dict
from olmo_resume.data.loader import StepData
from olmo_resume.distributed.sharding import Layout
from olmo_resume.progress import Progress
from olmo_resume.trainer.audit.passes import Passes, Rota
from olmo_resume.trainer.audit.schedule import Schedule
from olmo_resume.trainer.audit.slow import STEPS_TIMED, Timing, straggler
from olmo_resume.trainer.audit.vote import Trace, judge, wrongly_accused
from tests.experts.steps import config_with, engine_with, measure, microbatches
from tests.ranks import on_ranks
from tests.runs import SETTINGS

DENSE, WRONG = {"model": {"moe": None}}, 1
HYBRID = {"sharding_strategy": "HYBRID_SHARD", "hybrid_sharding_num_model_replicas": 2}
LAYOUTS = {
    "hybrid, in bf16": [DENSE, {"fsdp": HYBRID, "precision": "amp_bf16"}],
    "stock DDP": [DENSE, {"distributed_strategy": "ddp", "determinism": "fixed"}],
    "two context groups": [DENSE, {"context_parallel": 2}],
    "one expert group": [{"expert_parallel": 4, "activation_checkpointing": "whole_layer"}],
    "two expert groups": [{"expert_parallel": 2}],
    "experts across context groups": [{"expert_parallel": 4, "context_parallel": 2}],
}


def off_in_backward(module, inputs, output):
    output.register_hook(lambda gradient: gradient * 1.01)


def wrong_experts(layer):
    """Only in the experts that this rank serves, for whichever rank's tokens."""
    served_rows = layer.spread.served_rows
    layer.spread.served_rows = lambda dtype: {k: v * 1.001 for k, v in served_rows(dtype).items()}


def audit_each_layout(world):
    found = {}
    for name, changes in LAYOUTS.items():
        engine = engine_with(config_with({"model": {"n_layers": 1}}, *changes), world)
        model, batches, is_wrong = engine.model, microbatches(3), world.rank == WRONG
        own = {n: batches[n] for n in model.assignment.microbatches(3, world.rank)}
        rota, data = Rota(model.layout, ["cpu"] * 4), StepData(Progress(), np.arange(5), own)

        def audit(engine=engine, rota=rota, data=data):
            finding = Passes(engine, rota, data, microbatch_size=2, loss_scale=1.0).find()
            return finding and (finding.ranks, finding.is_decided)

        before, state = measure(engine, 3).bits, torch.get_rng_state()
        results = [audit()]
        assert measure(engine, 3).bits == before and state.equal(torch.get_rng_state())
        embedding = model.module.transformer.wte
        for hook in (lambda _, __, output: output * 1.01, off_in_backward):
            with embedding.register_forward_hook(hook) if is_wrong else nullcontext():
                results.append(audit())
        if model.expert_ranks:
            if is_wrong:
                wrong_experts(engine.spec.expert_layers[0])
            results.append(audit())
        found[name] = results
    return found


def test_a_rank_that_is_wrong_in_either_pass_or_in_its_experts_is_named_and_no_other():
    for name, (sound, *wrong) in on_ranks(4, audit_each_layout)[0].items():
        expected = ([WRONG, WRONG + 2], False) if "context" in name else ([WRONG], True)
        assert sound is None and wrong == [expected] * (3 if "expert" in name else 2), name


@pytest.mark.parametrize(
    ("marks", "ranks", "is_decided"),
    [
        ("aab", [2], True),
        ("ab", [0, 1], False),
        ("abc", [0, 1, 2], False),
        ("abca", [1, 2], True),
        ("aabb", [0, 1, 2, 3], False),
    ],
)
def test_most_ranks_decide(marks, ranks, is_decided):
    finding = judge(Trace(rank, "work", [7, mark, rank]) for rank, mark in enumerate(marks))
    assert (finding.ranks, finding.is_decided, finding.place) == (ranks, is_decided, 1)


def test_two_ranks_that_are_wrong_alike_convict_no_sound_one():
    traces = [Trace(r, (r + shift) % 4, [r >= 2]) for r in range(4) for shift in range(3)]
    assert not judge(traces).is_decided


def test_only_devices_of_one_model_are_compared():
    assert not Rota(Layout(), ["A100", "H100"]).compares_any
    assert not Rota(Layout(expert_ranks=2), ["A100", "H100"]).compares_any
    assert not Rota(Layout(pieces=2), ["H100"] * 2).compares_any
    rota = Rota(Layout(), devices := ["A100", "H100", "H100"])
    assert rota.compares_any
    assert judge(Trace(rank, rota.work(rank, 0), [devices[rank]]) for rank in range(3)) is None


@pytest.mark.parametrize(("saves", "due"), [(None, 75), (7, 77), (100, 100), (160, 75), (1000, 75)])
def test_auto_keeps_audits_apart_and_puts_them_before_saves(saves, due):
    config = config_from_dict(SETTINGS | {"save_interval": saves})
    schedule, audits = Schedule(config=config, rounds_of_step=2, rounds_of_audit=1), [0]
    for step in range(1, 3000):
        audits += [step] * schedule.is_due(step, last_audited=audits[-1])
    assert audits[1] == due and 75 <= min(np.diff(audits)) <= max(np.diff(audits)) < 150
    assert not saves or saves < 75 or set(range(0, 3000, saves)) <= set(audits)


def test_a_rank_is_slow_only_if_it_always_is():
    second, third = ([Timing(1.0, wait) for wait in w] for w in ((0.3, 0, 0.3), (0.3, 0.3, 0)))
    assert straggler([second] * STEPS_TIMED) == (1, 0.3, 0.3)
    assert straggler([second] * (STEPS_TIMED - 1) + [third]) is None
    assert straggler([[Timing(1.0, 0.05), Timing(1.0, 0.0)]] * STEPS_TIMED) is None


def test_a_fault_that_goes_with_a_ranks_number_leaves_no_third_node_out():
    def failed(node, rank=0, to_step=5):
        return {"result": "failed", "ranks": [rank], "nodes": [node], "to_step": to_step}

    earlier = [failed("a"), {"result": "not covered", "nodes": ["a"]}, failed("b")]
    assert wrongly_accused([*earlier, failed("c")]) == ["a", "b", "c"]
    for last in ([], [failed("b")], [failed("c", rank=1)], [failed("c", to_step=10)]):
        assert wrongly_accused(earlier + last) == []
