"""Runs a test's function on several real ranks."""

import pickle
import tempfile
from pathlib import Path

from olmo_resume.launch.local import LocalJob


def _call(work, arguments, folder):
    import torch

    from olmo_resume.distributed.world import join_world

    torch.set_num_threads(1)
    with join_world(120) as world:
        result = work(world, *arguments)
        (folder / f"{world.rank}.pickle").write_bytes(pickle.dumps(result))
        world.gather(None)


def on_ranks(ranks, work, *arguments, ranks_per_node=None, timeout=240):
    """Return what the module-level function `work(world, *arguments)` gave on each rank."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = folder / "log"
        job = LocalJob(
            ranks, _call, work, arguments, folder, log=log, ranks_per_node=ranks_per_node
        )
        assert job.wait(timeout) == [0] * ranks, log.read_text()
        return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
