"""Models for `model.custom`, sound and otherwise."""

import random
from types import SimpleNamespace

import torch
from torch import nn

from olmo_resume import add_loss, build_transformer


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.gate = nn.Linear(width, width), nn.Parameter(torch.zeros(()))
        self.register_buffer("half_", torch.full((width,), 0.5))

    def forward(self, x):
        out = x + self.gate * self.linear(x).tanh() * self.half_
        # After the output, so that its gradient is due before FSDP2 would gather the weight.
        add_loss("Penalty", self.linear.weight.square().mean(), weight=3.0)
        return out


class Own(nn.Module):
    """Nothing of the built-in model. A microbatch's first token picks its one expert."""

    def __init__(self, config, width=10):
        super().__init__()
        rows = config.model.vocab_size
        self.embedding = nn.Embedding(rows, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(2))
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(5))
        self.head = nn.Linear(width, rows, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Parameter(torch.eye(2))
        self.layers[0].linear.bias.requires_grad_(False)
        self.register_buffer("order", torch.arange(width).flip(0))

    def forward(self, input_ids):
        x = self.embedding(input_ids)[..., self.order]
        for layer in self.layers:
            x = layer(x)
        number = int(input_ids[0, 0]) % len(self.experts)
        x = self.experts[number](x)
        losses = {"Rare": x.square().mean()} if number == 1 else {}
        return SimpleNamespace(logits=self.head(x), losses=losses)


class Reaching(Own):
    """Uses a layer's weight outside the layer."""

    def __init__(self, config, early):
        super().__init__(config)
        self.early = early

    def forward(self, input_ids):
        if self.early:
            self.layers[0].linear(self.embedding(input_ids))
        output = super().forward(input_ids)
        add_loss("Size", self.layers[0].linear.weight.full_tensor().square().mean())
        return output


def unchanged(config):
    return build_transformer(config)


def new_head(config):
    model = build_transformer(config)
    model.transformer.ff_out = nn.Linear(config.model.d_model, config.model.vocab_size)
    return model


class Bigram(nn.Module):
    def __init__(self, config, fault=None):
        super().__init__()
        self.table, self.fault = nn.Embedding(*[config.model.vocab_size] * 2), fault
        self.calls, self.generator = 0, torch.Generator()
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("load", torch.zeros(()), persistent=False)
        if fault == "unfilled":
            self.hole = nn.Parameter(torch.empty(3))
        if fault == "meta":
            self.hole = nn.Linear(2, 2, device="meta")

    def forward(self, input_ids):
        logits = self.table(input_ids)
        match self.fault:
            case "tuple":
                return logits, None
            case "narrow":
                return logits[..., :7]
            case "last":
                return logits[:, -1]
            case "detached":
                return logits.detach()
            case "vector loss":
                add_loss("Wide", logits[0, 0])
            case "counter":
                self.calls += 1
                return logits * (1 + 0.01 * self.calls)
            case "generator":
                return logits + torch.rand(logits.shape, generator=self.generator)
            case "python":
                return logits * random.random()
            case "buffer":
                self.seen += 1
            case "late buffer" if input_ids.max() >= 64:  # Not on the trial's batches.
                self.seen += input_ids.sum()
            case "late counter" if input_ids.max() >= 64:
                self.calls += 1
                return logits * (1 + 0.01 * self.calls)
            case "unsaved buffer":
                self.load += 1
            case "cache":
                self.load = torch.ones(())
                self.generator.manual_seed(int(torch.randint(1000, ())))
                return logits * self.load + torch.rand(logits.shape, generator=self.generator)
        return logits


def nothing(config):
    pass


def without_forward(config):
    return nn.ModuleList([nn.Linear(2, 2)])


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Parameter(torch.zeros(2, base.out_features))
        self.register_buffer("scale", torch.tensor(0.5))

    def forward(self, x):
        return self.base(x) + self.scale * self.down(x) @ self.up


def adapted(config):
    """Only the adapters train. It takes the config for its `model` section."""
    config.n_layers += 1
    config.model.n_layers -= 1
    model = build_transformer(config.model).requires_grad_(False)
    for block in model.transformer.blocks[: config.n_layers]:
        block.attn_out = Adapter(block.attn_out)
    return model
