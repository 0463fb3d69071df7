"""One run's logs, as the parts of the page get them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from olmo_resume.runs import history, noise
from olmo_resume.runs.columns import Columns, logged, logged_keys, read_columns
from olmo_resume.runs.timeline import Timeline

NORM, RATE = "optim/total_grad_norm", "optim/learning_rate_group0"
SPEED, TOKENS = "throughput/tokens_per_second", "throughput/total_tokens"
TIME, STEP_SECONDS = "throughput/time", "throughput/step_seconds"
MAX_METRICS = 1000

_ALWAYS_READ = (*noise.KEYS, NORM, RATE, SPEED, TOKENS, TIME, STEP_SECONDS)
# The trainer's counters and digests, and figures that only restate another.
_BOOKKEEPING = re.compile(
    r"state/\w*digest|data/(digest|epoch|position|batch|sources)|step|moe/load"
    r"|train/(Perplexity|masked_instances_local_rank)"
    r"|optim/(learning_rate_group\d+|max_grad_norm|skipped)|System/Peak (GPU )?Memory \(MB\)"
    r"|throughput/(total_training_\w+|device/\w+|(data|checkpoint|evaluation|audit)_seconds)"
    r"|throughput/training_(seconds|share)"
)


@dataclass(frozen=True)
class Run:
    name: str
    timeline: Timeline
    rows: Columns  # With the scores of `evaluation` events left out: see `scores`.
    branches: dict[str, Columns]  # Abandoned rows, by their folder and file.
    metrics: list[str]  # The keys of `rows` that evaluators and forks logged.
    metrics_left_out: int
    tokenizer: str | None  # The one that the user named.
    points: int  # This run's share of the points that the page can hold.

    def scores(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The steps and the values of each evaluator's metric."""
        found: dict[str, dict[int, float]] = {}
        for launch in self.timeline.current:  # An evaluation at a start may have no row.
            for event in launch.named("evaluation"):
                for key, score in event.scores.items():
                    found.setdefault(key, {})[event.step] = score
        for key in filter(is_score, self.metrics):
            steps, values = logged(self.rows, key)
            found.setdefault(key, {}).update(zip(steps.tolist(), values.tolist(), strict=True))
        in_order = {key: sorted(by_step.items()) for key, by_step in found.items() if by_step}
        return {
            key: (np.array([step for step, _ in pairs]), np.array([score for _, score in pairs]))
            for key, pairs in in_order.items()
        }


def is_score(key: str) -> bool:
    return key.startswith("eval/")


def read_run(
    name: str, timeline: Timeline, *, patterns: Iterable[str], tokenizer: str | None, points: int
) -> Run:
    """Keys that match one of the `patterns` are read too, but count as nobody's metric."""
    claimed = re.compile("|".join(patterns))
    keys = [key for key in logged_keys(timeline.folder) if key not in _ALWAYS_READ]
    metrics = [key for key in keys if not (claimed.fullmatch(key) or _BOOKKEEPING.fullmatch(key))]
    kept = sorted(metrics, key=lambda key: not is_score(key))[:MAX_METRICS]
    return Run(
        name=name,
        timeline=timeline,
        rows=read_columns(
            timeline.folder, [*_ALWAYS_READ, *kept, *filter(claimed.fullmatch, keys)]
        ),
        branches=_branches(timeline.folder, [*_ALWAYS_READ, *kept]),
        metrics=kept,
        metrics_left_out=len(metrics) - len(kept),
        tokenizer=tokenizer,
        points=points,
    )


def _branches(folder: Path, keys: list[str]) -> dict[str, Columns]:
    branches = {
        f"{path.parent.name}/{path.name}": read_columns(path.parent, keys, path.name)
        for path in sorted((folder / history.ABANDONED).glob("*/metrics*.jsonl"))
    }
    return {name: rows for name, rows in branches.items() if len(rows["step"])}
