"""Tiny models and batches for the tests of the model."""

import pytest
import torch

from olmo_resume.config import ModelConfig
from olmo_resume.model.init import initialize
from olmo_resume.model.loss import IGNORED, LossSettings
from olmo_resume.model.transformer import Transformer

SMALL = dict(  # noqa: C408
    d_model=32,
    n_heads=4,
    n_layers=2,
    max_sequence_length=16,
    vocab_size=50,
    embedding_size=53,
    eos_token_id=48,
    pad_token_id=49,
    init_std=0.2,
    attention_dropout=0.0,
    residual_dropout=0.0,
    embedding_dropout=0.0,
)
OLMO2 = dict(  # noqa: C408
    rope=True,
    layer_norm_type="rms",
    attention_layer_norm=True,
    norm_after=True,
    include_bias=False,
    weight_tying=False,
)
DROPOUT = {f"{place}_dropout": 0.1 for place in ("attention", "residual", "embedding")}
LOSS = LossSettings(scale=1 / 48, z_multiplier=1e-2, fused=True)
# The last row stops short of its 16 tokens, as a padded one does.
DOC_LENS = torch.tensor([[5, 1, 10], [16, 0, 0], [3, 9, 0]], dtype=torch.int32)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def tiny_config(**options):
    return ModelConfig(**SMALL | options)


def tiny_model(config, device="cpu", **arguments):
    """A model whose norm weights and biases are random too, so that a lost one shows."""
    model = Transformer(config, **arguments)
    initialize(model, config, seed=1)
    generator = torch.Generator().manual_seed(2)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.to(device)


def tiny_batch(config, device="cpu", size=3):
    generator = torch.Generator().manual_seed(3)
    ids = torch.randint(config.vocab_size, (size, config.max_sequence_length), generator=generator)
    labels = ids.roll(-1, 1)
    labels[:, -1] = labels[0, 2:5] = IGNORED
    return ids.to(device), labels.to(device)


def train_once(model, ids, labels, loss=LOSS, dtype=None, **masks):
    """The losses and every gradient of one seeded microbatch, by name."""
    torch.manual_seed(4)
    model.zero_grad()
    with torch.autocast(ids.device.type, dtype, enabled=dtype is not None):
        losses = model(ids, labels=labels, loss=loss, **masks)
    losses.objective.backward()
    results = {"objective": losses.objective.detach(), "ce": losses.ce, "z": losses.z}
    return results | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_near(found, expected, tolerance):
    """Compare whole tensors by length, which suits gradients with elements near zero."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        error = (found[name].double() - wanted.double()).norm()
        # A key's bias has no effect on a softmax, so its true gradient is zero.
        assert error <= tolerance * max(wanted.double().norm(), 1e-2), (name, error, wanted.norm())


def random_options(generator):
    """One mix of the model's options that classic OLMo accepts too."""
    flags = (
        "norm_after rope_full_precision layer_norm_with_affine attention_layer_norm "
        "attention_layer_norm_with_affine embedding_layer_norm include_bias weight_tying "
        "scale_logits"
    )
    choices = {flag: [False, True] for flag in flags.split()} | {
        "activation_type": ["swiglu", "gelu", "relu"],
        "block_type": ["sequential", "sequential", "llama"],
        "layer_norm_type": ["default", "low_precision", "rms"],
        "layer_norm_eps": [1e-5, 1e-2],
        "bias_for_layer_norm": [None, False, True],
        "clip_qkv": [None, 1.0],
        "mlp_hidden_size": [None, 44],
        "embedding_size": [None, 53],
        "rope_theta": [50, 500_000],
        "alibi_bias_max": [3.0, 8.0],
    }
    options = {key: generator.choice(values) for key, values in choices.items()}
    options |= generator.choice([{"rope": True}, {"rope": True}, {"alibi": True}, {}])
    heads = [{}, {"multi_query_attention": True}]
    if options["block_type"] == "sequential":
        heads.append({"n_kv_heads": 2})
    return options | generator.choice(heads)


def compiled(model, backend):
    torch.compiler.reset()
    for block in model.transformer.blocks:
        block.compile(backend=backend, fullgraph=True, dynamic=False)
    return model
