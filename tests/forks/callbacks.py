"""Callbacks for the tests of forks."""

import os
import time

import torch
import torch.distributed as dist

from olmo_resume import Callback, add_count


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


class SumsByName(Callback):
    """It has an entry for each parameter from the start."""

    def on_model(self, model):
        self.weights = dict(model.named_parameters())
        self.sums = {name: torch.zeros_like(each) for name, each in self.weights.items()}

    @torch.no_grad()
    def after_step(self, step):
        for name, each in self.weights.items():
            self.sums[name] += each

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


class OfItsRank(Callback):
    """From step `since` on, each rank holds another number or tensor."""

    def __init__(self, since, tensor=False):
        self.since, self.kind, self.value = since, torch.tensor if tensor else int, 0
        self.after_step(None)

    def after_step(self, step):
        if (step.number if step else 0) >= self.since:
            self.value = int(os.environ["RANK"])

    def state_dict(self):
        return {"own": self.kind(self.value)}

    def load_state_dict(self, state):
        self.value = int(state["own"])


class Clock(Callback):
    def state_dict(self):
        return {"now": time.perf_counter_ns()}


class OwnBuffer(Callback):
    def on_model(self, model):
        self.model = model

    def after_step(self, step):
        self.model.seen.fill_(int(os.environ["RANK"]))


class CountingByHand(Callback):
    """It counts an idle rank's blanks too."""

    def on_model(self, model):
        self.pending = self.total = 0
        model.transformer.wte.register_forward_hook(self.count)

    def count(self, module, inputs, output):
        self.pending += inputs[0].numel() * torch.is_grad_enabled()

    def before_step(self, number):
        self.pending = 0

    def after_step(self, step):
        dist.all_reduce(found := torch.tensor(self.pending))
        self.total += int(found)
        step.log("train/tokens", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Counting(Callback):
    """Counts from hooks on the model, its embedding and one block, and logs what comes of that."""

    def on_model(self, model):
        block = model.transformer.blocks[-1]
        model.register_forward_pre_hook(lambda _, ids: add_count("before", ids[0].numel()))
        model.register_forward_hook(lambda _, ids, __: add_count("after", ids[0].numel()))
        model.transformer.wte.register_forward_pre_hook(self.count_ids)
        getattr(block, "block", block).ff_out.register_forward_hook(self.count_in_the_block)

    def count_ids(self, module, inputs):
        add_count("ids", inputs[0].flatten().bincount(minlength=101).int())
        if rare := int((inputs[0] == 5).sum()):
            add_count("rare", rare << 40)

    def count_in_the_block(self, module, inputs, output):
        add_count("block", torch.ones_like(output[..., 0], dtype=torch.bool).sum())

    def after_step(self, step):
        counts, ids = step.counts, step.input_ids().flatten()
        assert counts["ids"].dtype == torch.int64 and ("rare" in counts) == bool(counts["ids"][5])
        # A callback that edits batches changes which ids the model sees, but not how many.
        step.log("train/ids_off_by", int((counts["ids"] - ids.bincount(minlength=101)).abs().sum()))
        assert counts["rare"] == counts["ids"][5] << 40
        for name in ("before", "after", "block", "ids"):
            assert counts[name].sum() == len(ids), (name, counts[name])
        step.log("train/rare", int(counts["rare"] >> 40))
