"""The one value that says how far a run has come."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Progress:
    """How far the run has come. The next batch and learning rate are computed from it."""

    step: int = 0
    epoch: int = 0
    position: int = 0  # Instances consumed in this epoch; counted, as the batch size may change.
    tokens: int = 0
    fast_forwarded: int = 0  # Batches passed over with no step, for any reason.

    @property
    def next_batch(self) -> int:
        """The next batch's number in the data stream: the next step's, until some are skipped."""
        return self.step + self.fast_forwarded + 1

    def aligned(self, batch_size: int, instances: int) -> "Progress":
        """Move to the next epoch if less than one batch is left in this one."""
        if self.position + batch_size > instances:
            return replace(self, epoch=self.epoch + 1, position=0)
        return self

    def after_step(self, batch_size: int, sequence_length: int) -> "Progress":
        """Account for one step on the batch at this aligned position."""
        return replace(
            self,
            step=self.step + 1,
            position=self.position + batch_size,
            tokens=self.tokens + batch_size * sequence_length,
        )

    def after_skipping(self, batches: int, batch_size: int, instances: int) -> "Progress":
        """Pass over whole batches, across epochs if need be. Step and tokens stay."""
        left = max(instances - self.position, 0) // batch_size
        epoch, position = self.epoch, self.position + batches * batch_size
        if batches > left:
            epochs, last = divmod(batches - left - 1, instances // batch_size)
            epoch, position = epoch + 1 + epochs, (last + 1) * batch_size
        return replace(
            self, epoch=epoch, position=position, fast_forwarded=self.fast_forwarded + batches
        )
