"""What train.sbatch remembers and asks for, with shell functions in place of Slurm."""

import os
import subprocess

import pytest

from tests.conftest import ROOT
from tests.runs import Lab

ATTEMPT = """
source "$1"
SLURM_JOB_ID=1 SLURM_JOB_NODELIST=here SLURM_RESTART_COUNT=$2 outcome=$3
scontrol() { :; }
launch() {
    echo "expects ${OLMO_RESUME_EXPECT_CHECKPOINT:-0}"
    echo "$outcome" >"$OLMO_RESUME_JOB_FOLDER/status.0.json"
    return 1
}
main config.yaml
"""


def test_a_checkpoint_is_expected_once_an_attempt_has_saved(tmp_path):
    outcomes = [("preempted", 0), ("running", 2), ("preempted", 5), ("running", 6), ("running", 7)]
    expected = []
    for attempt, (state, step) in enumerate(outcomes):
        status = f'{{"state": "{state}", "step": {step}}}'
        words = ["bash", "-c", ATTEMPT, "test", ROOT / "scripts/slurm/train.sbatch", str(attempt)]
        log = subprocess.check_output([*words, status], cwd=tmp_path, text=True, timeout=60)
        expected.append("expects 1" in log)
    assert expected == [False, False, False, True, True]


ENDED_BY_SLURM = """
source "$1"
SLURM_JOB_ID=1 SLURM_JOB_NODELIST=here SLURM_RESTART_COUNT=$2 during=$3
scontrol() { echo "JobState=COMPLETING Reason=None"; }
status() { echo "$1" >"$OLMO_RESUME_JOB_FOLDER/status.0.json"; }
launch() {
    echo "expects ${OLMO_RESUME_EXPECT_CHECKPOINT:-0}"
    eval "$during"
}
main config.yaml
"""
SAVED = """status '{"state": "running", "step": 4, "saved_step": 4}'"""


@pytest.mark.parametrize(
    ("first_attempt", "expects"),
    [
        (f"{SAVED}; kill -9 $$", True),  # The script's own node fails.
        (f"{SAVED}; false", True),  # Another does.
        ("""status '{"state": "preempted", "step": 4}'""", True),
        ('touch "$OLMO_RESUME_JOB_FOLDER/saved"; kill -9 $$', True),
        ("""status '{"state": "running", "step": 0, "saved_step": 0}'; kill -9 $$""", False),
        # The script outlives its attempt, and finds that the next has cleared its status.
        ('touch "$OLMO_RESUME_JOB_FOLDER"/{saved,began.2}', True),
    ],
)
def test_a_requeue_by_slurm_itself_remembers_that_the_run_has_saved(
    tmp_path, first_attempt, expects
):
    def attempt(restarts, during):
        script = ROOT / "scripts/slurm/train.sbatch"
        words = ["bash", "-c", ENDED_BY_SLURM, "test", script, str(restarts), during]
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return "expects 1" in done.stdout

    assert not attempt(0, first_attempt)
    refused = """status '{"state": "failed", "step": 0, "exit_code": 2}'; false"""
    assert [attempt(1, "kill -9 $$"), attempt(2, refused), attempt(3, "false")] == [expects] * 3
    assert not attempt(0, "true")  # Another job, which has been given the same id.
    assert not list(tmp_path.iterdir())


def test_the_trainer_leaves_word_of_any_checkpoint_past_step_0(tmp_path):
    lab, marker = Lab(tmp_path, save_interval=None), tmp_path / "saved"
    options = {"ranks": 1, "environment": {"OLMO_RESUME_JOB_FOLDER": str(tmp_path)}}
    lab.resume("run", "--stop_after=0", **options)
    assert (lab / "run/step0").exists() and not marker.exists()
    lab.resume("run", "--stop_after=1", **options)
    marker.unlink()
    lab.resume("run", "--stop_after=0", **options)  # It finds one, and saves none.
    assert marker.exists()


ARRAY_TASK = """
source "$1"
SLURM_JOB_NODELIST=here SLURM_JOB_NUM_NODES=1 CONTAINER=$2
SLURM_JOB_ID=70 SLURM_ARRAY_JOB_ID=70 SLURM_ARRAY_TASK_ID=3
export SLURM_CPUS_PER_TASK=8 SRUN_CPUS_PER_TASK=8 SLURM_TRES_PER_TASK=cpu=8
scontrol() { echo "$*" >>asked; }
scancel() { echo "$*" >>asked; }
srun() {
    env >environment
    kill -USR1 $$
    until grep -q signal asked; do sleep 0.01; done
    return 1
}
main config.yaml
"""


@pytest.mark.parametrize("container", ["", "image.sif", "image.sqsh"])
def test_a_task_of_an_array_has_its_nodes_and_its_image_to_itself(tmp_path, container):
    words = ["bash", "-c", ARRAY_TASK, "test", ROOT / "scripts/slurm/train.sbatch", container]
    subprocess.run(words, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, check=True, timeout=60)
    asked = {line for line in (tmp_path / "asked").read_text().splitlines() if "70" in line}
    assert asked == {"show job 70_3", "--signal=USR1 70_3", "requeue 70_3"}
    environment = (tmp_path / "environment").read_text()
    assert "PER_TASK" not in environment
    assert ("PYTHONNOUSERSITE=1" in environment) == bool(container)
