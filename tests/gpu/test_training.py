"""The real trainer and its saves on a device. The same bodies run on the CPU."""

import pytest
import torch
from safetensors.torch import load_file

from olmo_resume.checkpoint.snapshot import Snapshot
from olmo_resume.distributed.shards import shard_of
from tests.model.build import DEVICES
from tests.runs import Lab, assert_same_run, saved_bytes

SLOW_ON_CPU = [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]]


def placement(device, ranks=1):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return {"ranks": ranks, "environment": hidden if device == "cpu" else {}}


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


@pytest.mark.parametrize("device", SLOW_ON_CPU)
def test_a_compiled_bf16_run_with_dropout_resumes_exactly(tmp_path, device):
    data = {"generate_doc_lengths": True, "num_workers": 1}
    lab = bf16_lab(tmp_path, device, data=data, compile={})
    lab.train("straight", **placement(device))
    lab.train("stopped", "--stop_at=3", **placement(device))
    ranks = min(torch.cuda.device_count(), 2) if device == "cuda" else 2
    lab.resume("stopped", **placement(device, ranks))
    assert_same_run(lab / "straight", lab / "stopped")
    ran_on = lab.events("stopped", "start")[-1]["environment"]["device"]
    assert ran_on.endswith("CPU") == (device == "cpu")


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
    assert (load_file(tmp_path / "shard.safetensors")["state"] == 200).all()
