"""Spikes on real text: what is done about them, and what they are blamed on."""

import errno
import os
import random
import re
import shutil
import signal
from functools import partial

import numpy as np
import pytest

from olmo_resume.commands.init.starter import write_sample_data
from olmo_resume.commands.replay.rerun import replay
from olmo_resume.data.order import EpochOrder
from olmo_resume.train import main
from olmo_resume.trainer.spikes.batch_stats import BatchStats
from tests.runs import Lab, assert_same_run, exact_rows, wait_until
from tests.shell import pasted
from tests.trainer import faults

LENGTH, BATCH, STEPS, INSTANCES = 64, 16, 120, 4096
BAD = range(91, 111)  # Batches. More than one rollback's patience, and too late to be unlearnt.
EOS, PAD, HELD_OUT = 256, 257, "eval/held/CrossEntropyLoss"
ROLLBACK = "--spikes.action=rollback"
BATCH_KEYS = ("data/real_token_fraction", "data/mean_document_length", "data/masked_instances")


def instances_of(batches):
    order = EpochOrder(None, INSTANCES, 6198)
    return np.concatenate([order.batch(0, (batch - 1) * BATCH, BATCH) for batch in batches])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = write_sample_data(tmp_path_factory.mktemp("text"))
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in sorted(folder.glob("*.npy"))])
    instances = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
    return np.random.default_rng(0).permutation(instances)


def text_lab(folder, text, files=None):
    sizes = {"max_sequence_length": LENGTH, "vocab_size": 258, "embedding_size": 258, "n_layers": 1}
    paths = []
    folder.mkdir(exist_ok=True)
    for number, tokens in enumerate([text[:INSTANCES]] if files is None else files):
        paths.append(str(folder / f"text-{number}.npy"))
        tokens.tofile(paths[-1])
    text[-512:].tofile(folder / "held.npy")
    return Lab(
        folder,
        instances=[],
        model=sizes | {"eos_token_id": EOS, "pad_token_id": PAD},
        data={"paths": paths},
        optimizer={"learning_rate": 1e-2},
        global_train_batch_size=BATCH,
        device_train_microbatch_size=8,
        max_duration=STEPS,
        save_interval=20,
        save_num_checkpoints_to_keep=1,
        evaluators=[{"label": "held", "data": {"paths": [str(folder / "held.npy")]}}],
        device_eval_batch_size=128,
    )


@pytest.fixture(scope="module")
def clean(tmp_path_factory, text):
    lab = text_lab(tmp_path_factory.mktemp("clean"), text)
    lab.train("run", ROLLBACK, "--save_num_checkpoints_to_keep=-1", ranks=1)
    return lab


@pytest.fixture(scope="module")
def planted(tmp_path_factory, text):
    tokens = text[:INSTANCES].copy()
    tokens[instances_of(BAD)] = np.random.default_rng(1).integers(
        0, 256, (len(BAD) * BATCH, LENGTH)
    )
    lab = text_lab(tmp_path_factory.mktemp("planted"), text, [tokens])
    lab.train("treated", ROLLBACK, "--spikes.lr_factor=0.8", "--spikes.lr_steps=5", ranks=1)
    lab.train("untreated", "--save_num_checkpoints_to_keep=-1", ranks=1)
    return lab


def from_step_80(lab, name, *overrides, source="untreated", **options):
    load = f"--load_path={lab / source / 'step80'}"
    return lab.train(name, load, *overrides, **{"ranks": 1, **options})


def test_a_rollback_undoes_the_harm_of_bad_data(clean, planted):
    best = clean.rows("run")[-1][HELD_OUT]
    assert clean.events("run", "spike") == []
    assert planted.rows("untreated")[-1][HELD_OUT] > 1.04 * best
    assert planted.rows("treated")[-1][HELD_OUT] < 1.02 * best

    (event,) = planted.events("treated", "rollback")
    assert (event["onset"], event["to_step"], event["skip"]) == (91, 81, [91, 98])
    rows = planted.rows("treated")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    assert [row["data/batch"] for row in rows] == [n for n in range(1, 141) if n not in BAD]
    rates = zip(rows, clean.rows("run"), strict=True)
    key = "optim/learning_rate_group0"
    assert [a["step"] for a, b in rates if a[key] != b[key]] == [82, 83, 84, 85, 86]


