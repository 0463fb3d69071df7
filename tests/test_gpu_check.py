"""`scripts/gpu_check.sh`: its schedule, what it leaves, and a whole run on the CPU."""

import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import time
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import parts, report
from benchmarks.gpu_check.parts import Group, Machine, Part
from benchmarks.gpu_check.running import Outcome
from olmo_resume.config import load_config
from tests.conftest import ROOT
from tests.deadlines import until
from tests.gpu import cases

H100 = Machine("an H100", gpu=True, without_fp8=None, without_core="the comparison with a peer.")
SCRIPT = ROOT / "scripts/gpu_check.sh"


def test_the_limits_add_up_to_less_than_ten_minutes_and_every_part_has_one(tmp_path):
    groups = parts.schedule(H100, tmp_path, tmp_path)
    assert parts.SETUP_SECONDS + sum(group.seconds for group in groups) <= 580
    names = [part.name for group in groups for part in group.parts]
    assert {name.split("-")[0] for name in names} == set(parts.NAMES)
    resumed = [name.removeprefix("resume-") for name in names if name.startswith("resume-")]
    assert resumed == list(cases.CASES)


def test_the_profile_is_of_a_shipped_config_with_only_its_depth_and_vocabulary_cut(tmp_path):
    (profile,) = parts.schedule(H100, tmp_path, tmp_path)[1].parts
    _, path, _, *overrides = profile.arguments
    shipped, profiled = load_config(ROOT / path), load_config(ROOT / path, overrides)
    changed = {key for key, value in vars(shipped).items() if vars(profiled)[key] != value}
    assert changed == {"model", "global_train_batch_size"}
    changed = {k for k, value in vars(shipped.model).items() if vars(profiled.model)[k] != value}
    assert changed == {"n_layers", "vocab_size", "embedding_size", "eos_token_id", "pad_token_id"}


def running(folder, name, code):
    (folder / f"part_{name}.py").write_text(code)
    return Part(name, [f"part_{name}"], {"PYTHONPATH": str(folder)})


def run_groups(folder, *groups):
    (folder / "results").mkdir(exist_ok=True)
    began = time.monotonic() - parts.SETUP_SECONDS
    passed = check.run_groups(list(groups), began, 1, H100, folder / "results", folder)
    return passed, (folder / report.SUMMARY).read_text()


def test_a_part_that_hangs_or_fails_is_named_and_the_later_ones_still_run(tmp_path):
    hangs = running(tmp_path, "hangs", "import time; time.sleep(600)")
    leaves_a_rank = "import subprocess; print(subprocess.Popen(['sleep', '600']).pid); exit(3)"
    others = [running(tmp_path, "fails", leaves_a_rank), running(tmp_path, "works", "")]
    passed, summary = run_groups(tmp_path, Group([hangs], 0.1), Group(others, 200))
    assert not passed and "FAILED: hangs, fails." in summary and "PASSED" not in summary
    for row in ("hangs | FAILED (out of time)", "fails | FAILED (exit 3)", "works | passed"):
        assert row in summary
    rank = int((tmp_path / "results/fails.log").read_text())

    def has_ended():
        try:
            return psutil.Process(rank).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, lambda: "The part's rank was left running.", 60)


def test_a_missed_target_and_what_could_not_run_are_named_and_fail_nothing(tmp_path):
    (tmp_path / "results").mkdir()
    slow = {"name": "fp8 / bf16", "ratio": {"median": 1.1}, "at_least": 1.2, "met": False}
    quick = {"name": "ours / bare", "ratio": {"median": 1.0}, "at_least": 0.95, "met": True}
    (tmp_path / "results/throughput.json").write_text(json.dumps({"rows": [slow, quick]}))
    passed, summary = run_groups(tmp_path, Group([running(tmp_path, "throughput", "")], 200))
    assert passed and "MISSED speed targets, which change no exit code: fp8 / bf16." in summary
    assert "NOT RUN: the comparison with a peer." in summary


def test_the_archive_stays_under_16_mib_and_keeps_the_end_of_a_long_log(tmp_path):
    (results := tmp_path / "results").mkdir()
    (results / "verify.log").write_bytes(b"line\n" * 1_000_000 + b"the end")
    for name, mebibytes in (("small.gz", 1), ("trace.gz", 15)):
        (results / name).write_bytes(os.urandom(mebibytes << 20))
    summary = report.write_report(tmp_path, results, H100, [Outcome("verify", 1, 0)], ["tests-1"])
    assert "Too large for logs.tar.gz: trace.gz." in summary
    assert "NOT FINISHED: tests-1." in summary and "PASSED" not in summary
    with tarfile.open(tmp_path / report.ARCHIVE) as archive:
        assert archive.getnames() == ["verify.log", "small.gz"]
        assert archive.extractfile("verify.log").read().endswith(b"the end")


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("PARTS", "verify kernel", "PARTS names 'kernel'. Choose from"),
        ("TIME_SCALE", "twice", "TIME_SCALE must be a number"),
        ("DEVICE", "tpu", "Set it to cpu"),
        ("WHEELS", "nowhere", "holds no .whl file"),
    ],
)
def test_a_wrong_variable_is_refused_before_anything_runs(tmp_path, name, value, advice):
    environment = os.environ | {"PYTHON": sys.executable, name: value}
    done = subprocess.run(
        [SCRIPT, "out"], cwd=tmp_path, env=environment, capture_output=True, timeout=1800
    )
    assert done.returncode == 2 and advice in done.stderr.decode()
    assert not any(tmp_path.iterdir())


def pack_as_a_wheel(package, folder):
    found = metadata.distribution(package)
    with zipfile.ZipFile(folder / f"{package}-{found.version}-py3-none-any.whl", "w") as wheel:
        for file in found.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), file)


@pytest.mark.slow
def test_every_part_runs_on_a_cpu_with_packages_that_only_wheels_supply(tmp_path):
    carried, absent = ("omegaconf", "torchao"), ("pyarrow", "pytest_timeout", "__editable__")
    venv.create(tmp_path / "venv", symlinks=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith((*carried, *absent)):
            (packages / entry.name).symlink_to(entry)
    (tmp_path / "wheels").mkdir()
    for package in carried:
        pack_as_a_wheel(package, tmp_path / "wheels")

    def run(**variables):
        variables |= {"PYTHON": str(tmp_path / "venv/bin/python"), "PYTHONPATH": "", "PARTS": ""}
        environment = os.environ | variables | {"DEVICE": "cpu", "TIME_SCALE": "2"}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        return subprocess.run([SCRIPT, "out"], **options)

    assert "Run `pip install omegaconf torchao`" in run().stderr
    done = run(WHEELS="wheels")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {report.SUMMARY, report.ARCHIVE}
    summary = (tmp_path / "out" / report.SUMMARY).read_text()
    for expected in (*parts.NAMES, "resume-fp8-rowwise", "portable / core", "float8 / portable"):
        assert expected in summary
    with tarfile.open(tmp_path / "out" / report.ARCHIVE) as archive:
        assert any(name.endswith("chrome_trace.json.gz") for name in archive.getnames())
