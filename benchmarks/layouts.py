"""Counts what a large model holds and sends under each layout, as one rank on fake tensors.

python -m benchmarks.layouts [hybrid] [pieces] [long] [olmoe] [qwen]
"""

import sys
from dataclasses import replace
from pathlib import Path

from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import load_config, stage_configs

CONFIGS = Path(__file__).parent.parent / "configs"
QWEN3_30B_A3B = (
    "--model.n_layers=48",
    "--model.n_heads=32",
    "--model.n_kv_heads=4",
    "--model.head_dim=128",
    "--model.attention_layer_norm_by_head=true",
    "--model.mlp_hidden_size=1536",
    "--model.moe.experts=128",
    "--model.moe.renormalize=true",
    "--model.embedding_size=151936",
    "--device_train_microbatch_size=1",
    "--fsdp.sharding_strategy=FULL_SHARD",
    "--reduce_group_size=8",
)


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


def olmoe() -> None:
    strategy = "--fsdp.sharding_strategy=HYBRID_SHARD"

    def counted(*overrides: str) -> dict:
        return rehearse(load_config(CONFIGS / "olmoe-1b-7b.yaml", overrides), 64)

    ours, stock = counted(), counted("--determinism=fixed", "--expert_parallel=1", strategy)
    key = "gradient_bytes_between_nodes"
    print(
        f"OLMoE as one rank of 64, between nodes: {ours['weight_bytes_between_nodes']} bytes of "
        f"weights, {ours['token_bytes_between_nodes']} of tokens, and {ours[key] / 1e9:.2f} GB of "
        f"gradients, {ours[key] / stock[key]:.2f} times stock HSDP's. In all it sends "
        f"{ours['bytes_sent'] / 1e9:.0f} GB against {stock['bytes_sent'] / 1e9:.0f}, and peaks at "
        f"{ours['peak_bytes'] / 1e9:.1f} GB"
    )


def qwen() -> None:
    found = rehearse(load_config(CONFIGS / "olmoe-1b-7b.yaml", QWEN3_30B_A3B), 64)
    print(f"Qwen3-30B-A3B, as one rank of 64: a peak of {found['peak_bytes'] / 1e9:.1f} GB")


if __name__ == "__main__":
    counts = {each.__name__: each for each in (hybrid, pieces, long, olmoe, qwen)}
    for name in sys.argv[1:] or counts:
        counts[name]()