def test_the_spike_is_recorded_with_its_evidence(planted):
    onset, sustained = planted.events("untreated", "spike")[:2]
    assert (onset["step"], onset["kind"], onset["cause"]) == (91, "onset", "data")
    assert (sustained["step"], sustained["kind"]) == (98, "sustained")
    assert {worst["index"] for worst in onset["instances"]} <= set(instances_of([91]).tolist())
    assert len(onset["instances"][0]["tokens"]) == LENGTH
    norms = [layer["norm"] for layer in onset["layers"]]
    assert norms == sorted(norms, reverse=True)


def killed_in_a_rollback(stage, argv):
    from olmo_resume.resume.folder.run_folder import RunFolder
    from olmo_resume.trainer.spikes import rollback

    def kill(folder, *_):
        folder.world.gather(None)
        os.kill(os.getpid(), signal.SIGKILL)

    if stage == "write_decisions":
        faults.after(rollback, stage, kill)
    else:  # A start calls it too.
        faults.after(rollback, "write_decisions", lambda *_: faults.after(RunFolder, stage, kill))
    return main(argv)


def test_stops_before_during_and_after_a_rollback_leave_no_trace(planted):
    flags = ROLLBACK, "--spikes.lr_factor=0.8", "--spikes.lr_steps=5"
    for step in (78, 81, 85):  # Checkpoints that the undisturbed run never had.
        planted.resume("stopped", *flags, f"--stop_at={step}", ranks=1)
    planted.resume("stopped", *flags, "--stop_at=94", ranks=3)  # In the middle of the episode.
    for stage in ("write_decisions", "switch"):
        work = partial(killed_in_a_rollback, stage)
        planted.resume("stopped", *flags, work=work, exit_code=-signal.SIGKILL)
    assert "still holds" in planted.resume("stopped", *flags, "--stop_at=90")
    choose = random.Random(0)
    for ranks in (2, 1, 2):
        step = planted.rows("stopped")[-1]["step"] + choose.randint(1, 7)
        job = planted.start("stopped", *flags, "--try_load_latest_save", ranks=ranks)
        wait_until(lambda step=step: planted.rows("stopped")[-1]["step"] == step, job)
        job.send(choose.choice([signal.SIGKILL, signal.SIGTERM]))
        job.wait(60)
    planted.resume("stopped", *flags, ranks=1)
    assert_same_run(planted / "treated", planted / "stopped")
    assert {event["result"] for event in planted.events("stopped", "check")} == {"verified"}


@pytest.mark.slow
def test_a_run_that_takes_a_new_folder_at_each_stop_rolls_back_alike(planted):
    flags = ROLLBACK, "--spikes.lr_factor=0.8", "--spikes.lr_steps=5"
    planted.train("moved0", *flags, "--stop_at=85", ranks=1)
    # Before the spike, inside it, and after the rollback, by each kind of load_path.
    for number, (load, last, ranks) in enumerate(
        [("moved0/step85", 94, 2), ("moved1/latest", 97, 3), ("moved2", 99, 1), ("moved3", 120, 1)]
    ):
        load_path, stop = f"--load_path={planted / load}", f"--stop_at={last}"
        output = planted.train(f"moved{number + 1}", *flags, load_path, stop, ranks=ranks)
        assert "is copied here too" in output
        shutil.rmtree(planted / f"moved{number}")
    assert exact_rows(planted / "moved4") == exact_rows(planted / "treated")[99:]


def test_a_rollback_keeps_what_a_setting_did_that_has_left_the_config(planted):
    once = "--fast_forward_batches=2", "--reset_optimizer_state"
    from_step_80(planted, "once", ROLLBACK, "--stop_at=81")
    shutil.copytree(planted / "once", planted / "dropped", symlinks=True)
    planted.resume("once", ROLLBACK, *once, "--stop_at=99", ranks=1)
    planted.resume("dropped", ROLLBACK, *once, "--stop_at=85", ranks=1)
    load, keep = f"--load_path={planted / 'dropped'}", "--save_num_checkpoints_to_keep=-1"
    planted.train("dropped-moved", ROLLBACK, load, keep, "--stop_at=99", ranks=1)
    planted.resume("dropped", ROLLBACK, "--stop_at=99", ranks=1)
    assert planted.events("once", "rollback")[0]["to_step"] == 81
    assert_same_run(planted / "once", planted / "dropped")
    assert exact_rows(planted / "dropped-moved") == exact_rows(planted / "once")[1:]
    assert replay(planted / "dropped-moved", 84)["identical"]


