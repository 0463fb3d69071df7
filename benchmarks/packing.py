"""Packing: its speed beside OLMo-core's packer, its growth, and the share of real tokens.

Both packers get the same documents' ends in memory, and give each instance's documents. Lengths are
drawn from a log-normal distribution with a median of 545 tokens, and cut to one instance. Times
are of the processor.
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

from olmo_resume.config import DataConfig, ModelConfig
from olmo_resume.data.corpus import list_entries, open_parts
from olmo_resume.data.packing.documents import Documents
from olmo_resume.data.packing.packer import best_fit
from olmo_resume.data.packing.spans import Spans
from olmo_resume.data.packing.store import PackStore


def documents(count: int, length: int) -> Spans:
    lengths = np.random.default_rng(0).lognormal(6.3, 1.1, count).astype(np.int64)
    return Spans.ending_at(lengths.clip(1, length).cumsum())


def ours(spans: Spans, length: int) -> int:
    return len(best_fit(spans, length))


def theirs(spans: Spans, length: int) -> int:
    from olmo_core.data.utils import InstancePacker

    ends = np.column_stack([spans.starts, spans.stops]).astype(np.uint64)
    return len(InstancePacker(length).pack_documents(ends)[0])


def timed(pack: Callable[[Spans, int], int], spans: Spans, length: int) -> tuple[float, int]:
    """The seconds, and the instances."""
    pack(spans[:100], length)  # For its imports.
    started = time.process_time()
    instances = pack(spans, length)
    return time.process_time() - started, instances


def peak_megabytes(spans: Spans, length: int) -> float:
    tracemalloc.start()
    ours(spans, length)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def compare(count: int, length: int) -> None:
    spans = documents(count, length)
    (seconds, instances), (peer_seconds, peers) = (timed(f, spans, length) for f in (ours, theirs))
    print(
        f"{count:,} documents at {length:,}: {seconds:.2f} s, and OLMo-core {peer_seconds:.2f} s, "
        f"{peer_seconds / seconds:.0f} times as long. {instances:,} instances and {peers:,}, with "
        f"{spans.tokens / instances / length:.3%} real tokens."
    )


def growth(count: int, length: int) -> None:
    small, large = documents(count // 10, length), documents(count, length)
    seconds = [min(timed(ours, spans, length)[0] for _ in range(3)) for spans in (small, large)]
    megabytes = [peak_megabytes(spans, length) for spans in (small, large)]
    print(
        f"From {len(small):,} documents to {count:,} at {length:,}: {seconds[0]:.2f} s to "
        f"{seconds[1]:.2f} s ({seconds[1] / seconds[0]:.1f} times), and {megabytes[0]:,.0f} MB to "
        f"{megabytes[1]:,.0f} MB ({megabytes[1] / megabytes[0]:.1f} times). n log n gives "
        f"{10 * np.log(count) / np.log(len(small)):.1f}."
    )


def real_tokens(paths: list[str], length: int) -> None:
    """Of files that say where their documents end, such as those of `prepare`."""
    data, eos_id = DataConfig(paths=paths), ModelConfig().eos_token_id
    for part in open_parts(list_entries(data), data.memmap_dtype, length):
        found = Documents(part, eos_id, PackStore()).instances(length, packed=True).summary
        share = found.counts.kept_tokens / found.instances / length
        print(f"{part.tokens.name} at {length:,}: {share:.2%} real tokens. {found.counts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--documents", type=int, default=10_000_000, help="beside OLMo-core; may be 0")
    add("--growth", type=int, default=10_000_000, help="beside a tenth as many; may be 0")
    add("--length", type=int, default=8192, help="of an instance; OLMo-core needs a power of 2")
    add("--files", nargs="+", default=[], metavar="FILE", help="also pack these token files")
    options = parser.parse_args()
    if options.documents:
        compare(options.documents, options.length)
    if options.growth:
        growth(options.growth, options.length)
    if options.files:
        real_tokens(options.files, options.length)


if __name__ == "__main__":
    main()
