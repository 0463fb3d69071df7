"""Balancing evens the load, and the report and a spike's diagnosis show when it is not even."""

import json
import re
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest

from olmo_resume.commands.report.page import write_report
from olmo_resume.trainer.spikes.diagnosis import explain
from tests.experts.steps import NO_DROPOUT
from tests.runs import Lab, merged
from tests.tracking.logs import FakeRun
from tests.trainer import faults

STEPS, COLLAPSE = 40, 36
RUN = {
    "model": {"n_layers": 1, "vocab_size": 128, "embedding_size": 128, "mlp_hidden_size": 32},
    "optimizer": {"learning_rate": 0.01},
    "global_train_batch_size": 32,
    "device_train_microbatch_size": 32,
    "max_duration": STEPS,
    "save_interval": 1000,
    "no_pre_train_checkpoint": True,
}
BALANCING = {
    "none": {"balance_loss": 0},
    "loss": {"balance_loss": 0.1},
    "bias": {"balance_loss": 0, "bias_rate": 0.01},
}


def collapse(job):
    engine = job.trainer.engine
    engine.spec.updated_buffers["transformer.blocks.0.router.bias"][5] += 9
    engine.weights["model/transformer.blocks.0.experts.ff_out.weight"].local.neg_()
    engine.take_digests()  # As if an update had done it, and not the hardware.


def train_each(folder, argv):
    def train(name, balancing):
        moe = json.dumps({"experts": 8, "top_k": 2, "z_loss": 0} | balancing)
        return faults.main([*argv, f"--save_folder={folder / name}", f"--model.moe={moe}"])

    codes = [train(name, balancing) for name, balancing in BALANCING.items()]
    faults.at_step(COLLAPSE, collapse)
    return max(*codes, train("collapsed", BALANCING["loss"]))


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("load"), instances=(1,), **merged(RUN, NO_DROPOUT))
    text = "".join(topics[name] for name in sorted(topics)).encode("ascii", "ignore")
    np.frombuffer(text, np.uint8).astype(np.uint16).tofile(lab.paths[0])
    lab.train("unused", work=partial(train_each, lab.folder), ranks=1)
    return lab


def test_on_real_text_either_kind_of_balancing_ends_with_a_more_even_load(lab):
    last = {name: [row["moe/max_load"] for row in lab.rows(name)[-5:]] for name in BALANCING}
    assert max(*last["loss"], *last["bias"]) < min(last["none"])


def test_a_spike_names_the_router_that_has_collapsed(lab):
    onset = lab.events("collapsed", "spike")[0]
    assert (onset["step"], onset["cause"]) == (COLLAPSE, "router")
    assert "blocks.0 has collapsed: 100% of the tokens chose its expert 5" in onset["detail"]


def test_a_router_is_no_cause_where_the_batch_is_one_or_the_load_is_even():
    overloaded = {"router": "it has collapsed"}
    found = explain([], lambda: (True, "as before"), overloaded)
    assert found["cause"] == "data" and "it has collapsed" in found["detail"]
    assert explain([], lambda: (False, "higher"), {})["cause"] == "optimizer"


def test_the_report_shows_the_load_by_layer_and_expert(tmp_path):
    settings = {"model": {"n_layers": 3, "moe": {"experts": 4, "top_k": 1, "dense_layers": [1]}}}
    run = FakeRun(tmp_path / "run", settings)
    for step, table in ((1, [[5] * 4] * 2), (2, "damaged"), (3, [[5] * 4, [0, 1, 3, 16]])):
        run.train(step, **{"moe/max_load": 1.0, "moe/load": table})
    run.train(5, **{"moe/max_load": 1.0})
    FakeRun(tmp_path / "dense").train(2)
    folders, page = [tmp_path / "run", tmp_path / "dense"], tmp_path / "report.html"
    summary, dense = write_report(folders, page)
    found = summary["experts"]
    assert (found["step"], found["layers"], found["idle"]) == (3, [0, 2], 1)
    assert found["by_expert"]["load"] == [[1] * 4, [0, 0.2, 0.6, 3.2]]
    assert (found["by_step"]["columns"], found["by_step"]["load"]) == ([1, 3], [[1, 1], [1, 3.2]])
    assert "".join(re.findall(r'<i class="load(\d)"', page.read_text())) == "444401364446"
    assert "experts" not in dense