def killed_before_the_copy(argv):
    from olmo_resume.resume.folder import rollback_target

    rollback_target.ensure = lambda folder, *_, **__: (
        folder.store.wait(),
        os.kill(os.getpid(), signal.SIGKILL),
    )
    return main(argv)


def test_a_kill_in_the_middle_of_a_move_loses_neither_step_nor_rollback_target(planted):
    from_step_80(planted, "old", ROLLBACK, "--stop_at=85")
    flags = ROLLBACK, f"--load_path={planted / 'old'}", "--stop_at=99"
    planted.resume("new", *flags, ranks=1, work=killed_before_the_copy, exit_code=-signal.SIGKILL)
    assert "new/step85, at step 85" in planted.resume("new", *flags, ranks=1)
    assert planted.events("new", "rollback")[0]["to_step"] == 81


def first_write_fails(argv):
    from olmo_resume.checkpoint.snapshot import Snapshot

    def fail(*_):
        Snapshot.write = write
        raise OSError(errno.ENOSPC, "No space left on device")

    write, Snapshot.write = Snapshot.write, fail
    return main(argv)


def test_a_failed_save_at_a_move_is_reported(planted):
    from_step_80(planted, "before", ROLLBACK, "--stop_at=85")
    flags = ROLLBACK, f"--load_path={planted / 'before'}", "--stop_at=86"
    output = planted.train("after", *flags, ranks=1, work=first_write_fails, exit_code=1)
    assert "Step 85 was not saved" in output


def test_a_checkpoint_that_moved_alone_rolls_back_to_itself_and_says_so(planted, tmp_path):
    from_step_80(planted, "left", ROLLBACK, "--stop_at=85")
    shutil.copytree(planted / "left/step85", tmp_path / "step85")
    shutil.copytree(planted / "untreated/step60", tmp_path / "step60")  # Not on its history.
    load = f"--load_path={tmp_path / 'step85'}"
    output = planted.train("alone", ROLLBACK, load, "--stop_at=99", ranks=1)
    assert "no rollback goes before step 85" in output
    assert planted.events("alone", "rollback")[0]["to_step"] == 85


def test_a_step_after_a_rollback_replays(planted):
    assert "Rolling back" in from_step_80(
        planted, "kept", ROLLBACK, "--save_num_checkpoints_to_keep=-1", "--stop_at=99"
    )
    assert replay(planted / "kept", 93)["identical"]


def test_skip_step_drops_the_updates_of_the_bad_batches(clean, planted):
    from_step_80(planted, "skipping", "--spikes.action=skip_step")
    rows = {row["step"]: row for row in planted.rows("skipping")}
    assert [step for step, row in rows.items() if row["optim/skipped"]] == list(BAD)
    assert rows[110]["state/digest"] == rows[90]["state/digest"]
    assert rows[STEPS][HELD_OUT] < 1.02 * clean.rows("run")[-1][HELD_OUT]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["--spikes.action=stop"], "spikes.action is stop"),
        ([ROLLBACK, "--spikes.max_rollbacks=0"], "used up"),
    ],
)
def test_a_spike_that_cannot_be_treated_stops_the_run(planted, tmp_path, overrides, reason):
    from_step_80(planted, tmp_path, *overrides, exit_code=3)
    assert planted.status(tmp_path)["state"] == "failed"
    assert reason in planted.status(tmp_path)["reason"]


def test_the_advice_of_a_stopped_run_cures_it(planted):
    flags = "--save_interval=5", "--stop_at=100"
    name = "it's my run"
    output = from_step_80(planted, name, "--spikes.action=stop", *flags, exit_code=3)
    ((report, load),) = re.findall(r"See `(.*)`. Then resume with (.*) and no", output)
    assert pasted(report) == ["olmo-resume", "report", str(planted / name)]
    planted.train(name, *pasted(load), ROLLBACK, *flags, ranks=1)
    assert not {row["data/batch"] for row in planted.rows(name)} & set(BAD)


