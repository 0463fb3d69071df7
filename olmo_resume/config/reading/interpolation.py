"""Resolves `${...}` with OmegaConf, within the size limit.

OmegaConf has no limit of its own: twelve lines that each name the one before nine times would fill
the memory. So it sees each interpolated value as a call to our resolver, which counts the result.
"""

import functools
import itertools
import operator
import os
from collections.abc import Collection
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from olmo_resume.config.dump import escape
from olmo_resume.config.keys import Keys
from olmo_resume.config.reading.origins import Origins, SizeLimit, quoted, shown_key
from olmo_resume.config.reading.resolvers import quote_arguments, resolvers
from olmo_resume.config.secrets import HIDDEN, with_leaves
from olmo_resume.errors import OlmoResumeError, StorageError, machine_fault
from olmo_resume.storage.files import redact

MAX_CHARACTERS = 16_384  # In one interpolated value, before it is expanded.
MAX_REFERENCES = 64  # In one value.
MAX_BRACKETS = 16
MAX_CHAIN = 16  # Values that each name the next.
_CALL = "${olmo_resume.value:%d}"


def resolve(
    values: Any, origins: Origins, unneeded: Collection[str], unmatched_globs: list[str] | None
) -> tuple[Any, dict[str, str]]:
    """The values with each interpolation resolved, and the variables that any `args` read.

    `load_config` explains the arguments.
    """
    read: dict[str, str] = {}
    pending: list[tuple[Keys, str]] = []
    resolved: dict[Keys, Any] = {}
    chain: list[int] = []
    failures: list[OlmoResumeError] = []  # OmegaConf wraps what a resolver raises.
    limit = SizeLimit()

    def as_call(keys: Keys, value: Any) -> Any:
        if not (isinstance(value, str) and "${" in value):
            return value
        pending.append((keys, value))
        return _CALL % (len(pending) - 1)

    @functools.cache
    def evaluate(index: int) -> Any:
        keys, text = pending[index]
        parent = functools.reduce(operator.getitem, keys[:-1], root)
        if problem := _too_large(text, len(chain)):
            raise origins.error(keys, problem)
        chain.append(index)
        try:
            parent[keys[-1]] = quote_arguments(text)  # In its place, for `${.sibling}`.
            if OmegaConf.is_config(found := parent[keys[-1]]):
                found = OmegaConf.to_container(found, resolve=True)
        except (OmegaConfBaseException, RecursionError) as error:
            if outage := _outage_behind(error):
                failures.append(outage)
            reason = str(error).partition("\n")[0].rpartition("while resolving interpolation: ")[2]
            reason = redact(reason.strip('".'))[:500]
            problem = f"is {quoted(text)}, which cannot be resolved: {reason}."
            advice = f"Correct it, or pass --{shown_key(keys)}=VALUE."
            failures.append(origins.error(keys, f"{problem} {advice}"))
            raise failures[0] from None
        parent[keys[-1]] = _CALL % chain.pop()
        resolved[keys] = limit.copy(found, origins.of(keys), depth=len(keys))
        return resolved[keys]

    def use(index: int) -> Any:
        try:
            is_container = isinstance(value := evaluate(index), dict | list)
            # `${a.b}` can look only into OmegaConf's containers, which are slow to make.
            limit.copy(value, origins.of(pending[index][0]), weight=20 if is_container else 1)
        except OlmoResumeError as error:
            failures.append(error)
            raise
        return OmegaConf.create(escape(value)) if is_container else value

    def variable(name: Any, *default: Any) -> Any:
        if chain and "args" in pending[chain[-1]][0]:
            if name in os.environ:
                read[name] = os.environ[name]
            elif default and HIDDEN.fullmatch(str(default[0])):  # For `missing_secrets` to find.
                return f"${{oc.env:{name},{default[0]}}}"
        return oc.env(name, *default)

    own: dict[str, Any] = {"olmo_resume.value": use, "oc.env": variable}
    for name, function in (resolvers(unmatched_globs) | own).items():
        OmegaConf.register_resolver(name, function, replace=True)
    with_calls = with_leaves(values, as_call)
    root = OmegaConf.create(with_calls if pending else {})
    for index, (keys, _) in enumerate(pending):
        if keys[0] not in unneeded:
            evaluate(index)
    return with_leaves(values, resolved.get), read


def _too_large(text: str, chain_length: int) -> str | None:
    if chain_length >= MAX_CHAIN:
        return f"ends a chain of over {MAX_CHAIN} interpolations."
    if len(text) > MAX_CHARACTERS or text.count("${") > MAX_REFERENCES:
        return f"has over {MAX_CHARACTERS:,} characters or {MAX_REFERENCES} interpolations."
    if max(itertools.accumulate((c in "{[") - (c in "}]") for c in text)) > MAX_BRACKETS:
        return f"has brackets nested over {MAX_BRACKETS} deep."
    if "oc.create" in text:
        return "uses oc.create, which could be of any size. Write the mapping or list out."
    return None


def _outage_behind(error: BaseException | None) -> OlmoResumeError | None:
    """OmegaConf wraps whatever a resolver raises, but a failing store is no mistake."""
    while error is not None:
        if outage := error if isinstance(error, StorageError) else machine_fault(error):
            return outage
        error = error.__context__
    return None
