import pytest

from tests.compat.support import FORMATS, writable_copy
from tests.s3 import s3  # noqa: F401


@pytest.fixture
def copy_of(golden, tmp_path):
    """Give a copy of step 15 of the `olmo2` run in some format."""
    return lambda format: writable_copy(golden / FORMATS[format], tmp_path / format)
