"""The real trainer on troubled storage. Every run must end as the uninterrupted one does."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from olmo_resume.checkpoint.layout import local_steps
from olmo_resume.commands.main import main as command
from olmo_resume.train import main
from tests.checkpoint.helpers import flip, is_native
from tests.checkpoint.proxy import proxy_to
from tests.conftest import ROOT
from tests.runs import Lab, assert_same_run, exact_rows, on_disks, saved_bytes
from tests.s3 import s3  # noqa: F401


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"), max_duration=8, save_interval=2)
    lab.train("straight")
    return lab


def test_damage_costs_only_the_steps_since_the_checkpoint_before(lab):
    run = shutil.copytree(lab / "straight", lab / "damaged", symlinks=True)
    (run / "status.json").unlink()  # As if it had been killed before it could say "finished".
    flip(run / "step8/shard-00001.safetensors")
    (run / "step6/manifest.json").unlink()
    output = lab.train("damaged", f"--load_path={run / 'step8'}", exit_code=2)
    assert "shard-00001.safetensors fails its checksum" in output
    output = lab.resume("damaged", "--stop_at=7")
    assert "STEP 8 IS DAMAGED" in output and "STEP 6 IS DAMAGED" in output
    assert [event["step"] for event in lab.events("damaged", "damage")] == [8, 6]
    lab.resume("damaged", ranks=1)
    assert_same_run(lab / "straight", run)


def die_at(operation, arguments):
    """Rank 0 is killed as it is about to do this for the save of step 4."""
    original = getattr(os, operation)

    def watched(*args, **options):
        if any(".saving-step4" in str(arg) for arg in args) and os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **options)

    setattr(os, operation, watched)
    return main(arguments)


def test_kills_in_a_save_leave_the_last_checkpoint_whole(lab):
    options = ("--try_load_latest_save", "--save_num_checkpoints_to_keep=1")
    for operation in ("open", "rename"):
        job = lab.start("killed", *options, work=partial(die_at, operation))
        assert job.wait(200)[0] == -signal.SIGKILL
        assert list(local_steps(lab / "killed")) == [0, 2]  # No audit has followed step 2.
    assert "killed/step2" in lab.train("killed", *options)
    assert_same_run(lab / "straight", lab / "killed")


def test_private_disks_swapped_and_then_one_wiped(lab):
    a, b = lab / "a", lab / "b"
    options = ("--checkpoint.node_local=true", "--checkpoint.replicas=2")
    for disks, stop_at in [((a, b), 3), ((b, a), 5), ((a, b), 8)]:
        if stop_at == 8:
            shutil.rmtree(a)
        work = partial(on_disks, disks)
        output = lab.resume("a", *options, f"--stop_at={stop_at}", work=work, ranks_per_node=1)
        assert ("Resuming" in output) == (stop_at > 3)
    assert_same_run(lab / "straight", a)
    assert command(["gather", str(a), str(b), "--output", str(lab / "gathered")]) == 0
    assert saved_bytes(lab / "gathered") == saved_bytes(lab / "straight")


@pytest.mark.slow
def test_a_throttled_upload_resumes_on_an_empty_disk(lab, s3):  # noqa: F811
    remote = f"--remote_save_folder={s3.url()}"
    with proxy_to(s3) as proxy:
        proxy.fault = lambda *_: proxy.injected.total() < 5 and "throttle"
        lab.resume("first", remote, "--stop_at=5", environment=proxy.environment)
    assert lab.events("first", "upload")
    lab.resume("empty", remote)
    assert exact_rows(lab / "empty") == exact_rows(lab / "straight")
    assert saved_bytes(remote.partition("=")[2]) == saved_bytes(lab / "straight")


@pytest.mark.slow
def test_a_remote_that_never_recovers_costs_no_training(lab, s3):  # noqa: F811
    url = s3.url()
    options = (f"--remote_save_folder={url}", "--checkpoint.upload_timeout=2")
    with proxy_to(s3) as proxy:
        proxy.fault = lambda *_: "throttle"
        environment = proxy.environment | {"OLMO_RESUME_REMOTE_TIMEOUT": "1"}
        output = lab.train("outage", *options, environment=environment, exit_code=1)
    assert "did not reach s3://" in output, output
    assert not is_native(url)
    assert list(local_steps(lab / "outage")) == [0, 2, 4, 6, 8]
    assert_same_run(lab / "straight", lab / "outage")
    lab.resume("outage", options[0])
    assert saved_bytes(url) == saved_bytes(lab / "straight")


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--kills=6"], ["--kills=4", "--bucket"]], ids=" ".join)
def test_a_short_soak(options, s3):  # noqa: F811
    script = [sys.executable, str(ROOT / "scripts/soak.py"), *options]
    done = subprocess.run(script, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0 and "bit for bit" in done.stdout, done.stdout + done.stderr
