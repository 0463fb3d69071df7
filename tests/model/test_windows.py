"""Sliding windows in every attention path, and the other options of today's models."""

import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

from olmo_resume.config import TrainConfig, config_from_dict, config_to_dict
from olmo_resume.config.changes import compare
from olmo_resume.config.sections import RopeScalingConfig
from olmo_resume.errors import ConfigError
from olmo_resume.kernels.kernel import Mismatch
from olmo_resume.model.attention import choice, kernels
from olmo_resume.model.masks import build_visibility
from olmo_resume.model.sizes import flops_per_token, parameter_shapes
from tests.model.build import (
    OLMO2,
    assert_near,
    compiled,
    tiny_batch,
    tiny_config,
    tiny_model,
    train_once,
)
from tests.model.flash import CPU, FlashAttn3OnCpu, FlashAttnOnCpu

LENGTH = 270  # Four bands and a short one.
DOC_LENS = torch.tensor([[5, 1, 200], [LENGTH, 0, 0], [130, 9, 0]])
TODAYS = {
    **OLMO2,
    **{"n_kv_heads": 2, "head_dim": 6, "qkv_bias": True, "attention_layer_norm_by_head": True},
    **{"sliding_windows": [5, -1], "rope_scaling": RopeScalingConfig("yarn", 4.0, 32)},
}


@pytest.fixture(autouse=True)
def flash_attn(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", FlashAttnOnCpu())
    monkeypatch.setitem(sys.modules, "flash_attn_interface", FlashAttn3OnCpu())
    device = SimpleNamespace(multi_processor_count=16)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)


@pytest.mark.parametrize("kernel", sorted(set(kernels.KERNELS) - {"sdpa-efficient"}))
@pytest.mark.parametrize("window", [1, 4, 65, 66, 130, LENGTH])
@pytest.mark.parametrize("doc_lens", [None, DOC_LENS[:1]])
def test_a_query_sees_exactly_its_window(kernel, window, doc_lens):
    values = torch.eye(LENGTH)[None, :, None]  # With equal scores, the result shows each key seen.
    visibility = build_visibility(
        tiny_config(),
        values,
        values.dtype,
        doc_lens=doc_lens,
        window=window,
        form=kernels.mask_form(kernel),
    )
    seen = kernels.attend(kernel, 0 * values, 0 * values, values, visibility, 0.0)[0, :, 0] > 0
    starts = [0] if doc_lens is None else [0, 5, 6, 206]
    for query, keys in enumerate(seen.tolist()):
        first = max(query - window + 1, *(start for start in starts if start <= query))
        assert keys == [first <= key <= query for key in range(LENGTH)]


@pytest.mark.parametrize("kernel", ["sdpa-flash", "flash-attn-split", "torch-varlen"])
@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({"rope": True}, {}),
        ({"rope": True}, {"doc_lens": DOC_LENS}),
        ({"alibi": True}, {"doc_lens": DOC_LENS}),
        ({"rope": True}, {"attention_mask": (torch.arange(LENGTH) % 50 < 45).expand(3, -1)}),
    ],
)
def test_a_window_trains_as_the_same_mask_does(kernel, options, masks):
    config = tiny_config(**options, n_kv_heads=2, max_sequence_length=LENGTH)
    band, batch = torch.ones(1, LENGTH, LENGTH).triu(-69).bool(), tiny_batch(config)
    expected = train_once(tiny_model(config), *batch, attention_bias=band, **masks)
    model = tiny_model(dataclasses.replace(config, sliding_windows=[70]), attention=kernel)
    assert_near(train_once(model, *batch, **masks), expected, 2e-4)


def test_kernels_agree_where_a_window_holds_only_padding():
    config = tiny_config(**OLMO2, sliding_windows=[3])
    mask = (torch.arange(16) < 6).expand(3, -1)
    models = (tiny_model(config, attention=kernel) for kernel in ("sdpa-flash", "sdpa-math"))
    assert_near(*(train_once(m, *tiny_batch(config), attention_mask=mask) for m in models), 1e-4)


def test_a_long_sequence_needs_no_mask_of_its_length_squared():
    ids = torch.zeros(1, 8192)
    visibility = build_visibility(tiny_config(), ids, ids.dtype, window=128, form="bias")
    assert sum(band.numel() for band in set(visibility.bands)) <= 3 * 64 * 192


def test_the_check_at_start_finds_a_window_that_is_one_too_wide():
    config, library = tiny_config(sliding_windows=[4096]), sys.modules["flash_attn"]
    choice.check("flash-attn", config, CPU, torch.float32)
    right = library.flash_attn_func
    library.flash_attn_func = lambda *x, window_size=(-2, 0), **options: right(
        *x, window_size=(window_size[0] + 1, 0), **options
    )
    with pytest.raises(Mismatch, match="off by"):
        choice.check("flash-attn", config, CPU, torch.float32)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_todays_options_compile_with_document_masks(backend):
    config = tiny_config(**TODAYS, max_sequence_length=70)
    model, batch = tiny_model(config, attention="sdpa-flash"), tiny_batch(config)
    masks = {"doc_lens": DOC_LENS // 4}
    expected = train_once(model, *batch, **masks)
    assert_near(train_once(compiled(model, backend), *batch, **masks), expected, 1e-4)


@pytest.mark.parametrize("block_type", ["sequential", "llama"])
def test_sizes_follow_todays_options(block_type):
    config = tiny_config(**TODAYS, block_type=block_type)
    built = [(name, tuple(p.shape)) for name, p in tiny_model(config).named_parameters()]
    assert list(parameter_shapes(config).items()) == built
    assert dict(built)["transformer.blocks.0.attn_out.weight"] == (32, 24)
    assert dict(built)["transformer.blocks.0.k_norm.weight"] == (6,)


def test_a_window_is_counted_by_the_share_of_pairs_that_it_keeps():
    def flops(window):
        return flops_per_token(tiny_config(rope=True, sliding_windows=[window, -1]))

    assert flops(16) == flops(99) == flops(-1) == flops(8) + 12 * 32 * 16 // 4


def test_an_option_that_an_older_checkpoint_lacks_was_off_there():
    old = config_to_dict(TrainConfig())
    del old["model"]["sliding_windows"], old["model"]["head_dim"]
    new = config_to_dict(config_from_dict({"model": {"sliding_windows": [4], "head_dim": 64}}))
    assert compare(old, new) == [("model.sliding_windows", None, [4], "training")]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"sliding_windows": [4, 0]}, "sliding_windows holds 0"),
        ({"head_dim": 5}, "must be even"),
        ({"attention_layer_norm_by_head": True}, "model.attention_layer_norm,"),
        ({"sliding_rope_theta": 5}, "model.sliding_windows,"),
        ({"rope": False, "rope_scaling": {"factor": 2}}, "model.rope,"),
        ({"sliding_windows": [4], "rope_scaling": {"factor": 2}}, "scales no layer"),
        ({"rope_scaling": {"name": "llama3", "factor": 2, "low_freq_factor": 4}}, "below"),
        ({"rope_scaling": {"name": "llama3", "factor": 2, "beta_fast": 4}}, "only for yarn"),
    ],
)
def test_options_that_could_not_act_are_refused(model, message):
    with pytest.raises(ConfigError, match=message):
        config_from_dict({"model": {"rope": True} | model})
