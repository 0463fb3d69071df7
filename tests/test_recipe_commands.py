"""What follows a run: cooldowns, `average`, `eval` and `status`; and its clock and curves."""

import json
import math
import re
import shutil
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from olmo_resume.checkpoint.source import Description
from olmo_resume.commands.average import mean as average
from olmo_resume.commands.export.writing import open_any
from olmo_resume.commands.main import main
from olmo_resume.compat.average import write_average
from olmo_resume.compat.torch_file import LazyTensor
from olmo_resume.config.duration import parse_seconds
from olmo_resume.errors import ConfigError
from olmo_resume.launch.local import LocalJob
from olmo_resume.storage.files import locking
from tests.runs import Lab, write_tokens
from tests.trainer import faults

LOSS = "eval/held/CrossEntropyLoss"
COOL = "--scheduler.t_decay=3", "--max_duration=7"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    held = write_tokens(folder / "held.npy", 8, seed=9)
    lab = Lab(
        folder,
        scheduler={"name": "wsd", "t_warmup": 2, "t_decay": 0, "alpha_f": 0},
        evaluators=[{"label": "held", "data": {"paths": [held]}}],
        remote_save_folder=str(folder / "remote"),
        model={"vocab_size": 258, "embedding_size": 264},
        **{"eval_interval": 4, "save_interval": 4, "save_interval_unsharded": 8},
    )
    (lab / "remote").mkdir()
    lab.train("trunk", "--stop_at=8", ranks=1)
    return lab


@pytest.fixture
def command(capsys, tmp_path):
    def run(*arguments, code=0, ranks=1):
        if arguments[0] == "eval":  # It sets up torch for its whole process.
            (log := tmp_path / "eval.log").write_text("")
            codes = LocalJob(ranks, main, list(map(str, arguments)), log=log).wait(120)
            assert codes == [code] * ranks, log.read_text()
            return re.sub(r"(?m)^\[.*\n", "", log.read_text())  # Less what torch logs.
        assert main([str(each) for each in arguments]) == code, capsys.readouterr()
        return capsys.readouterr()[code != 0]

    return run


def contents(*folders):
    return {p: p.read_bytes() for folder in folders for p in folder.rglob("*") if p.is_file()}


def test_a_cooldown_leaves_the_trunk_as_it_was(lab):
    before, start = contents(lab / "trunk", lab / "remote"), f"--load_path={lab / 'trunk/step4'}"
    for flag in ("--try_load_latest_save", "--save_overwrite"):
        output = lab.train("cool", start, *COOL, flag, ranks=1, exit_code=2)
        assert "Pass another --remote_save_folder" in output
    start = start, "--remote_save_folder=null"
    output = lab.train("cool", *start, *COOL, "--max_duration=6", ranks=1, exit_code=2)
    assert "scheduler.t_decay is 3 steps, but only 2 are left after step 4" in output
    lab.train("cool", *start, *COOL, ranks=1)
    rates = [row["optim/learning_rate_group0"] for row in lab.rows("cool")]
    assert rates == pytest.approx([2e-3, 1e-3, 0])
    assert lab.indices("cool")[5] == lab.indices("trunk")[5]
    # The id is also that of the run in W&B.
    assert lab.events("cool", "start")[0]["run_id"] != lab.events("trunk", "start")[0]["run_id"]
    assert contents(lab / "trunk", lab / "remote") == before


def test_a_run_may_move_to_another_folder_with_a_new_schedule_but_not_branch_there(tmp_path):
    lab = Lab(tmp_path, remote_save_folder=str(tmp_path / "remote"), save_interval=1)
    (lab / "remote").mkdir()
    lab.train("old", "--stop_at=2", ranks=1)
    new = "--scheduler.alpha_f=0", "--stop_at=3"
    output = lab.train("new", *new, f"--load_path={lab / 'remote/step1'}", ranks=1, exit_code=2)
    assert "Pass another --remote_save_folder" in output
    lab.train("new", *new, f"--load_path={lab / 'remote/step2'}", ranks=1)
    # The weights that a run began from stay in its config, and say nothing of a branch.
    lab.resume("newer", "--stop_at=4", f"--load_path={lab / 'base model'}", ranks=1)
    assert lab.events("newer", "start")[0]["run_id"] == lab.events("old", "start")[0]["run_id"]


