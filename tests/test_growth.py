"""Ten times the history takes about ten times the work, which is counted in lines of Python."""

import random
import sys
from fractions import Fraction

import numpy as np
import pytest

from benchmarks import growth
from olmo_resume.checkpoint.branches import MAIN, Branch, Tree, run_tag
from olmo_resume.checkpoint.manifest import Head
from olmo_resume.data.mixture.shares import ENDLESS, Shares
from olmo_resume.runs import history, merge


def counted(work):
    """The lines that this thread runs for the work, and its result."""
    lines, before = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        result = work()
    finally:
        sys.settrace(before)
    return lines, result


def assert_linear(prepare, size):
    """A square would give 100, and the logarithm of a search gives about 15. Returns the result."""
    prepare(size // 2)()  # For what is imported or cached once.
    (small, _), (large, result) = counted(prepare(size)), counted(prepare(10 * size))
    assert large < 20 * small, (small, large)
    return result


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (growth.resume_after_changes, 300 * growth.STEPS),
        (growth.review_of_uploads, 150),
        (growth.timeline_of_jobs, {"n": 299}),
        (growth.limited_sources, growth.BATCH),
        (growth.replaced_sources, 6),
    ],
)
def test_work_is_linear_in_the_history_and_in_the_sources(tmp_path, case, expected):
    assert assert_linear(lambda size: case(tmp_path / str(size), size), 30) == expected


def test_inspect_is_linear_in_the_checkpoints(tmp_path):
    parent = assert_linear(lambda size: growth.inspect_checkpoints(tmp_path / str(size), size), 30)
    assert parent == str(tmp_path / "300" / f"step{299 * growth.STEPS}")


@pytest.mark.parametrize("by_user", [False, True])
def test_sorting_out_many_returns_to_earlier_steps_is_linear(by_user):
    def prepare(size):
        branches, heads, branch = [], [], MAIN
        for number in range(1, size + 1):
            for step in (10 * number, 10 * number + 5):  # The second is given up.
                heads.append(Head(str(step), "run", step, 2 * number, False, False, 1, 0, branch))
            record = Branch(2 * number + 1, 10 * number, run_tag("run"), str(number), branch, "x")
            branches.append(record._replace(gives_up_to=None if by_user else step))
            branch = record.id

        def work():
            tree = Tree(branches, heads)
            return [(turn := tree.left_by(h, tree.tip("run"))) and turn.name for h in heads]

        return work

    expected = [name for number in range(1, 501) for name in (None, str(number))]
    assert assert_linear(prepare, 50) == expected


def test_joining_the_logs_of_many_uploads_is_linear():
    def prepare(size):
        pieces = random.Random(0).sample([(10 * n + 1, 10 * n + 10) for n in range(size)], size)
        own = [{"event": "start", "job_ns": number} for number in range(size)]
        return lambda: (
            history.without([(1, 10 * size + 3)], pieces),
            merge.events(own, *([event] for event in own)) == own,
        )

    assert assert_linear(prepare, 50) == ([(5001, 5003)], True)


def test_a_source_that_runs_out_costs_little_for_each_of_the_others():
    sources = 100
    shares = Shares([Fraction(sources + n) for n in range(sources)], [1000] * sources)
    lines, places = counted(lambda: shares.within(ENDLESS))
    assert places == 1000 * sources and lines < 100 * sources**2 / 2


@pytest.mark.parametrize("seed", range(30))
def test_a_source_drops_out_at_the_very_place_where_it_would_pass_its_limit(seed):
    draw = random.Random(seed)
    weights = [Fraction(draw.choice(["1", "1", "3", "0.1", "0.35"])) for _ in range(5)]
    limits = [draw.randrange(20) for _ in weights]
    expected, left = [], list(limits)
    active = [weight if limit else 0 for weight, limit in zip(weights, limits, strict=True)]
    while any(active):
        for source in Shares(active, [ENDLESS] * 5).sources(0, sum(limits) + 1).tolist():
            if not left[source]:
                active[source] = 0
                break
            left[source] -= 1
            expected.append(source)
    shares, late = Shares(weights, limits), draw.randrange(len(expected))
    assert shares.counts(late) == np.bincount(expected[:late], minlength=5).tolist()
    assert shares.sources(0, shares.within(ENDLESS)).tolist() == expected


def test_an_edit_is_linear_in_the_earlier_ones_and_leaves_no_more_on_disk(tmp_path):
    def prepare(edits):
        return growth.edit_after_edits(tmp_path / str(edits), edits, tokens=200_000)

    assert assert_linear(prepare, 4) <= prepare(0)()
