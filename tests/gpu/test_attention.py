"""Attention kernels against torch's plain formula. The loss's are in tests/model/test_loss.py."""

import pytest
import torch

from olmo_resume.model.attention.choice import candidates, check
from tests.model.build import (
    DEVICES,
    DROPOUT,
    OLMO2,
    assert_same_bits,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)

MASKS = ["causal", "documents", "padding", "windows", "windows and documents"]


@pytest.fixture(autouse=True)
def deterministic_algorithms():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


def case(device, mask, **options):
    """On a GPU, sequences that span many of a kernel's tiles, whose sums could race."""
    width, length = (256, 2048) if device == "cuda" else (32, 16)
    shape = {"d_model": width, "max_sequence_length": length, "n_kv_heads": 2, "init_std": 0.05}
    if mask.startswith("windows"):
        shape["sliding_windows"] = [length // 3, -1]
        mask = "documents" if "documents" in mask else "causal"
    config = tiny_config(**OLMO2 | shape | options)
    masks = {
        "causal": {},
        "documents": {"doc_lens": torch.tensor([[1, length - 6, 5], [length, 0, 0], [3, 7, 0]])},
        "padding": {"attention_mask": (torch.arange(length, device=device) % 7 > 1).expand(3, -1)},
    }
    return config, tiny_batch(config, device), masks[mask]


def chosen_kernel(config, device, masks):
    documents = "doc_lens" in masks
    (kernel, *_), line = candidates(config, torch.device(device), torch.bfloat16, True, documents)
    if line is not None and device == "cuda":
        pytest.skip(line)
    return kernel


KERNELS = [
    pytest.param("cpu", False, id="cpu-sdpa"),
    pytest.param("cpu", True, id="cpu-varlen"),
    pytest.param("cuda", False, id="gpu-sdpa", marks=pytest.mark.gpu),
    pytest.param("cuda", True, id="gpu-flash-attn", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("device", "flash"), KERNELS)
def test_the_chosen_kernel_agrees_with_the_plain_formula(device, flash, mask):
    config, batch, masks = case(device, mask, flash_attention=flash)
    model = tiny_model(config, device, attention=chosen_kernel(config, device, masks))
    plain = tiny_model(config, device, attention="sdpa-math")
    exact, rounded = (train_once(plain, *batch, dtype=x, **masks) for x in (None, torch.bfloat16))
    # The kernel may be off by a few times what bf16 itself costs the plain formula.
    for name, found in train_once(model, *batch, dtype=torch.bfloat16, **masks).items():
        allowed = 3 * (rounded[name] - exact[name]).norm() + 2e-3 * exact[name].norm()
        assert (found - exact[name]).norm() <= allowed, name


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("device", "flash"), KERNELS)
def test_the_chosen_kernel_repeats_its_bits_with_dropout_and_when_recomputed(device, flash, mask):
    config, batch, masks = case(device, mask, flash_attention=flash, **DROPOUT)
    kernel, results = chosen_kernel(config, device, masks), []
    for strategy in (None, None, "whole_layer", "fine_grained"):
        model = tiny_model(config, device, attention=kernel, activation_checkpointing=strategy)
        results.append(train_once(model, *batch, dtype=torch.bfloat16, **masks))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", DEVICES)
def test_every_candidate_passes_its_check_at_start(device, dtype):
    config, device = case(device, "windows", flash_attention=True)[0], torch.device(device)
    for kernel in candidates(config, device, dtype, True, documents=True).kernels:
        check(kernel, config, device, dtype, documents=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
def test_neither_pass_waits_for_the_device(mask):
    config, batch, masks = case("cuda", mask, flash_attention=True)
    (kernel, *_), _ = candidates(
        config, torch.device("cuda"), torch.bfloat16, True, "doc_lens" in masks
    )
    model = tiny_model(config, "cuda", attention=kernel)
    expected = train_once(model, *batch, dtype=torch.bfloat16, **masks)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = train_once(model, *batch, dtype=torch.bfloat16, **masks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(found, expected)
