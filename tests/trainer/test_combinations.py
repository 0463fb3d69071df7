"""Every pair of features, under stops, kills, rollbacks and other rank counts, against the run
that never stopped.

A new feature joins by a line in FEATURES. If it rules others out, name it in ALTERNATIVES too.
"""

import math
import random
import shutil
import signal
from functools import cache, partial, reduce
from itertools import combinations

import pytest

from tests.data.tables import write_table
from tests.launch.nodes import SABOTAGED, Nodes
from tests.runs import LENGTH, VOCABULARY, Lab, assert_same_run, merged, write_tokens
from tests.trainer import faults
from tests.trainer.mixes import cover_all_pairs, pairs_of, settings_by_key

STEPS = 16
# Each is merged into the config. A default has a line where most mixes would otherwise lack it.
FEATURES = {
    "fp32": {"precision": "fp32"},
    "bf16": {"precision": "amp_bf16"},
    "fp8": {"precision": "amp_bf16", "float8": {"recipe": "tensorwise"}},
    "the fused loss": {"fused_loss": True},
    "AdamW": {"optimizer": {"name": "adamw"}},
    "lion": {"optimizer": {"name": "lionw"}},
    "Muon for a group": {
        "optimizer": {"groups": [{"params": "*_proj.weight", "optimizer": "muon"}]}
    },
    "a random optimizer": {
        "optimizer": {"custom": {"name": "examples.new_optimizer.NoisyRowNorm"}}
    },
    "adaptive clipping": {"max_grad_norm_ratio": 1.1},
    "recomputation": {"activation_checkpointing": "whole_layer"},
    "a short microbatch": {"global_train_batch_size": 7, "reduce_group_size": 3},
    "document masks": {"data": {"generate_doc_lengths": True}},
    "documents and windows with no mask tensor": {
        "model": {"flash_attention": True, "attention_dropout": 0.0, "sliding_windows": [5, -1]},
        "data": {"generate_doc_lengths": True},
    },
    "packed documents": {"data": {"packing": True}},
    "a stage that repacks": {
        "stages": [{"at": 6, "set": {"data.packing": True, "model.max_sequence_length": 12}}]
    },
    "windows, YaRN and Qwen's heads": {
        "model": {"sliding_windows": [5, -1], "rope_scaling": {"original_length": 8}}
        | {"head_dim": 10, "qkv_bias": True, "attention_layer_norm_by_head": True}
    },
    "OLMo-core's skipped updates and loss": {
        "optimizer": {"skip_step": {"rolling_interval_length": 6, "sigma_factor": 0.5}},
        "loss_denominator": "targets",
    },
    "OLMo-core's chunks": {"data": {"chunk_size": 2}},
    "OLMo-core's packs": {"data": {"instance_table": "packs.instances"}},
    "stages under wsd": {
        "scheduler": {"name": "wsd", "t_decay": 4},
        "stages": [
            {"at": 5, "set": {"global_train_batch_size": 10, "optimizer.learning_rate": 2e-3}},
            {"at": 8, "set": {"device_train_microbatch_size": 3, "model.residual_dropout": 0.2}},
        ],
    },
    "TensorBoard, and saves by the clock": {"tensorboard": True, "save_every": "0.2s"},
    "a mixture, of which one source runs out": {
        "data": {
            "paths": None,
            "sources": {
                "web": {"paths": ["part-0.npy"], "weight": 2},
                "math": {"paths": ["part-1.npy"], "max_passes": 0.75},
            },
        }
    },
    "whole sequences": {"context_parallel": 1},
    "context parallelism": {"context_parallel": 2},
    "skipped batches": {"data": {"skip": [[3, 4]]}},
    "a lower rate after a rollback": {"spikes": {"lr_factor": 0.5, "lr_steps": 3}},
    "ephemeral saves": {"save_interval_ephemeral": 2, "save_num_checkpoints_to_keep": 1},
    "the built-in model": {"model": {"custom": None}},
    "a fork's experts": {
        "model": {"custom": {"name": "examples.new_block.build_model", "args": {"experts": 12}}}
    },
    "experts, spread over the ranks where they fit": {
        "model": {"moe": {"experts": 6, "top_k": 2, "bias_rate": 0.01, "shared_experts": 1}}
    },
    "a vocabulary that grows": {"model": {"vocab_size": 120, "embedding_size": 128}},
    "frequent audits": {"audit": {"interval": 2}},
    "unsharded saves": {"save_interval_unsharded": 4},
    "evaluation": {
        "eval_interval": 3,
        "device_eval_batch_size": 3,
        "evaluators": [{"label": "held", "data": {"paths": ["held.npy"]}}],
    },
    "callbacks with state, counts from hooks, an EMA and log-spaced saves": {
        "callbacks": [
            {"name": "examples.my_fork.SmoothedLoss"},
            {"name": "examples.new_callback.CautiousSteps", "args": {"ratio": 1.1}},
            {"name": "tests.forks.callbacks.Counting"},
            {"name": "olmo_resume.EMA", "args": {"decay": 0.8}},
            {"name": "olmo_resume.LogSpacedSaves", "args": {"factor": 3}},
        ]
    },
}
# A mix has at most one of each group. Any other two features must work together.
ALTERNATIVES = [
    ("fp32", "bf16", "fp8"),
    ("AdamW", "lion", "a random optimizer"),
    ("the built-in model", "a fork's experts"),
    ("a fork's experts", "experts, spread over the ranks where they fit"),
    ("whole sequences", "context parallelism"),
    ("OLMo-core's chunks", "OLMo-core's packs", "a mixture, of which one source runs out"),
    ("OLMo-core's chunks", "OLMo-core's packs", "packed documents"),
    ("OLMo-core's chunks", "OLMo-core's packs", "a stage that repacks"),
    ("stages under wsd", "a stage that repacks"),
]


