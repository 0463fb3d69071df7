"""Your own model and loop, with exact resume. Stop it anyhow, and start it on any rank count:

    torchrun --nproc-per-node=2 examples/own_model.py runs/own 25
    torchrun --nproc-per-node=3 examples/own_model.py runs/own 60

The last line's digest is that of a run straight to step 60.
"""

import sys

import torch
from torch import nn

from olmo_resume import ExactRun


def train(save_folder: str, last_step: int) -> None:
    inputs = torch.randn(500, 8, generator=torch.Generator().manual_seed(0))
    targets = inputs.sin().sum(1, keepdim=True)

    with ExactRun(save_folder, instances=len(inputs), batch_size=40, microbatch_size=8) as run:
        hidden = nn.Sequential(nn.Linear(8, 50), nn.GELU(), nn.Dropout(0.1))
        model = nn.Sequential(hidden, nn.Linear(50, 1))
        run.shard(model, units=[hidden])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, foreach=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
        run.restore(optimizer, scheduler=scheduler)

        def loss_of(indices: torch.Tensor) -> torch.Tensor:
            predicted = model(inputs[indices].to(run.device))
            return (predicted - targets[indices].to(run.device)).square().sum()

        while run.step < last_step:
            result = run.backward(loss_of, max_grad_norm=1.0)
            optimizer.step()
            scheduler.step()
            if run.step % 10 == 0 or run.step == last_step or result.stop_requested:
                run.save()
                if run.rank == 0:
                    print(f"step {run.step}: loss {result.loss:.6f}")
            if result.stop_requested:
                break

        digest = run.digest()
        if run.rank == 0:
            print(f"digest at step {run.step}: {digest}")


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
