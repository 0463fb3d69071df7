import re
import runpy
import sys
import time

import pytest
import torch

import olmo_resume
from olmo_resume.cli.main import main
from olmo_resume.launch.local import LocalJob
from tests.conftest import ROOT
from tests.runs import saved_bytes


def example(folder, step):
    runpy.run_path(str(ROOT / "examples/own_model.py"))["train"](folder, step)


def output_of(tmp_path, ranks, work, *arguments):
    log = tmp_path / "log"
    log.unlink(missing_ok=True)
    assert LocalJob(ranks, work, *arguments, log=log).wait(200) == [0] * ranks, log.read_text()
    return log.read_text()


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
