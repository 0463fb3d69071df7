"""Prints the lowest version that pyproject.toml allows of each dependency but torch, for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, floor = re.split(">=|,", requirement)[:2]
    if name != "torch":  # `make test-oldest` has that one.
        print(f"{name}=={floor}")
