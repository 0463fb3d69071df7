"""The promise itself: stops and rank counts leave no trace."""

import os
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from tests.runs import Lab, assert_same_run, exact_rows, saved_bytes
from tests.trainer import faults
from tests.trainer.kills import kill


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16"])
def test_six_stops_leave_no_trace(tmp_path, precision):
    lab = Lab(tmp_path, precision=precision)
    lab.train("straight")
    lab.train("stopped", "--stop_at=3")  # In warm-up, and the first of three in one epoch.
    for step in (5, 8, 10, 14):  # Warm-up's last step; the end of an epoch; in the second epoch.
        output = lab.train("stopped", f"--load_path={lab / 'stopped/latest'}", f"--stop_at={step}")
        assert "This is an exact continuation" in output
        assert "Resume verified" in output
    kill(lab, "stopped", 18)
    output = lab.train("stopped", f"--load_path={lab / 'stopped'}")
    assert "step15, at step 15 of 30: epoch 1, 40 of 80 instances read" in output
    assert "steps 16 to 18 ran again with the same bits" in output
    assert_same_run(lab / "straight", lab / "stopped")
    indices = lab.indices("stopped")
    epochs = [[i for step in range(s, s + 10) for i in indices[step]] for s in (1, 11, 21)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(80))] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert lab.status("stopped")["state"] == "finished"


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16"])
def test_any_rank_count_gives_the_same_bits(tmp_path, precision):
    # Four microbatches, the last one short, in groups of three.
    sizes = {"global_train_batch_size": 7, "reduce_group_size": 3, "max_duration": 8}
    lab = Lab(tmp_path, precision=precision, **sizes)
    for ranks in (1, 2, 3, 5):
        lab.train(f"on{ranks}", ranks=ranks)
        assert_same_run(lab / "on1", lab / f"on{ranks}")
    for ranks, step in ((2, 2), (3, 4), (1, 6), (4, 8)):
        assert "WARNING" not in lab.resume("moved", f"--stop_at={step}", ranks=ranks)
    assert_same_run(lab / "on1", lab / "moved")


def test_two_nodes_that_add_their_own_groups_first_give_the_same_bits(tmp_path):
    lab = Lab(tmp_path, reduce_group_size=2, device_train_microbatch_size=1, max_duration=3)
    lab.train("alone", ranks=1)
    lab.train("nodes", ranks=4, ranks_per_node=2)
    assert_same_run(lab / "alone", lab / "nodes")


def test_fixed_is_exact_on_the_same_ranks_and_says_so_on_others(tmp_path):
    lab = Lab(tmp_path, determinism="fixed", max_duration=6, device_train_microbatch_size=3)
    lab.train("straight")
    lab.train("stopped", "--stop_at=3")
    output = lab.train("moved", f"--load_path={lab / 'stopped'}", ranks=3)
    assert "agree only to rounding: ranks was 2 and is now 3" in output
    assert "Resume verified: the weights and optimizer are as they were saved" in output
    assert "exact continuation" in lab.resume("stopped")
    assert_same_run(lab / "straight", lab / "stopped")
    for key in ("train/CrossEntropyLoss", "optim/total_grad_norm"):
        assert lab.rows("moved")[-1][key] == pytest.approx(lab.rows("straight")[-1][key], rel=1e-4)


def test_saving_never_changes_training(lab):
    lab.train("never", "--save_interval=null", "--no_pre_train_checkpoint", ranks=1)
    assert [path.name for path in (lab / "never").glob("step*")] == ["step30"]
    lab.train("always", "--save_interval=1", ranks=1)
    lab.train("from0", f"--load_path={lab / 'always/step0'}", ranks=1)
    for name in ("never", "always", "from0"):
        assert_same_run(lab / "reference", lab / name)


def test_a_new_save_folder_goes_on_and_checks_itself_against_the_old_log(lab):
    output = lab.train("elsewhere", f"--load_path={lab / 'reference/step25'}")
    assert "steps 26 to 30 ran again with the same bits" in output
    assert exact_rows(lab / "elsewhere") == exact_rows(lab / "reference")[25:]
    assert saved_bytes(lab / "elsewhere") == saved_bytes(lab / "reference")


def test_a_folder_copied_without_links_with_a_cut_log_and_moved_data_resumes(lab):
    lab.train("original", "--stop_at=27", ranks=1)
    shutil.copytree(lab / "original", lab / "copy é 1")
    with (lab / "copy é 1/metrics.jsonl").open("a") as log:
        log.write('{"step": 28, "train/Cro')
    moved = [shutil.copy(path, lab / f"moved-{n}.npy") for n, path in enumerate(lab.paths)]
    output = lab.resume("copy é 1", f"--data.paths=[{moved[0]},{moved[1]}]")
    assert "exact continuation" in output
    assert saved_bytes(lab / "copy é 1") == saved_bytes(lab / "reference")
    assert [row["step"] for row in lab.rows("copy é 1")] == list(range(1, 31))


def drawing(folder, argv):
    """User code that draws from each generator, once a step."""

    def draw(job, _step):
        with (folder / f"draws{job.world.rank}").open("a") as file:
            print(random.random(), np.random.rand(), torch.rand(1).item(), file=file)

    folder.mkdir(exist_ok=True)
    faults.in_hook("after_step", draw)
    return faults.main(argv)


def test_each_ranks_own_generators_go_on_where_they_were(lab):
    lab.train("drew", "--stop_at=4", work=partial(drawing, lab / "a"))
    for step in (2, 4):
        lab.resume("drew-twice", f"--stop_at={step}", work=partial(drawing, lab / "b"))
    draws = {(run, r): (lab / run / f"draws{r}").read_text() for run in "ab" for r in (0, 1)}
    assert draws["a", 0] == draws["b", 0] != draws["a", 1] == draws["b", 1]
    assert exact_rows(lab / "drew") == exact_rows(lab / "reference")[:4]


def test_microbatches_draw_different_dropout_masks(tmp_path):
    def losses(dropout):
        names = ("attention_dropout", "residual_dropout", "embedding_dropout")
        lab = Lab(tmp_path / str(dropout), [8], model=dict.fromkeys(names, dropout), max_duration=1)
        np.tile(np.fromfile(lab.paths[0], np.uint16)[:16], 8).tofile(lab.paths[0])
        return lab.train("run", work=counting_losses)

    assert "distinct losses: 8" in losses(0.1)
    assert "distinct losses: 1" in losses(0.0)


def counting_losses(argv):
    def count(_job, step):
        line = f"distinct losses: {len(set(step.instance_losses.round(5)))}\n"
        os.write(1, line.encode())  # In one write, or the ranks' words would interleave.

    faults.in_hook("after_step", count)
    return faults.main(argv)
