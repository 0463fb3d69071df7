"""The short form of `scripts/soak.py --launch`: one failure in each place."""

import pytest

from tests.launch.soak import PLACES, soak_one_job


@pytest.mark.slow
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_job_that_fails_everywhere_equals_the_run_that_never_stopped(tmp_path, hybrid):
    account = soak_one_job(tmp_path, failures=len(PLACES), seed=int(hybrid), hybrid=hybrid)
    assert all(f"at {place}" in account for place in PLACES)
