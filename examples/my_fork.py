"""A metric with saved state, and a new kind of sink. A config switches them on:

callbacks:
  - {name: examples.my_fork.SmoothedLoss, args: {decay: 0.9}}
sinks:
  - {name: examples.my_fork.CsvSink, args: {path: "${save_folder}/losses.csv"}}
"""

from pathlib import Path

from olmo_resume import Callback, Sink


class SmoothedLoss(Callback):
    def __init__(self, decay=0.99):
        self.decay, self.average = decay, None

    def after_step(self, step):
        before = step.loss if self.average is None else self.average
        self.average = self.decay * before + (1 - self.decay) * step.loss
        step.log("train/SmoothedLoss", self.average)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class CsvSink(Sink):
    """Writes `step,loss` lines."""

    def __init__(self, path):
        self.path = Path(path)

    def start(self, step, last_step):
        # After a kill or a rollback, the steps after this one run again.
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        self.path.write_text("".join(line for line in lines if int(line.split(",")[0]) <= step))

    def row(self, row):
        with self.path.open("a") as file:
            file.write(f"{row['step']},{row['train/CrossEntropyLoss']}\n")
