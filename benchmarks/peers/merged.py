"""Our trainer as it would be with no promise: each expert takes all ranks' rows in one product.

That has larger products, and one gradient for each expert where the trainer has one for each
microbatch. It costs a reordering of the rows, as in other trainers. Run it with `determinism: off`.
"""

import sys
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.peers import ours
from olmo_resume.distributed.experts import ExpertRanks, Route
from olmo_resume.distributed.sums.experts import ExpertSums


class MergedRoute:
    def __init__(self, route: Route) -> None:
        self._route, counts = route, route.served
        self.served = counts.sum(0, keepdim=True)
        self.served_on_host = [[sum(each) for each in zip(*route.served_on_host, strict=True)]]
        numbers = torch.arange(counts.shape[1], device=counts.device).repeat(len(counts))
        experts = numbers.repeat_interleave(counts.flatten(), output_size=sum(route.received))
        self._order = experts.argsort(stable=True)
        self._places = self._order.argsort()

    def to_experts(self, rows: Tensor) -> tuple[Tensor, SimpleNamespace]:
        arriving, arrival = self._route.to_experts(rows)
        merged = torch.empty_like(arriving)

        def wait() -> None:
            arrival.wait()
            torch.index_select(arriving, 0, self._order, out=merged)

        return merged, SimpleNamespace(wait=wait)

    def to_tokens(self, rows: Tensor) -> tuple[Tensor, object]:
        return self._route.to_tokens(rows.index_select(0, self._places))


def merge() -> None:
    route, start = ExpertRanks.route, ExpertSums._start
    ExpertRanks.route = lambda *arguments: MergedRoute(route(*arguments))
    ExpertSums._start = lambda self, stack, terms: start(self, stack, terms.view(1, -1))


if __name__ == "__main__":
    merge()
    sys.exit(ours.main())
