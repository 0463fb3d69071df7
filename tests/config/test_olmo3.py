"""The shipped config of OLMo 3 7B, beside ai2-olmo-core's own model."""

import pytest
from olmo_core.nn.transformer import TransformerConfig

from olmo_resume.config import load_config
from olmo_resume.model.sizes import parameter_count
from olmo_resume.optim.schedule import Schedule, spans
from olmo_resume.progress import Progress
from tests.conftest import ROOT

CONFIG = ROOT / "configs/olmo3-7b.yaml"


def test_it_has_olmo_cores_size_and_windows():
    ours = load_config(CONFIG).model
    theirs = TransformerConfig.olmo3_7B(ours.embedding_rows)
    sliding = theirs.block.sequence_mixer.sliding_window
    assert parameter_count(ours) == theirs.num_params
    assert ours.windows == [
        sliding.get_window_size(layer, 32) if sliding.should_use_swa(layer, 32) else None
        for layer in range(32)
    ]


def test_the_long_stage_keeps_the_tokens_a_step_and_takes_the_rate_down_to_zero():
    rates, lengths = [], []
    for config, start, steps, _ in spans(load_config(CONFIG), Progress(), None):
        lengths.append(config.model.max_sequence_length)
        tokens = config.global_train_batch_size * lengths[-1]
        assert tokens == 1 << 22
        rate = Schedule.at(config, start, None).learning_rate
        rates += [rate(start.step + n, start.tokens + n * tokens) for n in (1, steps)]
    assert lengths == [8192, 65_536]
    assert rates == pytest.approx([3e-4 / 2000, 3e-5, 3e-5, 0], rel=1e-3, abs=1e-12)
    assert config.model.rope_under(4096)[1] is None
    assert config.model.rope_under(None)[1].factor == 8
