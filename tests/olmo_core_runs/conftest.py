import tarfile

import pytest

from tests.conftest import ROOT


@pytest.fixture(scope="session")
def core_runs(tmp_path_factory):
    """Two runs of ai2-olmo-core 3.0.0 on two ranks: data, metrics, checkpoints, final weights."""
    pytest.importorskip("olmo_core")
    folder = tmp_path_factory.mktemp("olmo-core")
    with tarfile.open(ROOT / "tests/golden/olmo_core.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
