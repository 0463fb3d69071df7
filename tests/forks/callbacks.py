"""Callbacks for the tests of forks."""

import torch

from olmo_resume import Callback


class Thaw(Callback):
    """Freezes a router for two steps, acting once each time: a resume must remember that."""

    def on_model(self, model):
        self.router = model.transformer.blocks[0].router

    def after_step(self, step):
        if step.number in (1, 3):
            self.router.requires_grad_(step.number == 3)


class Walk(Callback):
    """Its state is a tensor and a number."""

    def __init__(self):
        self.place, self.steps = torch.zeros(3), 0

    def after_step(self, step):
        self.place, self.steps = 0.9 * self.place + step.loss * torch.randn(3), self.steps + 1
        step.log("walk/distance", self.place.norm() / self.steps)

    def state_dict(self):
        return {"place": self.place, "steps": self.steps}

    def load_state_dict(self, state):
        self.place, self.steps = state["place"], state["steps"]


class Forgetful(Callback):
    def __init__(self):
        self.total = 0.0

    def after_step(self, step):
        self.total += step.loss
        step.log("my/total", self.total)


class HalfRestored(Walk):
    def load_state_dict(self, state):
        self.steps = state["steps"]
