"""A new optimizer, written as for one device. A config switches it on:

optimizer:
  custom: {name: examples.new_optimizer.NoisyRowNorm, args: {noise: 0.1}}

It reduces over whole tensors, keeps its momentum in bf16, counts its steps in Python, and draws
random numbers. The run is still the same on any number of ranks.
"""

import torch


class NoisyRowNorm(torch.optim.Optimizer):
    """Momentum with each row scaled to a unit mean square, and noise that dies away."""

    def __init__(self, params, lr, momentum=0.9, noise=0.1, weight_decay=0.0):
        defaults = {"lr": lr, "momentum": momentum, "noise": noise, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, self.state[weight], group)

    def _update(self, weight, state, group):
        if not state:
            state.update(steps=0, mean=torch.zeros_like(weight, dtype=torch.bfloat16))
        state["steps"] += 1
        mean = state["mean"].float().lerp_(weight.grad, 1 - group["momentum"])
        state["mean"].copy_(mean)
        update = mean / (mean.square().mean(-1, keepdim=True).sqrt() + 1e-8)
        update += group["noise"] / state["steps"] * torch.randn_like(weight)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
