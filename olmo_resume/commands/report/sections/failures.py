"""Each failure, with its cause and its cost."""

from dataclasses import asdict
from typing import Any

from olmo_resume.commands.report.run import Run
from olmo_resume.runs.failures import find_failures


def facts(run: Run) -> dict[str, Any]:
    return {"failures": [asdict(each) for each in find_failures(run.timeline)]}
