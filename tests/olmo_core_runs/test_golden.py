"""Two recorded runs of OLMo-core, continued from their start and from their middle."""

from pathlib import Path

import pytest

from olmo_resume.config import load_config
from tests.data.servers import serving
from tests.olmo_core_runs.support import assert_follows, imported, train_each
from tests.runs import assert_same_run

STARTS = [("olmo3", 0), ("olmo3", 12), ("olmo3_yarn", 0), ("olmo3_yarn", 13)]


def follow(core_runs, folder, ranks):
    configs = [
        imported(core_runs / run / f"step{step}", folder / f"{run}-{step}.yaml")
        for run, step in STARTS
    ]
    output = train_each(configs, ranks=ranks)
    assert "Changed settings" not in output
    for (run, step), config in zip(STARTS, configs, strict=True):
        assert_follows(core_runs / run, config, step)
    return configs


@pytest.fixture(scope="module")
def on_one_rank(core_runs, tmp_path_factory):
    return follow(core_runs, tmp_path_factory.mktemp("one"), 1)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_both_runs_are_followed_with_the_same_bits_on_any_ranks(
    core_runs, on_one_rank, tmp_path, ranks
):
    for first, other in zip(on_one_rank, follow(core_runs, tmp_path, ranks), strict=True):
        assert_same_run(first.with_suffix(""), other.with_suffix(""))


def test_a_remote_checkpoint_is_continued_through_a_stop(core_runs, on_one_rank, tmp_path):
    paths = load_config(on_one_rank[1]).data.paths
    with serving() as server:
        files = filter(Path.is_file, (core_runs / "olmo3/step12").rglob("*"))
        server.files = {f"/{file.relative_to(core_runs)}": file.read_bytes() for file in files}
        url = f"{server.url}/olmo3/step12"
        config = imported(url, tmp_path / "run.yaml", f"--data.paths={paths}")
        train_each([config], "--stop_at=17")
    assert "This is an exact continuation" in train_each([config], ranks=2)
    assert_same_run(on_one_rank[1].with_suffix(""), tmp_path / "run")


def test_a_run_folder_stands_for_its_newest_checkpoint_and_the_config_is_short(core_runs, tmp_path):
    config = imported(core_runs / "olmo3_yarn", tmp_path / "run.yaml")
    assert load_config(config).load_path == str(core_runs / "olmo3_yarn/step13")
    assert len(config.read_text().splitlines()) < 80
