"""Digests of the users' code that steers training, so that a resume sees an edit to it.

No trial can show that an edit changes no later step, so the source is compared. Comments,
docstrings, layout, the files' names, and definitions that nothing uses are left out.
"""

import ast
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from olmo_resume.config import TrainConfig, config_to_dict
from olmo_resume.distributed.digests import as_hex

Code = dict[str, dict[str, str]]  # By the part that runs it, and then by top-level name.

_LIBRARIES = {"olmo_resume", "torch", "numpy", "transformers", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}
_TOP_LEVEL = "the top-level statements"
# Any other decorator may enter its definition in a registry, where no name leads to it.
_PLAIN_DECORATORS = {"dataclass", "cache", "lru_cache", "contextmanager", "no_grad"}
_REACH_EVERYTHING = {"globals", "__subclasses__", "__init_subclass__"}
_NEVER_RUN = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def describe_code(config: TrainConfig, steers: Iterable[bool]) -> Code:
    """Empty with no code of the user's. `steers` says which callbacks may change training."""
    settings = config_to_dict(config)
    entries = [
        ("model", settings["model"]["custom"]),
        ("optimizer", settings["optimizer"]["custom"]),
        ("dataset", settings["data"]["custom_dataset"]),
    ]
    for entry, may_change_training in zip(settings["callbacks"], steers, strict=True):
        if may_change_training:
            entries.append(("callback", entry))
    code: Code = {}
    for kind, entry in entries:
        if entry and (digests := digests_of(entry)):
            code.setdefault(f"the {kind} {entry['name'].rpartition('.')[2]}", {}).update(digests)
    return code


def edits(then: Code, now: Code) -> list[str]:
    """In words. A name that comes or goes matters only through an edit to what uses it."""
    found = []
    for part in now.keys() & then.keys():
        names = [
            name for name, digest in now[part].items() if then[part].get(name, digest) != digest
        ]
        if names:
            found.append(f"{', '.join(names[:5])}, in the code of {part}")
    return sorted(found)


def digests_of(entry: Mapping[str, Any]) -> dict[str, str]:
    """Of the code that a config's entry names, in its `name` or among its arguments."""
    text = json.dumps(entry)
    dotted = re.findall(r"\w+(?:\.\w+)+", text)
    modules = {name.rpartition(".")[0] for name in dotted} | {entry.get("module") or ""}
    reader = _Reader(sorted(modules & sys.modules.keys()))
    return reader.follow(set(re.findall(r"\w+", text)))


class _Reader:
    """Follows names through these modules, and through the user's others that they import."""

    def __init__(self, modules: list[str]) -> None:
        self._packages = {name.partition(".")[0] for name in modules}
        self._opened: set[str] = set()
        self._unused: dict[str, list[tuple[ast.AST, str]]] = defaultdict(list)
        self._pending: list[tuple[str, ast.AST, str]] = []  # A name, its statement and package.
        for name in modules:
            self._open(name)

    def follow(self, mentioned: set[str]) -> dict[str, str]:
        outlines: dict[str, set[str]] = defaultdict(set)
        while True:
            used = self._unused.keys()
            for name in list(used if mentioned & _REACH_EVERYTHING else used & mentioned):
                self._pending += [(name, *each) for each in self._unused.pop(name)]
            if not self._pending:
                break
            statements, self._pending = self._pending, []
            for name, statement, package in statements:
                outlines[name].add(repr(_outline(statement)))
                mentioned |= _names_in(statement)
                for node in ast.walk(statement):
                    self._open_imported(node, package)
        if outlines:
            outlines.setdefault(_TOP_LEVEL, set())
        return {name: as_hex(sorted(each)) for name, each in sorted(outlines.items())}

    def _open(self, module: str) -> None:
        if not module or module in self._opened:
            return
        self._opened.add(module)
        self._open(parent := module.rpartition(".")[0])
        if (path := self._source_of(module)) is None:
            return
        package = module if path.name == "__init__.py" else parent
        try:
            body = ast.parse(path.read_bytes()).body
        except (OSError, SyntaxError):  # So it has not been imported either.
            return
        for statement in body:
            self._enter(statement, package)

    def _source_of(self, module: str) -> Path | None:
        """None unless it is the user's. An installed package is if the config names it."""
        top = module.partition(".")[0]
        if top in _LIBRARIES:
            return None
        file = getattr(sys.modules.get(module), "__file__", None)
        file = file or getattr(_find_unimported(module), "origin", None)
        if not file or not file.endswith(".py"):
            return None
        path = Path(file)
        return path if top in self._packages or _INSTALLED.isdisjoint(path.parts) else None

    def _enter(self, statement: ast.stmt, package: str) -> None:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            self._open_imported(statement, package)
            for alias in statement.names:
                self._unused[alias.asname or alias.name.partition(".")[0]].append(
                    (self._imported_as(statement, alias), package)
                )
        elif name := _name_defined(statement):
            if _may_act(statement):
                self._pending.append((name, statement, package))
            else:
                self._unused[name].append((statement, package))
        elif not _does_nothing(statement):
            self._pending.append((_TOP_LEVEL, statement, package))

    def _imported_as(self, statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> ast.AST:
        """What the name stands for. In which of the user's modules that lies is no matter."""
        module = (statement.module or "") if isinstance(statement, ast.ImportFrom) else alias.name
        if getattr(statement, "level", 0) or self._source_of(module):
            is_renamed = isinstance(statement, ast.ImportFrom) and alias.asname
            return ast.Constant(alias.name if is_renamed else None)
        return ast.Constant(f"{module} {alias.name}")

    def _open_imported(self, node: ast.AST, package: str) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                self._open(alias.name)
        elif isinstance(node, ast.ImportFrom) and node.level <= package.count(".") + bool(package):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                self._open(f"{module}.{alias.name}")  # It may be a module itself.


def _find_unimported(module: str) -> ModuleSpec | None:
    """`find_spec` would import the packages that it lies in."""
    top, *inner = module.split(".")
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    for name in inner:
        places = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(name, list(places)) if places else None
    return spec


def _name_defined(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return statement.name if isinstance(statement, _DEFINITIONS) else None


def _may_act(definition: ast.stmt) -> bool:
    """Whether it can have an effect though nothing names it."""
    if isinstance(definition, _DEFINITIONS):
        return any(not _names_in(each) & _PLAIN_DECORATORS for each in definition.decorator_list)
    return any(isinstance(node, ast.Call) for node in ast.walk(definition))


def _does_nothing(node: object) -> bool:
    match node:
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return True
        case ast.If(test=test, orelse=[]):
            return ast.unparse(test) in _NEVER_RUN
    return False


def _names_in(statement: ast.AST) -> set[str]:
    return {word for leaf in _leaves(_outline(statement)) for word in re.findall(r"\w+", leaf)}


def _leaves(outline: Any) -> Iterator[str]:
    if isinstance(outline, list):
        for each in outline:
            yield from _leaves(each)
    elif isinstance(outline, str):
        yield outline


def _outline(node: Any) -> Any:
    """Unlike `ast.dump`, it leaves out the empty fields, which differ between Python's versions."""
    if isinstance(node, list):
        return [_outline(each) for each in node if not _does_nothing(each)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _outline(value)) for name, value in ast.iter_fields(node))
    return [(type(node).__name__,), *([(name,), value] for name, value in fields if value)]
