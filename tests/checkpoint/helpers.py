"""A made-up training state that is a function of the step, and short ways to save and load it."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from olmo_resume.checkpoint import layout
from olmo_resume.checkpoint.branches import Branch, run_tag
from olmo_resume.checkpoint.source import Description
from olmo_resume.checkpoint.store import CheckpointStore
from olmo_resume.config import CheckpointConfig, TrainConfig
from olmo_resume.distributed.shards import Shard
from olmo_resume.distributed.world import describe_world
from olmo_resume.progress import Progress
from olmo_resume.resume.decide import StartContext, decide

SHAPES = {
    "model/wide": ((101, 700), torch.float32),  # Several blocks, and rows that nothing divides.
    "model/odd": ((7, 3), torch.bfloat16),
    "model/one_row": ((1, 5), torch.float32),
    "model/empty": ((0, 4), torch.float32),
    "exp_avg/wide": ((101, 700), torch.float32),
    "exp_avg/vector": ((11,), torch.float64),
    "exp_avg/scalar": ((), torch.int64),
}


def whole_state(step):
    generator = torch.Generator().manual_seed(step)
    return {
        name: (1000 * torch.randn(shape, generator=generator)).to(dtype)
        for name, (shape, dtype) in SHAPES.items()
    }


def split(state, rank, ranks):
    shards = {}
    for name, tensor in state.items():
        if tensor.ndim == 0:
            shards[name] = Shard(tensor.clone(), (), primary=rank == 0)
        else:
            rows = -(-len(tensor) // ranks)
            first = min(rank * rows, len(tensor))
            shards[name] = Shard(tensor[first : first + rows].clone(), tuple(tensor.shape), first)
    return shards


def make_store(world, folder, *, keep=-1, remote=None, hang_timeout=60.0, **checkpoint):
    config = TrainConfig(
        save_folder=str(folder),
        remote_save_folder=remote and str(remote),
        save_num_checkpoints_to_keep=keep,
        hang_timeout=hang_timeout,
        checkpoint=CheckpointConfig(**checkpoint),
    )
    return CheckpointStore(config, world)


def save(store, world, step, *, wait=True, ephemeral=False, run_id="run", tag=0, **options):
    shards = split(whole_state(step + 1000 * tag), world.rank, world.size)
    about = Description(Progress(step=step), run_id, parts={"tag": tag})
    store.save(about, shards, b"rank %d" % world.rank, ephemeral=ephemeral, **options)
    if wait:
        store.wait()
    return shards


def loader(world):
    """Loads a source, checks every bit, and gives its step plus 1000 times its tag."""

    def load(source):
        seed = source.description.progress.step + 1000 * source.description.parts["tag"]
        expected = split(whole_state(seed), world.rank, world.size)
        targets = {name: s.holding(torch.zeros_like(s.local)) for name, s in expected.items()}
        with world.raise_on_all_ranks():
            source.load(targets)
        for name, shard in expected.items():
            assert torch.equal(targets[name].local, shard.local), name
        saved_here = world.rank < source.manifest.head.ranks
        assert source.rank_state(world.rank) == (b"rank %d" % world.rank if saved_here else None)
        return seed

    return load


def fill(world, folder, steps, **options):
    store = make_store(world, folder, **options)
    for step in steps:
        save(store, world, step)
    store.close()


def resume(world, folder, **options):
    return make_store(world, folder, **options).restore_newest(loader(world))


def go_back(store, step, name, run_id="run"):
    """Begin a branch at this step, as a start that names its checkpoint does."""
    tip = store.catalog().tree.tip(run_id)
    branch = Branch(store.shared_now_ns(), step, run_tag(run_id), name, tip)
    store.follow(run_id, branch.id, [branch])


def start_over(store, run_id="new", overwrite=True):
    """Do to the folders what a start from new weights does."""
    config = replace(store._config, save_overwrite=overwrite)
    catalog = store.catalog()
    plan = decide(catalog, config, StartContext(store.shared_now_ns(), run_id), None)
    store.follow(plan.run_id, plan.branch, plan.new)


def is_native(location):
    return bool(layout.find(str(location)).current)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def flip(path, at=None, bit=1):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= bit
    path.write_bytes(content)


@contextmanager
def lone_world():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield describe_world(torch.device("cpu"), dist.HashStore(), timedelta(seconds=60))
    finally:
        dist.destroy_process_group()
