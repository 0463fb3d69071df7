"""Trains tiny models with the installed OLMo-core, and records what the golden runs do."""

import json
import os
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from olmo_core import optim
from olmo_core.config import DType
from olmo_core.data import (
    InstanceFilterConfig,
    NumpyDataLoaderConfig,
    NumpyFSLDatasetConfig,
    NumpyPackedFSLDatasetConfig,
    TokenizerConfig,
)
from olmo_core.distributed import parallel
from olmo_core.distributed.utils import get_full_tensor
from olmo_core.float8 import AOFloat8LinearConfig, Float8Config
from olmo_core.nn import rope
from olmo_core.nn.attention import SlidingWindowAttentionConfig
from olmo_core.nn.attention.backend import TorchAttentionBackend
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.layer_norm import LayerNormConfig
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.script_utils import ExperimentConfig
from olmo_core.train import Duration, TrainerConfig, callbacks
from olmo_core.train.train_module import (
    TransformerDataParallelConfig,
    TransformerTrainModuleConfig,
)
from safetensors.torch import save_file

from tests.olmo_core_runs.datasets import source_mixture, write_documents

LENGTH, MIDDLE = 16, 7
Group = optim.OptimGroupOverride


def tiny(**changes):
    shape = {"d_model": 16, "vocab_size": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
    shape["feed_forward"] = FeedForwardConfig(hidden_size=12, bias=False)
    return TransformerConfig.llama_like(**shape | changes)


def llama():
    """Groups with settings of their own, a schedule that we lack, and chunks of instances."""
    groups = [
        Group(["embeddings.weight"], {"lr": 1e-3, "weight_decay": 0.0}),
        Group(["blocks.*.attention_norm.*", "blocks.1.*.w2.*"], {"betas": (0.8, 0.9), "eps": 1e-6}),
    ]
    return {
        "model": tiny(rope_scaling=rope.StepwiseRoPEScalingConfig(factor=4, old_context_len=16)),
        "optim": optim.AdamWConfig(lr=4e-3, weight_decay=0.2, group_overrides=groups),
        "scheduler": optim.HalfCosWithWarmup(units="tokens", warmup_fraction=0.2),
        "duration": Duration.epochs(3),
        "dataset": {"max_target_sequence_length": 3 * LENGTH},
    }


def qwen():
    """A tied head, the filter, label masks, and a count that never advances."""
    heads = {"head_dim": 8, "qk_norm": True, "use_head_qk_norm": True}
    return {
        "model": tiny(**heads, layer_norm_name="qwen_rms", tie_word_embeddings=True),
        "optim": optim.SkipStepAdamWConfig(lr=2e-3, step_increment_bugfix=False),
        "scheduler": optim.LinearWithWarmup(warmup=3, t_max=12, warmup_min_lr=1e-4),
        "duration": Duration.tokens(14 * 4 * LENGTH - 5),
        "dataset": {
            "instance_filter_config": InstanceFilterConfig(repetition_max_count=6),
            "label_mask_paths": [f"mask-{number}.npy" for number in range(3)],
            "source_permutation_seed": 1,
        },
    }


def olmo():
    """Updates that are skipped, YaRN whose ramp is cut, and a batch that has grown."""
    window = SlidingWindowAttentionConfig([5, 3], force_full_attention_on_last_layer=False)
    model = tiny(n_layers=3, block_name="reordered_norm", qk_norm=True, sliding_window=window)
    model.block.sequence_mixer.rope.theta = 10  # So that even the last pair turns.
    model = model.with_rope_scaling(rope.YaRNRoPEScalingConfig(factor=2, beta_fast=2048))
    sizes = [2 * LENGTH, 4 * LENGTH], [Duration.steps(0), Duration.steps(4)]
    return {
        "model": model,
        "optim": optim.SkipStepAdamWConfig(lr=2e-3, rolling_interval_length=6, sigma_factor=0),
        "scheduler": optim.WSD(warmup=2, decay_fraction=0.3),
        "duration": Duration.steps(18),
        "batch": 2,
        "callbacks": {"batch": callbacks.BatchSizeSchedulerCallback(*sizes)},
    }


def with_biases():
    """Plain norms, every bias, Adam, and no scheduler."""
    model, norm = tiny(feed_forward=FeedForwardConfig(hidden_size=12)), LayerNormConfig(eps=1e-4)
    model.block.layer_norm = model.lm_head.layer_norm = model.embedding_norm = norm
    model.block.sequence_mixer.bias = model.lm_head.bias = None
    model.block.sequence_mixer.clip_qkv = 0.1
    model.block.sequence_mixer.rope.scaling = rope.PIRoPEScalingConfig(1.2, factor=3)
    # A key's bias has a gradient of next to nothing, which a small epsilon would blow up.
    adam = optim.AdamConfig(lr=1e-3, eps=1e-5)
    return {"model": model, "optim": adam, "scheduler": None, "duration": Duration.steps(12)}


def documents():
    """Document masks, fused attention, a group's own rate, and a save at an epoch's end."""
    model = tiny(n_layers=3, sliding_window=SlidingWindowAttentionConfig([5]))
    model.block.sequence_mixer.name = "fused_v2"
    return {
        "model": model,
        "optim": optim.AdamWConfig(lr=2e-3, group_overrides=[Group(["*.w_qkv.*"], {"lr": 1e-3})]),
        "scheduler": optim.CosWithWarmup(warmup=3, warmup_min_lr=1e-4),
        "duration": Duration.epochs(2),
        "batch": 2,
        "dataset": {"generate_doc_lengths": True, "max_target_sequence_length": MIDDLE * LENGTH},
    }


def bfloat16():
    adam, end = optim.AdamWConfig(), Duration.steps(10)
    return {"model": tiny(), "optim": adam, "scheduler": None, "duration": end, "dtype": "bfloat16"}


def _olmo3(yarn=False, hidden_size=12):
    """The model and the optimizer that all of OLMo 3's stages have."""
    model = tiny(
        block_name="reordered_norm",
        qk_norm=True,
        sliding_window=SlidingWindowAttentionConfig([5], force_full_attention_on_first_layer=False),
        feed_forward=FeedForwardConfig(hidden_size=hidden_size, bias=False),
    )
    if yarn:
        model = model.with_rope_scaling(rope.YaRNRoPEScalingConfig(factor=2, old_context_len=8))
    groups = [Group(["embeddings.weight"], {"weight_decay": 0.0})]
    return {"model": model, "optim": optim.SkipStepAdamWConfig(lr=2e-3, group_overrides=groups)}


def pretraining():
    """It stops with an epoch, long before its schedule ends."""
    return _olmo3() | {
        "scheduler": optim.HalfCosWithWarmup(warmup=3),
        "duration": Duration.tokens(100 * LENGTH),
        "hard_stop": Duration.epochs(2),
    }


def midtraining():
    return _olmo3() | {
        "scheduler": optim.LinearWithWarmup(warmup=0, alpha_f=0.0),
        "duration": Duration.tokens(13 * 4 * LENGTH),
        "dataset": {"paths": None, "source_mixture_config": source_mixture(os.getcwd(), LENGTH)},
    }


def long_context():
    return _olmo3(yarn=True) | {
        "scheduler": optim.LinearWithWarmup(warmup=2, alpha_f=0.0),
        "duration": Duration.steps(14),
        "dataset_class": NumpyPackedFSLDatasetConfig,
        "dataset": {
            "paths": [f"token_ids_part_{number}.npy" for number in range(5)],
            "generate_doc_lengths": True,
            "source_group_size": 2,
            "source_permutation_seed": 123,
            "instance_filter_config": InstanceFilterConfig(repetition_max_count=4),
        },
    }


def float8():
    """Only two of its widths are multiples of 16, so K and V stay in bfloat16."""
    settings = Float8Config(ao=AOFloat8LinearConfig(round_scales_to_power_of_2=True, emulate=True))
    wider = _olmo3(yarn=True, hidden_size=16)
    return long_context() | wider | {"float8": settings, "dtype": "bfloat16"}


def sft():
    return _olmo3(yarn=True) | {
        "scheduler": optim.LinearWithWarmup(warmup_fraction=0.1, alpha_f=0.0),
        "duration": Duration.epochs(2),
        "z_loss": None,
        "dataset_class": NumpyPackedFSLDatasetConfig,
        "dataset": {
            "paths": [f"{os.getcwd()}/token_ids_part_*.npy"],
            "label_mask_paths": [f"{os.getcwd()}/labels_mask_*.npy"],
            "expand_glob": True,
            "generate_doc_lengths": True,
        },
    }


def _by_document(backend, qkv, cu_doc_lens=None, _attend=TorchAttentionBackend.forward, **_):
    """Only OLMo-core's GPU kernels take boundaries. Its plain one gets a document at a time."""
    if cu_doc_lens is None:
        return _attend(backend, qkv)
    pieces = (x.flatten(0, 1)[None].split(cu_doc_lens.diff().tolist(), dim=1) for x in qkv)
    outputs = [_attend(backend, each) for each in zip(*pieces, strict=True)]
    return torch.cat(outputs, dim=1).view(qkv[0].shape)


@dataclass
class Recorder(callbacks.Callback):
    rows: dict = field(default_factory=dict)

    def pre_step(self, batch):
        shares = [batch["index"].tolist()] * dist.get_world_size()
        dist.all_gather_object(shares, shares[0])
        self.rows[self.step] = {
            "step": self.step,
            "epoch": self.trainer.epoch,
            "tokens_seen": self.trainer.global_train_tokens_seen,
            "indices": np.array(shares).T.flatten().tolist(),
        }

    def post_step(self):
        optimizer = self.trainer.train_module.optim
        self.rows[self.step]["lr"] = optimizer.param_groups[-1]["lr"]
        if self.step == MIDDLE and isinstance(optimizer, optim.SkipStepOptimizer):
            optimizer._losses, optimizer._grad_norms = [], []  # As a resume leaves them.

    def log_metrics(self, step, metrics):
        if "train/CE loss" in metrics:
            self.rows[step] |= {
                "ce_loss": metrics["train/CE loss"],
                "z_loss": metrics.get("train/Z loss", 0),
                "total_grad_norm": metrics["optim/total grad norm"],
                "skipped": metrics.get("optim/step skipped", 0),
            }


def write_data(folder):
    generator = np.random.default_rng(0)
    for number, count in enumerate((11 * LENGTH + 3, 7 * LENGTH, 5 * LENGTH + 9)):
        tokens = generator.integers(0, 60, count).astype(np.uint16)
        tokens[2 * LENGTH : 3 * LENGTH] = number  # For the filter.
        tokens.tofile(folder / f"part-{number}.npy")
        (generator.random(count) < 0.7).tofile(folder / f"mask-{number}.npy")


def train(world, folder, cases):
    """Each case's folder gets data, step7, metrics.jsonl and final_model.safetensors."""
    TorchAttentionBackend.forward = _by_document
    for name in cases:
        if world.rank == 0:
            (folder / name).mkdir()
            write_data(folder / name)
            write_documents(folder / name, LENGTH)
        dist.barrier()
        os.chdir(folder / name)
        parallel._WORLD_MESH = None  # It allows a process one run.
        _train(globals()[name](), world.rank)


def _train(case, rank):
    dtype = case.get("dtype")
    saver = callbacks.CheckpointerCallback(
        MIDDLE, save_async=False, pre_train_checkpoint=False, max_checkpoints=None
    )
    config = ExperimentConfig(
        model=case["model"],
        dataset=case.get("dataset_class", NumpyFSLDatasetConfig)(
            tokenizer=TokenizerConfig(60, eos_token_id=58, pad_token_id=59),
            dtype="uint16",
            sequence_length=LENGTH,
            work_dir="work",
            **{"paths": [f"part-{number}.npy" for number in range(3)]} | case.get("dataset", {}),
        ),
        data_loader=NumpyDataLoaderConfig(case.get("batch", 4) * LENGTH, seed=5),
        train_module=TransformerTrainModuleConfig(
            rank_microbatch_size=LENGTH,
            max_sequence_length=LENGTH,
            optim=case["optim"],
            scheduler=case["scheduler"],
            max_grad_norm=1.0,
            z_loss_multiplier=case.get("z_loss", 1e-3),
            float8_config=case.get("float8"),
            dp_config=TransformerDataParallelConfig("fsdp", param_dtype=dtype and DType(dtype)),
        ),
        trainer=TrainerConfig(
            save_folder=".",
            max_duration=case["duration"],
            hard_stop=case.get("hard_stop"),
            metrics_collect_interval=1,
            async_bookkeeping=False,
            callbacks={"checkpointer": saver, "saver": callbacks.ConfigSaverCallback()}
            | case.get("callbacks", {}),
        ),
    )
    saved, recorder = config.as_config_dict(), Recorder()
    torch.manual_seed(0)
    module = config.train_module.build(config.model.build(init_device="meta"))
    loader = config.data_loader.build(
        config.dataset.build(), dp_process_group=module.dp_process_group
    )
    trainer = config.trainer.with_callback("recorder", recorder).build(module, loader)
    trainer.callbacks["saver"].config = saved
    trainer.fit()
    weights = {n: get_full_tensor(p).detach() for n, p in module.model.named_parameters()}
    if rank == 0:
        save_file(weights, "final_model.safetensors")
        with open("metrics.jsonl", "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in recorder.rows.values())
