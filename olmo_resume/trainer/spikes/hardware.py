"""Records the hardware's faults, and ends a job in which they recur."""

from dataclasses import dataclass

from olmo_resume.config import SpikesConfig
from olmo_resume.distributed.world import World
from olmo_resume.engine.state_digests import HardwareFault
from olmo_resume.errors import OlmoResumeError
from olmo_resume.runs.recorder import Recorder


@dataclass
class HardwareFaults:
    settings: SpikesConfig
    world: World
    recorder: Recorder
    count: int = 0  # In this job.

    def note(self, fault: HardwareFault, step: int) -> None:
        """Hardware that is often seen to err also errs where nothing looks."""
        hosts = sorted({self.world.hosts[rank] for rank in fault.ranks})
        found = {"cause": "hardware", "detail": fault.detail, "ranks": fault.ranks, "hosts": hosts}
        self.recorder.event("spike", step, kind="onset", onset=step, **found)
        self.recorder.warn("Hardware fault at step %d: %s.", step, fault.detail)
        self.count += 1
        if self.count > self.settings.max_rollbacks:
            raise OlmoResumeError(
                f"{fault} At step {step}, it is fault {self.count} of this job, and beyond "
                "spikes.max_rollbacks. If a callback changes the weights, have it do so in "
                "after_step, or set its changes_training to True."
            )
