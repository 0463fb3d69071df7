"""At which steps audits are due. Pure: no clock has a say, so the ranks need not agree on one."""

import math
from dataclasses import dataclass

from olmo_resume.config import TrainConfig

SHARE_OF_TIME = 0.01  # That audits may take under `auto`.
_COST_OF_A_ROUND = 1.5  # In a step's rounds. An audit's also takes checksums, and compares them.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    config: TrainConfig
    rounds_of_step: int
    rounds_of_audit: int

    @property
    def fewest_steps(self) -> int:
        """Between two audits under `auto`."""
        cost_steps = _COST_OF_A_ROUND * self.rounds_of_audit / self.rounds_of_step
        return math.ceil(cost_steps / SHARE_OF_TIME)

    def is_due(self, step: int, *, last_audited: int) -> bool:
        """`auto` waits for a save that is near, so that the checkpoint is an audited one."""
        config = self.config
        if isinstance(config.audit.interval, int):
            return step % config.audit.interval == 0
        intervals = filter(None, (config.save_interval, config.save_interval_ephemeral))
        steps_to_save = min((-step % interval for interval in intervals), default=0)
        save_is_near = 0 < steps_to_save < self.fewest_steps
        return step - last_audited >= self.fewest_steps and not save_is_near
