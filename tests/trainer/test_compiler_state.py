"""Nothing that the compiler keeps for the life of a process may reach a run's bits unseen."""

import itertools

import pytest
import torch

from olmo_resume.train import main
from tests.runs import Lab, assert_same_run

CALLS = itertools.count()


def as_traced(graph, _):
    assert not torch._functorch.config.graphsafe_rng_functionalization
    return graph


def with_a_private_stream(graph, _):
    """Only its gradients depend on how often this process has called it."""

    def run(*inputs):
        (output,) = graph(*inputs)
        factor = 1 + next(CALLS) / 1000
        output.register_hook(lambda gradient: gradient * factor)
        return (output,)

    return run


def train(argv):
    for backend in (as_traced, with_a_private_stream):
        torch._dynamo.register_backend(backend)
    return main(argv)


def test_the_self_check_runs_the_compiled_model_in_both_passes(tmp_path):
    lab = Lab(tmp_path, compile={"backend": "with_a_private_stream"}, model={"n_layers": 1})
    lab.train("run", "--stop_at=2", ranks=1, work=train)
    output = lab.resume("run", ranks=1, work=train, exit_code=3)
    assert "First difference, at step 2" in output and "Resume verified" not in output


@pytest.mark.slow
def test_the_compiled_probe_is_the_same_on_any_layout_and_leaves_no_trace(tmp_path):
    settings = {"compile": {"backend": "as_traced"}, "context_parallel": 2, "max_duration": 3}
    lab = Lab(tmp_path, model={"n_layers": 1}, no_pre_train_checkpoint=True, **settings)
    lab.train("straight", work=train)
    lab.train("moved", "--stop_at=1", work=train)
    hybrid = "--fsdp={sharding_strategy: HYBRID_SHARD, hybrid_sharding_num_model_replicas: 2}"
    assert "first losses, are as they were saved" in lab.resume(
        "moved", hybrid, ranks=4, work=train
    )
    assert_same_run(lab / "straight", lab / "moved")


def test_kernels_fitted_to_a_process_are_refused_unless_determinism_is_off(tmp_path):
    lab = Lab(tmp_path, compile={"backend": "eager", "dynamic": True}, max_duration=0)
    assert "--determinism=off" in lab.train("run", ranks=1, exit_code=2)
    lab.train("run", "--determinism=off", "--dry_run", ranks=1)
