"""A new block: the built-in one, followed by a mixture of experts. A config switches it on:

model:
  custom: {name: examples.new_block.build_model, args: {experts: 4}}
"""

import torch
from torch import nn

from olmo_resume import add_loss, build_transformer


class WithExperts(nn.Module):
    def __init__(self, block, width, experts, balance):
        super().__init__()
        self.block, self.balance = block, balance
        self.norm, self.router = nn.RMSNorm(width), nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
            for _ in range(experts)
        )
        self.gate = nn.Parameter(torch.zeros(width))  # So the run starts as the built-in model's.

    def forward(self, x, *context):
        x = self.block(x, *context)
        tokens = self.norm(x).flatten(0, 1)
        odds = self.router(tokens).float().softmax(-1)
        best, chosen = odds.max(-1)
        shares = nn.functional.one_hot(chosen, len(self.experts)).float().mean(0)
        add_loss("BalanceLoss", len(self.experts) * (shares * odds.mean(0)).sum(), self.balance)

        mixed = torch.zeros_like(tokens)
        for number in chosen.unique().tolist():  # An expert with no tokens is never called.
            mine = chosen == number
            mixed[mine] = (self.experts[number](tokens[mine]) * best[mine, None]).to(mixed.dtype)
        return x + self.gate * mixed.view_as(x)


def build_model(config, experts=4, balance=0.01):
    model = build_transformer(config)
    blocks = model.transformer.blocks
    for number, block in enumerate(blocks):
        blocks[number] = WithExperts(block, config.model.d_model, experts, balance)
    return model
