"""pytest's hooks for running the GPU tests on a machine that has few packages and little time."""

import re
from pathlib import Path

import pytest

_TESTS = Path(__file__).parents[1]
_MARKS_FOR_A_GPU = re.compile(r"mark\.gpu|\b(DEVICES|SLOW_ON_CPU)\b")


def pytest_addoption(parser):
    parser.addoption("--share", metavar="I/N", help="run every Nth test, from the Ith on")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files that have such tests. Others need further packages."""
    if config.option.markexpr != "gpu" or not collection_path.is_relative_to(_TESTS):
        return None
    files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
    sources = (file.read_text() for file in files if file.suffix == ".py")
    return None if any(map(_MARKS_FOR_A_GPU.search, sources)) else True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.option.share:
        first, step = map(int, config.option.share.split("/"))
        items[:] = items[first - 1 :: step]
