"""A job that loses a node, and with it the ranks that its `expert_parallel` needs."""

import pytest

from tests.launch.nodes import Nodes, sabotaged_lab
from tests.runs import assert_same_run


@pytest.mark.slow
def test_a_job_lowers_a_degree_that_its_remaining_nodes_cannot_run(tmp_path):
    moe = {"experts": 6, "top_k": 2, "bias_rate": 0.01}
    lab = sabotaged_lab(tmp_path, model={"moe": moe}, max_duration=8, save_interval=1000)
    lab.train("straight", ranks=1)
    words = "--nnodes=2:3", "--recovery.interval=1", "--expert_parallel=3"
    with Nodes(lab, "lost", *words) as nodes:
        nodes.plant("b", "step5", "kill-node")
        nodes.start("a", "b", "c")
        assert nodes.end("a", "c") == [0, 0], nodes.output()
    assert [(e["source"], e["ranks"]) for e in nodes.events("recovery")] == [("memory", 2)]
    assert "expert_parallel is 1." in nodes.output()
    assert_same_run(lab / "straight", nodes.run)
