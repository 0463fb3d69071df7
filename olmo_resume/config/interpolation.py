"""`${...}` through OmegaConf, within limits.

OmegaConf works an interpolation out again at each use, so thirty lines that each name the one
before twice would never finish. Here it sees every interpolated value as a call to one resolver,
which works the value out once and charges its size to a budget.
"""

import itertools
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from olmo_resume.config.dump import escape, map_text
from olmo_resume.config.resolvers import RESOLVERS, quote_arguments
from olmo_resume.config.tree import Budget, Node, from_plain, join, quoted
from olmo_resume.errors import OlmoResumeError
from olmo_resume.storage.files import redact

MAX_INTERPOLATED_VALUES = 20_000
MAX_CHARACTERS = 16_384  # In one interpolated value, before it is expanded.
MAX_REFERENCES = 64  # In one value.
MAX_CHAIN = 16  # Values that each name the next.
MAX_BRACKETS = 16
_COPY_COST = 20  # Of a value in a list or mapping that one interpolation takes from another.

Keys = tuple[Any, ...]
_active: ContextVar["_Resolution"] = ContextVar("resolution")


def resolve(tree: Node, unneeded: Collection[str] = ()) -> Node:
    """Replace each interpolation by its value. Top-level keys in `unneeded` are left as text."""
    resolution = _Resolution(tree)
    token = _active.set(resolution)
    try:
        for index, (keys, _, _) in enumerate(resolution.pending):
            if keys[0] not in unneeded:
                resolution.value(index)
    finally:
        _active.reset(token)
    return resolution.filled(tree, ())


class _Resolution:
    def __init__(self, tree: Node) -> None:
        self.pending: list[tuple[Keys, str, Node]] = []
        self.done: dict[Keys, Node] = {}
        self.depth = 0
        self.failure: OlmoResumeError | None = None  # OmegaConf wraps what a resolver raises.
        self.budget = Budget()
        values = self.marked(tree, (), "")
        self.root = OmegaConf.create(values if self.pending else {})

    def marked(self, node: Node, keys: Keys, key: str) -> Any:
        """The plain value, with a numbered call in the place of each interpolation."""
        if isinstance(node.value, dict | list):
            items = {at: self.marked(x, (*keys, at), join(key, at)) for at, x in node.children()}
            return items if isinstance(node.value, dict) else list(items.values())
        if not (isinstance(node.value, str) and "${" in node.value):
            return node.value
        self.pending.append((keys, key, node))
        if len(self.pending) > MAX_INTERPOLATED_VALUES:
            raise node.error(
                key, f"passes the limit of {MAX_INTERPOLATED_VALUES:,} interpolations."
            )
        _check_size(node, key)
        return _call(len(self.pending) - 1)

    def use(self, index: int) -> Any:
        """The value, for another interpolation that names it. Every copy is charged for."""
        try:
            node = self.value(index)
            before, value = self.budget.values, node.plain()
            from_plain(value, node.origin, self.budget)
            if not isinstance(value, dict | list):
                return value
            # `${a.b}` cannot look into a plain dict, and OmegaConf's are far slower to make.
            self.budget.spend(node.origin, 0, _COPY_COST * (self.budget.values - before))
            return OmegaConf.create(map_text(value, escape))
        except OlmoResumeError as error:
            self.failure = self.failure or error
            raise

    def value(self, index: int) -> Node:
        keys, key, node = self.pending[index]
        if keys in self.done:
            return self.done[keys]
        if self.depth >= MAX_CHAIN:
            raise node.error(key, f"ends a chain of over {MAX_CHAIN} interpolations.")
        self.depth += 1
        found = self.evaluate(index)
        self.depth -= 1
        self.done[keys] = from_plain(found, node.origin, self.budget, len(keys))
        return self.done[keys]

    def evaluate(self, index: int) -> Any:
        keys, key, node = self.pending[index]
        parent: Any = self.root
        for name in keys[:-1]:
            parent = parent[name]
        try:
            # In its own place, so that `${.sibling}` is found.
            parent[keys[-1]] = quote_arguments(node.value)
            found = parent[keys[-1]]
            if OmegaConf.is_config(found):
                found = OmegaConf.to_container(found, resolve=True)
            parent[keys[-1]] = _call(index)
        except (OmegaConfBaseException, RecursionError) as error:
            raise self.failure or node.error(
                key,
                f"is {quoted(node.value)}, which cannot be resolved: {_reason(error)}. "
                f"Correct it, or pass --{key}=VALUE.",
            ) from None
        return found

    def filled(self, node: Node, keys: Keys) -> Node:
        if not isinstance(node.value, dict | list):
            return self.done.get(keys, node)
        items = {at: self.filled(child, (*keys, at)) for at, child in node.children()}
        return Node(items if isinstance(node.value, dict) else list(items.values()), node.origin)


def _call(index: int) -> str:
    return f"${{olmo_resume.once:{index}}}"


def _check_size(node: Node, key: str) -> None:
    text = node.value
    if len(text) > MAX_CHARACTERS or text.count("${") > MAX_REFERENCES:
        raise node.error(
            key, f"has over {MAX_CHARACTERS:,} characters or {MAX_REFERENCES} interpolations."
        )
    if max(itertools.accumulate((c in "{[") - (c in "}]") for c in text)) > MAX_BRACKETS:
        raise node.error(key, f"has brackets nested over {MAX_BRACKETS} deep.")
    if "oc.create" in text:  # It would read YAML that our limits never see.
        raise node.error(key, "uses oc.create. Write the mapping or list out instead.")


def _reason(error: BaseException) -> str:
    if isinstance(error, RecursionError):
        return "it refers to itself"
    reason = str(error).partition("\n")[0].rpartition("while resolving interpolation: ")[2]
    return redact(reason.strip('".'))[:500]


for _name, _function in RESOLVERS.items():
    OmegaConf.register_resolver(_name, _function, replace=True)
OmegaConf.register_resolver("olmo_resume.once", lambda i: _active.get().use(i), replace=True)
