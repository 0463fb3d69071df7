"""One-shot settings, changed settings, and the branches that they make."""

import re
import shutil
import signal
from functools import partial

import pytest

from tests.runs import Lab, assert_same_run, exact_rows, saved_bytes, write_tokens
from tests.trainer import faults
from tests.trainer.kills import kill

RATE = "optim/learning_rate_group0"


def at_step_five(lab, name):
    lab.train(name, "--stop_at=5", ranks=1)
    return f"--load_path={lab / name}"


def test_fast_forward_skips_once_however_many_resumes_follow(lab):
    flags = at_step_five(lab, "forward"), "--fast_forward_batches=3"
    assert "fast_forward_batches: 3 acts now" in kill(lab, "forward", 7, *flags, ranks=1)
    lab.train("forward", *flags, "--stop_at=7", ranks=1)  # Nothing was saved, so it acts anew.
    assert "has already acted" in lab.resume("forward", *flags, "--stop_at=9")
    lab.train("forward2", *flags, "--stop_at=12", "--run_name=renamed", ranks=1)
    reference, found = lab.indices("reference"), lab.indices("forward") | lab.indices("forward2")
    assert found == {step: reference[step + 3 * (step > 5)] for step in range(1, 13)}
    assert lab.rows("forward2")[-1]["throughput/total_tokens"] == 12 * 128


def test_restore_dataloader_false_restarts_the_count_once(lab):
    other = write_tokens(lab / "stage2.npy", 40, seed=7)
    flags = f"--load_path={lab / 'reference'}", "--restore_dataloader=false", "--max_duration=6"
    flags += (f"--data.paths=[{other}]",)
    lab.resume("stage2", *flags, ranks=1)
    lab.resume("stage2-stopped", *flags, "--stop_at=3", ranks=1)
    assert "has already acted" in lab.resume("stage2-stopped", *flags, ranks=1)
    assert_same_run(lab / "stage2", lab / "stage2-stopped")
    first = lab.rows("stage2")[0]
    assert (first["step"], first["optim/updates"]) == (1, 31)
    assert first[RATE] == lab.rows("reference")[0][RATE]

    third = f"--data.paths=[{lab.paths[0]}]", f"--load_path={lab / 'stage2'}"
    lab.train("stage3", *flags, *third, "--stop_at=1", ranks=1)
    assert lab.rows("stage3")[0]["optim/updates"] == 37


def test_restarting_the_count_in_the_same_folder_needs_save_overwrite(lab):
    flags = at_step_five(lab, "again"), "--reset_trainer_state"
    assert "another --save_folder" in lab.train("again", *flags, ranks=1, exit_code=2)
    lab.train("again", *flags, "--save_overwrite", "--stop_at=2", ranks=1)
    lab.train("again", *flags, "--stop_at=3", ranks=1)
    assert [(row["step"], row["optim/updates"]) for row in lab.rows("again")] == [
        (1, 6),
        (2, 7),
        (3, 8),
    ]
    (old,) = (lab / "again").glob("abandoned/*/step5")
    assert saved_bytes(old) == saved_bytes(lab / "reference/step5")


def test_a_restart_that_fails_before_its_first_save_never_becomes_a_fresh_start(lab):
    at_step_five(lab, "unsaved")
    flags = "--restore_dataloader=false", "--save_overwrite"
    lab.resume("unsaved", *flags, work=faults.disk_full, ranks=1, exit_code=1)
    assert "Its old ones are in" in lab.resume("unsaved", ranks=1, exit_code=2)


def test_a_resume_from_a_backup_that_empties_the_folder_saves_at_once(lab):
    keep = "--save_num_checkpoints_to_keep=1"
    lab.train("pruned", keep, "--stop_at=5", ranks=1)
    backup = shutil.copytree(lab / "pruned/step5", lab / "backup/step5")
    lab.resume("pruned", keep, "--stop_at=10", ranks=1)
    job = lab.start(
        "pruned", keep, f"--load_path={backup}", work=partial(faults.killed_after, 7), ranks=1
    )
    assert job.wait(60) == [-signal.SIGKILL]
    assert "at step 5 of 30" in lab.resume("pruned", keep, "--stop_at=6", ranks=1)


