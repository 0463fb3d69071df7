"""The shipped config of OLMo 3 7B, beside ai2-olmo-core's own model."""

import numpy as np
import pytest
from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDataset
from olmo_core.nn.transformer import TransformerConfig

from olmo_resume.config import load_config
from olmo_resume.data.order import shuffled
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


def test_it_has_the_order_of_ai2s_first_epoch(tmp_path):
    np.zeros(50 * 8, np.uint16).tofile(file := tmp_path / "tokens.npy")
    dataset = NumpyFSLDataset(file, sequence_length=8, pad_token_id=0, eos_token_id=1, vocab_size=2)
    theirs = NumpyDataLoaderConfig(8, seed=34521, work_dir=str(tmp_path)).build(dataset)
    theirs.reshuffle(in_memory=True)
    ours = shuffled(50, load_config(CONFIG).data_seed, epoch=0)
    assert ours.tolist() == theirs.get_global_indices().tolist()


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
