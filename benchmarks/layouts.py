"""Counts what a 7B model holds and sends under each layout, as one rank on fake tensors.

python -m benchmarks.layouts [hybrid] [pieces] [long]
"""

import sys
from dataclasses import replace
from pathlib import Path

from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import load_config, stage_configs

CONFIGS = Path(__file__).parent.parent / "configs"


def olmo2(ranks: int, *overrides: str) -> dict:
    return rehearse(load_config(CONFIGS / "olmo2-7b-tuned.yaml", overrides), ranks)


def hybrid() -> None:
    strategy, key = "--fsdp.sharding_strategy=HYBRID_SHARD", "bytes_sent_between_nodes"
    for ranks, groups in ((64, (64, 32, 8)), (512, (8,))):
        stock = olmo2(ranks, strategy, "--determinism=fixed")[key]
        for group in groups:
            ours = olmo2(ranks, strategy, f"--reduce_group_size={group}")[key]
            print(
                f"{ranks} ranks, groups of {group}: {ours / 1e9:.1f} GB between nodes, "
                f"{ours / stock:.2f} times stock HSDP's"
            )


def pieces() -> None:
    whole, cut = (olmo2(64, f"--context_parallel={n}")["activation_bytes"] for n in (1, 4))
    print(f"Activations with 4 pieces: {cut / 1e9:.1f} GB, {cut / whole:.2f} of those with 1")


def long() -> None:
    config = stage_configs(load_config(CONFIGS / "olmo3-7b.yaml"))[-1]
    peak = rehearse(replace(config, stages=[]), 64)["peak_bytes"]
    length = config.model.max_sequence_length
    print(f"OLMo 3 7B at {length:,} tokens, as one rank of 64: a peak of {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("hybrid", "pieces", "long"):
        {"hybrid": hybrid, "pieces": pieces, "long": long}[name]()
