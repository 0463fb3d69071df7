"""What would break the promise of `determinism` is refused, and each refusal's advice works."""

import os
import re
from functools import partial
from unittest import mock

import pytest

from olmo_resume import UserError, load_config
from olmo_resume.config.validate import check_trainable
from olmo_resume.distributed import determinism
from tests.forks.jobs import bigram, flags
from tests.runs import Lab, main

OFF = "--determinism=off"


def callback(name, args=None):
    return f"--callbacks=[{{name: tests.forks.callbacks.{name}, args: {args or {}}}}]"


def optimizer(name):
    return f"--optimizer.custom={{name: tests.optim.forks.{name}}}"


# Each has its model's fault, its flags, the cause that is named, and the flag that accepts it.
REFUSED = {
    "buffer": ("buffer", [], "a pass changes the buffer model.seen", OFF),
    "late buffer": ("late buffer", [], "a pass changes the buffer model.seen", OFF),
    "unsaved buffer": ("unsaved buffer", [], "every pass changes the buffer model.load", OFF),
    "counter": ("counter", [], "second time, and every pass changes model.calls", OFF),
    "generator": ("generator", [], "draws from model.generator", OFF),
    "python": ("python", [], "draws from Python's random module", OFF),
    "buffer by rank": (None, [callback("OwnBuffer")], "model.seen differs between ranks", OFF),
    "tensor": (None, [callback("OfItsRank", {"since": 0, "tensor": True})], "another 'own'", OFF),
    "number": (None, [callback("OfItsRank", {"since": 1})], "another 'own' on different", OFF),
    "optimizer": (None, [optimizer("Counting")], "Counting has hidden state", OFF),
    "rate": (None, [optimizer("Unscheduled")], "no schedule", "--scheduler.name=constant"),
    "decay": (None, [optimizer("Undecayed")], "no weight would", "--optimizer.weight_decay=0"),
    "devices": (None, [], "has the device Model 1 CPU", "--determinism=fixed"),
}
USUAL = "buffer", "number", "optimizer"
AFTER_ONE_STEP = "number", "buffer by rank"  # The others show before any update.


def each_in_turn(jobs, argv):
    for job in jobs:
        model = f"Model {os.environ['RANK'] if job[0].endswith('devices') else 0}"
        with mock.patch.object(determinism, "processor_name", lambda name=model: name):
            code = main([*argv, *job])
        if os.environ["RANK"] == "0":
            print(f"\n== ended with {code}", flush=True)
    return 0


def run_jobs(folder, names, more):
    """Each of `names` as it is and as it is accepted. `lab.ended` has outputs and exit codes."""
    lab, jobs = Lab(folder, max_duration=2, optimizer={"decay_embeddings": True}), {}
    for name in names:
        fault, own, _, accepting = REFUSED[name]
        jobs[name] = flags(name, bigram(fault), *own)
        jobs[f"{name}, accepted"] = [*jobs[name], accepting]
    jobs |= more
    output = lab.resume("unused", work=partial(each_in_turn, [*jobs.values()]), folder=lab.folder)
    lab.ended = dict(zip(jobs, re.findall(r"(?s)(.*?)== ended with (\d+)", output), strict=True))
    return lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    more = {"waived": flags("buffer", bigram("buffer"), OFF, "--max_duration=3", "--dry_run")}
    for name in ("Clock", "HalfRestored"):
        more[f"{name}, first"] = flags(name, bigram("cache"), callback(name), "--stop_at=1")
        more[name] = more[f"{name}, first"][:-1]
    more["HalfRestored, accepted"] = [*more["HalfRestored"], OFF]
    return run_jobs(tmp_path_factory.mktemp("promise"), USUAL, more)


@pytest.fixture(scope="module")
def slow_lab(tmp_path_factory):
    return run_jobs(tmp_path_factory.mktemp("promise"), [n for n in REFUSED if n not in USUAL], {})


@pytest.mark.parametrize(
    "name", [n if n in USUAL else pytest.param(n, marks=pytest.mark.slow) for n in REFUSED]
)
def test_it_is_refused_by_name_and_the_setting_that_is_named_accepts_it(request, name):
    lab = request.getfixturevalue("lab" if name in USUAL else "slow_lab")
    (output, code), (_, _, cause, accepting) = lab.ended[name], REFUSED[name]
    assert code == "2" and cause in output and accepting in output, output
    assert ("step 1/2" in output, "step 2/2" in output) == (name in AFTER_ONE_STEP, False)
    assert lab.ended[f"{name}, accepted"][1] == "0", lab.ended[f"{name}, accepted"][0]
    assert len(lab.rows(name)) == 2


def test_a_run_that_has_waived_the_promise_does_not_call_its_state_exact(lab):
    assert "will change this run: a pass changes the buffer" in lab.ended["buffer, accepted"][0]
    output = lab.ended["waived"][0]
    assert "not all of the run's state was saved" in output and "only to rounding" not in output


def test_a_cache_a_generator_that_torch_seeds_and_a_clock_are_no_hidden_state(lab):
    assert lab.ended["Clock"][1] == "0", lab.ended["Clock"][0]
    assert lab.events("Clock", "resume")[0]["exact"]


def test_state_that_load_state_dict_does_not_put_back_is_refused(lab):
    output, code = lab.ended["HalfRestored"]
    assert code == "2" and "HalfRestored.state_dict() has another 'place' than was saved" in output
    assert lab.ended["HalfRestored, accepted"][1] == "0"


def test_kernels_chosen_by_timing_need_determinism_off(lab):
    tuned = ["--compile.mode=max-autotune"]
    for promise in ("portable", "fixed"):
        with pytest.raises(UserError, match=f"--compile.mode=default.*{OFF}"):
            check_trainable(load_config(lab.config, [*tuned, f"--determinism={promise}"]))
    for advice in (OFF, "--compile.mode=default"):
        check_trainable(load_config(lab.config, [*tuned, advice]))
