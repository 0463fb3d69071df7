"""What the tests of `ExactRun` share."""

import re

import torch

from olmo_resume.launch.local import LocalJob


def output_of(tmp_path, ranks, work, *arguments):
    log = tmp_path / "log"
    log.unlink(missing_ok=True)
    assert LocalJob(ranks, work, *arguments, log=log).wait(200) == [0] * ranks, log.read_text()
    return re.sub(r"(?m)^\[W.*\n", "", log.read_text())  # torch warns of a host with no name.


INPUTS = torch.randn(24, 5, generator=torch.Generator().manual_seed(0))


def layers():
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    return torch.nn.Sequential(linear(5, 7), tanh(), linear(7, 11), tanh(), linear(11, 1))
