"""A staged run is the run that was stopped at each stage and resumed with overrides."""

import json
import math
import signal
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from olmo_resume import train
from olmo_resume.checkpoint.manifest import read_manifest
from olmo_resume.commands.main import main as command
from olmo_resume.commands.verify.runs import verify
from olmo_resume.config import config_from_dict
from olmo_resume.errors import ConfigError
from olmo_resume.optim.schedule import Schedule
from olmo_resume.optim.stage_schedules import check_schedules
from olmo_resume.progress import Progress
from tests.runs import SETTINGS, Lab, assert_same_run, merged
from tests.trainer import faults

FIRST = {"global_train_batch_size": 12, "optimizer.learning_rate": 1e-3}
SECOND = {
    **{"device_train_microbatch_size": 3, "optimizer.weight_decay": 0.3, "precision": "amp_bf16"},
    **{"model.residual_dropout": 0.0, "model.rope_theta": 500, "auxiliary_loss_multiplier": 0.01},
    **{"scheduler.name": "wsd", "scheduler.t_decay": 4, "max_duration": 12},
}
# 3 steps of 128 tokens and 3 of 192 make 960: the second stage begins after step 6.
STAGES = [{"at": 3, "set": FIRST}, {"at": "900T", "set": SECOND}]


def flags(*settings):
    return [f"--{key}={value}" for each in settings for key, value in each.items()]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    settings = {"max_duration": 8, "save_interval": 2, "checkpoint": {"on_mismatch": "stop"}}
    lab = Lab(tmp_path_factory.mktemp("stages"), stages=STAGES, **settings)
    lab.output = lab.train("staged", ranks=1)
    return lab


def test_a_staged_run_equals_one_resumed_with_overrides(lab):
    lab.train("by hand", "--stages=[]", "--stop_at=3", ranks=1)
    lab.resume("by hand", "--stages=[]", "--stop_at=6", *flags(FIRST), ranks=1)
    lab.resume("by hand", "--stages=[]", *flags(FIRST, SECOND), ranks=1)
    assert_same_run(lab / "by hand", lab / "staged")
    assert [row["data/batch_size"] for row in lab.rows("staged")] == [8] * 3 + [12] * 9
    assert "Stage 1 begins after step 3: global_train_batch_size 8 -> 12;" in lab.output


def spiking(killed_after, argv):
    faults.poison(8, math.nan)
    return faults.killed_after(killed_after, argv)


def test_a_rollback_goes_back_across_both_stages(lab):
    """And a stop at a boundary, and a kill in the steps that are run again, change nothing."""
    rolls_back = "--spikes.action=rollback", "--spikes.rollback_steps=6"
    lab.train("rolled", *rolls_back, "--stop_at=6", ranks=2)
    killed = {"work": partial(spiking, 5), "exit_code": -signal.SIGKILL}
    assert "exact continuation" in lab.resume("rolled", *rolls_back, ranks=1, **killed)
    lab.resume("rolled", *rolls_back, work=partial(spiking, None), ranks=1)
    lab.train("skipping", "--data.skip=[[8]]", ranks=1)
    assert [event["to_step"] for event in lab.events("rolled", "rollback")] == [2]
    assert_same_run(lab / "skipping", lab / "rolled")
    assert "in stage 2, which began at 900T" in lab.events("rolled", "spike")[0]["detail"]


@pytest.mark.parametrize(
    ("edit", "told"),
    [
        ("--stages.0.at=2", "stages[0] is past"),
        ("--stages=[]", "is gone from the config"),
    ],
)
def test_an_edit_to_a_stage_that_is_past_is_refused(lab, edit, told):
    assert told in lab.resume("staged", edit, ranks=1, exit_code=2)


