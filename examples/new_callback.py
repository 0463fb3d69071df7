"""A callback that changes training, and keeps a tensor. A config switches it on:

callbacks:
  - {name: examples.new_callback.CautiousSteps, args: {ratio: 1.5}}
"""

import torch

from olmo_resume import Callback


class CautiousSteps(Callback):
    """Holds each parameter's gradient near its usual norm, and hides a few input tokens."""

    def __init__(self, ratio=2.0, hidden=0.05):
        self.ratio, self.hidden, self.usual = ratio, hidden, None

    def on_model(self, model):
        self.parameters = dict(model.named_parameters())

    def edit_batch(self, batch):
        # torch's generator is keyed by the microbatch here, whichever rank has it.
        batch.input_ids[torch.rand(batch.input_ids.shape) < self.hidden] = 0

    def before_update(self, update):
        # These norms have the same bits on any number of ranks. `p.grad.norm()` would not.
        norms = torch.tensor([update.grad_norms.get(name, 0.0) for name in self.parameters])
        usual = norms if self.usual is None else torch.where(self.usual > 0, self.usual, norms)
        factors = (self.ratio * usual / (norms + 1e-12)).clamp(max=1)
        for parameter, factor in zip(self.parameters.values(), factors.tolist(), strict=True):
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        self.usual = usual.lerp(norms * factors, 0.1)
        update.log("optim/gradients_held_back", int(((factors < 1) & (norms > 0)).sum()))

    def state_dict(self):
        return {"usual": self.usual}

    def load_state_dict(self, state):
        self.usual = state["usual"]
