"""Imports point down the layers, and the commands that only read do not load torch."""

import ast
import dataclasses
import importlib.util
import re
import subprocess
import sys
import typing

import pytest

from olmo_resume.config import TrainConfig
from tests.conftest import ROOT
from tests.runs import Lab

PACKAGE = ROOT / "olmo_resume"
LAYERS = [
    {"__init__", "__main__"},
    {"api", "train"},
    {"commands"},
    {"trainer"},
    {"resume"},
    {"launch"},
    {"engine"},
    {"compat"},
    {"runs"},
    {"checkpoint"},
    {"model", "data", "optim"},
    {"distributed"},
    {"kernels"},
    {"config"},
    {"storage"},
    {"progress", "errors", "shipped"},
    {"__version__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imported_parts(source, package):
    """The top-level parts that the source imports, in functions too, with line numbers."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        for name in names:
            if name.startswith("olmo_resume."):
                yield name.split(".")[1], node.lineno


def upward_imports(source, relative_path):
    *folders, file = relative_path.split("/")
    own = folders[0] if folders else file.removesuffix(".py")
    assert own in DEPTH, f"{own} has no place in LAYERS"
    return [
        f"{relative_path}:{line} imports {part}"
        for part, line in imported_parts(source, ".".join(["olmo_resume", *folders]))
        if part != own and DEPTH.get(part, -1) <= DEPTH[own]
    ]


def test_imports_point_down():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    assert "config/loader.py" in files
    assert not [x for name, path in files.items() for x in upward_imports(path.read_text(), name)]


@pytest.mark.parametrize(
    "source",
    [
        "import olmo_resume.trainer.loop",
        "from olmo_resume import data",
        "def late():\n    from ..optim.schedule import Schedule",
    ],
)
def test_an_upward_or_sideways_import_is_found(source):
    assert len(upward_imports(source, "model/block.py")) == 1


def sections_in(hint):
    if dataclasses.is_dataclass(hint):
        yield hint
    inner = typing.get_type_hints(hint).values() if dataclasses.is_dataclass(hint) else ()
    for each in (*inner, *typing.get_args(hint)):
        yield from sections_in(each)


def test_no_section_of_a_config_can_be_assigned_to():
    frozen = {each.__name__: each.__dataclass_params__.frozen for each in sections_in(TrainConfig)}
    assert {"ModelConfig", "SourceConfig", "Stage"} <= frozen.keys()
    assert [name for name in frozen if not frozen[name]] == []


def test_only_the_copy_for_users_code_gets_around_that():
    using = [path for path in PACKAGE.rglob("*.py") if "object.__setattr__" in path.read_text()]
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in using)
    assert names == ["config/editable.py", "model/custom/build.py"]


def test_no_test_file_is_imported_for_its_helpers():
    importing = re.compile(r"^\s*(from|import) tests\b.*\btest_", re.MULTILINE)
    assert [path for path in ROOT.glob("tests/**/*.py") if importing.search(path.read_text())] == []


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("layout"), model={"vocab_size": 258, "embedding_size": 258})
    lab.train("run", "--max_duration=2", ranks=1)
    return lab


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "plan config.yaml",
        "data run --step 1:2 --text",
        "inspect run --check",
        "status run",
        "diff run run",
        "report run --output page.html",
    ],
)
def test_commands_that_only_read_do_not_import_torch(lab, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "olmo_resume", *arguments.split()]
    done = subprocess.run(
        command, cwd=lab.folder, capture_output=True, text=True, check=False, timeout=600
    )
    lines = done.stderr.splitlines()
    assert done.returncode == 0, [line for line in lines if not line.startswith("import time:")]
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "olmo_resume.errors" in modules and "torch" not in modules
