"""Real runs on a mixture, whose data is edited as they go."""

import json
import math
import os
import shutil
import signal
from collections import Counter
from functools import partial

import numpy as np
import pytest

from olmo_resume.commands.main import main as command
from olmo_resume.config import load_config
from tests.compat.support import GoldenLab
from tests.release import first
from tests.runs import LENGTH, Lab, assert_same_run, write_tokens
from tests.trainer import faults

CONTINUE = "--data.on_change=continue"
SIZES = {"a": 90, "b": 60, "c": 14, "d": 40, "e": 25}


def printed(capsys, *arguments, exit_code=0):
    capsys.readouterr()
    assert command([*map(str, arguments), "--json"]) == exit_code
    return capsys.readouterr().out


def instances(capsys, run, steps, *flags):
    """For each step, its instances as (file's letter, index, source)."""
    lines = printed(capsys, "data", run, "--step", steps, *flags).splitlines()
    return [
        [
            (each["path"][-5], each["index"], each.get("source"))
            for each in json.loads(x)["instances"]
        ]
        for x in lines
    ]


def job(killed_after, argv):
    faults.poison(13, math.nan)
    return faults.killed_after(killed_after, argv)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """`edited` stops for four edits, and for nothing else. Its rollback crosses stage 2."""
    folder = tmp_path_factory.mktemp("edits")
    a, b, c, d, e = (
        write_tokens(folder / f"{name}.npy", size, seed)
        for seed, (name, size) in enumerate(SIZES.items())
    )
    (np.arange(SIZES["c"] * LENGTH) % 2).astype(bool).tofile(mask := str(folder / "c.mask"))
    sources = {
        "web": {"paths": [a, b], "weight": 3},
        "math": {"paths": [c], "label_mask_paths": [mask]},
    }
    lab = Lab(
        folder,
        instances=(),
        data={"paths": None, "sources": sources, "generate_doc_lengths": True},
        stages=[
            {"at": 4, "set": {"global_train_batch_size": 12, "data.sources.math.weight": 2}},
            {"at": 11, "set": {"model.max_sequence_length": LENGTH // 2}},
        ],
        spikes={"action": "rollback", "rollback_steps": 5},
        checkpoint={"on_mismatch": "stop"},
        max_duration=18,
        save_interval=2,
    )
    source = "--data.sources."
    edits = {
        2: [f"{source}web.weight=1"],
        6: [f"{source}web.paths=[{a},{d}]", f"{source}code.paths=[{e}]"],
        9: [f"{source}web.paths=[{b},{a}]", f"{source}code.paths=[{e},{d}]"],
        15: [
            f"{source}math=null",
            f"{source}code=null",
            f"{source}books.paths=[{d},{e}]",
            f"{source}books.max_passes=1",
        ],
    }
    lab.flags = lambda step: [flag for at, each in edits.items() if at <= step for flag in each]
    lab.outputs = {
        start: lab.resume(
            "edited",
            *lab.flags(start),
            CONTINUE,
            f"--stop_at={stop}",
            ranks=1,
            work=partial(job, None),
        )
        for start, stop in zip([0, *edits], [*edits, 18], strict=True)
    }
    return lab


def test_edits_stages_kills_and_a_rollback_on_any_ranks_equal_the_run_with_only_the_edits(lab):
    def resume(edited_at, *flags, ranks, killed_after=None):
        work, code = partial(job, killed_after), -signal.SIGKILL if killed_after else 0
        flags = *lab.flags(edited_at), *flags
        return lab.resume("moved", *flags, ranks=ranks, work=work, exit_code=code)

    resume(0, "--stop_at=2", ranks=2)
    resume(2, ranks=1, killed_after=5)  # A weight may change unasked.
    resume(2, "--stop_at=6", ranks=3)
    resume(6, CONTINUE, ranks=1, killed_after=7)  # Before the edit is in any checkpoint.
    resume(6, CONTINUE, "--stop_at=9", ranks=1)
    resume(9, CONTINUE, "--stop_at=12", ranks=1)
    # The rollback returns to a checkpoint from before an edit that this job was not told of.
    assert "exact continuation" in resume(9, "--stop_at=15", ranks=2)
    resume(15, CONTINUE, ranks=1)
    assert [event["to_step"] for event in lab.events("moved", "rollback")] == [9]
    assert_same_run(lab / "edited", lab / "moved")


def test_no_token_comes_again_before_its_file_has_been_read(lab, capsys):
    counts = {name: np.zeros(size * 2, int) for name, size in SIZES.items()}
    for step, batch in enumerate(instances(capsys, lab / "edited", "1:18"), 1):
        for name, index, _ in batch:
            halves = slice(2 * index, 2 * index + 2) if step <= 11 else index
            counts[name][halves] += 1
            assert name == "c" or counts[name].max() == 1
            assert step > 12 or np.ptp(counts[name]) <= 1  # The rollback then skips a batch.
    assert all(each.any() for each in counts.values()) and counts["c"].max() > 2


def test_each_sources_loss_and_tokens_are_logged(lab, capsys):
    tokens, renamed = Counter(), {"code": "books"}
    for row, batch in zip(
        lab.rows("edited"), instances(capsys, lab / "edited", "1:18"), strict=True
    ):
        made_of = Counter(source for *_, source in batch)
        total = sum(row[f"sources/{name}/loss"] * count for name, count in made_of.items())
        assert total / len(batch) == pytest.approx(row["train/CrossEntropyLoss"])
        for name, count in made_of.items():
            tokens[renamed.get(name, name)] += count * (
                LENGTH if row["step"] <= 11 else LENGTH // 2
            )
            assert row[f"sources/{name}/tokens"] == tokens[renamed.get(name, name)]
        if row["step"] <= 5:
            assert made_of["math"] == (2, 2, 4, 4, 8)[row["step"] - 1]
            assert row["sources/math/loss"] < 0.6 * row["sources/web/loss"]  # Half is masked.


def test_the_start_and_the_tools_say_what_changed(lab, capsys):
    assert "passes by the end" in lab.outputs[0]
    assert "the source web had 75% of the weight and has 50%" in lab.outputs[2]
    assert "b.npy was removed" in lab.outputs[6] and "the source code was added" in lab.outputs[6]
    assert "d.npy moved from web to code" in lab.outputs[9]
    assert "the source code is now books" in lab.outputs[15]
    assert "the loss by source is" in lab.events("edited", "spike")[0]["detail"]
    lab.train("unedited", "--stop_at=3", ranks=1)
    found = json.loads(printed(capsys, "diff", lab / "unedited", lab / "edited", exit_code=1))
    assert found["first_difference"] == 3 and "web had 75% of the weight" in found["detail"]


def test_text_adds_keys_and_changes_the_meaning_of_none(lab, capsys):
    arguments = "data", lab / "edited", "--step=3", "--model={vocab_size: 258, embedding_size: 258}"
    plain, text = (json.loads(printed(capsys, *arguments, *more)) for more in ([], ["--text"]))
    for brief, full in zip(plain["instances"], text["instances"], strict=True):
        assert brief == {key: full[key] for key in ("path", "index", "source")}
        assert (full["path_now"], full["start"]) == (full["path"], full["index"] * LENGTH)


@pytest.mark.parametrize("step", [5, 7])
def test_a_step_from_before_later_edits_is_replayed(lab, capsys, step):
    assert json.loads(printed(capsys, "replay", lab / "edited", "--step", step))["identical"]


def test_instances_are_computed_where_they_were_not_recorded(lab, capsys, tmp_path):
    for name in ("config.yaml", "metrics.jsonl", "events.jsonl"):
        (tmp_path / name).write_bytes((lab / "edited" / name).read_bytes())
    assert instances(capsys, tmp_path, "1:18") == instances(capsys, lab / "edited", "1:18")


def test_other_files_are_refused_by_default(lab):
    output = lab.resume("edited", *lab.flags(6), "--max_duration=20", ranks=1, exit_code=2)
    assert "b.npy was removed" in output and "--data.on_change=continue" in output


@pytest.mark.slow
def test_stages_that_change_the_data_equal_resumes_with_overrides(tmp_path):
    lab = Lab(tmp_path, max_duration=9)
    longer = {"model.max_sequence_length": 2 * LENGTH, "global_train_batch_size": 4}
    sources = {name: {"paths": [path]} for name, path in zip("xy", lab.paths, strict=True)}
    second = {"data.paths": None, "data.sources": sources}
    third = {"data.sources.x.weight": 3}
    stages = [{"at": at, "set": each} for at, each in ((2, longer), (4, second), (6, third))]
    lab.train("staged", f"--stages={json.dumps(stages)}", ranks=1)
    flags = []
    for stop, settings in ((2, {}), (4, longer), (6, second), (9, third)):
        flags += [f"--{key}={json.dumps(value)}" for key, value in settings.items()]
        lab.resume("by hand", CONTINUE, f"--stop_at={stop}", *flags, ranks=1)
    assert_same_run(lab / "by hand", lab / "staged")


def test_files_that_only_a_past_stage_names_may_be_deleted(tmp_path):
    lab = Lab(tmp_path, instances=(16, 16, 16), max_duration=4)
    stages = [{"at": at, "set": {"data.paths": [lab.paths[at]]}} for at in (1, 2)]
    flags = f"--data.paths=[{lab.paths[0]}]", f"--stages={json.dumps(stages)}"
    lab.train("run", *flags, "--stop_at=3", ranks=1)
    for path in lab.paths[:2]:
        os.remove(path)
    assert "exact continuation" in lab.resume("run", *flags, ranks=1)
    assert "part-0.npy does not exist" in lab.train("new", *flags, ranks=1, exit_code=2)


def test_edits_leave_one_list_for_each_file_and_an_earlier_stage_makes_its_own_again(tmp_path):
    lengths = {at: LENGTH // (1 + at % 2) for at in range(1, 6)}
    stages = [{"at": at, "set": {"model.max_sequence_length": n}} for at, n in lengths.items()]
    lab = Lab(tmp_path, stages=stages, max_duration=6, save_interval=2)
    lab.train("run")
    assert len(list((lab / "run/train_data/unread").glob("[!.]*"))) == len(lab.paths)
    shutil.copytree(lab / "run", lab / "again", symlinks=True)
    lab.train("again", f"--load_path={lab / 'again/step2'}", ranks=1)
    assert_same_run(lab / "run", lab / "again")


def test_a_source_that_runs_out_is_no_spike(tmp_path):
    """The easy source gives half of each batch, until the middle of step 26."""
    lab = Lab(tmp_path, instances=(200,), max_duration=30, device_train_microbatch_size=8)
    np.full(102 * LENGTH, 7, np.uint16).tofile(easy := tmp_path / "easy.npy")
    np.zeros(102 * LENGTH, bool).tofile(mask := tmp_path / "easy.mask")
    limited = {"paths": [str(easy)], "label_mask_paths": [str(mask)], "max_passes": 1}
    data = {"paths": None, "sources": {"easy": limited, "hard": {"paths": lab.paths}}}
    lab.train("run", f"--data={json.dumps(data)}", "--save_interval=99", ranks=1)
    losses = [row["train/CrossEntropyLoss"] for row in lab.rows("run")]
    assert losses[26] > 1.7 * losses[24] and not lab.events("run", "spike")


def test_a_run_of_the_first_release_goes_on_with_what_it_had_not_read(tmp_path, capsys):
    """It gains a file, and `1ep` ends when both have been read."""
    folder = shutil.copytree(first.MADE, tmp_path / "made", symlinks=True)
    lab = Lab(tmp_path, instances=())
    lab.config, config = folder / "config.yaml", load_config(folder / "config.yaml")
    length, size = config.model.max_sequence_length, config.global_train_batch_size
    old = len(np.fromfile(folder / "tokens.npy", np.uint16)) // length
    np.random.default_rng(0).integers(2, 29, 9 * length, np.uint16).tofile(folder / "n.npy")
    flags = CONTINUE, "--data.paths=[n.npy,tokens.npy]", "--max_duration=1ep", "--save_interval=99"
    assert "n.npy was added" in lab.resume("made/sharded", *flags, ranks=1, folder=folder)
    last = lab.rows("made/sharded")[-1]["step"]
    read = [each for step in instances(capsys, folder / "sharded", f"1:{last}") for each in step]
    assert len(set(read)) == len(read) == (old + 9) // size * size
    # The finished run goes on when the file is replaced by another of its size.
    np.random.default_rng(1).integers(2, 29, 9 * length, np.uint16).tofile(folder / "n.npy")
    lab.resume("made/sharded", *flags, f"--scheduler.t_max={last}", ranks=1, folder=folder)
    assert lab.rows("made/sharded")[-1]["step"] > last


def test_a_run_of_olmos_goes_on_without_a_file_and_its_rate_ends_with_it(golden, tmp_path, capsys):
    lab = GoldenLab(tmp_path, golden / "runs/olmo2")
    config = load_config(lab.config)
    sizes = [
        (lab.run / path).stat().st_size // (4 * config.model.max_sequence_length)
        for path in config.data.paths
    ]
    before = {i - sizes[0] for row in lab.expected[:15] for i in row["indices"] if i >= sizes[0]}
    kept = f"--data={{paths: null, sources: {{kept: {{paths: [{config.data.paths[1]}]}}}}}}"
    flags = "--load_path=step15-unsharded", kept, "--max_duration=1ep", "--scheduler.t_max=null"
    assert "part-0.npy was removed" in lab.train("run", CONTINUE, *flags, ranks=1)
    rows = lab.rows("run")
    steps = instances(capsys, lab / "run", f"16:{rows[-1]['step']}")
    read = [index for step in steps for _, index, _ in step]
    assert len({*before, *read}) == len(before) + len(read) > sizes[1] - 8
    rates = [row["optim/learning_rate_group0"] for row in rows[-2:]]
    floor = config.scheduler.alpha_f * config.optimizer.learning_rate
    assert rates[0] > rates[1] == pytest.approx(floor)
