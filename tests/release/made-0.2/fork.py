"""A fork written against release 0.2: a model with a buffer and a loss, and a callback."""

from collections import deque

import torch

from olmo_resume import Callback, add_loss, build_transformer


class Gated(torch.nn.Module):
    def __init__(self, block, width):
        super().__init__()
        self.block, self.gate = block, torch.nn.Parameter(torch.ones(width))
        self.register_buffer("shift", torch.randn(width) / 10)

    def forward(self, x, *context):
        x = self.block(x, *context) * self.gate + self.shift
        add_loss("Size", x.square().mean(), 0.1)
        return x


def build_model(config):
    model = build_transformer(config)
    model.transformer.blocks[0] = Gated(model.transformer.blocks[0], config.model.d_model)
    return model


class Norms(Callback):
    def __init__(self):
        self.sums, self.last = torch.zeros(()), deque(maxlen=2)

    def before_update(self, update):
        self.last.append(sum(update.grad_norms.values()))
        self.sums += sum(self.last)
        update.log("fork/sums", self.sums.item())

    def state_dict(self):
        return {"sums": self.sums, "last": self.last}

    def load_state_dict(self, state):
        self.sums, self.last = state["sums"], state["last"]
