"""Memory, as the operating system counts it."""

import ctypes

import psutil
import pytest

from olmo_resume.distributed import determinism
from olmo_resume.train import main
from olmo_resume.trainer import main as trainer_main
from tests.runs import Lab
from tests.trainer import faults


def giving_memory_back(argv):
    """The freed memory that the trainer keeps moves its peak by a tenth from run to run."""
    trainer_main.keep_freed_memory = lambda: None
    ctypes.CDLL(None).mallopt(determinism._M_MMAP_THRESHOLD, 128 << 10)
    return main(argv)


@pytest.mark.slow
def test_a_resume_needs_no_more_memory_than_a_fresh_run(tmp_path):
    sizes = {"d_model": 512, "n_heads": 8, "n_layers": 5, "mlp_hidden_size": 4096}
    saves = {"no_pre_train_checkpoint": True, "save_interval": 1, "checkpoint": {"async": False}}
    lab = Lab(tmp_path, model=sizes, global_train_batch_size=4, **saves)
    output = lab.train("run", "--stop_at=2", work=giving_memory_back)
    assert "21,0" in output.partition(" parameters")[0]
    lab.resume("run", "--stop_at=4", work=giving_memory_back)
    _, fresh, _, resumed = (row["System/Peak Memory (MB)"] for row in lab.rows("run"))
    assert resumed < 1.1 * fresh  # Gathering Adam's state on one rank would add over a fifth.


def reporting_memory(argv):
    def report(job):
        if job.state.progress.step in (550, 2450):
            print("resident:", psutil.Process().memory_info().rss, flush=True)

    faults.after_each_read(report)
    return faults.main(argv)


@pytest.mark.slow
def test_memory_stays_flat(tmp_path):
    sizes = {"global_train_batch_size": 2, "max_duration": 2500, "console_log_interval": 1000}
    saves = {"save_interval": 100, "save_num_checkpoints_to_keep": 2}
    lab = Lab(tmp_path, [400], model={"n_layers": 1}, **sizes, **saves)
    lines = lab.train("run", ranks=1, work=reporting_memory).splitlines()
    early, late = (int(line.split()[1]) for line in lines if line.startswith("resident:"))
    assert late - early < 4e6  # About 2 kB a step, which is less than one row.
