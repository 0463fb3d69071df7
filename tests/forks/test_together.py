"""Experts, an optimizer of whole tensors, dropout, an EMA and stateful callbacks, all at once."""

import math
import re
import signal
from functools import partial

import pytest
import torch
from torch import nn

from tests.forks import plain
from tests.forks.jobs import run_all
from tests.runs import Lab, assert_same_run, merged, write_tokens
from tests.trainer import faults

FORK = {
    "model": {"custom": {"name": "examples.new_block.build_model", "args": {"experts": 12}}},
    "callbacks": [
        {"name": "olmo_resume.EMA", "args": {"decay": 0.9}},
        {"name": "tests.forks.callbacks.Walk"},
        {"name": "tests.forks.callbacks.Thaw"},
        {"name": "examples.my_fork.SmoothedLoss"},
    ],
}
NOISY = "examples.new_optimizer.NoisyRowNorm"
OPTIMIZERS = {
    "muon": {"name": "muon"},
    "adafactor": {"custom": {"name": "torch.optim.Adafactor"}},
    "random": {"custom": {"name": NOISY}},
}
BAD_BATCH = 7


def train(killed_after, argv):
    faults.poison(BAD_BATCH, math.nan)
    return faults.killed_after(killed_after, argv)


@pytest.mark.parametrize(
    "name", ["muon", *(pytest.param(n, marks=pytest.mark.slow) for n in ("adafactor", "random"))]
)
def test_killed_rolled_back_and_moved_it_equals_the_run_that_never_stopped(tmp_path, name):
    settings = {
        "optimizer": OPTIMIZERS[name],
        **{"max_duration": 10, "save_interval": 2, "eval_interval": 4},
        "evaluators": [{"label": "held", "data": {"paths": ["held.npy"]}}],
        "spikes": {"action": "rollback", "rollback_steps": 3},
        "checkpoint": {"on_mismatch": "stop"},
    }
    lab = Lab(tmp_path, **FORK, **settings)
    write_tokens(lab / "held.npy", 4, seed=9)
    for run, ranks, killed in (
        ("straight", 1, None),
        *zip(["moved"] * 3, (1, 3, 2), (3, 7, None), strict=True),
    ):
        work, code = partial(train, killed), -signal.SIGKILL if killed else 0
        lab.resume(run, work=work, exit_code=code, ranks=ranks, folder=tmp_path)
    assert lab.events("straight", "rollback") and lab.events("moved", "rollback")
    assert_same_run(lab / "straight", lab / "moved")
    logged = {"train/BalanceLoss", "walk/distance", "eval/ema/held/CrossEntropyLoss"}
    assert logged <= lab.rows("moved")[-1].keys()


def muon(model):
    """torch's, with each part of a fused weight as a weight of its own."""
    parts, rest = [], []
    for name, weight in model.named_parameters():
        if "blocks" in name and weight.ndim == 2:
            count = 3 if "att_proj" in name else 2 if "ff_proj" in name else 1
            parts += [
                (nn.Parameter(p), weight, count, n) for n, p in enumerate(weight.data.chunk(count))
            ]
        else:
            rest.append(weight)

    def share_gradients(*_):
        for part, weight, count, number in parts:
            part.grad = None if weight.grad is None else weight.grad.chunk(count)[number]

    optimizer = torch.optim.Muon([part for part, *_ in parts], weight_decay=0.1, ns_steps=1)
    optimizer.register_step_pre_hook(share_gradients)
    return [optimizer, torch.optim.AdamW(rest, betas=(0.9, 0.95), eps=1e-5, weight_decay=0.1)]


def test_on_one_rank_each_equals_a_plain_torch_loop(tmp_path):
    from examples.new_optimizer import NoisyRowNorm

    lab = Lab(tmp_path, **merged(plain.SETTINGS, FORK))
    cases = {
        # An expert's gradient has low rank, and each further iteration triples bf16's noise there.
        # At five, torch's own loop ends 32% of the move away if it adds microbatches in reverse.
        # tests/optim/test_owners.py compares five iterations on equal gradients.
        "muon": ("--optimizer.name=muon --optimizer.ns_steps=1", muon),
        "adafactor": (
            "--optimizer.custom={name: torch.optim.Adafactor}",
            lambda model: [torch.optim.Adafactor(model.parameters(), weight_decay=0.1)],
        ),
        "own": (  # Its noise comes from a keyed stream, which a plain loop does not have.
            f"--optimizer.custom={{name: {NOISY}, args: {{noise: 0}}}}",
            lambda model: [NoisyRowNorm(model.parameters(), 1, noise=0, weight_decay=0.1)],
        ),
    }
    run_all(
        lab,
        [
            [f"--save_folder={name}", *re.split(" (?=--)", flag)]
            for name, (flag, _) in cases.items()
        ],
    )

    def thaw(model, step):
        model.transformer.blocks[0].router.requires_grad_(step not in (1, 2))

    for name, (_, optimizers) in cases.items():
        plain.assert_equals_a_plain_loop(lab, name, optimizers, thaw, tolerance=5e-3)