def test_eval_gives_the_scores_in_the_log_and_changes_nothing(lab, command):
    before, logged = contents(lab / "trunk"), {r["step"]: r.get(LOSS) for r in lab.rows("trunk")}
    assert json.loads(command("eval", lab / "trunk/step4", "--json"))[LOSS] == logged[4]
    lines = map(json.loads, command("eval", lab / "trunk", "--all", "--json", ranks=3).splitlines())
    assert [(each["step"], each[LOSS]) for each in lines][1:] == [(4, logged[4]), (8, logged[8])]
    assert contents(lab / "trunk") == before
    other = command("eval", lab / "trunk", f"--evaluators.0.data.paths=[{lab.paths[0]}]", "--json")
    warning, scores = other.split("\n", 1)
    assert "also in the training data" in warning and json.loads(scores)[LOSS] != logged[8]
    bare = "eval", lab / "trunk/step8-unsharded", "--config", lab.config, "--json"
    assert json.loads(command(*bare))[LOSS] == logged[8]
    assert "names no evaluators" in command("eval", lab / "trunk", "--evaluators=[]", code=2)
    assert "holds another model" in command("eval", lab / "trunk", "--model.n_layers=1", code=2)
    assert "no checkpoint" in command("eval", lab / "nowhere", code=2)


def test_eval_of_several_runs_is_a_table_that_one_bad_run_does_not_hide(lab, command):
    logged = {row["step"]: row.get(LOSS) for row in lab.rows("trunk")}
    runs = [str(lab / name) for name in ("nowhere", "trunk/step4", "trunk")]
    output = command("eval", *runs, "eval_interval=1", code=2, ranks=2)
    heading, *rows = (line for line in output.splitlines() if not line.startswith("error"))
    assert "no checkpoint" in output and heading.split()[2] == "held/CrossEntropyLoss"
    expected = [(runs[1], 4, logged[4]), (runs[2], 8, logged[8])]
    assert [row.split()[:3] for row in rows] == [[a, str(b), f"{c:#.6g}"] for a, b, c in expected]
    lines = map(json.loads, command("eval", *runs[1:], "--json").splitlines())
    assert [(each["run"], each["step"], each[LOSS]) for each in lines] == expected


@pytest.mark.parametrize(
    ("layout", "trained", "scored"),
    [("--context_parallel=2", 2, 1), ("--distributed_strategy=single", 1, 2)],
)
def test_eval_needs_not_the_ranks_that_trained(lab, command, layout, trained, scored):
    name = f"on {trained}"
    lab.train(name, layout, "--max_duration=2", "--remote_save_folder=null", ranks=trained)
    score = json.loads(command("eval", lab / name, "--json", ranks=scored))[LOSS]
    assert score == pytest.approx(lab.rows(name)[-1][LOSS], rel=1e-5)


def test_an_average_of_two_formats_is_loaded_scored_and_exported(lab, command, monkeypatch):
    monkeypatch.setattr(average, "CHUNK_ELEMENTS", 100)
    parts = lab / "trunk/step4", lab / "trunk/step8-unsharded"
    command("average", *parts, "--output", lab / "soup")
    first, second, mean = (open_any(str(each)) for each in (*parts, lab / "soup"))
    assert mean.specs.keys() == {name for name in first.specs if name.startswith("model/")}
    for name in mean.specs:
        assert mean.read(name).equal(((first.read(name).double() + second.read(name)) / 2).float())
    start = f"--load_path={lab / 'soup'}", "--remote_save_folder=null"
    lab.train("from soup", *start, "--optimizer.learning_rate=0", "--max_duration=1", ranks=1)
    score = json.loads(command("eval", lab / "soup", "--json"))[LOSS]
    assert lab.rows("from soup")[0][LOSS] == score
    command("export", lab / "soup", lab / "hf", "--format=hf")
    assert (lab / "hf/tokenizer.json").exists()
    assert "soup" in command("average", *parts, "--output", lab / "soup", code=2)

    weights = lab / "soup/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert "model.safetensors" in command("eval", lab / "soup", code=2)


def test_a_forks_model_goes_through_a_stage_and_is_averaged_and_scored(lab, command):
    stages = "--stages=[{at: 2, set: {model.max_sequence_length: 8}}]"
    fork = "--model.custom.name=tests.forks.models.Own", "--remote_save_folder=null"
    lab.train("fork", *fork, stages, "--max_duration=4", "--save_interval=3", ranks=1)
    assert "--import-code" in command("eval", lab / "fork", code=2)
    score = json.loads(command("eval", lab / "fork", "--import-code", "--json", ranks=2))[LOSS]
    assert score == lab.rows("fork")[-1][LOSS]
    command("average", lab / "fork/step3", lab / "fork/step4", "--output", lab / "fork soup")
    order = open_any(str(lab / "fork soup")).read("model/order")
    assert order.dtype == torch.int64 and order.tolist() == list(range(9, -1, -1))
    mean = json.loads(command("eval", lab / "fork soup", fork[0], "--json"))[LOSS]
    assert mean != score and mean == pytest.approx(score, rel=0.05)