def test_a_job_that_has_saved_before_never_starts_over(lab):
    options = {"environment": {"OLMO_RESUME_EXPECT_CHECKPOINT": "1"}, "ranks": 1, "exit_code": 2}
    for flags in ([], [f"--load_path={lab / 'reference/step5'}"]):
        assert "find none" in lab.resume("vanished", *flags, **options)


def test_a_run_whose_checkpoints_were_purged_does_not_start_over_unasked(lab):
    shutil.copytree(lab / "reference", lab / "purged", symlinks=True)
    for file in list((lab / "purged").glob("step*/*")):
        file.unlink()
    output = lab.resume("purged", ranks=1, exit_code=2)
    assert "has lost its checkpoints" in output and len(lab.rows("purged")) == 30
    lab.resume("purged", re.search(r"--save_overwrite", output)[0], "--stop_at=1", ranks=1)
    assert exact_rows(lab / "purged") == exact_rows(lab / "reference")[:1]


def test_a_second_stage_on_the_same_data_resets_again(lab):
    flags = "--reset_trainer_state", "--reset_optimizer_state", "--max_duration=2"
    lab.train("first", *flags, ranks=1)
    lab.train("second", *flags, f"--load_path={lab / 'first'}", "--optimizer.name=lionw", ranks=1)
    assert [row["step"] for row in lab.rows("second")] == [1, 2]


def test_repeating_a_start_from_elsewhere_does_not_empty_the_folder(lab):
    flags = f"--load_path={lab / 'reference/step5'}", "--stop_at=6"
    lab.train("repeated", *flags, ranks=1)
    assert "try_load_latest_save" in lab.train("repeated", *flags, ranks=1, exit_code=2)


def test_an_optimizer_reset_warms_up_once_and_the_warmup_survives_a_resume(lab):
    flags = f"--load_path={lab / 'reference/step10'}", "--reset_optimizer_state"
    lab.resume("reset", *flags, "--stop_at=17", ranks=1)
    for step in (12, 17):
        lab.resume("reset-stopped", *flags, f"--stop_at={step}", ranks=1)
    assert_same_run(lab / "reset", lab / "reset-stopped")
    rows, reference = lab.rows("reset"), lab.rows("reference")
    assert [row["optim/updates"] for row in rows] == list(range(1, 8))
    assert [row[RATE] for row in rows[:4]] == [reference[14][RATE] * n / 5 for n in (1, 2, 3, 4)]
    assert rows[5][RATE] == reference[15][RATE]


def test_a_leftover_epoch_does_not_rewind_the_data(lab):
    flags = at_step_five(lab, "epoch"), "--epoch=1"
    for step in (16, 17):
        lab.train("epoch", *flags, f"--stop_at={step}", ranks=1)
    reference, found = lab.indices("reference"), lab.indices("epoch")
    assert [found[step] for step in range(6, 18)] == [reference[step] for step in range(11, 23)]


def test_a_larger_batch_goes_on_from_the_same_instance(lab):
    load = at_step_five(lab, "larger")
    output = lab.train("larger", load, "--global_train_batch_size=16", "--stop_at=8")
    reference, found = lab.indices("reference"), lab.indices("larger")
    assert found[6] == reference[6] + reference[7]
    assert found[8] == reference[11] + reference[12]  # Less than a batch was left of the epoch.
    assert lab.rows("larger")[-1]["throughput/total_tokens"] == (5 * 8 + 3 * 16) * 16
    assert "global_train_batch_size  8    16" in output


