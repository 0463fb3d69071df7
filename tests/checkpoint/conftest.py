import pytest

from tests.checkpoint.helpers import lone_world


@pytest.fixture
def world():
    """A job of one rank: this process."""
    with lone_world() as world:
        yield world
