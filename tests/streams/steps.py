"""Runs one rank's steps and saves on the fake device, and prints what it found, as JSON.

python -m tests.streams.steps LAYOUT[/last][/FAULT] ...
"""

from benchmarks import fake_cuda  # isort: skip

import json
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from olmo_resume.checkpoint.snapshot import Snapshot
from olmo_resume.commands.plan.rehearsal import fake_rank
from olmo_resume.config import load_config
from olmo_resume.data.batch import Batch
from olmo_resume.data.loader import StepData
from olmo_resume.distributed import collectives, randomness
from olmo_resume.distributed.shards import share_out
from olmo_resume.distributed.transfer import Fetch
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.progress import Progress
from tests.streams.cases import FAULTS, LAYOUTS, LENGTH, RANKS_PER_NODE, SETTINGS
from tests.streams.device import Device

CONFIG = "configs/olmo2-7b-tuned.yaml"
_RUNTIME = SimpleNamespace(cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda _: 0)


class NeedsValues(Exception):
    """The step reads its sums. Fake ones have no values, so the update is begun by hand."""


def run(layout, rank, fault):
    config = replace(load_config(CONFIG, [*SETTINGS, *layout.overrides]), compile=None)
    nodes = tuple(each // RANKS_PER_NODE for each in range(layout.ranks))
    device, keyed, fetch = Device(nodes, rank), randomness.keyed, Fetch.get

    def keyed_on_real_generators(*key):
        with unset_fake_temporarily(), keyed(*key):
            return torch.enable_grad()

    def fetch_and_stop(self):
        fetch(self)
        device.host_reads()
        raise NeedsValues

    with (
        fake_cuda.an_a100(),
        device.installed(),
        fake_rank(nodes, fake_cuda.DEVICE, rank) as world,
        patch.object(torch.cuda, "cudart", lambda: _RUNTIME),
        patch.object(randomness, "keyed", keyed_on_real_generators),
        patch.object(Fetch, "get", fetch_and_stop),
        patch.multiple(collectives, _last_ended=None, _side_stream=None),
        fault.planted() if fault else nullcontext(),
    ):
        engine = TransformerEngine(config, world)
        with device:
            step_and_save(engine, layout.microbatches, device)
            if not fault:  # What a step leaves running must not disturb the next.
                step_and_save(engine, layout.microbatches, device)
    streams = len(device.streams_used)
    return {"faults": device.faults, "launches": device.launches, "streams": streams}


def step_and_save(engine, count, device):
    blank = Batch.blank(1, LENGTH)
    mine = engine.model.assignment.microbatches(count, engine.world.rank)
    data = StepData(Progress(), np.arange(count), {number: replace(blank) for number in mine})
    with suppress(NeedsValues):
        engine.measure(data, 1, blank)
    gradients = engine.model.gradients()
    engine.update(gradients, dict.fromkeys(gradients, 0.5), 1e-3)
    tensors = share_out(engine.tensors, engine.world.rank, engine.world.size)
    Snapshot(tensors, 0).capture(tensors, b"")
    device.host_reads()  # The thread that writes the file starts here.


def run_case(case):
    name, *options = case.split("/")
    rank = LAYOUTS[name].ranks - 1 if "last" in options else 0
    return run(LAYOUTS[name], rank, FAULTS.get(options[-1]) if options else None)


if __name__ == "__main__":
    print(json.dumps({case: run_case(case) for case in sys.argv[1:]}))
