"""What train.sbatch remembers and asks for, with shell functions in place of Slurm."""

import os
import subprocess

import pytest

from tests.conftest import ROOT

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
        log = subprocess.check_output([*words, status], cwd=tmp_path, text=True)
        expected.append("expects 1" in log)
    assert expected == [False, False, False, True, True]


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
