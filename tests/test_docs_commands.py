"""The commands that the manual gives for a checkout, run as they are written."""

import os
import re
import subprocess
import sysconfig

import pytest

from olmo_resume.launch.local import free_port
from tests.conftest import ROOT


def blocks(page):
    text = (ROOT / page).read_text()
    found = re.findall(r"^ *```sh\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [block for block in found if not re.search(r"\b(make|sbatch|activate)\b", block)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages",
    [["README.md"], ["docs/commands.md", "docs/spikes.md"], ["docs/recipes.md"]],
    ids=lambda pages: pages[0],
)
def test_they_run(tmp_path, pages):
    for name in ("configs", "docs", "scripts", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    # PET_ is how torchrun takes an option from the environment; here, to use a free port.
    environment = os.environ | {"PATH": path, "PET_MASTER_PORT": str(free_port())}
    for page in pages:
        assert blocks(page)
        for block in blocks(page):
            if block.lstrip().startswith("grep"):
                block = f"{block.strip()} || [ $? = 1 ]"  # This run has no resume to find.
            command = ["bash", "-e", "-c", block]
            done = subprocess.run(
                command,
                cwd=tmp_path,
                env=environment,
                capture_output=True,
                text=True,
                check=False,
                timeout=1800,
            )
            assert done.returncode == 0, f"{block}\n{done.stdout}\n{done.stderr}"
