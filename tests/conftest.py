import gc
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest

from olmo_resume.launch import local as launch
from tests.gpu import selection
from tests.s3 import close_clouds, start_early

os.environ.update(WANDB_MODE="offline", OMP_NUM_THREADS="1")
close_clouds()

# Ranks outnumber cores here. A thread of gloo's that wakes would interrupt the one that holds its
# lock, and then spin. Under this policy, which every child inherits, it waits for its turn.
with suppress(AttributeError, OSError):  # Only Linux has it, and a sandbox may refuse.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

launch.PRELOADED.insert(0, "tests.preloaded")

gc.set_threshold(20_000)  # At the usual 700, Python searches all of torch's objects too often.

# A forked child must not collect earlier tests' garbage: a gloo group would wait for threads
# that the child does not have.
os.register_at_fork(before=gc.freeze, after_in_parent=gc.unfreeze)

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

# Training and the GPU tests do without these.
OPTIONAL_PACKAGES = ("boto3", "botocore", "google", "huggingface_hub", "obstore", "olmo_core")
OPTIONAL_PACKAGES += ("playwright", "plotly", "psutil", "pyarrow", "transformers", "wandb")
OPTIONAL_PACKAGES += ("safetensors", "tensorboard", "torchao", "xopen", "zstandard")


def unavailable(reason):
    """Skip for want of something that CI has, and so must never miss."""
    (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    """OLMo's own configs and the whole of its reference runs, which lie beside the checkout."""
    if not (SHARED / "olmo").is_dir():
        unavailable(f"OLMo's reference files are not at {SHARED}")
    return SHARED


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """The reference runs and checkpoints that every clone has."""
    from tests.golden import completed

    return completed(tmp_path_factory.mktemp("olmo") / "golden")


class SkipMissingPackages:
    """Skips the test files that import an optional package which is missing."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        missing = report.failed and re.search(r"No module named '(\w+)", str(report.longrepr))
        if missing and missing[1] in OPTIONAL_PACKAGES:
            report.outcome = "skipped"
            report.longrepr = (str(collector.path), 1, f"needs the package {missing[1]}")
        return report


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(selection)
    if not pluginmanager.hasplugin("timeout"):  # As on a GPU machine that can install nothing.
        parser.addini("timeout", "Has no effect without pytest-timeout")


def pytest_collection_modifyitems(config, items):
    for item in items if config.pluginmanager.hasplugin("timeout") else ():
        if item.get_closest_marker("slow") or item.get_closest_marker("cluster"):
            item.add_marker(pytest.mark.timeout(4 * float(config.getini("timeout"))))


def pytest_collection_finish(session):
    wanted = any("s3" in item.fixturenames for item in session.items)
    if wanted and not session.config.option.collectonly:
        start_early()


def pytest_configure(config):
    if not os.environ.get("REQUIRE_ALL_TESTS"):
        config.pluginmanager.register(SkipMissingPackages())  # So that it sees conftests fail too.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA or ROCm device")
