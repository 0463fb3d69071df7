"""Run folders written by the real RunLog, with made-up numbers."""

import math
import random

from olmo_resume.config import config_from_dict, config_to_yaml
from olmo_resume.runs.runlog import RunLog

CE, Z = "train/CrossEntropyLoss", "train/ZLoss"
ENVIRONMENT = {"device": "cpu", "torch": "2.13.0", "threads": 1, "determinism": "portable"}


def row(step, *, noise=1.0, batch=16, masked=0, time=None, **values):
    """A falling loss with noise, the same for the same step."""
    draw = random.Random(step)
    loss = 2 + 3 * math.exp(-step / 300) + 0.05 * noise * draw.gauss(0, 1)
    return {
        "step": step,
        CE: loss,
        "train/Perplexity": math.exp(loss),
        Z: 1e-3 * (1 + 0.02 * noise * draw.gauss(0, 1)),
        "optim/total_grad_norm": math.exp(0.2 * draw.gauss(0, 1)),
        "optim/learning_rate_group0": 1e-3 / (1 + step / 500),
        "optim/updates": step,
        "data/digest": f"{draw.getrandbits(64):016x}",
        "state/digest": f"{draw.getrandbits(64):016x}",
        "data/batch_size": batch,
        "data/masked_instances": masked,
        "data/mean_document_length": 100 + draw.gauss(0, 5),
        "throughput/tokens_per_second": 1e5 + 1e3 * draw.gauss(0, 1),
        "throughput/step_seconds": 1.0,
        "throughput/time": 1000.0 + step if time is None else time,
    } | values


class FakeRun(RunLog):
    """Keeps a clock of its own: a step takes one second, and a start two."""

    def __init__(self, folder, settings=None, **start):
        super().__init__(folder)
        self.clock, self.step = 1000.0, 0
        self.launch(settings, **start)

    def launch(self, settings=None, **start):
        self.note("start", **{"ranks": 2, "environment": ENVIRONMENT, "data": "abc"} | start)
        config = config_from_dict({"tokenizer": {"identifier": "bytes"}} | (settings or {}))
        (self.folder / "config.yaml").write_text(config_to_yaml(config))
        self.clock += 2

    def note(self, name, **fields):
        self.event(name, self.step, time=self.clock, **fields)
        return self

    def train(self, until, **values):
        for self.step in range(self.step + 1, until + 1):  # noqa: B020
            self.clock += 1
            own = {key: at(self.step) if callable(at) else at for key, at in values.items()}
            self.append(row(self.step, time=self.clock, **own), [self.step])
        return self

    def resume(self, step, *, changes=(), reasons=(), settings=None, down=0, **start):
        self.step, self.clock = step, self.clock + down
        self.launch(settings, **start)
        self.rewind(step, name := f"resume-{self.clock}")
        reasons = [*(f"{key} changed" for key, *_ in changes), *reasons]
        self.note("resume", exact=not reasons, reasons=reasons, abandoned=name)
        if changes:
            fields = ("key", "old", "new", "kind")
            listed = [dict(zip(fields, (*at, "training"), strict=False)) for at in changes]
            self.note("change", changes=listed)
        return self

    def roll_back(self, onset, to_step):
        name = f"rollback-{self.clock}"
        self.note("rollback", onset=onset, to_step=to_step, skip=[onset, self.step], abandoned=name)
        self.rewind(to_step, name)
        self.step = to_step
        return self


def failing(folder):
    """A run that loses a node, gains one, has a wrong rank, is killed, and fails."""
    run, times = FakeRun(folder), {"throughput/training_seconds": float}

    def recover(step, kind, cause, *, steps=0, seconds=5.0):
        noticed = run.clock + 1
        run.resume(step, down=3)
        run.note("recovery", kind=kind, cause=cause, noticed=noticed, seconds=seconds, steps=steps)

    run.train(20, **times)
    recover(18, "node lost", "Node <b> is lost.", steps=2)
    run.train(30, **times)
    recover(30, "node joined", "Node c joins the job.")
    run.train(45, **times)
    detail = "The audit after step 45 found that rank 1 on c (cpu) gave other bits than the others"
    run.note("audit", result="failed", detail=detail, ranks=[1], to_step=35, steps=15)
    recover(30, "node left out", "Node c is left out.", steps=15, seconds=10.0)
    run.train(77, **times).resume(70, down=60).train(100, **times)
    run.note("stop", state="failed", reason="Step 101 is not finite.").close()
    return folder


def damage(content, draw):
    """The content after one of the accidents that befall files."""
    at = draw.randrange(len(content))
    junk = [b"\0" * 40, b"\n", b"[" * 5000, b"null", b"-1e999", b'"', b"\xff\xfe", b"9" * 5000]
    words = [
        b"null",
        b"[]",
        b"{}",
        b'"x"',
        b"-1",
        b"NaN",
        b"1e308",
        b"true",
        b"9" * 30,
        b'"\\ud800"',
    ]
    colon = content.find(b": ", at) + 2
    return draw.choice(
        [
            content[:at],
            content[at:],
            content[:at] + draw.choice(junk) + content[at:],
            content[:at] + bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :],
            content + content[at:],
            *[content[:colon] + draw.choice(words) + b', "was": ' + content[colon:]] * 4,
        ]
    )
