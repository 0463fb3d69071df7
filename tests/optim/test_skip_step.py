"""The rule of SkipStepAdamW, against OLMo-core's own."""

import json

import numpy as np
import pytest
import torch

from olmo_resume.config.sections import SkipStepConfig
from olmo_resume.trainer.spikes.skip_step import SkipHistory
from tests.runs import Lab, assert_same_run


@pytest.mark.filterwarnings("ignore:std_mean")
@pytest.mark.parametrize("length, sigmas, clips", [(128, 2, True), (9, 1, False), (4, 1, True)])
def test_the_same_updates_are_dropped_as_in_an_unbroken_olmo_core_run(length, sigmas, clips):
    optim = pytest.importorskip("olmo_core.optim")
    theirs = optim.SkipStepAdamW(
        [torch.nn.Parameter(torch.ones(1))], rolling_interval_length=length, sigma_factor=sigmas
    )
    settings, state, made = SkipStepConfig(length, sigmas), SkipHistory().state_dict(), []
    for loss, norm in np.random.default_rng(0).lognormal(size=(300, 2)).tolist():
        theirs.latest_loss = torch.tensor(loss)
        if clips:
            theirs.latest_grad_norm = torch.tensor(norm)
        history = SkipHistory()  # Ours is stopped after every step.
        history.load_state_dict(json.loads(json.dumps(state)))
        made.append(history.observe(settings, loss, norm if clips else None))
        state = history.state_dict()
        assert made[-1] == bool(theirs.get_step_factor())
    assert 5 < made.count(False) < 200


def test_a_resumed_run_drops_the_same_updates(tmp_path):
    rule = {"rolling_interval_length": 8, "sigma_factor": 0}
    lab = Lab(tmp_path, max_duration=10, optimizer={"skip_step": rule})
    lab.train("straight", ranks=1)
    rows = lab.rows("straight")
    dropped = next(row for row in rows[4:] if row["optim/skipped"])
    before = rows[dropped["step"] - 2]
    for key in ("optim/updates", "state/weights_digest", "state/optimizer_digest"):
        assert dropped[key] == before[key]
    lab.train("stopped", f"--stop_at={before['step']}", ranks=1)
    lab.resume("stopped", ranks=2)
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")
