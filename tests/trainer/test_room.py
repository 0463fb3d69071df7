"""Each stage makes its own choices, and one that cannot fit is refused before the first step."""

from dataclasses import replace

import pytest
import torch

from olmo_resume.commands.plan.rehearsal import fake_rank, rehearse
from olmo_resume.config import config_from_dict, load_config, stage_configs
from olmo_resume.engine.kernel_choice import UsableKernels
from olmo_resume.engine.transformer import TransformerEngine
from olmo_resume.errors import ConfigError
from olmo_resume.model.memory import least_memory
from olmo_resume.train import main
from olmo_resume.trainer.preflight import memory as room
from olmo_resume.trainer.preflight import microbatch
from tests.conftest import ROOT
from tests.runs import SETTINGS, Lab, assert_same_run, merged

MASKED = {"data.generate_doc_lengths": True, "model.sliding_windows": [5, -1]}


def attention_at(lab, name, step):
    from olmo_resume.checkpoint.reader import open_checkpoint

    return open_checkpoint(str(lab / name / f"step{step}")).description.environment["attention"]


def test_a_stage_chooses_its_attention_afresh_and_a_resume_keeps_that(tmp_path):
    model = {"flash_attention": True, "attention_dropout": 0.0}
    stages = [{"at": 2, "set": MASKED}]
    lab = Lab(tmp_path, model=model, stages=stages, max_duration=4, save_interval=1)
    lab.train("straight", ranks=1)
    assert [attention_at(lab, "straight", step) for step in (2, 3)] == [
        "sdpa-flash",
        "torch-varlen",
    ]
    lab.train("moved", "--stop_at=3", ranks=1)
    lab.resume("moved", ranks=3)
    assert_same_run(lab / "straight", lab / "moved")


def test_a_stage_that_cannot_fit_is_refused_at_the_first_start(tmp_path):
    longer = {"model.max_sequence_length": 1 << 19, "data.generate_doc_lengths": True}
    stages = [{"at": 2, "set": longer | {"global_train_batch_size": 1}}]
    lab = Lab(tmp_path, instances=(1 << 16,), stages=stages, max_duration=3)
    output = lab.train("run", exit_code=2)
    assert "stages[0], at 2, cannot fit" in output and "attention dropout on a CPU" in output
    assert not list((lab / "run").glob("step*"))
    lab.train("run", "--model.attention_dropout=0", "--stop_at=1", ranks=1)
    assert "cannot fit" in lab.resume("run", ranks=1, exit_code=2)
    lab.resume("run", "--stop_at=2", ranks=1)  # It ends before that stage.


@pytest.fixture
def engine(monkeypatch):
    """Of a run with windows, on a rank of 1 GiB."""
    monkeypatch.setattr(room, "total_bytes", lambda _: 1 << 30)
    model = {"flash_attention": True, "attention_dropout": 0.0, "sliding_windows": [5, -1]}
    config = config_from_dict(merged(SETTINGS, {"model": model, "fused_loss": True}))
    with fake_rank((0,), torch.device("cpu")) as world:
        monkeypatch.setattr(type(world), "gather", lambda _, value: [value])
        built = TransformerEngine(config, world)
        built.kernels = UsableKernels([], built.plan.attention)
        yield built


def lengthened(config, length, **changes):
    model = replace(config.model, max_sequence_length=length)
    return replace(config, model=model, device_train_microbatch_size=1, **changes)


def test_a_later_stage_is_not_counted_with_the_kernel_that_a_resume_has_kept(engine):
    documents = replace(engine.config.data, generate_doc_lengths=True)
    later = lengthened(engine.config, 1 << 15, data=documents)
    assert least_memory(later, microbatch_size=1, attention="sdpa-flash").total > 1 << 30
    room.Room(engine, "sdpa-flash", [("It", later)]).check(auto_size=1)


def test_frozen_blocks_are_not_counted_as_keeping_their_activations(engine):
    each = least_memory(
        lengthened(engine.config, 1), microbatch_size=1, attention="torch-varlen"
    ).total
    later = [("It", lengthened(engine.config, 2 * (1 << 30) // each))]
    with pytest.raises(ConfigError, match="It cannot fit"):
        room.Room(engine, "torch-varlen", later).check(auto_size=1)
    engine.model.set_trainable({name: "ln_f" in name for name in engine.model.trainable})
    room.Room(engine, "torch-varlen", later).check(auto_size=1)


def with_room_for_200_kB(argv):
    microbatch.peak_bytes, microbatch._capacity_bytes = lambda _: 0, lambda _: 200_000
    return main(argv)


def test_auto_leaves_room_for_a_stage_that_stops_recomputing(tmp_path):
    settings = {"device_train_microbatch_size": "auto", "activation_checkpointing": "whole_layer"}
    stages = [{"at": 2, "set": {"activation_checkpointing": None}}]
    lab = Lab(tmp_path, stages=stages, max_duration=3, stop_at=1, **settings)
    lab.train("staged", ranks=1, work=with_room_for_200_kB)
    lab.train("plain", "--stages=[]", ranks=1, work=with_room_for_200_kB)
    staged, plain = (lab.events(name, "start")[0] for name in ("staged", "plain"))
    assert 1 < staged["microbatch_size"] < plain["microbatch_size"] == 8


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation_checkpointing": "whole_layer", "precision": "amp_bf16"},
        {"activation_checkpointing": "fine_grained", "fused_loss": True},
        {"model": {"rope": False, "alibi": True}, "data": {"generate_doc_lengths": True}},
    ],
)
def test_the_count_is_below_the_peak_of_a_rehearsed_step_but_not_far(changes):
    model = {"max_sequence_length": 1024, "attention_dropout": 0.0, "n_layers": 3}
    config = config_from_dict(merged(merged(SETTINGS, {"model": model}), changes))
    counted = least_memory(config, microbatch_size=2, attention="sdpa-flash").total
    assert counted <= rehearse(config, 1)["peak_bytes"] <= 5 * counted


@pytest.mark.slow
def test_olmo_3s_long_stage_fits_80_gb_with_document_masks_and_no_flash_attn():
    config = stage_configs(load_config(ROOT / "configs/olmo3-7b.yaml"))[-1]
    assert config.data.generate_doc_lengths and config.model.max_sequence_length == 65_536
    found = rehearse(config, 64)
    assert found["peak_bytes"] < 0.85 * 80 * 2**30
    assert found["largest_allocation_bytes"] < 65_536**2
