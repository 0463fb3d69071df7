"""Faults are planted one at a time, and the resume must name each."""

import pytest

from tests.trainer import faults
from tests.trainer.test_exact_resume import kill

CAUSES = [
    (faults.adam_count_reset, "optimizer"),
    (faults.randomness_not_keyed, "randomness"),
    (faults.position_off_by_a_batch, "data"),
    (faults.schedule_off_by_a_step, "learning rate"),
    (faults.weight_bit_flipped, "weights"),
    (faults.hidden_module_state, "hidden state"),
    (faults.dropout_left_off, "hidden state"),
]


@pytest.mark.parametrize(("fault", "cause"), CAUSES, ids=[fault.__name__ for fault, _ in CAUSES])
def test_a_resume_after_a_clean_stop_names_the_fault(lab, fault, cause):
    name = fault.__name__
    lab.train(name, "--stop_at=3", work=fault)
    output = lab.resume(name, "--checkpoint.on_mismatch=stop", work=fault, exit_code=3)
    assert output.count(f"First difference, at step 3: {cause};") == 2
    assert [(e["result"], e["cause"]) for e in lab.events(name, "check")] == [("mismatch", cause)]
    assert lab.rows(name)[-1]["step"] == 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(faults.schedule_off_by_a_step, "learning rate"), (faults.hidden_module_state, "forward")],
)
def test_a_resume_after_a_kill_compares_the_steps_that_it_runs_again(lab, fault, cause):
    name = f"killed-{fault.__name__}"
    kill(lab, name, 8, ranks=1)
    output = lab.resume(name, "--stop_at=9", work=fault, ranks=1)
    assert "WARNING: The resume does not match the run it continues" in output
    assert (lab.events(name, "check")[-1]["step"], lab.events(name, "check")[-1]["cause"]) == (
        6,
        cause,
    )
    assert lab.status(name)["step"] == 9  # By default it warns, and goes on.
