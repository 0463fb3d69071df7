"""What a checkpoint holds of a mixture: how far each file had been read at the last edit."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import msgspec
from msgspec import Struct

from olmo_resume.progress import Progress


class PlainEpoch(Struct, frozen=True):
    """Where OLMo's order stood when the run left it."""

    seed: int
    instances: int
    chunk: int
    epoch: int
    position: int


class Reading(Struct, frozen=True, omit_defaults=True):
    """What a file gave of its present pass in another order, or cut to another length."""

    length: int
    size: int
    taken: int = 0
    plain_start: int | None = None  # In OLMo's order, the number of the file's first instance.
    packs: str = ""


class Cursor(Struct, frozen=True, omit_defaults=True):
    """How far one file has been read."""

    key: str  # Of its content, and of which mention in its source this is.
    length: int = 0  # Tokens an instance,
    size: int = 0  # and instances.
    passes: int = 0  # Those before the present one.
    taken: int = 0  # Instances that the present pass is done with. It ends with its source's.
    earlier: tuple[Reading, ...] = ()
    overlapping: int = 0  # Those of `taken` that share a token with an earlier reading.
    checksum: str = ""  # Of the order of the others.
    packs: str = ""  # The checksum of its packs, if its instances are whole documents.

    @property
    def is_repacked(self) -> bool:
        """Whether the rest of its pass has instances of its own, as repacked.py makes them."""
        cuts = {(each.length, each.packs) for each in self.earlier} | {(self.length, self.packs)}
        return len(cuts) > 1 and any(packs for _, packs in cuts)

    def before_reading(self, number: int) -> "Cursor":
        """As it was cut when that one of its earlier readings began."""
        then, earlier = self.earlier[number], self.earlier[:number]
        return Cursor(
            self.key, then.length, then.size, self.passes, earlier=earlier, packs=then.packs
        )


class Source(Struct, frozen=True):
    name: str | None  # None for the files of `data.paths`.
    weight: float
    max_passes: float | None
    files: tuple[str, ...]  # Sorted keys.

    @property
    def exact_weight(self) -> Fraction:
        """As it was typed, so that 0.1 to 0.3 is 1 to 3."""
        return Fraction(str(self.weight))


class Mixture(Struct, frozen=True):
    """Every later batch follows from this. Names, paths and the config's order change none."""

    seed: int
    sources: tuple[Source, ...]  # Sorted by their files.
    files: tuple[Cursor, ...]  # In the order in which their instances are numbered.
    dropped: tuple[Cursor, ...]
    plain: PlainEpoch | None
    batch_size: int
    first_batch: int  # The first of that size,
    drawn: int = 0  # and how many instances had been drawn since the edit by then.

    def place_of(self, batch: int) -> int:
        """How many instances are drawn between the edit and this batch."""
        return self.drawn + (batch - self.first_batch) * self.batch_size

    def resized(self, progress: Progress, batch_size: int) -> "Mixture":
        if batch_size == self.batch_size:
            return self
        batch = progress.next_batch
        return msgspec.structs.replace(
            self, batch_size=batch_size, first_batch=batch, drawn=self.place_of(batch)
        )


class MixtureState:
    """The mixture, as a part of a checkpoint. It is None while the run keeps to OLMo's order."""

    optional = True

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.current: Mixture | None = None
        self.tokens: dict[str, int] = {}  # Trained on, by source.

    def state_dict(self) -> dict[str, Any]:
        return {"current": to_json(self.current), "tokens": dict(self.tokens)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.current = msgspec.convert(state["current"], Mixture | None)
        self.tokens = dict(state["tokens"])


def to_json(mixture: Mixture | None) -> Any:
    return msgspec.json.decode(msgspec.json.encode(mixture))
