"""Checks the CUDA code that Inductor writes for each shipped config's blocks, with no GPU.

    make check-cuda-code
    python -m benchmarks.cuda_code [CONFIG ...]     # on a CUDA build of torch

It fails on a private generator, on tuning by timing, on a graph break, and on a kernel that does
not compile for the H100. Each of the first three checks must first find a fault planted for it.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import fake_cuda, fake_inductor

# isort: split

import numpy as np
import torch
from torch._dynamo.exc import Unsupported

from olmo_resume.commands.plan.rehearsal import fake_rank
from olmo_resume.config import CompileConfig, TrainConfig, load_config, stage_configs
from olmo_resume.distributed.determinism import choose_kernels
from olmo_resume.engine import compilation
from olmo_resume.engine.parallel import make_plan, prepare_layers
from olmo_resume.model.attention import kernels
from olmo_resume.model.block import Block
from olmo_resume.model.experts.block import ExpertBlock
from olmo_resume.model.masks import Visibility, build_visibility
from olmo_resume.model.pieces import SequencePiece
from olmo_resume.model.rotary import Rotation
from olmo_resume.model.transformer import Transformer

CONFIGS = Path(__file__).parent.parent / "configs"
RECOMPUTED_DROPOUT = (
    "--activation_checkpointing=whole_layer",
    "--model.attention_dropout=0.1",
    "--model.residual_dropout=0.1",
)
SHARED_AND_SIGMOID = (
    "--model.moe.shared_experts=1",
    "--model.moe.scores=sigmoid",
    "--model.moe.renormalize=true",
    "--model.residual_dropout=0.1",
)
# What users switch on beside the shipped settings.
VARIANTS = (
    ("olmo2-1b-tuned.yaml", RECOMPUTED_DROPOUT),
    ("olmo2-1b-tuned.yaml", (*RECOMPUTED_DROPOUT, "--data.generate_doc_lengths=true")),
    ("olmo2-7b-tuned.yaml", ("--float8.recipe=tensorwise",)),
    ("olmo2-7b-tuned.yaml", ("--float8.recipe=rowwise", "--activation_checkpointing=whole_layer")),
    ("olmoe-1b-7b.yaml", (*SHARED_AND_SIGMOID, "--activation_checkpointing=fine_grained")),
)


class _Functional:
    """Stands for `torch.nn.functional`, whose choice of attention would ask a driver."""

    @staticmethod
    def scaled_dot_product_attention(q, k, v, *, attn_mask, dropout_p, is_causal, enable_gqa):
        if attn_mask is None and q.dtype != torch.float32:
            flash = torch.ops.aten._scaled_dot_product_flash_attention
            return flash(q, k, v, dropout_p, is_causal)[0]
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        return efficient(q, k, v, attn_mask, True, dropout_p, is_causal)[0]


def write_block(config: TrainConfig, index: int) -> tuple[str, list[fake_inductor.Written]]:
    """Compile that block as the trainer would. Return its attention kernel, and its graphs."""
    settings = replace(config.compile or CompileConfig(), fullgraph=True)
    config, model = replace(config, compile=settings), config.model
    size = config.device_train_microbatch_size
    size, length = size if isinstance(size, int) else 1, model.max_sequence_length
    pieces, window, device = config.context_parallel, model.window(index), fake_cuda.DEVICE
    with fake_rank((0,) * 8, device) as world:
        plan = make_plan(config, world)
        kernel, dtype = plan.attention[0], plan.layout.compute_dtype or torch.float32
        with torch.device("meta"):
            whole = Transformer(
                model, attention=kernel, activation_checkpointing=config.activation_checkpointing
            )
        block = whole.transformer.blocks[index]
        prepare_layers(config, world, plan, whole, [block])
        for name, parameter in list(block.named_parameters()):
            owner, _, leaf = name.rpartition(".")
            gathered = torch.empty(parameter.shape, dtype=dtype, device=device)
            setattr(block.get_submodule(owner), leaf, torch.nn.Parameter(gathered))
        visibility = build_visibility(
            model,
            torch.empty(size, length, device=device),
            plan.autocast or dtype,
            doc_lens=np.full((size, 1), length // 3) if config.data.generate_doc_lengths else None,
            window=window,
            form=kernels.mask_form(kernel),
        ).for_piece(SequencePiece(0, pieces, "pieces") if pieces > 1 else None)
        rotation = Rotation(model, length, device, window) if model.rope else None
        shape = size, length // pieces, model.d_model
        x = torch.empty(shape, dtype=dtype, device=device, requires_grad=True)
        autocast = torch.autocast("cuda", plan.autocast, enabled=plan.autocast is not None)
        graphs = []
        for call in compiled_calls(block, x, rotation, visibility):
            with fake_inductor.writing() as written, autocast:
                call()
            graphs.append(written)
    return kernel, graphs


def compiled_calls(
    block: Block, x: torch.Tensor, rotation: Rotation | None, visibility: Visibility
) -> Iterator[Callable[[], object]]:
    """A block with experts has a graph on each side of them, and one for its shared experts."""
    if not isinstance(block, ExpertBlock):
        yield partial(block, x, rotation, visibility)
        return
    block.router.bias = torch.zeros(block.router.experts, device=x.device)
    visibility.real_tokens = x.new_empty(x.shape[:2], dtype=torch.bool)
    yield partial(block._attend_and_route, x, rotation, visibility)
    tokens, top_k, width = x.shape[0] * x.shape[1], block.router.top_k, x.shape[2]
    shared = x.new_empty(tokens, width, requires_grad=True) if block.mlp_width else None
    if shared is not None:
        yield partial(block._mlp, shared)
    results = x.new_empty(tokens, top_k, width, requires_grad=True)
    weights = x.new_empty(tokens, top_k, dtype=torch.float32, requires_grad=True)
    yield partial(block._combine, x, results, weights, shared)


def inspect(config: TrainConfig, index: int = 0) -> tuple[str, list[str]]:
    """A few words on that block's code, and its faults."""
    try:
        attention, graphs = write_block(config, index)
    except Unsupported as error:
        return "", [f"a graph break: {' '.join(str(error).split())[:300]}"]
    faults = [f"a private generator for {n}" for each in graphs for n in each.private_generators]
    faults += ["tuning by timing, while compiling"] * any(each.timings for each in graphs)
    written = [kernel for each in graphs for kernel in each.kernels]
    for kernel in written:
        meta = kernel.inductor_meta
        may_rescale = meta.get("dynamic_scale_rblock") and not meta.get("deterministic")
        if len(kernel.configs) > 1 or meta.get("coordinate_descent_tuning") or may_rescale:
            faults.append(f"tuning by timing, in {meta['kernel_name']}")
    if not faults:
        for kernel in written:
            kernel.precompile(warm_cache_only=True)
    return f"{len(written)} Triton kernels, {attention}", faults


