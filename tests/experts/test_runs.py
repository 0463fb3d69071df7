"""Whole runs with experts, against the run that never stopped."""

import signal
from functools import partial

import pytest
import yaml

from tests.experts.watching import notes, watched
from tests.runs import LENGTH, Lab, assert_same_run, merged, saved_bytes, write_tokens

EXPERTS, BAD_BATCH = 4, 6
RUN = {
    "model": {"moe": {"experts": EXPERTS, "top_k": 2, "bias_rate": 3e-4}},
    "optimizer": {"name": "muon"},
    "max_duration": 12,
    "save_interval": 2,
    "global_train_batch_size": 10,
    "reduce_group_size": 2,
    "spikes": {"action": "rollback", "rollback_steps": 2},
    "checkpoint": {"on_mismatch": "stop"},
}
EVERYTHING_ELSE = {
    "model": {"mlp_hidden_size": 64, "moe": {"shared_experts": 1}},
    "precision": "amp_bf16",
    "float8": {"recipe": "tensorwise"},
    "activation_checkpointing": "fine_grained",
    "stages": [{"at": 10, "set": {"model.moe.bias_rate": 5e-4, "model.moe.z_loss": 0}}],
    "callbacks": [{"name": "olmo_resume.EMA", "args": {"decay": 0.8}}],
    "save_interval_unsharded": 4,
    "eval_interval": 3,
    "device_eval_batch_size": 3,
    "evaluators": [{"label": "held", "data": {"paths": ["held.npy"]}}],
}
TWO_REPLICAS = "--fsdp={sharding_strategy: HYBRID_SHARD, hybrid_sharding_num_model_replicas: 2}"


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="fp32 at an odd width"),
        pytest.param(EVERYTHING_ELSE, id="bf16 and more", marks=pytest.mark.slow),
    ],
)
def test_a_run_moved_over_degrees_and_ranks_equals_the_one_that_never_stopped(tmp_path, changes):
    lab = Lab(tmp_path, **merged(RUN, changes))
    write_tokens(lab / "held.npy", 8, seed=9)
    settings = yaml.safe_load(lab.config.read_text())["model"]
    one_stack = EXPERTS * settings["mlp_hidden_size"] * settings["d_model"]

    def job(name, *flags, ranks, degree, killed_after=None):
        work = partial(watched, tmp_path, BAD_BATCH, killed_after)
        code = -signal.SIGKILL if killed_after else 0
        flags += (f"--expert_parallel={degree}",)
        output = lab.resume(name, *flags, work=work, exit_code=code, ranks=ranks, folder=tmp_path)
        for rank, seen in enumerate(notes(tmp_path, ranks)):
            first = rank - rank % degree
            assert seen["passes"] == [[EXPERTS // degree, degree]]
            assert [*seen["tokens"]] == [str([*range(first, first + degree)])] * (degree > 1)
            assert all(seen["tokens"].values())
            assert ranks == 1 or (seen["gathered"] > 1.5 * one_stack) == (degree == 1)
        return output

    job("straight", ranks=1, degree=1)
    job("moved", ranks=4, degree=4, killed_after=3)
    job("moved", "--stop_at=4", ranks=3, degree=1)
    job("moved", ranks=4, degree=2, killed_after=9)
    assert lab.events("moved", "rollback")
    assert "exact" in job("moved", TWO_REPLICAS, ranks=4, degree=2)
    assert_same_run(lab / "straight", lab / "moved")

    row = lab.rows("moved")[9]
    assert [sum(load) for load in row["moe/load"]] == [10 * LENGTH * 2] * 2
    assert row["moe/max_load"] == max(map(max, row["moe/load"])) / (10 * LENGTH * 2 / EXPERTS)
    assert row["train/LoadBalancingLoss"] > 0.9 and row["train/RouterZLoss"] > 0
    assert any(saved_bytes(lab / "moved")["model/transformer.blocks.1.router.bias"])


@pytest.mark.slow
def test_compiled_and_recomputed_experts_have_the_same_bits_at_another_degree(tmp_path):
    lab = Lab(
        tmp_path,
        model={"moe": {"experts": EXPERTS, "top_k": 2, "bias_rate": 0.01, "shared_experts": 1}},
        compile={"backend": "aot_eager", "fullgraph": True},
        activation_checkpointing="one_in_two",
        context_parallel=2,
        max_duration=3,
        stages=[{"at": 2, "set": {"expert_parallel": 1}}],
    )
    lab.train("one")
    lab.train("two", "--expert_parallel=2")
    assert_same_run(lab / "one", lab / "two")