def weights_in(folder, **tensors):
    def lazy(tensor):
        data = tensor.reshape(-1).view(torch.uint8).numpy().data
        return LazyTensor(str(tensor.dtype)[6:], tuple(tensor.shape), lambda: [data])

    folder.mkdir()
    write_average(
        folder, {name: lazy(each) for name, each in tensors.items()}, Description(None), []
    )
    return folder


def test_only_floating_tensors_are_averaged_and_disagreements_are_named(tmp_path, command, caplog):
    same = torch.tensor([True, False])
    a = weights_in(tmp_path / "a", w=torch.ones(2).bfloat16(), seen=torch.tensor(3), mask=same)
    b = weights_in(tmp_path / "b", w=torch.zeros(2), seen=torch.tensor(2**60 + 1), mask=same)
    command("average", a, b, "--output", tmp_path / "mean")
    mean = open_any(str(tmp_path / "mean"))
    assert mean.read("model/w").tolist() == [0.5, 0.5] and mean.read("model/mask").equal(same)
    assert mean.read("model/seen").item() == 2**60 + 1
    assert "seen is int64" in caplog.text and "mask is" not in caplog.text
    c = weights_in(tmp_path / "c", w=torch.zeros(3), seen=torch.tensor(3), mask=same)
    assert "w is float [2] in" in command("average", a, c, "--output", tmp_path / "no", code=2)
    assert not (tmp_path / "no").exists()


def test_status_tells_a_stopped_a_live_and_a_dead_run_apart(lab, command, tmp_path):
    found = json.loads(command("status", lab / "trunk", "--json"))
    expected = {"state": "stopped", "alive": False, "step": 8, "last_step": 30, "saved_step": 8}
    assert expected.items() <= found.items()
    assert found["seconds_left"] == pytest.approx(22 * 128 / found["tokens_per_second"])
    uploaded = json.loads(command("status", lab / "remote", "--json"))
    assert uploaded.keys() == found.keys() and "8 of 30" in command("status", lab / "remote")
    run = shutil.copytree(lab / "trunk", tmp_path / "run", symlinks=True)
    (run / "status.json").write_text(json.dumps(lab.status("trunk") | {"state": "running"}))
    assert json.loads(command("status", run, "--json"))["state"] == "dead"
    with locking(run / ".lock", 0):
        assert json.loads(command("status", run, "--json"))["alive"]
        assert "8 of 30" in command("status", run)
    assert "save_folder" in command("status", tmp_path, code=2)


def test_save_every_is_read_as_people_write_it():
    for text in ("90m", "1h 30min", "1.5 Hours", "5400 seconds", "01:30:00", "1hr.5hr"):
        assert parse_seconds(text) == 5400
    for text in ("1800", "30:00", "1h30", "500ms", "0m", "-5m", "1,5h", "3 steps"):
        with pytest.raises(ConfigError, match="not a length of time"):
            parse_seconds(text)


def a_minute_a_step_on_rank_one(argv):
    from olmo_resume.trainer import saving

    steps = []
    faults.after_each_read(lambda job: steps.append(60 * job.world.rank))
    saving.time = SimpleNamespace(monotonic=lambda: sum(steps))
    return faults.main(argv)


def test_save_every_counts_from_the_last_save_by_any_ranks_clock(lab):
    flags = "--save_every=3m", "--max_duration=8", "--remote_save_folder=null", "--evaluators=[]"
    lab.train("timed", *flags, work=a_minute_a_step_on_rank_one)
    saves = [e["step"] for e in lab.events("timed", "save") if e.get("format") != "unsharded"]
    assert saves == [0, 3, 4, 7, 8]


def spiking(killed_after, argv):
    faults.poison(7, math.nan)
    return faults.killed_after(killed_after, argv)


def test_tensorboards_curves_are_the_logs_after_a_kill_and_a_rollback(lab):
    flags = "--tensorboard", "--remote_save_folder=null", "--max_duration=9", "--eval_interval=2"
    flags += "--spikes.action=rollback", "--spikes.rollback_steps=5"
    lab.train("curves", *flags, work=partial(spiking, 6), exit_code=-signal.SIGKILL, ranks=1)
    lab.resume("curves", *flags, "--stop_at=8", work=partial(spiking, None), ranks=1)
    assert lab.events("curves", "rollback")
    for lost in (False, True):  # As on a node that has fetched the log, and has no curves.
        if lost:
            shutil.rmtree(lab / "curves/tensorboard")
            lab.resume("curves", *flags, ranks=1)
        curves = EventAccumulator(str(lab / "curves/tensorboard")).Reload()
        for key in ("train/CrossEntropyLoss", LOSS):
            logged = [
                (r["step"], torch.tensor(r[key]).item()) for r in lab.rows("curves") if key in r
            ]
            assert [(point.step, point.value) for point in curves.Scalars(key)] == logged
