"""An entry script, whose trainer also meets faults in places that no user's callback sees."""

import math
import os
import sys
from pathlib import Path

from olmo_resume.engine import extra_passes
from olmo_resume.trainer.job import Extension
from tests.launch.faults import meet
from tests.trainer import faults
from tests.trainer.faults import after


class Sabotage(Extension):
    def __init__(self, folder):
        self._folder = folder

    def wrap_stepper(self, job, stepper):
        if job.built is None:
            self._meet("recovery")
            # Both go on behind training once the call has returned.
            after(job.store, "snapshot", lambda *_: self._meet("snapshot"))
            after(job.store, "save", lambda *_: self._meet("save"))
            after(extra_passes, "audit_pass", lambda *_: self._meet("audit"))
            after(job.recorder, "status", lambda *_: self._meet("take-over"))
            after(job.checkpointer, "close", lambda *_: self._meet("close"))
        elif stepper.config.optimizer != job.built.config.optimizer:
            self._meet("stage")
        after(stepper, "read", lambda *_: job.state.steering.rollbacks and self._meet("rollback"))
        after(stepper, "read", lambda *_: self._meet("step"))
        after(stepper, "read", lambda *_: self._meet(f"step{job.state.progress.step + 1}"))
        return stepper

    def _meet(self, place):
        meet(self._folder, place)


if __name__ == "__main__":
    if "BAD_BATCH" in os.environ:
        faults.poison(int(os.environ["BAD_BATCH"]), math.nan)
    faults.plant(Sabotage(Path(sys.argv[1]).parent))
    sys.exit(faults.main(sys.argv[1:]))
