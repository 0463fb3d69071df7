"""The model under FSDP2 and under the compiler."""

import sys
from types import ModuleType

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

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
from tests.ranks import on_ranks


def sharded_and_whole(world):
    pairs = []
    for tied, dtype, strategy in [
        (False, torch.float32, None),
        (True, torch.float32, "fine_grained"),
        (False, torch.bfloat16, "whole_layer"),
    ]:
        config = tiny_config(**OLMO2 | DROPOUT | {"weight_tying": tied, "include_bias": True})
        model = tiny_model(config, activation_checkpointing=strategy)
        parts = model.transformer
        for module in (*parts.blocks, *([] if tied else [parts.wte, parts.ff_out]), model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        found = train_once(model, *tiny_batch(config), doc_lens=DOC_LENS)
        found |= {name: found[name].full_tensor().to(dtype) for name, _ in model.named_parameters()}
        whole = tiny_model(config).to(dtype)
        pairs.append((found, train_once(whole, *tiny_batch(config), doc_lens=DOC_LENS)))
    return pairs


def test_fsdp_changes_no_bit_with_a_wrapped_head_or_a_tied_one():
    # Both ranks train on one batch, so the mean of their gradients is exact.
    for found, expected in on_ranks(2, sharded_and_whole)[0]:
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("backend", "strategy"),
    [
        ("aot_eager", None),
        ("aot_eager", "fine_grained"),
        pytest.param("inductor", "whole_layer", marks=pytest.mark.slow),
    ],
)
def test_a_block_compiles_as_one_graph(backend, strategy):
    config = tiny_config(**OLMO2, n_kv_heads=2, clip_qkv=2.0)
    model = tiny_model(config, attention="sdpa-flash", activation_checkpointing=strategy)
    expected = train_once(model, *tiny_batch(config))
    assert_near(train_once(compiled(model, backend), *tiny_batch(config)), expected, 1e-4)


def test_all_blocks_share_one_graph_for_any_number_of_documents(monkeypatch):
    def varlen(q, k, v, boundaries, *_, **__):
        return q + k + v + boundaries.sum()

    library = ModuleType("flash_attn")
    library.flash_attn_varlen_func = varlen
    monkeypatch.setitem(sys.modules, "flash_attn", library)
    graphs, config = [], tiny_config(**OLMO2)
    model = tiny_model(config, attention="flash-attn")
    compiled(model, lambda graph, _: graphs.append(graph) or graph)
    for doc_lens in (DOC_LENS, DOC_LENS[:, :1], DOC_LENS[:, :0]):
        model(tiny_batch(config)[0], doc_lens=doc_lens)
    assert len(graphs) == 1
