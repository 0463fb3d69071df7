import pytest

from tests.runs import Lab


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A lab that a module's tests share, with the uninterrupted run in `reference`."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.train("reference", ranks=1)
    return lab