@cache
def mixes():
    """Not a constant, since every rank imports this file."""
    return cover_all_pairs(list(FEATURES), ALTERNATIVES, seed=0)


def pytest_generate_tests(metafunc):
    """The main tests run the two largest of the mixes that need few ranks."""
    if "number" in metafunc.fixturenames:
        main = [mix for mix in mixes() if "context parallelism" not in mix][:2]
        cases = [
            pytest.param(number, marks=() if mix in main else pytest.mark.slow)
            for number, mix in enumerate(mixes())
        ]
        metafunc.parametrize("number", cases)


def test_every_pair_of_features_meets_in_a_mix_or_is_ruled_out():
    met = set().union(*map(pairs_of, mixes()))
    ruled_out = set().union(*map(pairs_of, ALTERNATIVES))
    assert met | ruled_out == pairs_of(FEATURES)
    assert not met & ruled_out


def test_no_feature_undoes_another_in_its_mix():
    for mix in mixes():
        for first, second in combinations(mix, 2):
            both = settings_by_key(merged(FEATURES[first], FEATURES[second]))
            undone = [
                key
                for key, value in settings_by_key(FEATURES[first]).items()
                if key not in both or both[key] != value
            ]
            assert not undone, f"Put {first!r} and {second!r} in a group of ALTERNATIVES."


def train(bad_batch, killed_after, argv):
    faults.poison(bad_batch, math.nan)
    return faults.killed_after(killed_after, argv)


def test_any_combination_equals_the_run_that_never_stopped(tmp_path, number):
    names = mixes()[number]
    choose = random.Random(number)
    base = {"max_duration": STEPS, "spikes": {"action": "rollback", "rollback_steps": 3}}
    base["checkpoint"] = {"on_mismatch": "stop"}
    settings = reduce(merged, (FEATURES[name] for name in names), base)
    lab = Lab(tmp_path, **settings)
    write_tokens(lab / "held.npy", 8, seed=9)
    write_table(lab / "packs.instances", lab.paths, LENGTH)
    bad_batch = choose.randint(7, 12)
    print(f"{names}; batch {bad_batch} is bad")

    def job(name, *flags, killed_after=None, ranks=1):
        ranks *= settings.get("context_parallel", 1)
        work, code = partial(train, bad_batch, killed_after), -signal.SIGKILL if killed_after else 0
        lab.resume(name, *flags, work=work, exit_code=code, ranks=ranks, folder=tmp_path)

    first = 4 if "a vocabulary that grows" in names else 0
    if first:
        smaller = f"--model={{vocab_size: {VOCABULARY}, embedding_size: {VOCABULARY}}}"
        job("straight", smaller, f"--stop_at={first}")
        shutil.copytree(lab / "straight", lab / "stopped", symlinks=True)
    job("straight")
    assert lab.events("straight", "rollback")
    steps = sorted(choose.sample(range(first + 1, STEPS), 2))
    rank_counts, kills = choose.sample([2, 3], 2), choose.sample([True, False], 2)
    for step, ranks, killed in zip(steps, rank_counts, kills, strict=True):
        print(f"{'killed' if killed else 'stopped'} at step {step}, on {ranks} ranks")
        replicas = {
            "sharding_strategy": "HYBRID_SHARD",
            "hybrid_sharding_num_model_replicas": ranks,
        }
        layout = [f"--fsdp={replicas}"] if choose.random() < 0.5 else []
        if settings.get("model", {}).get("moe"):
            degree = settings.get("context_parallel", 1) if layout else ranks
            layout.append(f"--expert_parallel={degree}")
        print(*layout)
        if killed:
            job("stopped", *layout, killed_after=step, ranks=ranks)
        else:
            job("stopped", *layout, f"--stop_at={step}", ranks=ranks)
    job("stopped")
    assert_same_run(lab / "straight", lab / "stopped")


@pytest.mark.slow
@pytest.mark.parametrize("hybrid", [False, True])
def test_the_largest_mixes_recover_under_launch(tmp_path, monkeypatch, hybrid):
    """The kill just after the rollback finds a snapshot of the branch that was given up."""
    names = [mix for mix in mixes() if "context parallelism" not in mix][hybrid]
    base = {"max_duration": STEPS, "spikes": {"action": "rollback", "rollback_steps": 3}}
    lab = Lab(tmp_path, **reduce(merged, (FEATURES[name] for name in names), base))
    write_tokens(lab / "held.npy", 8, seed=9)
    write_table(lab / "packs.instances", lab.paths, LENGTH)
    lab.resume("straight", work=partial(train, 9, None), ranks=1, folder=tmp_path)
    monkeypatch.setenv("BAD_BATCH", "9")
    layout = ["--fsdp.sharding_strategy=HYBRID_SHARD"] if hybrid else []
    with Nodes(lab, "run", "--nnodes=1:2", "--recovery.interval=1", SABOTAGED, *layout) as nodes:
        nodes.plant("a", "rollback", "kill")
        nodes.plant("b", "step14", "kill-node")
        nodes.start("a", "b")
        assert nodes.end("a") == [0]
        assert [event["source"] for event in nodes.events("recovery")] == ["disk", "memory"]
    assert_same_run(lab / "straight", lab / "run")
