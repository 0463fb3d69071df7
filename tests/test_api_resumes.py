"""An `ExactRun` whose program lists things in another order, or keeps what no checkpoint holds."""

import json
import random
import re
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.optim import SGD, Adafactor, AdamW, lr_scheduler

from olmo_resume import ExactRun, UserError, add_count
from olmo_resume.engine.engine import Engine
from tests.api_programs import INPUTS, layers, output_of
from tests.optim.forks import Counting, Plain
from tests.runs import saved_bytes
from tests.trainer.holding import Holding


def groups(model, order, rates=(0.05, 0.01, 0.02), decays=(0.3, 0.0, 0.1)):
    return [
        {"params": [*model[2 * n].parameters()], "lr": rates[n], "weight_decay": decays[n]}
        for n in order
    ]


def chained(model, order):
    optimizer = AdamW(groups(model, order))
    warmup = lr_scheduler.LambdaLR(optimizer, [lambda step, n=n: step / (2 + n) for n in order])
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 4)
    return [optimizer], {"rate": lr_scheduler.SequentialLR(optimizer, [warmup, decay], [3])}


class Halving:
    """A scheduler of the user's own."""

    def __init__(self, optimizer):
        self.groups, self.steps = optimizer.param_groups, 0
        self.peaks = [group["lr"] for group in self.groups]

    def step(self):
        self.steps += 1
        for group, peak in zip(self.groups, self.peaks, strict=True):
            group["lr"] = peak / 2**self.steps

    def state_dict(self):
        return {"steps": self.steps, "peaks": self.peaks}

    def load_state_dict(self, state):
        vars(self).update(state)


def by_rate_alone(model, order):
    optimizer = Adafactor(groups(model, order, decays=(0, 0, 0)))
    return [optimizer], {"rate": Halving(optimizer)}


def several(model, order):
    kinds = AdamW, AdamW, SGD
    made = {n: kinds[n]([group]) for n, group in zip(order, groups(model, order), strict=True)}
    return [*made.values()], {"rate": lr_scheduler.LambdaLR(made[0], lambda step: 1 / (1 + step))}


PROGRAMS = {each.__name__: each for each in (chained, by_rate_alone, several)}


def train(folder, last, build, model=layers, during=None, **options):
    """Return the last step's result, or the refusal."""
    with ExactRun(folder, instances=24, batch_size=15, microbatch_size=5, **options) as run:
        run.shard(net := model())

        def loss_of(indices):
            add_count("seen", indices.bincount(minlength=24))
            return net(INPUTS[indices] + random.random()).square().sum()

        try:
            optimizers, parts = build(net)
            run.restore(optimizers, **parts)
            while run.step < last:
                result = run.backward(loss_of)
                for each in (*optimizers, *parts.values()):
                    getattr(each, "step", int)()
                if during:
                    during(run, parts)
            run.save()
        except UserError as error:
            return f"Refused after step {run.step}: {error}"
        return result.counts["seen"].nonzero().flatten().tolist() == sorted(result.indices)


@contextmanager
def saving_no_members():
    """As the released code did."""
    contents = Engine.contents

    def without(*arguments):
        description, tensors = contents(*arguments)
        del description.parts["schedulers"]
        for part in description.parts.values():
            part.pop("members", None)
        return description, tensors

    with mock.patch.object(Engine, "contents", without):
        yield


def in_order(program, *order):
    return lambda model: program(model, order)


def straight(folder):
    for name, program in PROGRAMS.items():
        assert train(folder / name, 5, in_order(program, 0, 1, 2)) is True


class ScheduleFree(Plain):
    def eval(self):
        pass

    def change(self, weight, state, group):
        return weight.grad


class Normalizing(ScheduleFree):
    def change(self, weight, state, group):
        return weight.grad / weight.grad.norm()


def from_zero(kind):
    def build(model):
        optimizer = kind(model.parameters(), lr=0.1)
        return [optimizer], {"rate": lr_scheduler.LambdaLR(optimizer, lambda step: step / 5)}

    return build


def normed():
    return torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh())


def with_unsaved(change):
    """A model whose every pass gives a non-persistent buffer what `change` makes of it."""

    def model():
        net = layers()
        net.register_buffer("kept", torch.zeros(1, dtype=torch.complex64), persistent=False)
        net.register_forward_pre_hook(lambda net, _: setattr(net, "kept", change(net.kept)))
        return net

    return model


