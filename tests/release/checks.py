"""What the tests of the releases share."""

import subprocess

import pytest
import torch

from tests.conftest import unavailable
from tests.release import first


def source_of_release(folder):
    if not torch.__version__.startswith("2.13."):
        pytest.skip("the first release runs only on torch 2.13")
    try:
        return first.unpack(folder)
    except (OSError, subprocess.CalledProcessError):
        unavailable(f"git does not have the first release, {first.COMMIT}")


def assert_includes(found, expected, place=""):
    """A later release may add keys, and changes none."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys(), place
        for key, value in expected.items():
            assert_includes(found[key], value, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for index, value in enumerate(expected):
            assert_includes(found[index], value, f"{place}/{index}")
    else:
        assert found == expected, place
