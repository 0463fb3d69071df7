"""The least that trains our model with stock FSDP2: no loader, logs, digests, saves or order.

It has the trainer's allocator settings and fused loss, the fastest attention and torch's fastest
AdamW, so the gap to it is the whole price of what the trainer adds.
"""

import itertools
import sys
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import sdpa_kernel

from benchmarks.peers.attention import fastest_attention
from benchmarks.peers.bare_muon import BareMuon
from benchmarks.peers.turn import Turn, join_group
from olmo_resume.config import TrainConfig, load_config
from olmo_resume.distributed.determinism import keep_freed_memory
from olmo_resume.distributed.world import describe_world
from olmo_resume.engine.kernel_choice import check_fused
from olmo_resume.kernels import selection
from olmo_resume.model.init import initialize
from olmo_resume.model.loss import IGNORED, LossSettings
from olmo_resume.model.transformer import Transformer


def main() -> None:
    keep_freed_memory()
    device, config = join_group(), load_config(sys.argv[1], sys.argv[2:])
    dtype = torch.float32 if config.precision == "fp32" else torch.bfloat16
    attention, backends = fastest_attention(config, device, dtype)
    print(f"Attention: {attention}, with torch's backends in the order {backends}")
    with sdpa_kernel(backends, set_priority=True):
        train(config, device, dtype, attention)


def train(config: TrainConfig, device: torch.device, dtype: torch.dtype, attention: str) -> None:
    model = Transformer(config.model, attention=attention)
    selection.use(check_fused(describe_world(device, dist.HashStore(), timedelta(minutes=10))))
    initialize(model, config.model, config.seed)
    for block in model.transformer.blocks:
        if config.compile is not None:
            block.compile()
    mesh, replicas = None, config.fsdp.hybrid_sharding_num_model_replicas
    if replicas:
        shape = replicas, dist.get_world_size() // replicas
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
    for unit in (*model.transformer.blocks, model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    settings = config.optimizer
    if settings.name == "muon":
        optimizer = BareMuon(model, config)
    else:
        optimizer = torch.optim.AdamW(
            model.parameters(), settings.learning_rate, settings.betas, settings.eps, fused=True
        )
    length = config.model.max_sequence_length
    tokens = np.fromfile(config.data.paths[0], config.data.memmap_dtype).astype(np.int64)
    steps = torch.from_numpy(tokens).to(device).view(-1, config.global_train_batch_size, length)
    scale = dist.get_world_size() / steps[0].numel()
    loss = LossSettings(scale, config.auxiliary_loss_multiplier, bool(config.fused_loss))
    turn = Turn(sum(parameter.numel() for parameter in model.parameters()))
    for batch in itertools.cycle(steps):
        turn.wait()
        mine = batch.chunk(dist.get_world_size())[dist.get_rank()]
        microbatches = mine.split(config.device_train_microbatch_size)
        for ids in microbatches:
            model.set_requires_all_reduce(ids is microbatches[-1])
            labels = ids.roll(-1, 1)
            labels[:, -1] = IGNORED
            model(ids, labels=labels, loss=loss).objective.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
