"""What passes from one trainer to the next, on the examples of docs/architecture.md."""

import math
import re
import sys
from copy import deepcopy
from functools import partial

import pytest

from tests.conftest import ROOT
from tests.runs import Lab
from tests.trainer import faults

WITH_A_BUFFER = """
import torch

class WithABuffer(Callback):
    changes_training = True

    def on_model(self, model):
        self.model = model
        model.register_buffer("marker", torch.ones(2))
        model.transformer.wte.weight.requires_grad_(False)

    def after_step(self, step):
        self.model.marker += 1
        step.log("train/marker", self.model.marker[0].item())
        step.log("train/frozen", int(not self.model.transformer.wte.weight.requires_grad))
        if step.number == 1:
            self.model.transformer.wte.weight.requires_grad_(True)
"""
STAGES = [
    {"at": 2, "set": {"optimizer.learning_rate": 1e-3}},
    {"at": 6, "set": {"model.residual_dropout": 0.0}},
]
BUFFERED = [
    "--save_folder=other",
    "--stages=[{at: 2, set: {model.residual_dropout: 0.0}}]",
    "--callbacks=[{name: from_the_page.WithABuffer}]",
]
STARTS = {
    "first": ["--stop_at=7"],
    "resumed": [],
    "done": [],
    "refused": ["--model.d_model=64"],
    "buffered": [*BUFFERED, "--stop_at=1"],
    "buffer_resumed": [*BUFFERED, "--stop_at=3"],
    "buffer_lost": [*BUFFERED, "--callbacks=[{name: olmo_resume.EMA}]"],
}


def each_start(folder, argv):
    """Print each trainer's step, and whether it has a model that the last did not."""
    sys.path.insert(0, str(folder))

    configs = []

    def note(job, stepper):
        configs.extend((each, deepcopy(each)) for each in (stepper.config, job.folder.config))
        module = stepper.engine.model.module
        print(f"trainer: {job.state.progress.step} {'kept' if hasattr(module, 'seen') else 'new'}")
        module.seen = True

    faults.with_each_stepper(note)
    faults.poison(5, math.nan)
    for name, overrides in STARTS.items():
        print(f"== {name} {faults.main([*argv, *overrides])}", flush=True)
    print("configs changed:", sum(config != before for config, before in configs))
    return 0


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("switch")
    page = (ROOT / "docs/architecture.md").read_text()
    metric, block, *_ = re.findall(r"(?s)```python\n(.*?)```", page)
    (folder / "from_the_page.py").write_text(metric + block + WITH_A_BUFFER)
    lab = Lab(
        folder,
        model={"custom": {"name": "from_the_page.build_model"}},
        callbacks=[{"name": "from_the_page.BestLoss"}],
        stages=STAGES,
        spikes={"action": "rollback", "rollback_steps": 1},
        max_duration=8,
        save_interval=1,
    )
    lab.output = lab.resume("run", ranks=1, work=partial(each_start, folder), folder=folder)
    lab.starts = {
        name: (int(code), re.findall(r"trainer: (\d+ \w+)", printed))
        for printed, name, code in re.findall(r"(?s)(.*?)== (\w+) (\d)", lab.output)
    }
    return lab


def test_a_new_rate_and_a_rollback_keep_the_model_and_a_new_dropout_does_not(lab):
    assert lab.starts["first"] == (0, ["0 new", "2 kept", "4 kept", "6 new"]), lab.output


def test_a_resume_builds_only_the_stage_that_it_is_in(lab):
    assert lab.starts["resumed"] == (0, ["0 new"]), lab.output
    assert "This is an exact continuation" in lab.output


def test_a_start_that_is_done_or_refused_builds_no_trainer(lab):
    assert (lab.starts["done"], lab.starts["refused"]) == ((0, []), (2, [])), lab.output


def test_a_buffer_that_a_callback_adds_is_resumed_and_never_dropped(lab):
    assert (lab.starts["buffer_resumed"][0], lab.starts["buffer_lost"][0]) == (0, 2), lab.output
    assert "marker is (2,) there and absent here" in lab.output


def test_a_stage_keeps_what_became_of_all_that_on_model_did(lab):
    found = [(row["train/marker"], row["train/frozen"]) for row in lab.rows("other")]
    assert found == [(2, 1), (3, 0), (4, 0)]


def test_no_list_or_mapping_in_a_config_changes_during_a_job(lab):
    assert "configs changed: 0" in lab.output


def test_the_pages_metric_goes_on_through_it_all(lab):
    rows = lab.rows("run")
    losses = [row["train/CrossEntropyLoss"] for row in rows]
    assert [row["train/best_loss"] for row in rows] == [min(losses[:n]) for n in range(1, 9)]
