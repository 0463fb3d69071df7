"""With no GPU: under each layout, steps and saves order their streams and collectives safely."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.streams.cases import FAULTS, LAYOUTS

MAIN = ("one rank", "uneven", "two stages", "hybrid", "context parallel", "muon")
OTHERS = tuple(name for name in LAYOUTS if name not in MAIN)


def run(*cases):
    """In a process of its own, since the fake device changes torch for good."""
    command = [sys.executable, "-m", "tests.streams.steps", *cases]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def faults_of(first, last):
    """Those of a job's first and last ranks, and between them."""
    faults = first["faults"] | last["faults"]
    if first["launches"] != last["launches"]:
        faults["another order"] = "the first and the last rank launch different collectives"
    return faults


@pytest.mark.parametrize("names", [MAIN, pytest.param(OTHERS, marks=pytest.mark.slow)])
def test_no_layout_has_a_race_a_reuse_a_deadlock_or_an_empty_part(names):
    last = {name: f"{name}/last" if LAYOUTS[name].ranks > 1 else name for name in names}
    found = run(*dict.fromkeys([*names, *last.values()]))
    faults = {name: faults_of(found[name], found[last[name]]) for name in names}
    assert faults == {name: {} for name in names}
    for name in names:
        assert found[name]["streams"] >= 3 and found[name]["launches"], name


def test_each_planted_fault_is_found():
    cases = {name: [f"{fault.layout}/{name}"] for name, fault in FAULTS.items()}
    for name, fault in FAULTS.items():
        if fault.found_as == "another order":
            cases[name].append(f"{fault.layout}/last/{name}")
    found = run(*(case for ranks in cases.values() for case in ranks))
    kinds = {name: [*faults_of(found[each[0]], found[each[-1]])] for name, each in cases.items()}
    assert kinds == {name: [fault.found_as] for name, fault in FAULTS.items()}
