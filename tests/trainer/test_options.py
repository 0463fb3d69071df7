"""Every strategy, kernel and optimizer setting keeps the promise that it is said to keep."""

import os
import shutil

import numpy as np
import pytest
import torch

from olmo_resume.commands.export.writing import open_any
from olmo_resume.commands.main import main as cli
from olmo_resume.trainer.callbacks.speed import peak_flops
from olmo_resume.trainer.preflight.microbatch import search
from tests.runs import Lab, assert_same_run, contents, exact_rows, saved_bytes
from tests.trainer import faults
from tests.trainer.kills import kill

MIXES = {
    "tied, checkpointed, datasets": {
        "model": {"weight_tying": True},
        "activation_checkpointing": "whole_layer",
    },
    "lion, adaptive, selective, label masks": {
        "optimizer": {"name": "lionw", "selective_updates": True},
        "max_grad_norm_ratio": 1.01,
        "model": {"block_type": "llama", "layer_norm_type": "default", "include_bias": True},
    },
    "fused, documents, bf16": {
        "fused_loss": True,
        "precision": "amp_bf16",
        "fsdp": {"wrapping_strategy": "by_block_and_size", "precision": "mixed"},
        "data": {"generate_doc_lengths": True},
        "model": {"flash_attention": True},
    },
    "ddp, alibi, masks, bf16": {
        "distributed_strategy": "ddp",
        "precision": "amp_bf16",
        "data": {"generate_attention_mask": True},
        "model": {"rope": False, "alibi": True, "n_kv_heads": 1},
    },
    "fp16": {"precision": "amp_fp16", "model": {"init_std": 0.002}},
}


@pytest.mark.parametrize("name", MIXES)
def test_a_stop_and_another_rank_count_leave_no_trace(tmp_path, name):
    changes = MIXES[name]
    if "label masks" in name:
        masks = [str(tmp_path / f"mask-{number}.npy") for number in (0, 1)]
        for path, instances in zip(masks, (48, 32), strict=True):
            (np.arange(instances * 16) % 3 > 0).tofile(path)
        changes = changes | {"data": {"label_mask_paths": masks}}
    if "datasets" in name:
        parts = {label: [str(tmp_path / f"part-{n}.npy")] for n, label in enumerate("ba")}
        changes = changes | {"data": {"paths": None, "datasets": parts}}
    lab = Lab(tmp_path, max_duration=5, **changes)
    lab.train("straight", ranks=1)
    lab.train("moved", "--stop_at=3", ranks=2)
    assert "Resume verified" in lab.resume("moved", ranks=3)
    assert_same_run(lab / "straight", lab / "moved")
    if "tied" in name:
        shared = [
            key for key in saved_bytes(lab / "moved") if "blocks" not in key and "ln_f" not in key
        ]
        assert sorted(shared) == [
            f"{kind}/transformer.wte.weight" for kind in ("exp_avg", "exp_avg_sq", "model")
        ]
    if name == "fp16":  # It overflowed, lost no step, and the resume kept the lower scale.
        assert lab.rows("moved")[-1]["optim/loss_scale"] < 2**16
        assert lab.rows("moved")[-1]["optim/updates"] == 5


