"""Resumes a checkpoint with the real OLMo, in its own environment, and writes each step's metrics.

    python classic_driver.py CHECKPOINT fsdp|ddp SCRATCH_FOLDER [LAST_STEP]

The release has no training script, and OLMo's own wants a GPU, so this builds its Trainer.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from olmo.config import TrainConfig
from olmo.data import build_train_dataloader
from olmo.model import OLMo
from olmo.optim import build_optimizer, build_scheduler
from olmo.train import Trainer
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

checkpoint, strategy, scratch = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
overrides = [f"save_folder={scratch}", f"distributed_strategy={strategy}", "ddp={}"]
config = TrainConfig.load(checkpoint / "config.yaml", overrides)
config.save_interval_unsharded = 1000  # So that the last step is saved in that format.
config.model.precision = config.precision
config.device_train_batch_size = config.global_train_batch_size

device = torch.device("cpu")
torch.cuda.get_rng_state = torch.get_rng_state  # Each save asks for it.
dist.init_process_group("gloo", f"file://{scratch}/store", rank=0, world_size=1)
model = OLMo(config.model)
if strategy == "ddp":
    wrapped = DistributedDataParallel(model)
else:
    wrapped = FullyShardedDataParallel(model, use_orig_params=True, device_id=device)
rows = []


class Recording(Trainer):
    def train_step(self, *args, **kwargs):
        metrics = super().train_step(*args, **kwargs)
        rows.append({"step": self.global_step, **metrics})
        return metrics


trainer = Recording(
    cfg=config,
    epoch=config.epoch,
    model=model,
    dist_model=wrapped,
    optim=build_optimizer(config, wrapped),
    scheduler=build_scheduler(config),
    train_loader=build_train_dataloader(config),
    device=device,
    evaluators=[],
)
trainer.restore_checkpoint(checkpoint)
config.stop_at = int(sys.argv[4]) if sys.argv[4:] else trainer.max_steps
trainer.fit()
(scratch / "rows.json").write_text(json.dumps(rows))
dist.destroy_process_group()
