"""What `status`, `report` and W&B say of a run's failures."""

import json

from olmo_resume.commands.main import main
from olmo_resume.runs.failures import find_failures
from olmo_resume.runs.timeline import Timeline
from tests.tracking.logs import failing

COSTS = [("node lost", 2, 6), ("wrong rank", 15, 24), ("job killed", 7, 67), ("job failed", 0, 0)]


def test_each_failure_counts_once_with_its_steps_and_seconds(tmp_path):
    found = find_failures(Timeline(failing(tmp_path)))
    assert [(each.kind, each.steps, each.seconds) for each in found] == COSTS
    assert [each.step for each in found] == [20, 45, 77, 100]


def test_status_and_report_show_them(tmp_path, capsys):
    run, page = str(failing(tmp_path / "run")), tmp_path / "report.html"
    assert main(["status", run]) == 0
    shown = capsys.readouterr().out
    assert "4, which cost 97 s and 24 step(s)" in shown
    assert "after step 20, node lost, which cost 6.0 s and 2 steps: Node <b> is lost." in shown
    assert main(["report", run, "--output", str(page), "--json"]) == 0
    (summary,) = json.loads(capsys.readouterr().out)["runs"]
    assert [(each["kind"], each["steps"], each["seconds"]) for each in summary["failures"]] == COSTS
    assert summary["training_share"] == 100 / sum(summary["seconds"].values())
    assert "<td>Node &lt;b&gt; is lost.</td>" in page.read_text()
