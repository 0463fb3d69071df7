"""Audits of sound runs accuse nobody, and change no row.

AUDITS=1000 runs that many between the cases, and compiles with Inductor.
"""

import os

import pytest

from tests.runs import Lab, exact_rows, merged

AUDITS, COMPARED = int(os.environ.get("AUDITS", 20)), 5
TINIEST = {
    "model": {"n_layers": 1, "residual_dropout": 0.1, "attention_dropout": 0.1},
    "global_train_batch_size": 4,
    "save_interval": None,
    "audit": {"interval": 1},
}
CASES = {
    "dropout in bf16, with an idle rank": (3, {"precision": "amp_bf16"}),
    "a fork with callbacks": (
        2,
        {
            "model": {"custom": {"name": "examples.new_block.build_model"}},
            "callbacks": [
                {"name": "tests.forks.callbacks.Counting"},
                {"name": "olmo_resume.EMA", "args": {"decay": 0.8}},
            ],
        },
    ),
    "compiled and recomputed": (
        2,
        {
            "compile": {"backend": "inductor" if "AUDITS" in os.environ else "aot_eager"},
            "activation_checkpointing": "whole_layer",
        },
    ),
    "experts on two ranks": (
        2,
        {"model": {"moe": {"experts": 4, "top_k": 2, "bias_rate": 0.01}}, "expert_parallel": 2},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_audits_of_a_sound_run_accuse_nobody_and_change_no_row(tmp_path, name):
    (ranks, changes), steps = CASES[name], AUDITS // len(CASES)
    lab = Lab(tmp_path, max_duration=steps, **merged(TINIEST, changes))
    assert lab.train("audited", ranks=ranks, timeout=3000).count("found no rank wrong") == steps
    assert [event for event in lab.events("audited", "audit") if event["result"] != "slow"] == []
    alone = "--audit.interval=null", "--expert_parallel=1", f"--stop_at={COMPARED}"
    lab.train("plain", *alone, ranks=1)
    assert exact_rows(lab / "audited")[:COMPARED] == exact_rows(lab / "plain")
