"""Masks, the choice of kernel, and our calls into flash-attn."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from olmo_resume.errors import DataError
from olmo_resume.model import attention
from olmo_resume.model.attention import choose_kernel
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

CPU, GPU = torch.device("cpu"), torch.device("cuda")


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
    assert choose_kernel(tiny_config(), CPU, torch.float32, True) == ("sdpa-flash", None)
    assert choose_kernel(tiny_config(), CPU, torch.float32, False) == ("sdpa", None)
    config = tiny_config(flash_attention=True, attention_dropout=0.1)
    kernel, line = choose_kernel(config, CPU, torch.bfloat16, True)
    assert kernel == "sdpa-math" and "needs a GPU" in line and kernel in line


@pytest.mark.parametrize(
    ("triton", "dtype", "deterministic", "expected", "reason"),
    [
        (False, torch.bfloat16, True, "flash-attn", None),
        (True, torch.float16, False, "flash-attn-nondeterministic", None),
        (True, torch.bfloat16, True, "sdpa-flash", "Triton"),
        (False, torch.float32, True, "sdpa-flash", "amp_bf16"),
        (None, torch.bfloat16, True, "sdpa-flash", "cannot be imported"),
    ],
)
def test_a_gpu_gets_flash_attn_only_where_it_can_keep_the_promise(
    monkeypatch, triton, dtype, deterministic, expected, reason
):
    interface = None if triton is None else SimpleNamespace(USE_TRITON_ROCM=triton)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", interface)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(attention, "_best_backend", lambda *_: "sdpa-flash")
    kernel, line = choose_kernel(tiny_config(flash_attention=True), GPU, dtype, deterministic)
    assert kernel == expected
    assert reason in line if reason else line is None


class FlashAttnOnCpu:
    """The two functions that we call, with the arguments and layouts of flash-attn 2.8."""

    def __init__(self):
        self.deterministic, self.boundaries = set(), None

    def flash_attn_func(self, q, k, v, dropout_p=0.0, *, causal=False, deterministic=False):
        self.deterministic.add(deterministic)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(
            *heads_first, dropout_p=dropout_p, is_causal=causal, enable_gqa=True
        ).transpose(1, 2)

    def flash_attn_varlen_func(self, q, k, v, cu_q, cu_k, max_q, max_k, **options):
        assert cu_q.dtype == torch.int32 and torch.equal(cu_q, cu_k)
        assert min(max_q, max_k) >= cu_q.diff().max()
        self.boundaries = cu_q.tolist()
        documents = [slice(*ends) for ends in itertools.pairwise(self.boundaries)]
        parts = [
            self.flash_attn_func(*(x[None, at] for x in (q, k, v)), **options) for at in documents
        ]
        return torch.cat(parts, dim=1)[0]


@pytest.mark.parametrize("kernel", attention.FLASH_ATTN)
@pytest.mark.parametrize("masks", [{}, {"doc_lens": DOC_LENS}])
def test_flash_attn_is_given_its_layout_and_the_deterministic_flag(monkeypatch, kernel, masks):
    library = FlashAttnOnCpu()
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    config = tiny_config(**OLMO2, n_kv_heads=2)
    found = train_once(tiny_model(config, attention=kernel), *tiny_batch(config), **masks)
    assert_near(found, train_once(tiny_model(config), *tiny_batch(config), **masks), 1e-4)
    assert library.deterministic == {kernel == "flash-attn"}
    assert library.boundaries == ([0, 5, 6, 16, 32, 35, 44, 48] if masks else None)
