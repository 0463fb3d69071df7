import os
import random
import re
import runpy
import signal
import sys
import time
import warnings

import pytest
import torch

import olmo_resume
from olmo_resume.checkpoint.reader import open_checkpoint
from olmo_resume.commands.main import main
from olmo_resume.launch.local import LocalJob
from tests.api_programs import INPUTS, layers, output_of
from tests.conftest import ROOT
from tests.optim.forks import Clipping
from tests.runs import saved_bytes
from tests.trainer.holding import Holding


def example(folder, step):
    runpy.run_path(str(ROOT / "examples/own_model.py"))["train"](folder, step)


def test_the_example_resumes_exactly_on_other_rank_counts(tmp_path):
    straight = output_of(tmp_path, 1, example, tmp_path / "a", 30)
    for ranks, step in ((2, 7), (3, 12), (2, 30)):
        moved = output_of(tmp_path, ranks, example, tmp_path / "b", step)
    assert moved.splitlines()[-3:] == straight.splitlines()[-3:]
    assert saved_bytes(tmp_path / "a") == saved_bytes(tmp_path / "b")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", straight)]
    assert losses[-1] < losses[0]
    assert main(["inspect", str(tmp_path / "b"), "--check"]) == 0


def exiting_during_a_slow_save(folder):
    from olmo_resume.checkpoint.background.commit import Committer

    commit = Committer.commit
    Committer.commit = lambda *arguments: time.sleep(1.5) or commit(*arguments)
    with olmo_resume.ExactRun(folder, instances=4, batch_size=2, microbatch_size=1) as run:
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        run.shard(model)
        run.restore(torch.optim.SGD(model.parameters()))
        run.save()
        sys.exit(0)


def test_leaving_by_an_exception_keeps_the_last_save(tmp_path):
    output_of(tmp_path, 1, exiting_during_a_slow_save, tmp_path / "run")
    assert saved_bytes(tmp_path / "run/step0")


def mistakes(folder):
    def start(seed=0, width=2, **options):
        sizes = {"instances": 4, "batch_size": 2, "microbatch_size": 1}
        with olmo_resume.ExactRun(folder, seed=seed, **sizes) as run:
            model = torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.Tanh())
            run.shard(model)
            try:
                run.restore(torch.optim.AdamW(model.parameters(), **options))
                run.save()
                run.backward(lambda _: model(torch.full((1, 2), torch.nan)).sum())
            except olmo_resume.OlmoResumeError as error:
                print(type(error).__name__, error)

    for options in ({}, {"seed": 1}, {"width": 3}, {"fused": True}):
        start(**options)


def test_mistakes_are_refused_by_name(tmp_path):
    lines = output_of(tmp_path, 1, mistakes, tmp_path / "run").splitlines()
    expected = ["TrainingError Step 1 has loss nan", "another seed", "another model", "foreach"]
    assert [phrase in line for phrase, line in zip(expected, lines, strict=True)] == [True] * 4
    with pytest.raises(olmo_resume.UserError, match="batch_size <= instances"):
        olmo_resume.ExactRun(tmp_path, instances=1, batch_size=2, microbatch_size=1)


class Average:
    """A part that holds sharded tensors and a whole one."""

    def __init__(self, model):
        self.weights = list(model.parameters())
        self.state = {"sums": [torch.zeros_like(p) for p in self.weights], "losses": torch.zeros(0)}

    @torch.no_grad()
    def add(self, loss):
        torch._foreach_add_(self.state["sums"], self.weights)
        self.state["losses"] = torch.cat([self.state["losses"], torch.tensor([loss])])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def several_optimizers(model):
    first, second, third = model[::2]
    optimizers = [
        torch.optim.Muon([second.weight], lr=0.05),
        torch.optim.Adafactor([first.weight, first.bias], lr=0.05),
        torch.optim.Adagrad([second.bias], lr=0.05, initial_accumulator_value=0.5),
        torch.optim.AdamW(third.parameters(), lr=0.05),
    ]
    return optimizers, torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [2, 5], 0.5)


def with_several_optimizers(folder, last_step):
    warnings.filterwarnings("error", module="torch.optim")
    with olmo_resume.ExactRun(folder, instances=24, batch_size=24, microbatch_size=5) as run:
        run.shard(model := layers(), [model[2]])
        optimizers, scheduler = several_optimizers(model)
        average = Average(model)
        if not run.restore(
            optimizers[:2], optimizers[2], last=optimizers[3], rate=scheduler, mean=average
        ):
            run.save()
        while run.step < last_step:
            result = run.backward(lambda at: model(INPUTS[at]).square().sum(), max_grad_norm=0.1)
            for each in (*optimizers, scheduler):
                each.step()
            average.add(result.loss)
        run.save()
        (folder / f"digest{run.rank}").write_text(run.digest())


def test_several_optimizers_and_a_part_with_tensors_resume_exactly_and_as_plain_torch(tmp_path):
    for name, ranks, last_step in (("a", 1, 7), ("b", 3, 3), ("b", 2, 7)):
        output_of(tmp_path, ranks, with_several_optimizers, tmp_path / name, last_step)
    digests = [(tmp_path / name).read_text() for name in ("a/digest0", "b/digest0", "b/digest1")]
    assert len(set(digests)) == 1
    assert saved_bytes(tmp_path / "a") == saved_bytes(tmp_path / "b")

    first, last, model = (
        open_checkpoint(tmp_path / "b/step0"),
        open_checkpoint(tmp_path / "b"),
        layers(),
    )
    model.load_state_dict({name: first.read(f"model/{name}") for name in model.state_dict()})
    (optimizers, scheduler), average = several_optimizers(model), Average(model)
    for _ in range(7):
        model.zero_grad()
        (loss := model(INPUTS).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for each in (*optimizers, scheduler):
            each.step()
        average.add(loss.item())
    found = [last.read(f"model/{name}") for name in model.state_dict()]
    found += [last.read("user/mean/sums/2"), last.read("user/mean/losses")]
    expected = [*model.parameters(), average.state["sums"][2], average.state["losses"]]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def leaving_by_an_exception(folder):
    def settings():
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        torchs = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()
        generators = torch.get_rng_state().tolist(), random.getstate()
        return handlers, torchs, generators, dict(os.environ), torch.distributed.is_initialized()

    torch.set_num_threads(2)
    before = settings()
    for optimizer, parts in ((Clipping, {}), (torch.optim.SGD, {"odd": Holding({"a": print})})):
        try:
            with olmo_resume.ExactRun(folder, instances=4, batch_size=2, microbatch_size=1) as run:
                run.shard(model := layers())
                run.restore(optimizer(model.parameters(), lr=0.1), **parts)
        except olmo_resume.UserError as error:
            print(error, flush=True)
        assert settings() == before
    signal.raise_signal(signal.SIGTERM)


def test_after_an_exception_the_process_is_as_it_was(tmp_path):
    job = LocalJob(1, leaving_by_an_exception, tmp_path / "run", log=tmp_path / "log")
    assert job.wait(200) == [-signal.SIGTERM], (tmp_path / "log").read_text()
    first, second = (tmp_path / "log").read_text().splitlines()[-2:]
    assert "Clipping couples parameters" in first and "its odd/a is a builtin_function" in second
