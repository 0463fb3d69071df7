import subprocess
import sys
import threading

import pytest

from olmo_resume.storage.threads import in_threads
from tests.conftest import ROOT


def test_jobs_run_side_by_side_and_their_results_keep_their_order():
    together = threading.Barrier(4, timeout=60)
    assert in_threads(lambda n: (together.wait(), n)[1], range(8), threads=4) == list(range(8))
    assert in_threads(lambda _: threading.get_ident(), "ab", 1) == [threading.get_ident()] * 2


def test_an_error_is_raised_only_once_no_job_is_running():
    failed, ended = threading.Barrier(2, timeout=60), []

    def work(number):
        failed.wait()
        if number == 0:
            raise KeyError(number)
        threading.Event().wait(2.2)  # Longer than closing the pool waits.
        ended.append(number)

    with pytest.raises(KeyError):
        in_threads(work, range(2))
    assert ended == [1]


def test_a_job_that_hangs_does_not_hold_up_the_exit():
    code = "import time, olmo_resume.storage.threads as t; t.ThreadPool(1).submit(time.sleep, 999)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=120)
