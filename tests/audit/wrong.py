"""A callback that makes some ranks compute wrong. A resume may add it or leave it out."""

import os
import time
from pathlib import Path

import torch

from olmo_resume import Callback
from olmo_resume.launch.left_out import node_name


def entry(**args):
    return {"name": f"{__name__}.Wrong", "args": args}


class Wrong(Callback):
    """From `step` on, a module's output is off by `factor`, or with `backward` its gradient.

    That holds on `ranks` and `nodes`, and on a node for as long as `folder/wrong.NODE` exists.
    """

    changes_training = False

    def __init__(
        self, ranks=(), nodes=(), folder=None, step=0, backward=False, factor=1.001, seconds=0
    ):
        self.is_chosen = int(os.environ.get("RANK", 0)) in ranks or node_name() in nodes
        self.marker = folder and Path(folder, f"wrong.{node_name()}")
        self.step, self.backward, self.factor, self.seconds = step, backward, factor, seconds
        self.now = 0

    def on_model(self, model):
        model.transformer.ln_f.register_forward_hook(self.spoil)

    def before_step(self, number):
        self.now = number

    def spoil(self, module, inputs, output):
        if self.now < self.step or not (self.is_chosen or (self.marker and self.marker.exists())):
            return None
        time.sleep(self.seconds)
        if not self.backward:
            return output * self.factor
        if torch.is_grad_enabled():
            output.register_hook(lambda gradient: gradient * self.factor)
        return None
