"""The real trainer and its saves on a device. The same bodies run on the CPU."""

import os
from unittest.mock import Mock

import pytest
import torch

from olmo_resume.checkpoint.snapshot import Snapshot
from olmo_resume.distributed.shards import shard_of
from olmo_resume.train import main
from tests.gpu.support import SLOW_ON_CPU, needs_fp8, placement
from tests.model.build import DEVICES
from tests.runs import Lab, assert_same_run, saved_bytes


def bf16_lab(folder, device, **changes):
    """With every dropout on, and on a GPU sequences that span several of a kernel's tiles."""
    model = {"flash_attention": True}
    if device == "cuda":
        model |= {"d_model": 256, "mlp_hidden_size": 1024, "max_sequence_length": 1024}
    return Lab(
        folder,
        instances=(2048, 2048),
        model=model,
        precision="amp_bf16",
        fused_loss=True,
        max_duration=6,
        hang_timeout=600,
        **changes,
    )


@pytest.mark.gpu
def test_a_stage_in_fp8_resumes_exactly_on_3_ranks(tmp_path):
    needs_fp8("cuda")
    stage = {"at": 2, "set": {"float8.recipe": "rowwise"}}
    lab = bf16_lab(tmp_path, "cuda", stages=[stage])
    lab.train("straight", **placement("cuda"))
    lab.train("stopped", "--stop_at=4", **placement("cuda", 3))
    lab.resume("stopped", **placement("cuda"))
    assert_same_run(lab / "straight", lab / "stopped")


@pytest.mark.gpu
def test_two_stages_of_sums_give_the_bits_of_one_rank(tmp_path):
    """With four GPUs this runs on NCCL or RCCL, and with fewer over gloo."""
    lab = bf16_lab(tmp_path, "cuda", reduce_group_size=2, device_train_microbatch_size=1)
    lab.train("one", **placement("cuda"))
    lab.train("four", ranks_per_node=2, **placement("cuda", 4), work=on_own_gpu)
    assert_same_run(lab / "one", lab / "four")


def on_own_gpu(argv):
    os.environ["LOCAL_RANK"] = os.environ["RANK"]  # The two nodes are one machine.
    return main(argv)


@pytest.mark.parametrize("device", SLOW_ON_CPU)
def test_background_saves_hold_their_own_steps(tmp_path, device):
    lab = bf16_lab(tmp_path, device, save_interval=1)
    lab.train("background", **placement(device))
    lab.train("blocking", "--checkpoint.async=false", **placement(device))
    saves = [saved_bytes(lab / f"blocking/step{step}") for step in range(1, 7)]
    assert saves[0] != saves[1]
    assert saves == [saved_bytes(lab / f"background/step{step}") for step in range(1, 7)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_snapshot_is_pinned_and_waits_for_queued_work_but_not_for_later_work(tmp_path, device):
    state = torch.zeros(4096 if device == "cuda" else 64, 4096, device=device)
    tensors = {"state": shard_of(state)}
    snapshot = Snapshot(tensors, 0)
    assert snapshot._views["state"].is_pinned() == (device == "cuda")
    for _ in range(200):
        state += 1
    snapshot.capture(tensors, b"")
    state.zero_()
    snapshot.write(tmp_path / "shard.safetensors", {})
    assert (
        torch.full_like(state, 200).cpu().numpy().tobytes()
        in (tmp_path / "shard.safetensors").read_bytes()
    )


def test_a_snapshot_that_cannot_be_pinned_still_saves_and_says_so(monkeypatch, caplog):
    state = torch.arange(8.0)
    snapshot = Snapshot({"state": shard_of(state)}, 0)
    runtime = Mock(**{"cudaHostRegister.return_value": 2, "cudaGetErrorString.return_value": "no"})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    snapshot._devices = {state.device}
    assert len(snapshot._allocate(4096)) == 4096
    del snapshot
    assert "ulimit -l" in caplog.text and not runtime.cudaHostUnregister.called
