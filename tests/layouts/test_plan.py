"""What the layouts hold and send, by count, and which of them `plan` chooses."""

import json

import pytest

from olmo_resume.commands.main import main
from olmo_resume.commands.plan.layouts import Chooser
from olmo_resume.commands.plan.rehearsal import rehearse
from olmo_resume.config import config_from_dict
from tests.runs import SETTINGS, Lab, merged

WIDE = {"d_model": 256, "n_heads": 4, "n_layers": 1, "mlp_hidden_size": 1024}
LARGER = {"model": WIDE | {"max_sequence_length": 512}, "global_train_batch_size": 32}
HYBRID = {"fsdp": {"sharding_strategy": "HYBRID_SHARD"}}


def counted(**changes):
    return rehearse(config_from_dict(merged(merged(SETTINGS, LARGER), changes)), 4, 2)


def test_one_group_a_node_sends_what_stock_hsdp_does_and_more_groups_send_more():
    key = "bytes_sent_between_nodes"
    stock = counted(**HYBRID, determinism="fixed")[key]
    ratios = [counted(**HYBRID, reduce_group_size=size)[key] / stock for size in (8, 2)]
    assert ratios == pytest.approx([1, 2.5], abs=0.01)


def test_four_pieces_keep_about_a_quarter_of_the_activations():
    whole, cut = (counted(context_parallel=n)["activation_bytes"] for n in (1, 4))
    assert 0.25 <= cut / whole < 0.3


def test_a_count_does_not_depend_on_the_layouts_counted_before_it():
    def on_four_nodes(pieces):
        settings = merged(merged(SETTINGS, LARGER), HYBRID | {"context_parallel": pieces})
        return rehearse(config_from_dict(settings), 16, 4)

    cut, whole, cut_again = map(on_four_nodes, (2, 1, 2))
    assert cut == cut_again != whole


def test_the_overrides_can_be_pasted_and_the_bits_are_marked(tmp_path, capsys):
    def plan(*flags):
        assert main(["plan", str(lab.config), "--ranks-per-node=2", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    lab = Lab(tmp_path, **merged(LARGER, {"model": {"n_layers": 2}, "reduce_group_size": 4}))
    layout = plan("--device=0.07GB", "--nodes=2")["layout"]
    best, same = layout["fewest_bytes"], layout["same_bits"]
    flags = {each["flag"]: each["changes_bits"] for each in best["overrides"]}
    assert plan("--ranks=4", *flags)["per_rank"] == best["per_rank"]
    assert best["per_rank"]["peak_bytes"] <= layout["budget_bytes"]
    sent = [x["per_rank"]["bytes_sent_between_nodes"] for x in (best, same, plan("--ranks=4"))]
    assert sent[0] < sent[1] < sent[2]
    assert all(changes == (not f.startswith(("--fsdp", "--activ"))) for f, changes in flags.items())
    assert any(flags.values()) and not any(each["changes_bits"] for each in same["overrides"])

    assert main(["plan", str(lab.config), "--device=0.001GB", "--nodes=1"]) == 0
    assert "No layout fits" in capsys.readouterr().out
    assert main(["plan", str(lab.config), "--device=tpu", "--nodes=1"]) == 2
    assert "Name one of a100" in capsys.readouterr().err


def test_a_choice_keeps_the_precision_and_leaves_room_for_a_later_stage():
    small = {"model": {"n_layers": 1}, "reduce_group_size": 1, "fsdp": None}

    def same_bits(**changes):
        config = config_from_dict(merged(SETTINGS, small | changes))
        chosen = Chooser(config, 2, 1, parameters=1000, state_bytes=16_000).choose(1e9)
        return [each["flag"] for each in chosen["same_bits"]["overrides"]]

    hybrid = same_bits()
    assert any("HYBRID" in flag for flag in hybrid) and "--fsdp.precision=null" in hybrid
    assert "HYBRID" not in str(same_bits(stages=[{"at": 3, "set": {"context_parallel": 2}}]))
