"""The tuned configs have the best layout for 8 nodes, and run on less."""

import re
from dataclasses import replace

import pytest

from olmo_resume.commands.main import main
from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import load_config, stage_configs
from tests.conftest import ROOT

TUNED = ("olmo2-1b-tuned.yaml", "olmo2-7b-tuned.yaml", "olmo3-7b.yaml", "olmoe-1b-7b.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNED[:3])
def test_plan_finds_no_better_layout_for_eight_nodes(name, capsys):
    assert main(["plan", str(ROOT / "configs" / name), "--device=h100", "--nodes=8"]) == 0
    assert "The best that fits in 63.3 GiB a rank:\n  (the config as it is)" in (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("name", "ranks"), [(TUNED[0], 1), (TUNED[1], 1), (TUNED[1], 8), (TUNED[2], 8), (TUNED[3], 8)]
)
def test_one_gpu_or_one_node_runs_every_stage_with_no_rank_idle(name, ranks):
    layers = 4 if name == "olmo3-7b.yaml" else 1  # Its long stage scales every fourth.
    config = load_config(ROOT / "configs" / name, [f"--model.n_layers={layers}"])
    for stage in stage_configs(config):
        notes = []
        assert rehearse(replace(stage, stages=[]), ranks, notes=notes)["peak_bytes"] > 0
        assert notes == []


def test_on_more_nodes_than_groups_the_advice_leaves_no_rank_idle():
    def notes_on_16_nodes(*overrides):
        config = load_config(ROOT / "configs" / TUNED[1], ["--model.n_layers=1", *overrides])
        rehearse(config, 128, notes=(notes := []))
        return notes

    idle, *advice = notes_on_16_nodes()
    flags = [re.search(r"--\S+", line)[0] for line in advice]
    assert "idle for 50%" in idle
    assert flags == ["--reduce_group_size=32", "--fsdp.hybrid_sharding_num_model_replicas=8"]
    assert [notes_on_16_nodes(flag) for flag in flags] == [[], []]