def _with_a_generator() -> AbstractContextManager[Any]:
    return torch._functorch.config.patch(graphsafe_rng_functionalization=True)


def _with_timing() -> AbstractContextManager[Any]:
    timed = {"deterministic": False, "triton.autotune_pointwise": True}
    return patch.dict(compilation.NOTHING_TIMED, timed)


def _with_a_break() -> AbstractContextManager[Any]:
    def add(block: Block, x: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
        return x + branch if branch.sum() > 0 else x

    return patch.object(Block, "_add", add)


PLANTED: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "a private generator": _with_a_generator,
    "tuning by timing": _with_timing,
    "a graph break": _with_a_break,
}


def planted_faults_are_found() -> bool:
    overrides = [*RECOMPUTED_DROPOUT, "--precision=amp_bf16"]
    config, missed = load_config(CONFIGS / "tiny.yaml", [*overrides, "--data.paths=[]"]), 0
    for kind, plant in PLANTED.items():
        with plant():
            found = any(fault.startswith(kind) for fault in inspect(config)[1])
        print(f"Planted {kind}: {'found' if found else 'MISSED'}", flush=True)
        missed += not found
    return not missed


def blocks(path: Path, overrides: tuple[str, ...]) -> Iterator[tuple[str, TrainConfig, int]]:
    """The first block of each window, in each stage."""
    for number, config in enumerate(
        stage_configs(load_config(path, ["--data.paths=[]", *overrides]))
    ):
        windows = [config.model.window(index) for index in range(config.model.n_layers)]
        for index in map(windows.index, dict.fromkeys(windows)):
            yield " ".join([path.name, *overrides, f"stage {number}, block {index}"]), config, index


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*", type=Path, help="default: the shipped ones")
    given = parser.parse_args().configs
    if not torch.version.cuda:
        parser.error("this torch is not a CUDA build. `make check-cuda-code` installs one.")
    cases = [(path, ()) for path in given or sorted(CONFIGS.glob("*.yaml"))]
    cases += [] if given else [(CONFIGS / name, overrides) for name, overrides in VARIANTS]
    warnings.simplefilter("ignore")
    choose_kernels(deterministic=True)
    no_flash_attn = {"flash_attn.flash_attn_interface": None, "flash_attn_interface": None}
    with fake_inductor.an_h100(), patch.object(kernels, "F", _Functional):
        sys.modules.update(no_flash_attn)
        passed = planted_faults_are_found()
        for case in cases:
            for name, config, index in blocks(*case):
                summary, faults = inspect(config, index)
                print(f"{name}: {'; '.join(faults) or 'passed, with ' + summary}", flush=True)
                passed = passed and not faults
    print(f"torch {torch.__version__}: {'passed' if passed else 'FAILED'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
