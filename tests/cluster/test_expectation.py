"""What train.sbatch remembers between attempts, with shell functions in place of Slurm."""

import subprocess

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
