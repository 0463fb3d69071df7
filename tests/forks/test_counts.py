"""`add_count`: the batch's true counts, whichever ranks and passes ran."""

import numpy as np
import pytest
import torch

from olmo_resume import UserError, add_count
from olmo_resume.engine.counts import CountTable
from olmo_resume.model.counts import Tally, counting
from tests.forks.jobs import run_all
from tests.runs import LENGTH, Lab, assert_same_run, write_tokens

HYBRID = "--fsdp={sharding_strategy: HYBRID_SHARD, hybrid_sharding_num_model_replicas: 2}"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Three microbatches, the last of them short. The callback checks the counts of each step."""
    lab = Lab(
        tmp_path_factory.mktemp("counts"),
        callbacks=[{"name": "tests.forks.callbacks.Counting"}],
        evaluators=[{"label": "held", "data": {"paths": ["held.npy"]}}],
        eval_interval=2,
        global_train_batch_size=5,
        reduce_group_size=2,
        max_duration=6,
    )
    write_tokens(lab / "held.npy", 4, seed=9)
    return lab


def assert_counted_truly(lab, name):
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in lab.paths])
    rare = [(tokens.reshape(-1, LENGTH)[at] == 5).sum() for at in lab.indices(name).values()]
    assert [row["train/rare"] for row in lab.rows(name)] == rare
    assert 0 in rare and max(rare) > 0
    assert {row["train/ids_off_by"] for row in lab.rows(name)} == {0}


def test_blanks_recomputation_evaluation_probes_and_layouts_add_nothing(lab):
    jobs = [
        ["--save_folder=moved", "--stop_at=2"],
        ["--save_folder=moved", "--stop_at=4", HYBRID],
        ["--save_folder=cut", "--context_parallel=2", "--activation_checkpointing=whole_layer"],
    ]
    assert run_all(lab, jobs, ranks=2).count("ended with 0") == 6
    run_all(lab, [["--save_folder=moved"], ["--save_folder=straight"]])
    assert_same_run(lab / "straight", lab / "moved")
    for name in ("straight", "cut"):
        assert_counted_truly(lab, name)


@pytest.mark.slow
def test_a_layer_that_is_one_graph_and_recomputed_counts_once_with_its_own_hooks(lab):
    whole = "--compile={backend: aot_eager, fullgraph: true}"
    lab.train("compiled", whole, "--activation_checkpointing=whole_layer", folder=lab.folder)
    assert_counted_truly(lab, "compiled")


class OneRank:
    device = torch.device("cpu")

    def gather(self, value):
        return [value]


def counts_of(table, *calls):
    with counting(tally := Tally(table._world.device)):
        for call in calls:
            add_count(*call)
    return table.totals(table.flatten(tally.sums), tally.sums)


def test_a_count_may_have_another_shape_in_another_step_but_not_in_one():
    table, pair = CountTable(OneRank()), torch.tensor([True, False])
    assert counts_of(table, ("a", 2), ("a", torch.tensor(3, dtype=torch.int8)))["a"] == 5
    assert counts_of(table, ("a", pair), ("a", pair))["a"].tolist() == [2, 0]
    assert not (none := counts_of(table)) and none["a"] == 0
    with pytest.raises(UserError, match=r"shapes \[\] and \[2\] for a"):
        counts_of(table, ("a", pair), ("a", 1))


def test_only_integers_are_counted():
    with pytest.raises(UserError, match=r"float32 for load.*\.long\(\)"):
        add_count("load", torch.ones(2))
    add_count("load", torch.ones(2).long())
