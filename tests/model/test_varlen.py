"""Attention with no mask tensor: its calls of torch's GPU kernel, and how they share out the work.

The GPU's two operators are stood in for by the plain formula, under their own signatures.
"""

import itertools
import random

import numpy as np
import pytest
import torch
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.attention import ONE_LONG, PROCESSORS, compare, web_like
from olmo_resume.model.attention import torch_flash, varlen
from olmo_resume.model.attention.balance import balanced_calls
from olmo_resume.model.attention.choice import candidates
from olmo_resume.model.attention.kernels import attend, mask_form
from olmo_resume.model.masks import build_visibility
from tests.model.build import (
    DOC_LENS,
    DROPOUT,
    OLMO2,
    assert_near,
    assert_same_bits,
    compiled,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)


class GpuOperators:
    def __init__(self, pads_lse):
        self.pads_lse, self.calls = pads_lse, []

    def formula(self, q, k, v, boundaries, dropout, seed, scale, left, right):
        assert boundaries.dtype == torch.int32 and boundaries[-1] == len(q) and q.shape[-1] % 8 == 0
        assert (left, right) == (None, None) or (left >= 0 and right == 0)
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        document = torch.bucketize(torch.arange(len(q)), boundaries[1:], right=True)
        seen = (document[:, None] == document).tril().triu(-len(q) if left is None else -left)
        scores = (torch.einsum("qhe,khe->hqk", q, k) * scale).masked_fill(~seen, -torch.inf)
        weights = scores.softmax(-1)
        if dropout:
            draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
            weights = weights * (draws > dropout) / (1 - dropout)
        return torch.einsum("hqk,khe->qhe", weights, v), scores.logsumexp(-1), weights

    def laid_out(self, lse, boundaries, longest):
        if not self.pads_lse:
            return lse
        padded = lse.new_full((len(boundaries) - 1, len(lse), longest), torch.nan)
        for row, (start, stop) in enumerate(itertools.pairwise(boundaries)):
            padded[row, :, : stop - start] = lse[:, start:stop]
        return padded

    def forward(self, q, k, v, ends, _, longest, __, dropout, causal, debug, **options):
        assert causal and longest >= max(2, ends.diff().max())
        self.calls.append((ends.diff().tolist(), q.shape[1]))
        seed = torch.randint(1 << 30, ()) if dropout else torch.zeros(())
        mixed, lse, _ = self.formula(q, k, v, ends, dropout, seed, *settings(**options))
        return mixed, self.laid_out(lse, ends, longest), seed, seed.clone(), torch.empty(0)

    def backward(self, grad, q, k, v, mixed, lse, ends, _, longest, __, dropout, *rest, **options):
        (scale, *window), seed, group = settings(**options), rest[1], q.shape[1] // k.shape[1]
        expected, own_lse, dropped = self.formula(q, k, v, ends, dropout, seed, scale, *window)
        weights = self.formula(q, k, v, ends, 0.0, seed, scale, *window)[2]
        own_lse = self.laid_out(own_lse, ends, longest)
        torch.testing.assert_close(mixed, expected)
        torch.testing.assert_close(lse.where(~own_lse.isnan(), torch.nan), own_lse, equal_nan=True)
        keys, values = (x.repeat_interleave(group, 1) for x in (k, v))
        through = dropped * torch.einsum("qhe,khe->hqk", grad, values)
        scores = scale * (through - weights * through.sum(-1, keepdim=True))
        dk, dv = (
            torch.einsum("hqk,qhe->khe", scores, q),
            torch.einsum("hqk,qhe->khe", dropped, grad),
        )
        shared = (x.unflatten(1, (-1, group)).sum(2) for x in (dk, dv))
        return torch.einsum("hqk,khe->qhe", scores, keys), *shared


def settings(scale, window_size_left=None, window_size_right=None):
    return scale, window_size_left, window_size_right


@pytest.fixture(params=["packed logsumexp", "padded logsumexp"])
def gpu(request, monkeypatch):
    operators = GpuOperators(pads_lse="padded" in request.param)
    monkeypatch.setattr(varlen, "processors_of", lambda _: 11)
    monkeypatch.setattr("olmo_resume.model.attention.balance.TILE", 2)
    monkeypatch.setattr("olmo_resume.model.attention.balance._MOST_DOCUMENTS", 5)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", operators.forward, "CPU")
        library.impl("_flash_attention_backward", operators.backward, "CPU")
        for cache in (varlen._plan, torch_flash._pads_lse):
            cache.cache_clear()
        yield operators
    varlen._plan.cache_clear()


def passes(kernel, doc_lens, window, heads, key_heads):
    generator = torch.Generator().manual_seed(0)
    *inputs, grad = (
        torch.randn(2, 150, count, 6, generator=generator, requires_grad=True)
        for count in (heads, key_heads, key_heads, heads)
    )
    visibility = build_visibility(
        tiny_config(), grad, grad.dtype, doc_lens=doc_lens, window=window, form=mask_form(kernel)
    )
    mixed = attend(kernel, *inputs, visibility, 0.0)
    return [mixed, *torch.autograd.grad(mixed, inputs, grad)]


