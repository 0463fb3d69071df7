"""Optimizers as users write them, well and badly."""

import random

import numpy as np
import torch
import torch.distributed as dist


class Plain(torch.optim.Optimizer):
    """Subclasses give `change`, which is subtracted."""

    def __init__(self, params, lr, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            self.begin(group)
            for weight in group["params"]:
                if weight.grad is not None:
                    change = self.change(weight, self.state[weight], group)
                    weight.sub_(change + weight * group.get("weight_decay", 0), alpha=group["lr"])

    def begin(self, group):
        pass


class Rotating(Plain):
    """As SOAP does, it keeps lists of matrices, by columns as from QR, and counts by group."""

    def begin(self, group):
        group["count"] = group.get("count", 0) + 1

    def change(self, weight, state, group):
        gradient = weight.grad.reshape(len(weight), -1)
        covariance = state.setdefault("factors", [torch.eye(len(weight)), None])[0]
        covariance.lerp_(gradient @ gradient.T, 0.5)
        if group["count"] % 3 == 1 or state["factors"][1] is None:
            state["factors"][1], state["side"] = torch.linalg.qr(covariance).Q, "left"
        basis = state["factors"][{"left": 1}[state["side"]]]
        return (basis @ (basis.T @ gradient).tanh()).view_as(weight) / group["count"]


class Dicing(Plain):
    def change(self, weight, state, group):
        return weight.grad * (torch.rand_like(weight) + random.random() + np.random.rand())


class Clipping(Plain):
    """By the global norm, as LAMB does."""

    def change(self, weight, state, group):
        norms = [p.grad.norm() for each in self.param_groups for p in each["params"]]
        return weight.grad / torch.stack(norms).norm().clamp(min=1.0)


class Adapting(Plain):
    """As Prodigy does, it raises one step size for all once the weights have gone far enough."""

    def begin(self, group):
        group["weight_decay"] = 0.0  # Decay alone would take them far enough.
        if group is self.param_groups[0]:
            weights = [p for each in self.param_groups for p in each["params"]]
            starts = [self.state[p].setdefault("start", p.clone()) for p in weights]
            gone = sum((p.grad * (s - p)).sum() for p, s in zip(weights, starts, strict=True))
            size = gone.item() / sum(p.grad.abs().sum().item() for p in weights)
            group["size"] = max(group.get("size", 1e-6), size)

    def change(self, weight, state, group):
        return weight.grad.sign() * self.param_groups[0]["size"]


class Counting(Plain):
    calls = 0

    def change(self, weight, state, group):
        self.calls += 1
        return weight.grad / self.calls


class Renewing(Counting):
    """Its count acts only now and then."""

    def change(self, weight, state, group):
        self.calls += 1
        return weight.grad * (self.calls % 100 > 0)


class Remembering(Counting):
    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


class WithModes(Plain):
    def train(self):
        self.change = lambda weight, *_: weight.grad

    def eval(self):
        del self.change


class Averaging(Plain):
    """As a schedule-free one does, it trains at other weights than it is to be evaluated at."""

    def change(self, weight, state, group):
        state.setdefault("average", weight.clone()).lerp_(weight, 0.5)
        return weight.grad

    @torch.no_grad()
    def eval(self):
        for weight, state in self.state.items():
            weight.copy_(state["average"])


class AveragingUnused(Averaging):
    eval = None


class Relative(Plain):
    """It remembers the rate that it was made with."""

    def change(self, weight, state, group):
        state.setdefault("sum", torch.zeros_like(weight)).add_(weight.grad)
        return state["sum"] * (group["lr"] / self.defaults["lr"])


class Unseeded(Plain):
    def change(self, weight, state, group):
        return weight.grad * np.random.default_rng().random()


class Reducing(Plain):
    def change(self, weight, state, group):
        dist.all_reduce(weight.grad)
        return weight.grad


class Unscheduled(Plain):
    def begin(self, group):
        group["lr"] = self.defaults["lr"]

    def change(self, weight, state, group):
        return weight.grad


class Fitted(Plain):
    """It knows the model's sizes."""

    def change(self, weight, state, group):
        return weight.grad.view(2, 135) if group["param_names"] == ["wide"] else weight.grad


class FittedAndCounting(Fitted, Counting):
    def change(self, *arguments):
        return Fitted.change(self, *arguments) + Counting.change(self, *arguments)


class Undecayed(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["weight_decay"] = 0.0
        super().step()


class Hoarding(Plain):
    def change(self, weight, state, group):
        state["generator"] = torch.Generator()
        return weight.grad
