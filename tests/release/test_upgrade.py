"""Runs that each release's own code began go on today. Where later bits differ, they say so."""

import shutil
import subprocess

import pytest
import torch
import yaml

from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.runs.history import read_events
from tests.conftest import ROOT, unavailable
from tests.release import first, jobs, own_loop
from tests.release.checks import assert_includes, source_of_release
from tests.runs import exact_rows, merged, saved_bytes

SECOND_COMMIT = "882dc00"
DIFFER = "later bits differ"
# The second release's examples, as it had them. Those of the first are among them.
EXAMPLES = {
    "model": {"custom": {"name": "theirs.new_block.build_model"}},
    "optimizer": {"custom": {"name": "theirs.new_optimizer.NoisyRowNorm"}},
    "callbacks": [
        {"name": "theirs.my_fork.SmoothedLoss"},
        {"name": "theirs.new_callback.CautiousSteps"},
    ],
    "sinks": [{"name": "theirs.my_fork.CsvSink", "args": {"path": "${save_folder}/losses.csv"}}],
}
DRIVER = f"""
import runpy, shutil, torch._dynamo
from olmo_resume import ExactRun
jobs = runpy.run_path({jobs.__file__!r})
def run(name, ranks, *arguments):
    print("==", name, flush=True)
    jobs["run_ranks"](list(map(str, arguments)), ranks)
def loop(name, kind, last, ranks=1):
    run(name, ranks, {own_loop.__file__!r}, name, kind, last)
def train(name, config, *flags, ranks=1):
    run(name, ranks, "olmo_resume.train", config, "--save_folder=" + name, jobs["TRAIN"][2], *flags)
def copy(name, to):
    shutil.copytree(name, to, symlinks=True)
KINDS, HYBRID = {own_loop.KINDS}, {jobs.HYBRID}
"""
BY_THE_FIRST = """
for kind in KINDS:
    loop(kind, kind, 2)
    copy(kind, kind + "-via-second")
    copy(kind, kind + "-first")
loop("plain-first", "plain", 5)
loop("sharded-first", "sharded", 5)
train("hybrid", "config.yaml", *HYBRID, "--stop_at=3", ranks=2)
"""
BY_THE_SECOND = """
for kind in KINDS:
    loop(kind + "-via-second", kind, 3)
train("examples", "examples.yaml", "--stop_at=2")
copy("examples", "examples-second")
train("examples-second", "examples.yaml", "--stop_at=4")
run("own", 1, "theirs/own_model.py", "own", 3)
copy("own", "own-second")
run("own-second", 1, "theirs/own_model.py", "own-second", 6)
"""
TODAY = """
copy("sharded", "sharded-reopened")
loop("sharded-reopened", "sharded", 2, ranks=2)
for kind in KINDS:
    loop(kind, kind, 5, ranks=2)
    loop(kind + "-via-second", kind, 5)
loop("stale", "stale", 6)
copy("hybrid", "hybrid-moved")
train("hybrid", "config.yaml", *HYBRID, "--stop_at=5", ranks=2)
train("hybrid-moved", "config.yaml", "--stop_at=5")
train("examples", "examples.yaml", "--stop_at=4", ranks=2)
run("own", 2, "theirs/own_model.py", "own", 6)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sources, folder = tmp_path_factory.mktemp("sources"), tmp_path_factory.mktemp("runs")
    source_of_release(sources / "first")
    try:
        first.unpack(sources / "second", SECOND_COMMIT)
    except subprocess.CalledProcessError:
        unavailable(f"git does not have the second release, {SECOND_COMMIT}")
    first.write_inputs(folder)
    shutil.copytree(sources / "second/examples", folder / "theirs")
    (folder / "examples.yaml").write_text(yaml.safe_dump(merged(first.CONFIG, EXAMPLES)))
    for source, script in (
        (sources / "first", BY_THE_FIRST),
        (sources / "second", BY_THE_SECOND),
        (ROOT, f"import os; os.dup2(1, 2)\n{TODAY}"),
    ):
        output = first.python(f"{source}:{folder}", folder, "-c", DRIVER + script)
    (folder / "output").write_text(output)
    return folder


def said(folder, name):
    """What each of today's jobs in that run folder printed."""
    each = (job.partition("\n") for job in (folder / "output").read_text().split("== "))
    return [text for title, _, text in each if title == name]


def tensors(location):
    source = open_checkpoint(location)
    return {name: source.read(name) for name in source.specs if name != "model/cache"}


def test_both_releases_examples_run_unchanged_and_keep_their_bits(folder):
    assert_includes(exact_rows(folder / "examples"), exact_rows(folder / "examples-second"))
    for name in ("examples", "own"):
        assert saved_bytes(folder / name) == saved_bytes(folder / f"{name}-second")
        assert DIFFER not in said(folder, name)[0]
    assert "4," in (folder / "examples/losses.csv").read_text()


@pytest.mark.parametrize("name", ["plain", "plain-via-second"])
def test_a_loop_that_met_no_fault_keeps_its_bits(folder, name):
    expected = tensors(folder / "plain-first")
    torch.testing.assert_close(tensors(folder / name), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "step"), [("unused", 2), ("unused-via-second", 3)])
def test_an_unused_parameter_stops_moving(folder, name, step):
    before, after = (tensors(folder / name / f"step{at}")["model/unused"] for at in (step, 5))
    assert before.max() < 1 and after.equal(before)
    assert DIFFER in (text := said(folder, name)[0]) and "parameter unused" in text


@pytest.mark.parametrize(("name", "step"), [("stale", 2), ("stale-via-second", 3)])
def test_a_parameter_that_was_never_updated_trains(folder, name, step):
    first_saved, last_saved, now = (
        tensors(folder / name / f"step{at}")["model/out.weight"] for at in (2, step, 5)
    )
    assert first_saved.equal(last_saved) and not now.equal(last_saved)
    assert DIFFER in (text := said(folder, name)[0]) and "now train" in text


def test_only_the_first_resume_says_that_bits_differ(folder):
    assert [DIFFER in text for text in said(folder, "stale")] == [True, False]


@pytest.mark.parametrize("name", ["sharded", "sharded-via-second"])
def test_an_optimizer_that_stepped_on_shards_takes_its_state_to_the_owners(folder, name):
    saved = tensors(folder / "sharded-first/step2")
    torch.testing.assert_close(tensors(folder / "sharded-reopened"), saved, rtol=0, atol=0)
    torch.testing.assert_close(tensors(folder / name), tensors(folder / "sharded-first"))
    assert "owned_optimizer" in open_checkpoint(folder / name).description.parts
    assert "NAdam stepped on shards" in said(folder, name)[0]


def test_a_hybrid_run_goes_on_with_ordered_sums_and_is_not_called_exact(folder):
    (text,), events = said(folder, "hybrid"), read_events(folder / "hybrid")
    assert "hybrid sums had no fixed order" in text and "exact continuation" not in text
    assert [each["exact"] for each in events if each["event"] == "resume"] == [False]
    assert [each["result"] for each in events if each["event"] == "check"] == ["verified"]
    assert saved_bytes(folder / "hybrid") == saved_bytes(folder / "hybrid-moved")