def test_a_lost_branchs_rollbacks_do_not_reach_the_original(clean):
    from_step_80(clean, "returned", ROLLBACK, "--stop_at=82", source="run")
    clean.resume("returned", ROLLBACK, "--optimizer.learning_rate=5", ranks=1, exit_code=3)
    assert clean.events("returned", "rollback")
    clean.resume("returned", ROLLBACK, "--stop_at=86", "--checkpoint.on_mismatch=stop", ranks=1)
    assert exact_rows(clean / "returned") == exact_rows(clean / "run")[80:86]


@pytest.mark.parametrize("action", ["rollback", "skip_step"])
def test_a_value_that_is_not_finite_takes_the_same_path(clean, action):
    work, flags = partial(faults.poisoned, 83, float("nan")), [f"--spikes.action={action}"]
    from_step_80(clean, action, *flags, "--stop_at=85", source="run", work=work)
    trained = [row["data/batch"] for row in clean.rows(action) if not row["optim/skipped"]]
    assert trained[trained.index(81) :][:4] == [81, 82, 84, 85]


def test_a_learning_rate_too_high_is_blamed_on_the_optimizer(clean):
    flags = "--optimizer.learning_rate=3.0", "--stop_at=84"
    from_step_80(clean, "hot", *flags, source="run")
    assert clean.events("hot", "spike")[0]["cause"] == "optimizer"


def test_a_switch_to_longer_sequences_is_blamed_on_them(tmp_path, text):
    tokens = text[:INSTANCES].copy()
    short = np.setdiff1d(np.arange(INSTANCES), instances_of(range(41, 61)))
    tokens[short, 16], tokens[short, 17:] = EOS, PAD
    lab = text_lab(tmp_path, text, [tokens])
    lab.train("run", "--data.generate_attention_mask", "--stop_at=42", ranks=1)
    onset = lab.events("run", "spike")[-1]
    assert (onset["step"], onset["cause"]) == (41, "data")
    assert "the share of real tokens went from 0.266 to 1" in onset["detail"]
    assert "the mean document length went from 17 to" in onset["detail"]


def test_a_switch_to_another_source_is_blamed_on_it():
    stats = BatchStats()
    for _ in range(20):
        stats.observe(dict.fromkeys(BATCH_KEYS, 1), {"web.npy": 14, "code.npy": 2})
    assert stats.departures(dict.fromkeys(BATCH_KEYS, 1), {"web.npy": 11, "code.npy": 5}) == []
    (found,) = stats.departures(dict.fromkeys(BATCH_KEYS, 1), {"code.npy": 16})
    assert found == "code.npy gave 100% of the instances, not its usual 13%"


def with_its_own_paths(paths, argv):
    return faults.poisoned(83, 1e3, [*argv, f"--data.paths=[{paths[int(os.environ['RANK'])]}]"])


def test_files_that_lie_elsewhere_on_each_node_are_not_blamed_for_a_spike(clean):
    original = clean / "text-0.npy"
    paths = original, shutil.copy(original, clean / "elsewhere.npy")
    for name, order in (("per-node", paths), ("all-moved", paths[1:] * 2)):
        options = {"ranks": 2, "ranks_per_node": 1, "work": partial(with_its_own_paths, order)}
        from_step_80(clean, name, "--stop_at=83", source="run", timeout=100, **options)
        (onset,) = clean.events(name, "spike")
        assert onset["step"] == 83 and "of the instances" not in onset["detail"]


@pytest.mark.parametrize("fault", [faults.gradient_bit_flipped, faults.resident_bit_flipped])
def test_a_flipped_bit_is_blamed_on_its_rank_and_leaves_no_trace(clean, fault):
    name, work = fault.__name__, partial(fault, 84, 1)
    from_step_80(clean, name, "--stop_at=86", source="run", work=work, ranks=2)
    (event,) = clean.events(name, "spike")
    assert (event["step"], event["cause"], event["ranks"]) == (84, "hardware", [1])
    assert f"rank 1 on {event['hosts'][0]}" in event["detail"]
    assert exact_rows(clean / name) == exact_rows(clean / "run")[80:86]


@pytest.mark.slow
def test_ten_clean_runs_trigger_no_rollback(clean):
    flags = ROLLBACK, "--max_duration=300", "--device_train_microbatch_size=16"
    for seed in range(10):
        clean.train(f"seed{seed}", *flags, "--save_interval=100", f"--seed={seed}", ranks=1)
        assert clean.events(f"seed{seed}", "rollback") == []
