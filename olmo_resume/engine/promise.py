"""What is done when users' code is found to hold state that no checkpoint brings back."""

import logging
from dataclasses import dataclass, field

from olmo_resume.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class Promise:
    """The run's `determinism`. Only `off` can be kept with such code. All ranks report alike."""

    determinism: str = "portable"
    rank: int = 0
    how_to_waive: str = "pass --determinism=off"
    broken_by: list[str] = field(default_factory=list)  # The causes that `off` has accepted.

    @property
    def is_waived(self) -> bool:
        return self.determinism == "off"

    def report(self, cause: str, advice: str) -> None:
        """Refuse to go on, or under `off` say so once. `cause` is a clause, `advice` sentences."""
        if not self.is_waived:
            raise UserError(
                f"This run cannot resume exactly: {cause}. {advice} To train all the same, and "
                f"let stops and rank counts change the result, {self.how_to_waive}."
            )
        if cause not in self.broken_by:
            self.broken_by.append(cause)
            if self.rank == 0:
                log.warning("Stops and rank counts will change this run: %s. %s", cause, advice)

    @property
    def record(self) -> dict[str, str]:
        """For the environment that a checkpoint and a start record."""
        return {"inexact": ", and ".join(self.broken_by[:3])} if self.broken_by else {}
