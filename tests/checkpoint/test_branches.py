"""Which checkpoints count, where the records are the first release's or are of several runs."""

from olmo_resume.checkpoint.branches import EVERY_RUN, MAIN, Branch, Tree, parse_branch, run_tag
from olmo_resume.checkpoint.manifest import Head

RUN = run_tag("run")


def head(step, saved_ns, branch=None, run_id="run"):
    return Head("0" * 32, run_id, step, saved_ns, False, False, 1, 0, branch)


def current(branches, *heads):
    tree = Tree(branches, heads)
    return [tree.is_current(each) for each in heads]


def test_a_record_is_all_in_its_name():
    name = "20260101T000000.123-after-step8"
    for fields in [(), (MAIN, ""), ("0f" * 8, "a1" * 8), (MAIN, "a1" * 8, 0), (MAIN, "", 12)]:
        branch = Branch(10**18, 8, RUN, name, *fields)
        assert parse_branch(branch.file_name) == branch
    assert Branch(5, -1, RUN, name).file_name == f"5_after_-1_of_{RUN}_{name}"


def test_the_first_releases_checkpoints_get_their_branch_from_their_dates():
    cuts = [Branch(10, 4, RUN, "first"), Branch(20, 6, RUN, "second")]
    heads = head(4, 1), head(8, 2), head(6, 11), head(8, 12), head(8, 21), head(8, 2, None, "other")
    assert current(cuts, *heads) == [True, False, True, False, True, True]
    back = Branch(30, 8, RUN, "back", Tree(cuts).branch_of(heads[1]))
    assert current([*cuts, back], *heads) == [True, True, False, False, False, True]


def test_a_later_save_on_a_branch_that_the_user_left_does_not_bring_it_back():
    chosen = Branch(10, 4, RUN, "x", MAIN)
    assert current([chosen], head(6, 11, chosen.id), head(16, 99, MAIN)) == [True, False]


def test_an_overwrite_reaches_runs_that_it_never_saw_until_the_user_returns_to_one():
    overwrite, old = Branch(10, -1, EVERY_RUN, "all", MAIN), head(4, 1, MAIN)
    assert current([overwrite], old, head(4, 11, MAIN, "later")) == [False, True]
    assert current([overwrite, Branch(20, 4, RUN, "back", MAIN)], old) == [True]