def test_an_override_outranks_a_past_stage_and_the_tools_follow_both(lab, capsys):
    lab.train("edited", "--stop_at=4", ranks=1)
    lab.resume("edited", "--global_train_batch_size=10", "--stop_at=5", ranks=1)
    output = lab.resume("edited", "--global_train_batch_size=10", "--stop_at=8", ranks=1)
    assert "This is an exact continuation" in output
    assert [row["data/batch_size"] for row in lab.rows("edited")] == [8, 8, 8, 12] + [10] * 4
    assert command(["diff", str(lab / "staged"), str(lab / "edited"), "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["settings"] == [{"key": "global_train_batch_size", "a": 12, "b": 10}]
    assert "A was in stage 1" in result["notes"]
    assert command(["data", str(lab / "edited"), "--step=3:8", "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["stage"] for line in lines] == [0, 1, 1, 1, 1, 2]
    assert command(["status", str(lab / "edited"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["stage"], result["last_step"]) == (2, 12)
    assert result["seconds_left"] * result["tokens_per_second"] == pytest.approx(4 * 10 * 16)
    assert command(["replay", str(lab / "edited"), "--step=3"]) == 0  # Before stage and edit.
    assert command(["replay", str(lab / "edited"), "--step=8"]) == 0
    assert "in stage 2" in capsys.readouterr().out
    assert command(["report", str(lab / "staged"), "--output", str(lab / "page.html")]) == 0
    assert "Stage 1: global_train_batch_size: 8" in (lab / "page.html").read_text()


def test_files_that_a_past_stage_would_overrule_are_refused(tmp_path):
    lab = Lab(tmp_path, instances=(16, 16, 24), max_duration=3)
    first, second, new = ([path] for path in lab.paths)
    stages = [{"at": 1, "set": {"data.paths": second}}]
    lab.train("run", *flags({"data.paths": first, "stages": stages}), "--stop_at=2", ranks=1)
    edited = flags({"data.paths": new, "stages": stages})
    assert "add a stage that sets data.paths" in lab.resume("run", *edited, ranks=1, exit_code=2)
    stages.append({"at": 2, "set": {"data.paths": new}})
    lab.resume("run", *flags({"data.paths": first, "stages": stages}), ranks=1)
    assert [Path(path).name for path in lab.rows("run")[-1]["data/sources"]] == ["part-2.npy"]


def test_a_start_that_counts_from_zero_has_its_stages_ahead(lab):
    start = f"--load_path={lab / 'staged'}", "--restore_dataloader=false"
    lab.train("again", *start, "--stop_at=4", ranks=1)
    assert [row["data/batch_size"] for row in lab.rows("again")] == [8, 8, 8, 12]


def test_verify_crosses_a_stage_that_has_its_own_save_interval(lab):
    stages = "--stages=[{at: 1, set: {save_interval: 50}}, {at: 2, set: {max_grad_norm: 0.1}}]"
    report = verify(lab.config, [stages, "--distributed_strategy=single"], steps=4)
    assert [trial["passed"] for trial in report["trials"][:3]] == [True, True, None]


def test_a_stage_that_the_run_never_trains_in_is_named():
    def check(at, **settings):
        stages = [{"at": 5, "set": FIRST}, {"at": at, "set": settings}]
        return check_schedules(config_from_dict(SETTINGS | {"stages": stages}), Progress(), None)

    assert check(29, max_grad_norm=2) == check(30, max_duration=31) == []
    for at in (30, 31, "1e6T"):
        assert "ends at step 30, so stages[1]" in check(at, max_grad_norm=2)[0]
    with pytest.raises(ConfigError, match="Count max_duration from the start"):
        check(20, max_duration=10)


def test_a_cooldown_is_told_of_a_stage_that_would_undo_its_schedule():
    stages = [{"at": 30, "set": {"max_duration": 90, "scheduler.t_max": 90}}]
    scheduler = {"name": "wsd", "t_warmup": 0, "t_decay": 10}
    config = config_from_dict(SETTINGS | {"stages": stages, "scheduler": scheduler})
    trunk, now = Schedule(config_from_dict(SETTINGS), 30), Progress(20)
    assert check_schedules(config, now, None) == []
    assert "stages[0] changes the schedule again" in check_schedules(config, now, None, 0, trunk)[0]


def test_a_later_stages_decay_that_cannot_fit_is_refused_at_the_first_start(lab):
    output = lab.train("long", "--stages.1.set={scheduler.t_decay: 7}", ranks=1, exit_code=2)
    assert "In stages[1], scheduler.t_decay is 7 steps, but only 6 are left after step 6" in output
    assert not lab.rows("long")


@pytest.mark.parametrize(
    ("stages", "told"),
    [
        ([{"at": 5, "set": {"model.d_model": 64}}], "model.d_model cannot change during a run"),
        ([{"at": 5, "set": {"model": {"n_layers": 1}}}], "model.n_layers cannot change"),
        ([{"at": 5, "set": {"seed": 1}}], "seed cannot change"),
        ([{"at": 5, "set": {"save_folder": "b"}}], "save_folder cannot change"),
        ([{"at": 5, "set": {"optimizer.name": "lionw"}}], "optimizer.name cannot change"),
        ([{"at": 5, "set": {"optimizer.groups": []}}], "optimizer.groups cannot change"),
        ([{"at": 5, "set": {"optimizer.lerning_rate": 1}}], "learning_rate"),
        ([{"at": 5, "set": {"global_train_batch_size": 0}}], r"stages\[0\].*batch_size"),
        ([{"at": 5, "set": {"scheduler.name": "wsd"}}], "needs scheduler.t_decay"),
        ([{"at": 5}], "set"),
        ([{"at": "2ep", "set": FIRST}], "Write a step"),
        ([{"at": -1, "set": FIRST}], "at"),
        ([{"at": 5, "set": FIRST}, {"at": 5, "set": FIRST}], "List the stages in order"),
    ],
)
def test_a_stage_that_cannot_hold_is_refused_as_the_config_is_read(stages, told):
    with pytest.raises(ConfigError, match=told):
        config_from_dict(merged(SETTINGS, {"stages": stages}))


def harder_after_step_20(argv):
    from olmo_resume.engine.transformer import TransformerEngine

    def measure(engine, data, *arguments, measure=TransformerEngine.measure):
        found = measure(engine, data, *arguments)
        return replace(found, loss=found.loss * {20: 3, 21: 3, 22: 9}.get(data.start.step, 1))

    TransformerEngine.measure = measure
    return train.main(argv)


def test_a_new_mix_is_no_spike_and_its_sources_may_be_renamed_later(tmp_path):
    lab = Lab(tmp_path, max_duration=25, save_interval=None, device_train_microbatch_size=8)

    def mix(name, weight=1):
        sources = {
            "web": {"paths": lab.paths[:1]},
            name: {"paths": lab.paths[1:], "weight": weight},
        }
        stages = [{"at": 20, "set": {f"data.sources.{name}.weight": 3}}]
        return flags({"data.paths": "null", "data.sources": sources, "stages": stages})

    lab.train("run", *mix("math"), "--stop_at=23", work=harder_after_step_20, ranks=1)
    assert [event["step"] for event in lab.events("run", "spike")] == [23]
    assert "exact continuation" in lab.resume("run", *mix("sums"), "--stop_at=24", ranks=1)
    lab.resume("run", *mix("sums", weight=0), ranks=1)
    assert ["sources/sums/loss" in row for row in lab.rows("run")[-2:]] == [True, False]


def test_an_override_that_is_dropped_after_two_stages_leaves_the_second_stages_rate(tmp_path):
    stages = [{"at": at, "set": {"optimizer.learning_rate": 1e-3 / at}} for at in (1, 4)]
    lab = Lab(tmp_path, stages=stages, scheduler={"name": "constant"}, save_interval=1)
    lab.train("run", "--stop_at=2", ranks=1)
    lab.resume("run", "--optimizer.learning_rate=5e-4", "--stop_at=5", ranks=1)
    assert "This is an exact continuation" in lab.resume("run", "--stop_at=6", ranks=1)
    rates = [row["optim/learning_rate_group0"] for row in lab.rows("run")]
    assert rates == [3e-3, 1e-3, 5e-4, 5e-4, 2.5e-4, 2.5e-4]
    assert command(["replay", str(lab / "run"), "--step=4"]) == 0  # Under the dropped override.


def test_a_source_that_a_stage_made_takes_overrides_once_that_stage_is_past(tmp_path):
    lab = Lab(tmp_path, max_duration=4, save_interval=1)
    source = "data.sources.cc-2024.10"
    made = {f"{source}.paths": lab.paths[1:], f"{source}.weight": 3, f"{source}.max_passes": 9}
    web = {"web": {"paths": lab.paths[:1]}}
    mix = flags({"data.paths": "null", "data.sources": web, "stages": [{"at": 1, "set": made}]})
    edit = f"--{source}.weight=2"
    assert "has no paths until" in lab.train("run", *mix, edit, ranks=1, exit_code=2)
    lab.train("run", *mix, "--stop_at=2", ranks=1)
    lab.resume("run", *mix, edit, "--data.sources.web.weight=4", ranks=1)
    sources = read_manifest(str(lab / "run" / "step4")).description.config["data"]["sources"]
    kept = {"paths": lab.paths[1:], "label_mask_paths": None, "max_passes": 9}
    assert (sources["web"]["weight"], sources["cc-2024.10"]) == (4, kept | {"weight": 2})
    for step in (2, 4):
        assert command(["replay", str(lab / "run"), f"--step={step}"]) == 0
    assert command(["data", str(lab / "run"), "--step=1:4"]) == 0


class Bigram(torch.nn.Module):
    """With no layers or masks, and with 16 positions, or else as many as the config has."""

    def __init__(self, config, grows=False):
        super().__init__()
        length = config.max_sequence_length if grows else 16
        self.tokens = torch.nn.Embedding(config.vocab_size, config.vocab_size)
        self.positions = torch.nn.Embedding(length, config.vocab_size)

    def forward(self, input_ids):
        return self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1]))


BIGRAM = {"custom": {"name": f"{__name__}.Bigram"}}


@pytest.mark.parametrize(
    ("settings", "grows", "told"),
    [
        ({"fused_loss": True}, False, "fused_loss needs the built-in model's own head"),
        ({"data.generate_attention_mask": True}, False, "takes no attention_mask"),
        ({"model.max_sequence_length": 32}, False, "It raised IndexError at"),
        ({"model.max_sequence_length": 32}, True, "positions.weight from (16, 101) to (32, 101)"),
    ],
)
def test_a_stage_that_a_users_model_cannot_do_is_refused_at_the_first_start(
    tmp_path, settings, grows, told
):
    stages = [{"at": 1, "set": {"model.max_sequence_length": 16}}, {"at": 2, "set": settings}]
    lab = Lab(tmp_path, model=BIGRAM, stages=stages)
    output = lab.train("run", f"--model.custom.args.grows={grows}", ranks=1, exit_code=2)
    assert "stages[1], at 2, cannot run with this model" in output and told in output
    assert not lab.rows("run")


def test_trying_a_users_model_in_a_later_stage_changes_no_bit(tmp_path):
    lab = Lab(tmp_path, model=BIGRAM, max_duration=3)
    lab.train("staged", "--stages=[{at: 2, set: {precision: amp_bf16}}]", ranks=2)
    lab.train("by hand", "--stop_at=2", ranks=1)
    lab.resume("by hand", "--precision=amp_bf16", ranks=1)
    assert_same_run(lab / "by hand", lab / "staged")


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated(lab):
    output = lab.train(
        "vast", "--model.d_model=131072", "--model.n_layers=9999", ranks=1, exit_code=2
    )
    assert "The model cannot fit" in output
