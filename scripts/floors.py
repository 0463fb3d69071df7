"""Prints the lowest version that pyproject.toml allows of each dependency, for pip.

It leaves out torch, which `make test-oldest` covers, and ai2-olmo-core, which would bring a torch.
"""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, floor = re.split(">=|,", requirement)[:2]
    if name not in ("torch", "ai2-olmo-core"):
        print(f"{name}=={floor}")
