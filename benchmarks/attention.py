"""Calculates how busy attention's deterministic backward pass keeps a GPU's processors.

    python -m benchmarks.attention

No GPU runs. The kernel's blocks are dealt in launch order, each to the processor that is free
first, and a block's time is the number of tiles of scores that it computes.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from olmo_resume.model.attention.balance import TILE, Call, balanced_calls, blocks_per_pair

PROCESSORS = {"A100": 108, "H100": 132}
ONE_LONG = np.array([1057] * 15 + [32_768] + [1057] * 16)


def busy(lengths: np.ndarray, calls: Sequence[Call], window: int | None, processors: int) -> float:
    """The share of the processors' time that computes scores, over calls made one by one."""
    work = time = 0
    for call in calls:
        heads = call.key_heads.stop - call.key_heads.start
        blocks = blocks_per_pair(len(call.documents) * heads, processors)
        of_a_head = []
        for length in lengths[call.documents]:
            columns = np.arange(-(-length // TILE), 0, -1)  # Tiles of queries for each of keys.
            columns = columns.clip(max=-(-window // TILE) + 1 if window else None)
            of_a_head += [int(columns[block::blocks].sum()) for block in range(blocks)]
        free_at = [0] * processors
        for tiles in of_a_head * heads:
            heapq.heapreplace(free_at, free_at[0] + tiles)
        work, time = work + sum(free_at), time + max(free_at)
    return work / (time * processors)


def compare(
    lengths: np.ndarray, window: int | None, heads: int, processors: int
) -> tuple[float, float]:
    """In one call, as flash-attn 2 would make it, and in the trainer's calls."""
    one = [Call(np.arange(len(lengths)), slice(0, heads))]
    ours = balanced_calls(lengths, window, key_heads=heads, group=1, processors=processors)
    return busy(lengths, one, window, processors), busy(lengths, ours, window, processors)


def web_like(total: int, seed: int) -> np.ndarray:
    """Log-normal lengths with a median of 1,000 tokens, cut off at the total."""
    ends = np.random.default_rng(seed).lognormal(np.log(1000), 1.2, total // 100).cumsum()
    ends = np.unique(ends.astype(int).clip(1, total))
    return np.diff(ends, prepend=0)


def main() -> None:
    print("| Documents in 65,536 tokens | Heads | Window | GPU | One call | The trainer's calls |")
    print("|---|---|---|---|---|---|")
    cases = {
        "One of 32,768 and 31 short": [ONE_LONG],
        "Log-normal, mean of 20": [web_like(65_536, seed) for seed in range(20)],
    }
    for name, samples in cases.items():
        for heads, window in ((4, None), (4, 4096), (32, None)):
            for gpu, processors in PROCESSORS.items():
                one, ours = np.mean([compare(x, window, heads, processors) for x in samples], 0)
                print(f"| {name} | {heads} | {window or 'none'} | {gpu} | {one:.0%} | {ours:.0%} |")


if __name__ == "__main__":
    main()
