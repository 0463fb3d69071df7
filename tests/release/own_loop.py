"""A user's loop that any release can run: `own_loop.py FOLDER KIND LAST_STEP`.

Each kind but `plain` is one that the first release trained otherwise than plain torch does.
"""

import sys

import torch
from torch import nn

from olmo_resume import ExactRun

KINDS = "plain", "unused", "stale", "sharded"
INPUTS = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.hidden, self.out = nn.Sequential(nn.Linear(3, 5), nn.Tanh()), nn.Linear(5, 2)
        self.unused = nn.Parameter(torch.ones(2)) if kind == "unused" else None
        self.register_buffer("cache", torch.ones(1), persistent=False)

    def forward(self, indices):
        return self.out(self.hidden(INPUTS[indices])).square().sum()


def train(folder, kind, last_step):
    with ExactRun(folder, instances=8, batch_size=4, microbatch_size=2) as run:
        run.shard(model := Net(kind), [model.hidden])
        if kind == "stale":
            with torch.no_grad():
                model(torch.arange(2))
        optimizer_class = torch.optim.NAdam if kind == "sharded" else torch.optim.AdamW
        run.restore(optimizer := optimizer_class(model.parameters(), lr=0.1))
        while run.step < last_step:
            run.backward(model)
            optimizer.step()
        run.save()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
