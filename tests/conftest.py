import os
from pathlib import Path

import pytest

from olmo_resume.launch import local as launch

os.environ.update(WANDB_MODE="offline", AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")

launch.PRELOADED += ["pytest", "tests.runs"]  # Or every rank would import them anew.

ROOT = Path(__file__).parent.parent


def unavailable(reason):
    """Skip for want of something that CI has, and so must never miss."""
    (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of OLMo's configs and reference runs, beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "olmo").is_dir():
        unavailable(f"OLMo's reference files are not at {folder}")
    return folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA or ROCm device")
