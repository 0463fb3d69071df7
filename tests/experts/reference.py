"""A mixture of experts written plainly, on one process and through autograd."""

import torch
import torch.nn.functional as F

from olmo_resume.model.block import Block
from olmo_resume.model.init import initialize
from olmo_resume.model.transformer import Transformer

ACTIVATIONS = {
    "swiglu": lambda h: h.chunk(2, -1)[0] * F.silu(h.chunk(2, -1)[1]),
    "gelu": F.gelu,
    "relu": F.relu,
}


class PlainMixture:
    """Takes the place of a block's MLP, and notes its losses and load."""

    def __init__(self, block, config):
        self.block, self.moe, self.activation = block, config.moe, config.activation_type
        self.real = None

    def __call__(self, x):
        block, moe, tokens = self.block, self.moe, x.flatten(0, 1)
        up, down = (stack.weight.chunk(moe.experts) for stack in block.experts.children())
        logits = tokens @ block.router.weight.T
        scores = logits.softmax(-1) if moe.scores == "softmax" else logits.sigmoid()
        self.load, results = torch.zeros(moe.experts, dtype=torch.int64), []
        for token, own, real in zip(tokens, scores, self.real, strict=True):
            biased = (own + block.router.bias).tolist()
            chosen = sorted(range(moe.experts), key=lambda e: (-biased[e], e))[: moe.top_k]
            weights = own[chosen] / own[chosen].sum() if moe.renormalize else own[chosen]
            each = [down[e] @ ACTIVATIONS[self.activation](up[e] @ token) for e in chosen]
            results.append(weights @ torch.stack(each))
            self.load[chosen] += int(real)
        shares = (scores / scores.sum(-1, keepdim=True))[self.real].mean(0)
        self.balance = moe.experts * (self.load / self.load.sum() * shares).sum()
        self.z = logits[self.real].logsumexp(-1).square().mean()
        mixed = torch.stack(results).view(x.shape)
        return mixed + Block._mlp(block, x) if moe.shared_experts else mixed


def reference_step(config, microbatches, bias):
    """The gradients of one step from the first weights, the load by layer, and the two losses."""
    model, moe = Transformer(config.model), config.model.moe
    initialize(model, config.model, config.seed)
    mixtures = []
    for index in config.model.expert_layers:
        block = model.transformer.blocks[index]
        block.router.bias.copy_(bias)
        block.__class__, block._mlp = Block, PlainMixture(block, config.model)
        mixtures.append(block._mlp)
    instances, load, losses = sum(len(batch.labels) for batch in microbatches), 0, 0
    for batch in microbatches:
        for mixture in mixtures:
            mixture.real = batch.input_ids.flatten() != config.model.pad_token_id
        logits = model(batch.input_ids).flatten(0, 1)
        entropy = F.cross_entropy(logits, batch.labels.flatten(), reduction="sum") / len(logits)
        own = torch.stack([torch.stack([each.balance, each.z]) for each in mixtures]).mean(0)
        share = len(batch.labels) / instances
        (share * (entropy + moe.balance_loss * own[0] + moe.z_loss * own[1])).backward()
        load = load + torch.stack([each.load for each in mixtures])
        losses = losses + share * own.detach()
    return {name: p.grad for name, p in model.named_parameters()}, load.tolist(), losses.tolist()
