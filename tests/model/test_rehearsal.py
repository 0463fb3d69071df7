"""OLMo-2 7B as one rank of many, on fake tensors."""

import pytest
import torch

from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import load_config
from olmo_resume.errors import UserError
from olmo_resume.model.sizes import parameter_count
from olmo_resume.model.spec import ModelSpec
from tests.conftest import ROOT

# Many small blocks and a short batch, so that weights outweigh activations.
NARROW = [
    *("--model.d_model=256", "--model.mlp_hidden_size=1024", "--model.n_layers=12"),
    *("--model.vocab_size=512", "--model.embedding_size=512", "--model.max_sequence_length=4"),
    *("--model.eos_token_id=0", "--model.pad_token_id=1", "--global_train_batch_size=32"),
]


def olmo2_7b(*overrides):
    return load_config(ROOT / "configs/olmo2-7b.yaml", overrides)


@pytest.mark.slow
def test_no_rank_of_the_7b_run_allocates_the_whole_model(ranks=512):
    # Recomputing blocks keeps the activations, too, below one bf16 copy of the model.
    config = olmo2_7b(
        "--activation_checkpointing=whole_layer", f"--global_train_batch_size={2 * ranks}"
    )
    found, parameters = rehearse(config, ranks), parameter_count(config.model)
    assert found["weight_bytes"] == 4 * parameters // ranks
    assert found["peak_bytes"] < 2 * parameters
    assert found["largest_allocation_bytes"] == 4 * 100_352 * 4096  # The head's fp32 gradient.
    assert found["gradient_bytes_between_nodes"] <= found["the_same_bytes_by_a_ring"]


def test_the_count_tells_a_sharded_model_from_a_gathered_one(monkeypatch):
    config = olmo2_7b(*NARROW)
    whole_bytes = 4 * parameter_count(config.model)
    found = rehearse(config, 16)
    assert found["optimizer_bytes"] == 2 * found["weight_bytes"] == whole_bytes // 8
    assert whole_bytes / 4 < found["peak_bytes"] < 0.75 * whole_bytes
    assert found["largest_allocation_bytes"] < whole_bytes / 10
    monkeypatch.setattr(ModelSpec, "units", lambda _: [])
    gathered = rehearse(config, 16)
    assert gathered["peak_bytes"] > gathered["largest_allocation_bytes"] >= whole_bytes / 2  # bf16.
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("setting", "share_between_nodes"),
    [
        ("--determinism=portable", 3 / 32),  # Each node's sum, less the part that it owns.
        ("--determinism=fixed", 31 / 32 * 4 / 32),  # Four of the ring's 32 links.
        ("--reduce_group_size=1", 12 / 32),  # Every rank's own gradient, in bf16.
    ],
)
def test_gradient_traffic_equals_its_formula(setting, share_between_nodes):
    config = olmo2_7b(*NARROW, "--model.n_layers=1", "--global_train_batch_size=320", setting)
    found, gradient_bytes = rehearse(config, 32), 5 * 4 * parameter_count(config.model)
    assert found["rounds"] == 5
    expected = share_between_nodes * gradient_bytes
    assert found["gradient_bytes_between_nodes"] == pytest.approx(expected, rel=1e-3)
    assert found["the_same_bytes_by_a_ring"] == pytest.approx(31 / 32 * 4 / 32 * gradient_bytes)


def test_an_impossible_rank_count_is_refused():
    with pytest.raises(UserError, match="0 ranks"):
        rehearse(olmo2_7b(), 0)
