"""What `plan` counts for a model with experts, and the degree that it chooses."""

import json

import pytest

from olmo_resume.commands.main import main
from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import load_config
from olmo_resume.model.memory import least_memory
from tests.conftest import ROOT

OLMOE = ROOT / "configs/olmoe-1b-7b.yaml"
SMALL = (
    "--model.n_layers=1",
    "--model.d_model=64",
    "--model.n_heads=1",
    "--model.mlp_hidden_size=1024",
    "--model.max_sequence_length=32",
    "--model.vocab_size=64",
    "--model.embedding_size=64",
    "--model.eos_token_id=0",
    "--model.moe.experts=8",
    "--model.moe.top_k=2",
    "--global_train_batch_size=16",
    "--reduce_group_size=4",
    "--expert_parallel=2",
)


def plan(capsys, *flags):
    assert main(["plan", str(OLMOE), "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_olmoe_has_its_published_total_and_active_parameters(capsys):
    found = plan(capsys)
    assert (found["parameters"], found["active_parameters"]) == (6_919_161_856, 1_282_017_280)
    assert main(["plan", str(OLMOE)]) == 0
    assert "1,282,017,280 for each token" in capsys.readouterr().out


def test_with_a_node_a_replica_only_gradients_cross_and_no_more_than_under_stock_hsdp():
    def counted(*flags):
        return rehearse(load_config(OLMOE, [*SMALL, *flags]), 4, 2)

    ours, stock = counted(), counted("--determinism=fixed", "--expert_parallel=1")
    assert ours["weight_bytes_between_nodes"] == ours["token_bytes_between_nodes"] == 0
    key = "gradient_bytes_between_nodes"
    assert ours[key] == ours["bytes_sent_between_nodes"] == pytest.approx(stock[key], rel=0.01)
    # In 2 rounds, half of 64 tokens' 2 rows of 128 bytes make 4 trips. The counts go too.
    assert ours["token_bytes_sent"] == 2 * (64 * 128 * 4 + 4 * 8)
    assert counted("--fsdp.sharding_strategy=FULL_SHARD")["weight_bytes_between_nodes"] > 0

    least = least_memory(load_config(OLMOE, SMALL), microbatch_size=2, attention="sdpa-flash")
    assert 0.7 * ours["activation_bytes"] < least.total < ours["activation_bytes"]


def test_it_keeps_large_experts_on_their_ranks_and_says_that_this_changes_no_bit(capsys):
    flags = *SMALL, "--expert_parallel=1", "--ranks-per-node=2"
    best = plan(capsys, *flags, "--device=1GB", "--nodes=2")["layout"]["same_bits"]
    assert {"flag": "--expert_parallel=4", "changes_bits": False} in best["overrides"]
    chosen = [each["flag"] for each in best["overrides"]]
    assert plan(capsys, *flags, *chosen, "--ranks=4")["per_rank"] == best["per_rank"]
