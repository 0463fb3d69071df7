"""The OLMoE of `transformers` under a bare FSDP2 loop, with its default kernels and its loss."""

import itertools
import sys

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from benchmarks.peers.turn import Turn, join_group
from olmo_resume.compat.huggingface.settings import to_hf_config
from olmo_resume.config import load_config


def main() -> None:
    device, config = join_group(), load_config(sys.argv[1], sys.argv[2:])
    settings = to_hf_config(config.model, "olmoe", "float32")
    settings |= {"output_router_logits": True, "use_cache": False}
    torch.manual_seed(config.seed)
    with device:
        model = transformers.OlmoeForCausalLM(transformers.OlmoeConfig(**settings)).train()
    dtype = torch.float32 if config.precision == "fp32" else torch.bfloat16
    if config.compile is not None:
        for layer in model.model.layers:
            layer.compile()
    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    adam = config.optimizer
    optimizer = torch.optim.AdamW(
        model.parameters(), adam.learning_rate, adam.betas, adam.eps, fused=True
    )
    tokens = np.fromfile(config.data.paths[0], config.data.memmap_dtype).astype(np.int64)
    shape = config.global_train_batch_size, config.model.max_sequence_length
    turn = Turn(sum(parameter.numel() for parameter in model.parameters()))
    for batch in itertools.cycle(torch.from_numpy(tokens).to(device).view(-1, *shape)):
        turn.wait()
        mine = batch.chunk(dist.get_world_size())[dist.get_rank()]
        microbatches = mine.split(config.device_train_microbatch_size)
        for ids in microbatches:
            (model(ids, labels=ids).loss / len(microbatches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
