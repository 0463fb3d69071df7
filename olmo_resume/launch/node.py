"""Runs torchrun on one node of a Slurm step: `python -m olmo_resume.launch.node [-m] ENTRY ...`.

verify.sbatch starts its verifiers so. Left to itself, torchrun answers a signal by giving its ranks
a fixed time, dies of a third one, and exits 1 whatever became of them. Here signals are only
passed on, any number of times, and the exit code is the ranks' own.
"""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from olmo_resume.launch.forks import children
from olmo_resume.launch.stopping import SIGNALS


def _pass_on(number: int, _frame: object) -> None:
    if not (ranks := children()):
        os._exit(128 + number)  # No rank is running, so there is nothing to save.
    for pid in ranks:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def main(argv: Sequence[str]) -> int:
    for number in SIGNALS:
        signal.signal(number, _pass_on)

    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    environment = os.environ
    node = environment["SLURM_NODEID"]
    if folder := environment.get("OLMO_RESUME_JOB_FOLDER"):
        environment["OLMO_RESUME_STATUS_FILE"] = f"{folder}/status.{node}.json"
    is_module = argv[0] == "-m"
    options = [
        f"--nnodes={environment['SLURM_STEP_NUM_NODES']}",
        f"--node-rank={node}",
        f"--nproc-per-node={environment.get('NPROC_PER_NODE') or torch.cuda.device_count() or 1}",
        f"--master-addr={environment['MASTER_ADDR']}",
        f"--master-port={environment['MASTER_PORT']}",
        "--signals-to-handle=SIGQUIT",
        *argv[:is_module],
    ]
    try:
        run.run(run.parse_args([*options, "--", *argv[is_module:]]))
    except ChildFailedError as error:
        for rank, failure in sorted(error.failures.items()):
            code = failure.exitcode
            how = f"exited with {code}" if code >= 0 else f"was killed by {failure.signal_name()}"
            sys.stderr.write(f"Rank {rank} on {os.uname().nodename} {how}.\n")
        return max(1, *(failure.exitcode for failure in error.failures.values()))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
