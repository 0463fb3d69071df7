"""An audit's passes: every rank runs the same microbatch, so one round gives a vote among all.

Ranks that exchange activations form a block, in which each has other work: its piece of the
sequences, and its experts. Every block then does the same. Where there are too few blocks, further
rounds shift the microbatches and the experts along within each.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from olmo_resume.data.batch import IGNORED, Batch
from olmo_resume.data.loader import StepData
from olmo_resume.distributed.sharding import Layout
from olmo_resume.engine import extra_passes
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.trainer.audit.vote import Finding, Trace, judge


@dataclass(frozen=True)
class Rota:
    """Who does which work in an audit. Pure."""

    layout: Layout
    devices: Sequence[str]  # Each rank's model. Two models need not give the same bits.

    @property
    def block(self) -> int:
        return math.lcm(self.layout.pieces, self.layout.expert_ranks)

    @property
    def shifts(self) -> list[int]:
        """Up to three, far apart so as to reach other nodes. A rank always keeps its piece."""
        pieces = self.layout.pieces
        places = self.block // pieces if self.block == self.layout.expert_ranks else 1
        return sorted({places * third // 3 * pieces for third in range(3)})

    def place(self, rank: int, shift: int) -> int:
        return (rank + shift) % self.block

    def work(self, rank: int, shift: int) -> Hashable:
        """Its place, and the device that has each place of its block."""
        first = rank - rank % self.block
        ranks = (first + (place - shift) % self.block for place in range(self.block))
        return self.place(rank, shift), tuple(self.devices[each] for each in ranks)

    def shifts_for(self, opinions: int) -> list[int]:
        """The fewest rounds in which so many blocks' ranks do each work, or as many as can."""
        return self.shifts[: -(-opinions * self.block // len(self.devices))]

    @property
    def compares_any(self) -> bool:
        ranks = range(len(self.devices))
        done = Counter(self.work(rank, shift) for shift in self.shifts_for(2) for rank in ranks)
        return max(done.values()) > 1


class Passes:
    """On the microbatches of a step, and the present weights. Collective, and so is making one."""

    def __init__(
        self,
        engine: TransformerEngine,
        rota: Rota,
        data: StepData,
        *,
        microbatch_size: int,
        loss_scale: float,
    ) -> None:
        self._engine = engine
        self._rota = rota
        self._start = data.start
        self._scale = loss_scale / (len(data.indices) * engine.config.model.max_sequence_length)
        pieces, count = rota.layout.pieces, -(-len(data.indices) // microbatch_size)
        # The first ranks hold these. Were they all one, its tokens might swamp a few experts.
        count = min(count, min(rota.block, engine.model.assignment.span) // pieces)
        self._batches = [
            _with_targets(engine.world.broadcast(data.microbatches.get(number), number * pieces))
            for number in range(count)
        ]
        self._traces: dict[int, list[Trace]] = {}  # By shift.

    def find(self) -> Finding | None:
        """Two opinions show a difference, and only then is a third one needed."""
        return self._judge(opinions=2) and self._judge(opinions=3)

    def any_repeats(self, finding: Finding) -> bool:
        """Whether any rank gives its own bits again. If none does, the cause is the code."""
        first = self._traces[0]
        again = self._run(0)
        end = finding.place + 1
        return any(first[n].marks[:end] == again[n].marks[:end] for n in finding.compared)

    def _judge(self, *, opinions: int) -> Finding | None:
        for shift in self._rota.shifts_for(opinions):
            if shift not in self._traces:
                self._traces[shift] = self._run(shift)
        return judge(trace for traces in self._traces.values() for trace in traces)

    def _run(self, shift: int) -> list[Trace]:
        engine, rota = self._engine, self._rota
        place = rota.place(engine.world.rank, shift)
        batch = self._batches[place // rota.layout.pieces % len(self._batches)]
        own = extra_passes.audit_pass(
            engine, batch, self._start, term=place, scale=self._scale, shift=shift
        )
        found = enumerate(engine.world.gather(own))
        return [Trace(rank, rota.work(rank, shift), marks) for rank, marks in found]


def _with_targets(batch: Batch | None) -> Batch:
    """With none, every gradient would be zero on any hardware."""
    assert batch is not None
    return replace(batch, labels=batch.input_ids) if (batch.labels == IGNORED).all() else batch