def note_rank(run, parts):
    parts["part"].state["rank"] = run.rank


INEXACT = {
    "batch norm": {"build": from_zero(SGD), "model": normed},
    "counter": {"build": from_zero(SGD), "model": with_unsaved(lambda kept: kept + 1)},
    "hidden state": {"build": from_zero(Counting)},
    "not elementwise": {"build": from_zero(Normalizing)},
    "by rank": {
        "build": lambda m: ([SGD(m.parameters())], {"part": Holding({})}),
        "during": note_rank,
    },
}


def moved_parameter(model):
    listed = groups(model, (0, 1, 2))
    listed[1]["params"].append(listed[0]["params"].pop())
    return [optimizer := Adafactor(listed)], {"rate": Halving(optimizer)}


def changing_list(model, order):
    optimizer = AdamW(groups(model, order))
    return [optimizer], {"part": Holding({"by group": [0, 0, 0]})}


def note_steps(run, parts):
    parts["part"].state["by group"] = [1, 2, 3]


def other_scheduler(model):
    optimizers, _ = several(model, (1, 0, 2))
    return optimizers, {"rate": lr_scheduler.LambdaLR(optimizers[0], lambda step: 1.0)}


def stopped(folder):
    found = {}
    for name, program in PROGRAMS.items():
        for kind, saving in (("new", nullcontext), ("released", saving_no_members)):
            with saving():
                train(folder / f"{name} {kind}", 2, in_order(program, 0, 1, 2))
            found[name, kind] = train(folder / f"{name} {kind}", 5, in_order(program, 2, 0, 1))
    found = {" ".join(key): each for key, each in found.items()}
    found["moved"] = train(folder / "by_rate_alone new", 6, moved_parameter)
    found["scheduler"] = train(folder / "several new", 6, other_scheduler)
    for name, last, order in (("", 1, (0, 1, 2)), ("list", 2, (1, 0, 2)), ("back", 2, (0, 1, 2))):
        build = in_order(changing_list, *order)
        found[name] = train(folder / "list", last, build, during=note_steps)
    found["schedule-free"] = train(folder / "free", 2, from_zero(ScheduleFree))
    caches = {"filled": torch.ones_like, "growing": lambda kept: kept.new_ones(len(kept) + 1)}
    for name, change in caches.items():
        found[name] = train(folder / name, 3, from_zero(SGD), with_unsaved(change))
    for name, arguments in INEXACT.items():
        found[name] = train(folder / name, 3, **arguments)
        found[f"{name}, off"] = train(folder / name, 3, **arguments, determinism="off")
    (folder / "found").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    output_of(folder, 1, straight, folder)
    output_of(folder, 2, stopped, folder)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return json.loads((folder / "found").read_text())


@pytest.mark.parametrize("kind", ["new", "released"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_parameter_keeps_its_settings_in_any_order(folder, found, name, kind):
    assert found[f"{name} {kind}"] is True  # And an idle rank's blank was not counted.
    assert saved_bytes(folder / name) == saved_bytes(folder / f"{name} {kind}")


def test_what_could_not_keep_its_settings_is_refused(found):
    assert "has 0.bias in another parameter group" in found["moved"]
    assert "another optimizer for a scheduler" in found["scheduler"]
    assert "part['by group'] may hold a value for each" in found["list"] and found["back"] is True


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("batch norm", "step 0: .* a pass changes the buffer model.1."),
        ("counter", "step 1: .* every step changes the non-persistent buffer model.kept"),
        ("hidden state", "step 0: .* Counting has hidden state"),
        ("not elementwise", "step 0: .* Normalizing steps on shards"),
        ("by rank", "step 1: .* has another 'part' on different ranks"),
    ],
)
def test_state_that_no_checkpoint_holds_needs_determinism_off(found, name, cause):
    assert re.search(f'{cause}.*determinism="off"', found[name]), found[name]
    assert found[f"{name}, off"] is True and found["schedule-free"] is True


def test_a_cache_may_be_filled_and_may_grow(found):
    assert found["filled"] is True and found["growing"] is True
