"""Masks, the choice of kernel, and our calls into flash-attn."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from olmo_resume.errors import DataError
from olmo_resume.kernels.kernel import Mismatch
from olmo_resume.model.attention import choice
from olmo_resume.model.attention.balance import heads_in_first_call
from olmo_resume.model.attention.choice import candidates
from olmo_resume.model.attention.kernels import FLASH_ATTN
from tests.model.build import (
    DOC_LENS,
    OLMO2,
    assert_near,
    assert_same_bits,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)
from tests.model.flash import CPU, GPU, FlashAttn3OnCpu, FlashAttnOnCpu


@pytest.mark.parametrize("positions", [{"rope": True}, {"alibi": True}])
def test_each_document_is_read_as_if_it_stood_alone(positions):
    config = tiny_config(**positions, n_kv_heads=2)
    model, (ids, _) = tiny_model(config), tiny_batch(config)
    packed = model(ids, doc_lens=DOC_LENS)
    for row, lengths in enumerate([[5, 1, 10], [16], [3, 9, 4]]):
        alone = [model(document[None])[0] for document in ids[row].split(lengths)]
        torch.testing.assert_close(packed[row], torch.cat(alone), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("lengths", [[9, 8], [-1, 4]])
def test_impossible_document_lengths_are_refused(lengths):
    with pytest.raises(DataError, match="doc_lens"):
        tiny_model(tiny_config())(torch.zeros(1, 16).long(), doc_lens=torch.tensor([lengths]))


def test_padding_is_unseen_whether_given_as_a_mask_or_as_a_bias():
    config = tiny_config(**OLMO2)
    model, (ids, _) = tiny_model(config), tiny_batch(config)
    mask = (torch.arange(16) >= 4).expand(3, 16)
    logits = model(ids, attention_mask=mask)
    torch.testing.assert_close(logits[:, 4:], model(ids[:, 4:]), rtol=1e-4, atol=1e-4)
    allowed = mask[:, None, None, :].expand(3, 1, 16, 16)
    assert_same_bits(model(ids, attention_bias=allowed), logits)
    assert_same_bits(model(ids, attention_bias=torch.where(allowed, 0, -torch.inf)), logits)


@pytest.mark.parametrize("padded", [False, True])
def test_pinned_backends_agree_even_where_a_query_sees_only_padding(padded):
    config = tiny_config(**OLMO2, n_kv_heads=2)
    masks = {"attention_mask": (torch.arange(16) >= 4).expand(3, 16)} if padded else {}
    found = {}
    for kernel in ("sdpa-flash", "sdpa-math"):
        with torch.profiler.profile() as profile:
            model = tiny_model(config, attention=kernel)
            found[kernel] = train_once(model, *tiny_batch(config), **masks)
        ran_flash = any("flash_attention" in event.name for event in profile.events())
        assert ran_flash == (kernel == "sdpa-flash")
    assert_near(*found.values(), 1e-4)


def test_the_cpu_gets_a_pinned_backend_and_one_line_in_place_of_flash_attn():
    assert candidates(tiny_config(), CPU, torch.float32, True) == (["sdpa-flash"], None)
    assert candidates(tiny_config(), CPU, torch.float32, False) == (["sdpa"], None)
    config = tiny_config(flash_attention=True, attention_dropout=0.1)
    kernels, line = candidates(config, CPU, torch.bfloat16, True)
    assert kernels == ["sdpa-math"] and "needs a GPU" in line


@pytest.mark.parametrize(
    ("gpu", "installed", "options", "expected", "reason"),
    [
        ("H100", "2 3", {}, "flash-attn-3", None),
        ("H100", "3", {}, "flash-attn-3", None),
        ("H100", "2 3", {"deterministic": False}, "flash-attn-3-nondeterministic", None),
        ("H100", "2 3", {"attention_dropout": 0.1}, "flash-attn-split", None),
        ("H100", "2 3", {"d_model": 1024}, "flash-attn-split", None),  # Heads of 256.
        ("H100", "2 old 3", {}, "flash-attn-split", "too old"),
        ("A100", "2", {"compiler_recomputes": True}, "flash-attn-split", None),
        (
            "A100",
            "2",
            {"compiler_recomputes": True, "attention_dropout": 0.1},
            "sdpa-flash-split",
            "redraw",
        ),
        ("H100", "2", {}, "flash-attn-split", None),
        ("H100", "", {}, "sdpa-flash-split", "cannot be imported"),
        ("A100", "2 3", {}, "flash-attn-split", None),
        ("A100", "2", {"dtype": torch.float32}, "sdpa-flash-split", "amp_bf16"),
        ("MI300X", "2 3", {}, "sdpa-flash", "clears gigabytes"),
        ("MI300X", "2", {"documents": True}, "torch-varlen", "clears gigabytes"),
        ("MI300X", "triton", {"documents": True}, "torch-varlen", "Triton"),
        ("MI300X", "", {"sliding_windows": [4, -1]}, "torch-varlen", "cannot be imported"),
        ("A100", "2", {"documents": True}, "torch-varlen", None),
        ("A100", "2", {"sliding_windows": [4, -1]}, "flash-attn-split", None),
        ("H100", "2 3", {"documents": True}, "flash-attn-3", None),
        ("H100", "", {"documents": True}, "torch-varlen", "cannot be imported"),
        ("H100", "", {"sliding_windows": [16]}, "sdpa-flash-split", "cannot be imported"),
        ("MI300X", "triton", {"deterministic": False}, "flash-attn-nondeterministic", None),
    ],
)
def test_a_gpu_gets_the_cheapest_kernel_that_keeps_the_promise(
    monkeypatch, gpu, installed, options, expected, reason
):
    second = SimpleNamespace(USE_TRITON_ROCM=installed == "triton")
    operator = None if "old" in installed else Mock(spec=torch.library.CustomOpDef)
    third = SimpleNamespace(_flash_attn_forward=operator)
    has_second = "2" in installed or installed == "triton"
    monkeypatch.setitem(
        sys.modules, "flash_attn.flash_attn_interface", second if has_second else None
    )
    monkeypatch.setitem(sys.modules, "flash_attn_interface", third if "3" in installed else None)
    capability = {"A100": (8, 0), "H100": (9, 0), "MI300X": (9, 4)}[gpu]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.version, "hip", "7.2" if gpu == "MI300X" else None)
    monkeypatch.setattr(choice, "_torch_backends", lambda *_: ["sdpa-flash"])
    call = {"dtype": torch.bfloat16, "deterministic": True, "documents": False}
    call["compiler_recomputes"] = False
    config = tiny_config(
        flash_attention=True, **{k: v for k, v in options.items() if k not in call}
    )
    kernels, line = candidates(config, GPU, **{k: options.get(k, v) for k, v in call.items()})
    assert kernels[0] == expected
    assert reason in line if reason else line is None


def test_heads_are_cut_only_where_that_fills_the_processors():
    assert heads_in_first_call(32, 2, 108) == 27  # 108 blocks, where 64 pairs would make 128.
    assert heads_in_first_call(27, 2, 108) == 27
    assert heads_in_first_call(1, 64, 108) == 1
    assert heads_in_first_call(32, 32, 108) == 32  # Many waves, and the last matters little.


def test_the_check_at_start_finds_a_wrong_kernel_and_one_that_does_not_repeat(monkeypatch):
    library, config = FlashAttnOnCpu(), tiny_config(n_kv_heads=2)
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    choice.check("flash-attn", config, CPU, torch.bfloat16)
    right = library.flash_attn_func
    library.flash_attn_func = lambda *x, **o: right(*x, **o) + 1e-4 * torch.rand(())
    choice.check("flash-attn-nondeterministic", config, CPU, torch.float32)
    with pytest.raises(Mismatch, match="other bits"):
        choice.check("flash-attn", config, CPU, torch.float32)
    library.flash_attn_func = lambda *x, **_: right(*x)
    with pytest.raises(Mismatch, match="off by"):
        choice.check("flash-attn", config, CPU, torch.float32)


def test_on_rocm_the_check_finds_a_kernel_that_races_only_at_the_models_length(monkeypatch):
    config, right = tiny_config(max_sequence_length=600), choice.attend
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert choice._may_race_at_other_lengths(config, GPU)
    monkeypatch.setattr(choice, "_may_race_at_other_lengths", lambda *_: True)
    choice.check("sdpa-flash", config, CPU, torch.float32)

    def racing(kernel, q, *rest):
        return right(kernel, q, *rest) + (q.shape[1] > 512) * 1e-4 * torch.rand(())

    monkeypatch.setattr(choice, "attend", racing)
    with pytest.raises(Mismatch, match="other bits"):
        choice.check("sdpa-flash", config, CPU, torch.float32)


@pytest.mark.parametrize("kernel", FLASH_ATTN)
@pytest.mark.parametrize("masks", [{}, {"doc_lens": DOC_LENS}])
def test_flash_attn_is_given_its_layout_and_the_deterministic_flag(monkeypatch, kernel, masks):
    library = FlashAttn3OnCpu() if "3" in kernel else FlashAttnOnCpu()
    monkeypatch.setitem(
        sys.modules, "flash_attn_interface" if "3" in kernel else "flash_attn", library
    )
    device = SimpleNamespace(multi_processor_count=16)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)
    config = tiny_config(**OLMO2, d_model=48, n_heads=6, n_kv_heads=3)
    found = train_once(tiny_model(config, attention=kernel), *tiny_batch(config), **masks)
    assert_near(found, train_once(tiny_model(config), *tiny_batch(config), **masks), 1e-4)
    assert library.deterministic == {"nondeterministic" not in kernel}
    assert library.boundaries == ([0, 5, 6, 16, 32, 35, 44, 48] if masks else None)
    assert library.heads == ({2, 4} if "split" in kernel and not masks else {6})