def test_a_resume_from_an_earlier_step_with_new_settings_is_a_branch(lab):
    shutil.copytree(lab / "reference", lab / "branch", symlinks=True)
    flags = "--optimizer.learning_rate=1.5e-3", "--optimizer.weight_decay=0.2"
    output = lab.train("branch", f"--load_path={lab / 'branch/step10'}", *flags, "--stop_at=12")
    assert "The run is now a branch" in output
    (event,) = lab.events("branch", "change")
    assert [(c["key"], c["old"], c["new"]) for c in event["changes"]] == [
        ("optimizer.learning_rate", 3e-3, 1.5e-3),
        ("optimizer.weight_decay", 0.1, 0.2),
    ]
    row, original = lab.rows("branch")[10], lab.rows("reference")[10]
    assert row[RATE] == original[RATE] / 2
    assert row["state/optimizer_digest"] == original["state/optimizer_digest"]
    lab.train("no-decay", f"--load_path={lab / 'branch/step10'}", flags[0], "--stop_at=11", ranks=1)
    assert lab.rows("no-decay")[0]["state/weights_digest"] != row["state/weights_digest"]

    (aside,) = (lab / "branch/abandoned").glob("*after-step10")
    assert exact_rows(aside) == exact_rows(lab / "reference")[10:]
    assert saved_bytes(aside / "step30") == saved_bytes(lab / "reference")
    assert "step12, at step 12" in lab.resume("branch", *flags, "--stop_at=13", ranks=1)


def test_rows_of_a_lost_branch_are_not_held_against_a_return_to_the_old_settings(lab):
    at_step_five(lab, "returned")
    kill(lab, "returned", 8, "--optimizer.learning_rate=1e-4", ranks=1)
    lab.resume("returned", "--checkpoint.on_mismatch=stop", ranks=1)
    assert_same_run(lab / "reference", lab / "returned")


def test_data_skip_is_safe_to_leave_in_the_config(lab):
    for step in (2, 3, 6):
        lab.resume("skip", "--data.skip=[[3,4],[7,7]]", f"--stop_at={step}", ranks=1)
    reference = lab.indices("reference")
    assert list(lab.indices("skip").values()) == [reference[n] for n in (1, 2, 5, 6, 8, 9)]


def test_a_requeue_continues_its_own_run_and_a_finished_one_is_left_alone(lab):
    flags = f"--load_path={lab / 'reference/step20'}", "--optimizer.eps=1e-8"
    kill(lab, "requeued", 27, *flags, ranks=1)
    assert f"Resuming from {lab / 'requeued/step25'}" in lab.resume("requeued", *flags, ranks=1)

    def snapshot():
        return {path: path.lstat().st_mtime_ns for path in (lab / "requeued").rglob("*")}

    before = snapshot()
    assert "nothing to do" in lab.resume("requeued", *flags)
    assert snapshot() == before
    lab.resume("requeued", *flags, "--max_duration=31", ranks=1)
    assert lab.status("requeued")["step"] == lab.status("requeued")["saved_step"] == 31


def test_a_finished_run_is_not_extended_with_a_jump_of_its_rate(lab):
    flags = f"--load_path={lab / 'reference'}", "--max_duration=90", "--stop_after=1"
    output = lab.train("longer", *flags, ranks=1, exit_code=2)
    assert "would jump from 0.0003 to 0.002464 after step 30" in output
    lab.train("longer", *flags, re.search(r"--scheduler.t_max=\d+", output)[0], ranks=1)
    assert lab.rows("longer")[0][RATE] == lab.rows("reference")[-1][RATE]


def test_a_group_does_not_take_another_optimizers_moments(lab):
    group = "--optimizer.groups=[{params: ['*_proj.weight'], optimizer: lionw}]"
    flags = f"--load_path={lab / 'reference/step5'}", group, "--stop_after=1"
    output = lab.train("lion", *flags, ranks=1, exit_code=2)
    assert "att_proj.weight was under adamw and is now under lionw" in output
    lab.train("lion", *flags, re.search(r"--reset_\w+", output)[0], ranks=1)
    assert lab.rows("lion")[0]["optim/updates"] == 1


@pytest.mark.parametrize(("duration", "steps"), [("2ep", 4), ("300T", 3), ("'3'", 3)])
def test_max_duration_is_not_overrun(tmp_path, duration, steps):
    lab = Lab(tmp_path, [19])
    lab.train("run", f"--max_duration={duration}", "--stop_after=2", ranks=1)
    assert (lab.status("run")["state"], lab.status("run")["step"]) == ("stopped", 2)
    lab.resume("run", f"--max_duration={duration}", "--stop_after=2", ranks=1)
    assert (lab.status("run")["state"], lab.status("run")["step"]) == ("finished", steps)
