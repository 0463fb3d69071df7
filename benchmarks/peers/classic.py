"""The trainer of ai2-olmo 0.6.0, under DDP, which is the only way that it runs on a CPU."""

import sys

from olmo.config import DDPConfig, DistributedStrategy, TrainConfig
from olmo.data import build_train_dataloader
from olmo.model import OLMo
from olmo.optim import build_optimizer, build_scheduler
from olmo.train import Trainer, fused_loss_fn
from olmo.util import clean_opt
from torch.nn.parallel import DistributedDataParallel

from benchmarks.peers.turn import Turn, join_group


class TrainerInTurns(Trainer):
    def train_step(self, *arguments, **keywords):
        self.turn.wait()
        return super().train_step(*arguments, **keywords)


def main() -> None:
    device = join_group()
    config = TrainConfig.load(sys.argv[1], [clean_opt(option) for option in sys.argv[2:]])
    config.distributed_strategy, config.ddp = DistributedStrategy.ddp, DDPConfig()
    config.model.precision, config.model.init_device = config.precision, device.type
    config.device_train_batch_size = config.global_train_batch_size
    model = OLMo(config.model)
    config.fused_loss = device.type == "cuda" and fused_loss_fn is not None  # It is flash-attn's.
    if config.compile is not None:
        for block in model.transformer.blocks:
            block.compile()
    wrapped = DistributedDataParallel(model)
    trainer = TrainerInTurns(
        cfg=config,
        model=model,
        dist_model=wrapped,
        optim=build_optimizer(config, wrapped),
        scheduler=build_scheduler(config),
        train_loader=build_train_dataloader(config),
        device=device,
        evaluators=[],
    )
    trainer.turn = Turn(model.num_params())
    trainer.fit()


if __name__ == "__main__":
    main()
