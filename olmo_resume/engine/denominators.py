"""What each instance's loss is divided by, under `loss_denominator: targets`."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from olmo_resume.data.batch import Batch
from olmo_resume.distributed.transfer import send
from olmo_resume.engine.measurement import exact_sum


class TargetCounts:
    """The batch is dealt out to `groups` like cards, and each group is a mean over its targets.

    OLMo-core does so with its ranks, and counts a filtered instance as all of its tokens. Every
    rank must make one, which costs a small all-reduce and no wait for the device.
    """

    def __init__(
        self, microbatches: Mapping[int, Batch], width: int, groups: int, device: torch.device
    ) -> None:
        self._width, self._groups = width, groups
        counts = np.zeros(groups, np.int64)
        for number, batch in microbatches.items():
            targets = np.array(batch.targets_by_instance(), np.int64)
            if batch.filtered is not None:
                targets[batch.filtered] = batch.labels.shape[1]
            np.add.at(counts, (number * width + np.arange(len(targets))) % groups, targets)
        total = send(counts.tolist(), device)
        dist.all_reduce(total)
        self._divisors = total.clamp(min=1) * groups

    def of_microbatch(self, number: int, size: int) -> Tensor:
        places = number * self._width + torch.arange(size, device=self._divisors.device)
        return self._divisors[places % self._groups]

    def mean(self, sums: np.ndarray) -> float:
        """Of the whole batch, from each instance's sum."""
        return exact_sum(sums / np.resize(self._divisors.cpu().numpy(), len(sums)))
