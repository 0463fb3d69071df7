"""One clear message and the same exit code on every rank, and nothing overwritten."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest

from olmo_resume.data import identity
from tests.runs import Lab, contents, saved_bytes, wait_until, write_tokens
from tests.trainer import faults


def refused(lab, name, *overrides, saying):
    before = contents(lab / name)
    output = lab.train(name, *overrides, exit_code=2)
    for phrase in saying:
        assert output.count(phrase) >= 2, output  # Once from each rank.
    if before:
        assert contents(lab / name) == before


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "bad.npy"),
        (b"", "empty"),
        (bytes(1001), "bad.npy"),
        (bytes(64), "less than one batch"),
    ],
    ids=["missing", "empty", "truncated", "too little"],
)
def test_token_files(lab, tmp_path, content, phrase):
    if content is not None:
        (tmp_path / "bad.npy").write_bytes(content)
    refused(lab, "unused", f"--data.paths=[{tmp_path / 'bad.npy'}]", saying=[phrase])


def test_the_wrong_dtype_is_named(lab):
    refused(lab, "unused", "--data.memmap_dtype=uint32", saying=["part-0.npy", "memmap_dtype"])


def with_no_ids_checked_at_the_start(argv):
    """As in a large file, of which a start reads little."""
    identity.check_ids = lambda *_: None
    return faults.main(argv)


def test_a_bad_token_that_one_rank_meets_later_stops_all_before_the_update(lab, tmp_path):
    other = Lab(tmp_path, [80])
    np.memmap(other.paths[0], np.uint16, "r+")[lab.indices("reference")[7][-1] * 16] = 5000
    output = other.train("run", work=with_no_ids_checked_at_the_start, exit_code=2)
    assert output.count("5000") + output.count("5,000") >= 2
    assert [row["step"] for row in other.rows("run")] == [1, 2, 3, 4, 5, 6]
    assert (other.status("run")["state"], other.status("run")["exit_code"]) == ("failed", 2)
    assert saved_bytes(other / "run/step5")


def test_a_mistyped_load_path_is_never_a_fresh_start(lab):
    for path in (lab / "refrence/step5", lab / "reference/train_data", lab.config):
        refused(lab, "unused", f"--load_path={path}", "--try_load_latest_save", saying=[path.name])
    assert not list((lab / "unused").glob("step*"))


def test_a_folder_that_holds_another_run(lab):
    lab.train("other", "--stop_at=1", "--seed=1", ranks=1)
    refused(lab, "other", saying=["try_load_latest_save"])
    refused(lab, "other", f"--load_path={lab / 'reference'}", saying=["another run"])
    old = saved_bytes(lab / "other")
    lab.train("other", "--stop_at=2", "--save_overwrite", ranks=1)
    assert saved_bytes(next((lab / "other").glob("abandoned/*/step1"))) == old
    assert lab.rows("other")[0]["state/digest"] == lab.rows("reference")[0]["state/digest"]


def test_a_second_trainer_on_the_same_folder(lab):
    first = lab.start("busy", "--max_duration=100000", "--save_interval=null", ranks=1)
    try:
        wait_until(lambda: lab.rows("busy"), first)
        assert "Another trainer is running" in lab.resume("busy", exit_code=2)
        assert lab.status("busy")["state"] == "running"
        (lab / "busy/STOP").touch()
    finally:
        assert first.wait(60) == [0]


@pytest.mark.parametrize(
    ("override", "saying"),
    [
        ("--model.n_layers=3", ["model.n_layers was 2 and is now 3", "load_path"]),
        ("--seed=5", ["seed was 6198 and is now 5", "--restore_dataloader=false"]),
        ("--model.max_sequence_length=8", ["max_sequence_length", "--restore_dataloader=false"]),
        ("--optimizer.name=lionw", ["optimizer.name", "--reset_optimizer_state"]),
        ("--distributed_strategy=single", ["2 ranks"]),
        ("--optimizer.learning_rate=fast", ["optimizer.learning_rate"]),
    ],
)
def test_settings_that_cannot_continue_the_checkpoint(lab, override, saying):
    refused(lab, "reference", "--try_load_latest_save", override, saying=saying)


def test_changed_data_is_refused(lab, tmp_path):
    first, second = lab.paths
    longer = write_tokens(tmp_path / Path(second).name, 33, seed=1)
    for paths, phrase in (
        ([first, longer], "part-1.npy"),
        ([first, second, longer], "part-1.npy"),
        ([second, first], "order"),
    ):
        override = f"--data.paths=[{','.join(paths)}]"
        refused(lab, "reference", "--try_load_latest_save", override, saying=[phrase])


def test_a_step_that_is_not_finite_stops_the_run_before_the_update(lab):
    work = partial(faults.poisoned, 7, float("nan"))
    output = lab.train("nan", "--save_interval=1", work=work, exit_code=3)
    assert output.count("Step 7 is not finite") == 2
    assert lab.rows("nan")[-1]["state/digest"] == lab.rows("reference")[5]["state/digest"]
    assert sorted(path.name for path in (lab / "nan").glob("step*"))[-1] == "step6"
    assert lab.status("nan")["state"] == "failed"
