"""The models, data and settings that every trainer in a comparison is given."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Workload:
    """An OLMo 2 model, with a window an OLMo 3 model, or with experts an OLMoE, and its batch."""

    width: int
    heads: int
    layers: int
    vocabulary: int
    length: int
    microbatch: int
    microbatches_per_rank: int = 2
    window: int | None = None
    mlp_width: int | None = None  # SwiGLU's value and gate together. By default, 8 widths.
    experts: int = 0  # A token takes one in eight, as in OLMoE. `mlp_width` is then each one's.

    def tokens_per_step(self, ranks: int) -> int:
        return self.length * self.microbatch * self.microbatches_per_rank * ranks

    def write(self, path: Path, ranks: int, on_gpu: bool) -> None:
        """Write a config in classic OLMo's own keys, and random tokens beside it."""
        data = path.with_suffix(".npy")
        size = 32 * self.tokens_per_step(ranks)
        np.random.default_rng(0).integers(2, self.vocabulary, size, np.uint32).tofile(data)
        model = {
            "d_model": self.width,
            "n_heads": self.heads,
            "n_layers": self.layers,
            "mlp_hidden_size": self.mlp_width or 8 * self.width,
            "vocab_size": self.vocabulary,
            "embedding_size": self.vocabulary,
            "max_sequence_length": self.length,
            "eos_token_id": 0,
            "pad_token_id": 1,
            "flash_attention": on_gpu,
            "rope": True,
            "rope_theta": 500_000,
            "layer_norm_type": "rms",
            "attention_layer_norm": True,
            "norm_after": True,
            "include_bias": False,
            "weight_tying": False,
        } | {f"{place}_dropout": 0.0 for place in ("attention", "residual", "embedding")}
        if self.window:
            model["sliding_windows"] = [self.window] * 3 + [-1]
        config = {
            "run_name": "benchmark",
            "model": model,
            "optimizer": {"name": "adamw", "learning_rate": 0.0003, "weight_decay": 0.1},
            "data": {"paths": [str(data)], "memmap_dtype": "uint32", "drop_last": True},
            "precision": "amp_bf16" if on_gpu else "fp32",
            "fsdp": {"wrapping_strategy": "by_block", "precision": "mixed"},
            "global_train_batch_size": self.tokens_per_step(ranks) // self.length,
            "device_train_microbatch_size": self.microbatch,
            "softmax_auxiliary_loss": True,
            "max_grad_norm": 1.0,
            "max_duration": 10_000,
            "save_interval": 10_000,
            "no_pre_train_checkpoint": True,
            "console_log_interval": 10,
        }
        if self.experts:  # transformers has no Z-loss on the logits.
            model |= {"moe": {"experts": self.experts, "top_k": max(self.experts // 8, 2)}}
            model |= {"norm_after": False}
            config |= {"expert_parallel": ranks, "softmax_auxiliary_loss": False}
        path.write_text(json.dumps(config))


WORKLOADS = {
    # The widths and vocabulary of OLMo's published 20M config: 34M parameters in all.
    "olmo-20m": Workload(256, 8, 8, 50_304, 512, 2),
    # 25M parameters, most of them in the blocks, as in a large model.
    "wide": Workload(512, 8, 4, 8_192, 512, 2),
    "gpu": Workload(1024, 16, 12, 50_304, 2048, 4),  # 304M parameters.
    # A sixteenth of OLMo 2 7B's layers and of its vocabulary, so that the head keeps its share.
    "7b-width": Workload(4096, 32, 2, 6_272, 4096, 2, 4, mlp_width=22_016),  # 456M parameters.
    # As in OLMo 3, three layers of four see half of the sequence, and most work is in the blocks.
    "olmo3": Workload(256, 4, 4, 4_096, 1024, 1, window=512),  # 6M parameters.
    "olmo3-gpu": Workload(1024, 8, 12, 50_304, 8192, 1, window=4096),
    # OLMoE at an eighth of its width and layers, and with a head that keeps its share: 14M.
    "olmoe": Workload(256, 4, 2, 768, 512, 2, mlp_width=256, experts=64),
    # One of OLMoE's 16 layers, and a sixteenth of its vocabulary: 433M parameters.
    "olmoe-width": Workload(2048, 16, 1, 3_200, 4096, 2, 4, mlp_width=2048, experts=64),
    "tiny-experts": Workload(32, 2, 2, 256, 32, 2, mlp_width=32, experts=4),
    "tiny": Workload(32, 2, 2, 256, 32, 2),  # Only shows that the benchmark runs.
}