def test_any_documents_give_the_plain_formula_however_their_calls_are_cut(gpu):
    generator = random.Random(0)
    for _ in range(12):
        lengths = [[generator.choice([0, 1, 2, 3, 7]) for _ in range(7)] for _ in range(2)]
        lengths[0][generator.randrange(7)] = generator.choice([20, 100])
        case = np.array(lengths), generator.choice([None, 1, 30]), 8, generator.choice([1, 4, 8])
        found, expected = passes("torch-varlen", *case), passes("sdpa-math", *case)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert {heads for _, heads in gpu.calls} > {8}, "no call had its heads cut"
    assert any(min(lengths) >= 100 for lengths, _ in gpu.calls), "no long document was set apart"


@pytest.mark.parametrize("strategy", ["whole_layer", "fine_grained"])
def test_dropout_draws_the_same_masks_in_both_passes_and_when_recomputed(gpu, strategy):
    """The stand-in's backward pass compares what it is given with what its own masks give."""
    config = tiny_config(**OLMO2 | DROPOUT, sliding_windows=[5, -1])
    batch, options = tiny_batch(config), {"attention": "torch-varlen"}
    expected = train_once(tiny_model(config, **options), *batch, doc_lens=DOC_LENS)
    model = tiny_model(config, activation_checkpointing=strategy, **options)
    assert_same_bits(train_once(model, *batch, doc_lens=DOC_LENS), expected)
    if not gpu.pads_lse:
        found = train_once(compiled(model, "aot_eager"), *batch, doc_lens=DOC_LENS)
        assert_near(found, expected, 1e-4)


def test_each_layer_and_microbatch_draws_other_masks(gpu):
    x, lengths = torch.ones(1, 16, 1, 8), torch.tensor([16], dtype=torch.int32)
    first, second = (varlen.attend_within(x, x, x, lengths, None, 0.5) for _ in range(2))
    assert not torch.equal(first, second)


def test_any_documents_share_one_graph_for_each_window():
    graphs, config = [], tiny_config(**OLMO2, n_layers=4, sliding_windows=[5, -1])
    model = tiny_model(config, attention="torch-varlen")
    compiled(model, lambda graph, _: graphs.append(graph) or graph)
    for doc_lens in (DOC_LENS, DOC_LENS[:, :1], DOC_LENS[:, :0]):
        model(tiny_batch(config)[0], doc_lens=doc_lens)
    assert len(graphs) == 2


def test_no_cuda_graph_replays_the_calls_planned_for_other_documents():
    x, lse, key = torch.ones(16, 1, 8), torch.ones(16, 1), torch.tensor([0])
    lengths = torch.tensor([16], dtype=torch.int32)
    for operator, tensors in (
        (torch.ops.olmo_resume.attention, (x, x, x, lengths)),
        (torch.ops.olmo_resume.attention_with_dropout, (x, x, x, lengths)),
        (torch.ops.olmo_resume.attention_backward, (x, x, x, x, x, lse, key, lengths)),
    ):
        graph = make_fx(lambda *given, call=operator: call(*given, 0, 0.0, 1.0))(*tensors)
        assert get_first_incompatible_cudagraph_node(graph).target is operator.default


def test_a_cpu_makes_no_mask_for_long_sequences_or_when_asked_for_flash_attention():
    def kernel(**options):
        config = tiny_config(**options)
        return candidates(config, torch.device("cpu"), torch.float32, True, True).kernels[0]

    assert kernel(flash_attention=True) == kernel(max_sequence_length=4096) == "torch-varlen"
    assert kernel() == kernel(max_sequence_length=4096, alibi=True) == "sdpa-flash"


@pytest.mark.parametrize("processors", PROCESSORS.values())
@pytest.mark.parametrize(("heads", "window"), [(4, None), (4, 4096), (32, None)])
def test_one_long_document_among_short_ones_keeps_the_processors_busy(processors, heads, window):
    in_one_call, in_ours = compare(ONE_LONG, window, heads, processors)
    assert in_one_call < 0.35 and in_ours >= 0.7


def test_padding_with_the_eos_token_does_not_multiply_the_backward_passs_memory():
    """The kernel clears 128 spare rows of fp32 queries for each document of a call."""
    lengths = np.array([400, *[1] * 3696] * 2)
    calls = balanced_calls(lengths, None, key_heads=32, group=1, processors=132)
    assert max(len(call.documents) for call in calls) * 128 * 4096 * 4 <= 2**29
    assert sum(len(call.documents) for call in calls if not call.key_heads.start) == len(lengths)


def test_every_document_and_head_is_in_exactly_one_call():
    for seed in range(30):
        lengths, heads = web_like(8192 << seed % 4, seed), (1, 4, 32)[seed % 3]
        covered = np.zeros((len(lengths), heads), int)
        for call in balanced_calls(lengths, None, key_heads=heads, group=2, processors=132):
            covered[call.documents, call.key_heads] += 1
        assert (covered == 1).all()
