"""The trainer of ai2-olmo-core 3, with FSDP2 and its own model, loader and callbacks."""

import os
import sys
from importlib.util import find_spec

import torch
from olmo_core.config import DType
from olmo_core.data import (
    NumpyDataLoaderConfig,
    NumpyDatasetDType,
    NumpyFSLDatasetConfig,
    TokenizerConfig,
)
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.attention import AttentionBackendName, SlidingWindowAttentionConfig
from olmo_core.nn.attention.flash_attn_api import has_flash_attn_2, has_flash_attn_3
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.lm_head import LMLossImplementation
from olmo_core.nn.moe import MoEConfig, MoERouterConfig, MoEType
from olmo_core.nn.moe.mlp import DroplessMoEMLP
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig, TransformerType
from olmo_core.ops import moe as moe_ops
from olmo_core.optim import AdamWConfig, CosWithWarmup
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerTrainModuleConfig,
)

from benchmarks.peers.turn import Turn, join_group
from olmo_resume.config import ModelConfig, TrainConfig, load_config


class TakeTurns(Callback):
    def __init__(self, turn: Turn) -> None:
        self.turn = turn

    def pre_step(self, batch) -> None:
        self.turn.wait()


def sort_rows_without_triton() -> None:
    """Its experts are sorted by two Triton kernels. On a CPU, torch's indexing stands in."""

    def gather(x, indices, bin_ids, bins, top_k):
        return x.index_select(0, indices // top_k)

    def scatter(x, indices, bin_ids, weights, bins, top_k):
        by_token = x.index_select(0, indices.argsort()).unflatten(0, (-1, top_k))
        return torch.bmm(weights.view(-1, 1, top_k).to(x.dtype), by_token)[:, 0]

    moe_ops.gather, moe_ops.scatter = gather, scatter


def multiply_in_groups() -> None:
    """Without the package grouped_gemm it loops over the experts, many times more slowly."""

    @torch.compiler.disable
    def gmm(_, x, weights, counts, trans_b=False):
        ends = counts.to(x.device).cumsum(0, dtype=torch.int32)
        return torch._grouped_mm(x, weights.mT if trans_b else weights, ends)

    DroplessMoEMLP.gmm = gmm


def mlp_settings(shape: ModelConfig) -> dict:
    if (moe := shape.moe) is None:
        dense = FeedForwardConfig(hidden_size=shape.mlp_width // 2, bias=False)
        return {"feed_forward": dense, "block_name": TransformerBlockType.reordered_norm}
    if not torch.cuda.is_available():
        sort_rows_without_triton()
    if not find_spec("grouped_gemm"):
        multiply_in_groups()
    experts = MoEConfig(
        name=MoEType.dropless,
        num_experts=moe.experts,
        hidden_size=shape.mlp_width // 2,
        router=MoERouterConfig(top_k=moe.top_k),
        lb_loss_weight=moe.balance_loss,
        z_loss_weight=moe.z_loss,
    )
    kinds = {"name": TransformerType.moe, "block_name": TransformerBlockType.moe}
    return kinds | {"feed_forward_moe": experts}


def build_model(shape: ModelConfig) -> torch.nn.Module:
    backend = "torch"
    if shape.flash_attention:
        backend = "flash_3" if has_flash_attn_3() else "flash_2" if has_flash_attn_2() else backend
    windows = shape.sliding_windows and SlidingWindowAttentionConfig(
        pattern=shape.sliding_windows,
        force_full_attention_on_first_layer=False,
        force_full_attention_on_last_layer=False,
    )
    config = TransformerConfig.llama_like(
        d_model=shape.d_model,
        n_heads=shape.n_heads,
        n_layers=shape.n_layers,
        vocab_size=shape.embedding_rows,
        qk_norm=True,
        layer_norm_eps=shape.layer_norm_eps,
        rope_theta=shape.rope_theta,
        sliding_window=windows,
        attn_backend=AttentionBackendName(backend),
        **mlp_settings(shape),
    )
    if torch.cuda.is_available() and find_spec("liger_kernel"):
        config.lm_head.loss_implementation = LMLossImplementation.fused_linear
    return config.build(init_device="meta")


def build_train_module(config: TrainConfig, model: torch.nn.Module):
    optimizer, length = config.optimizer, config.model.max_sequence_length
    return TransformerTrainModuleConfig(
        rank_microbatch_size=config.device_train_microbatch_size * length,
        max_sequence_length=length,
        optim=AdamWConfig(
            lr=optimizer.learning_rate,
            betas=tuple(optimizer.betas),
            eps=optimizer.eps,
            weight_decay=optimizer.weight_decay,
            fused=True,
        ),
        dp_config=TransformerDataParallelConfig(
            name=DataParallelType.fsdp,
            param_dtype=None if config.precision == "fp32" else DType.bfloat16,
            reduce_dtype=DType.float32,
        ),
        compile_model=config.compile is not None,
        z_loss_multiplier=config.auxiliary_loss_multiplier
        if config.softmax_auxiliary_loss
        else None,
        max_grad_norm=config.max_grad_norm,
        scheduler=CosWithWarmup(warmup=int(config.scheduler.t_warmup)),
    ).build(model)


def main() -> None:
    os.environ["OLMO_SHARED_FS"] = "1"
    join_group()
    config = load_config(sys.argv[1], sys.argv[2:])
    shape, model = config.model, build_model(config.model)
    if config.compile is not None and not torch.cuda.is_available():
        model.apply_compile()  # Its trainer does so only on a GPU.
    module = build_train_module(config, model)
    dataset = NumpyFSLDatasetConfig(
        paths=config.data.paths,
        sequence_length=shape.max_sequence_length,
        tokenizer=TokenizerConfig(shape.vocab_size, shape.eos_token_id, shape.pad_token_id),
        dtype=NumpyDatasetDType(config.data.memmap_dtype),
        work_dir=config.save_folder,
    ).build()
    tokens_per_step = config.global_train_batch_size * shape.max_sequence_length
    loader = NumpyDataLoaderConfig(global_batch_size=tokens_per_step, seed=config.seed).build(
        dataset, dp_process_group=module.dp_process_group
    )
    TrainerConfig(
        save_folder=config.save_folder,
        max_duration=Duration.steps(int(config.max_duration)),
        metrics_collect_interval=config.console_log_interval,
        no_checkpoints=True,
        callbacks={"turns": TakeTurns(Turn(sum(p.numel() for p in model.parameters())))},
    ).build(module, loader).fit()


if __name__ == "__main__":
    main()