@pytest.mark.parametrize(
    "overrides",
    [
        ["--fsdp.wrapping_strategy=one_in_two", "--fsdp.sharding_strategy=SHARD_GRAD_OP"],
        ["--fsdp.wrapping_strategy=size_based", "--fsdp.sharding_strategy=NO_SHARD"],
        ["--spikes.recheck=false", "--data.prefetch_factor=0", "--speed_monitor.window_size=1"],
        [
            "--activation_checkpointing=fine_grained",
            "--data.num_workers=3",
            "--gen1_gc_interval=null",
        ],
        ["--python_profiling", "--torch_profiling", "--module_outputs_save_steps=[2]"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_settings_that_change_no_bit(lab, tmp_path, overrides):
    lab.train(tmp_path, "--stop_at=9", *overrides)
    assert exact_rows(tmp_path) == exact_rows(lab / "reference")[:9]
    if "--torch_profiling" in overrides:
        assert "aten::mm" in (tmp_path / "profiler/step6.torch.txt").read_text()
        assert "engine.py" in (tmp_path / "profiler/step6.python.txt").read_text()
        traced = torch.load(tmp_path / "traces/step2/transformer.blocks.1_output.pt")
        assert traced.shape == (2, 16, 32)


@pytest.mark.parametrize(
    ("ranks", "overrides", "line"),
    [
        (4, ["--fsdp.sharding_strategy=HYBRID_SHARD", "--determinism=fixed"], "determinism fixed"),
        (2, ["--distributed_strategy=ddp", "--determinism=fixed"], "determinism fixed"),
        (2, ["--determinism=off"], "determinism off"),
        (
            2,
            [
                "--fsdp.sharding_strategy=_HYBRID_SHARD_ZERO2",
                "--fsdp.hybrid_sharding_num_model_replicas=2",
                "--ddp.grad_sync_mode=micro_batch",
                "--determinism=fixed",
            ],
            "determinism fixed",
        ),
    ],
    ids=["hybrid", "ddp", "off", "replicas"],
)
def test_stock_collectives_train_the_same_model_and_resume(lab, tmp_path, ranks, overrides, line):
    options = {"ranks": ranks, "ranks_per_node": 2}
    assert line in lab.train(tmp_path / "straight", "--stop_at=4", *overrides, **options)
    for step in (2, 4):
        lab.resume(tmp_path / "stopped", f"--stop_at={step}", *overrides, **options)
    assert_same_run(tmp_path / "straight", tmp_path / "stopped")
    for key in ("train/CrossEntropyLoss", "optim/total_grad_norm"):
        found, expected = lab.rows(tmp_path / "stopped")[3][key], lab.rows("reference")[3][key]
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_compilation_resumes_exactly_and_changes_no_name(lab, tmp_path):
    # test_tuned_path.py has Inductor, which takes minutes.
    flags = "--compile={backend: aot_eager}", "--activation_checkpointing=whole_layer"
    lab.train(tmp_path / "straight", *flags, "--stop_at=3", ranks=1)
    lab.train(tmp_path / "moved", *flags, "--stop_at=2", ranks=1)
    output = lab.resume(tmp_path / "moved", *flags, "--stop_at=3")
    assert "WARNING: The resume" not in output
    assert_same_run(tmp_path / "straight", tmp_path / "moved")
    for source, overrides in ((tmp_path / "moved/step3", ()), (lab / "reference/step5", flags)):
        copy = tmp_path / f"copy-{source.name}"
        lab.train(copy, f"--load_path={source}", "--stop_after=0", *overrides, ranks=1)
        assert saved_bytes(copy) == saved_bytes(source)


def test_the_z_loss_multiplier_is_honoured(lab):
    lab.train("z", "--auxiliary_loss_multiplier=1e-2", "--stop_at=1", ranks=1)
    (row,), reference = lab.rows("z"), lab.rows("reference")[0]
    assert row["train/ZLoss"] == pytest.approx(100 * reference["train/ZLoss"], rel=1e-12)
    assert row["train/CrossEntropyLoss"] == reference["train/CrossEntropyLoss"]
    assert row["optim/total_grad_norm"] != reference["optim/total_grad_norm"]


def test_evaluation_changes_no_bit_of_training(lab):
    evaluators = f"--evaluators=[{{label: held, data: {{paths: [{lab.paths[1]}]}}}}]"
    flags = evaluators, "--eval_interval=2", "--eval_on_load"
    for step in (3, 6):
        lab.resume("evaluated", *flags, f"--stop_at={step}")
    rows = exact_rows(lab / "evaluated")
    assert [row["step"] for row in rows if "eval/held/CrossEntropyLoss" in row] == [2, 4, 6]
    trained = [{k: v for k, v in row.items() if not k.startswith("eval/")} for row in rows]
    assert trained == exact_rows(lab / "reference")[:6]
    assert [event["step"] for event in lab.events("evaluated", "evaluation")] == [3]


def test_unsharded_saves_are_pruned_and_resume_exactly(lab):
    flags = "--save_interval_unsharded=2", "--save_num_unsharded_checkpoints_to_keep=2"
    lab.train("unsharded", *flags, "--stop_at=6")
    names = sorted(path.name for path in (lab / "unsharded").glob("*-unsharded"))
    assert names == ["latest-unsharded", "step4-unsharded", "step6-unsharded"]
    load = f"--load_path={lab / 'unsharded/step4-unsharded'}"
    assert "exact continuation" in lab.train("unsharded", *flags, load, "--stop_at=7", ranks=1)
    assert exact_rows(lab / "unsharded") == exact_rows(lab / "reference")[:7]
    assert (lab / "unsharded/step7-unsharded").is_dir()  # As OLMo saves at stop_at.


def test_a_run_folder_stands_for_its_newest_save_even_if_that_is_unsharded(lab, capsys):
    flags, folder = ("--save_interval=3", "--save_interval_unsharded=2"), lab / "mixed"
    kill(lab, "mixed", 5, *flags, ranks=1)
    load = f"--load_path={folder}", "--stop_at=5"
    assert "step4-unsharded, at step 4" in lab.train("mixed-on", *load, ranks=1)
    assert open_any(str(folder)).description.progress.step == 4
    assert cli(["inspect", str(folder), "--check"]) == 0
    assert "Unsharded saves: step 2, step 4" in capsys.readouterr().out
    (folder / "step4-unsharded/model.pt").write_bytes(b"P")
    assert cli(["inspect", str(folder), "--check"]) == 1
    assert "step3, at step 3" in lab.train("mixed-back", *load, ranks=1)


def test_a_requeue_takes_an_unsharded_save_that_is_the_newest(lab):
    flags = "--save_interval=null", "--save_interval_unsharded=2"
    kill(lab, "only-unsharded", 5, *flags, ranks=1)
    assert "step4-unsharded, at step 4" in lab.resume(
        "only-unsharded", *flags, "--stop_at=6", ranks=1
    )
    assert exact_rows(lab / "only-unsharded") == exact_rows(lab / "reference")[:6]

    load, keep = (
        f"--load_path={lab / 'only-unsharded/step0'}",
        "--save_num_unsharded_checkpoints_to_keep=1",
    )
    lab.train("only-unsharded", load, keep, "--dry_run", "--force_save_unsharded", ranks=1)
    assert len(list((lab / "only-unsharded").glob("step*-unsharded"))) == 4


def test_an_unsharded_upload_replaces_only_this_runs_own(lab, tmp_path):
    theirs = tmp_path / "step2-unsharded"
    lab.train("theirs", "--save_interval_unsharded=2", "--stop_at=2", "--seed=1", ranks=1)
    shutil.copytree(lab / "theirs/step2-unsharded", theirs)
    before = contents(theirs)
    flags = f"--remote_save_folder={tmp_path}", "--save_interval_unsharded=2", "--save_overwrite"
    output = lab.train("uploading", *flags, "--stop_at=4", ranks=1, exit_code=1)
    assert "is another run's, and is kept. Move it away" in output
    assert contents(theirs) == before
    assert contents(tmp_path / "step4-unsharded").keys()
    shutil.rmtree(theirs)
    lab.resume("uploading", *flags, "--stop_at=4", ranks=1)
    ours = lab / "uploading/step2-unsharded"
    assert (theirs / "model.pt").read_bytes() == (ours / "model.pt").read_bytes()


def test_a_dry_run_loads_and_trains_nothing(lab):
    flags = "--dry_run", f"--load_path={lab / 'reference'}", "--force_save_unsharded"
    assert "at step 30" in lab.train("dry", *flags)
    written = sorted(path.name for path in (lab / "dry").glob("[!.]*"))
    assert written == ["latest-unsharded", "step30-unsharded"]


def test_early_stopping_saves_and_says_why(lab):
    flags = "--early_stopping_factor=1.001", "--canceled_check_interval=1"
    lab.train("early", *flags, ranks=1)
    losses = [row["train/CrossEntropyLoss"] for row in lab.rows("reference")]
    step = next(n for n in range(6, 31) if losses[n - 1] > 1.001 * min(losses[:n]))
    assert (lab.status("early")["state"], lab.status("early")["step"]) == ("stopped", step)
    assert (lab / f"early/step{step}").is_dir()


def test_auto_microbatch_is_chosen_once_and_touches_no_state(lab):
    assert "microbatch size is 4" in lab.train(
        "auto", "--device_train_microbatch_size=auto", "--stop_at=2"
    )
    output = lab.resume("auto", "--device_train_microbatch_size=auto", "--stop_at=4", ranks=1)
    assert "exact continuation" in output
    lab.train("four", "--device_train_microbatch_size=4", "--stop_at=4", ranks=1)
    assert_same_run(lab / "four", lab / "auto")


@pytest.mark.parametrize(("budget", "expected"), [(10_000, 64), (1_000, 30), (225, 4), (160, 2)])
def test_the_search_finds_the_largest_size_and_never_tries_one_too_large(budget, expected):
    def peak_of(size):
        assert 100 + 30 * size <= budget
        return 100 + 30 * size

    assert search(64, budget, peak_of) == expected


def test_mfu(lab):
    assert peak_flops("NVIDIA A100-SXM4-80GB") == 312e12
    assert peak_flops("AMD Instinct MI300X") == 1307e12
    assert peak_flops("NVIDIA H100 PCIe") < peak_flops("NVIDIA H100 80GB HBM3")
    lab.train("mfu", "--speed_monitor.gpu_flops_available=1e9", "--stop_at=1", ranks=1)
    (row,) = lab.rows("mfu")
    flops_a_token = row["throughput/total_training_Gflops"] / 128
    assert row["throughput/mfu"] == pytest.approx(
        row["throughput/tokens_per_second"] * flops_a_token
    )


def counting_waits(argv):
    """Count, for each step, the reads of a tensor that on a GPU would wait for the device."""
    from torch.utils._python_dispatch import TorchDispatchMode

    from olmo_resume.distributed.transfer import Fetch
    from olmo_resume.distributed.world import World
    from olmo_resume.kernels import adamw

    waits, unread, plain = [], [], adamw.torch_adamw

    def got(fetch):
        if fetch in unread:  # Reading a copy also completes every earlier one.
            waits.append("fetch")
            del unread[: unread.index(fetch) + 1]

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if "_local_scalar_dense" in str(function) or "nonzero" in str(function):
                waits.append(str(function))
            return function(*arguments, **options or {})

    def update(*arguments, **settings):
        count = len(waits)
        plain(*arguments, **settings)
        del waits[count:]  # Adam's counts are on the host.

    def begin(job):
        if job.state.progress.step in (2, 3):
            os.write(1, f"waits: {waits}\n".encode())
        waits.clear()

    adamw.torch_adamw = update
    faults.after(Fetch, "__init__", lambda fetch, _: unread.append(fetch))
    faults.after(Fetch, "get", got)
    for name in ("gather", "broadcast", "any"):
        faults.after(World, name, lambda *_: waits.append("host collective"))
    faults.after_each_read(begin)
    with Counter():
        return faults.main(argv)


def test_a_step_waits_for_the_device_once(lab):
    output = lab.train("waits", "--stop_at=4", work=counting_waits)
    assert output.count("waits: ['fetch']\n") == 4, output
