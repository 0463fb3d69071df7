"""`extends`: the files that a config starts from, and their values merged as overrides are."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from olmo_resume.config.keys import Keys
from olmo_resume.config.reading.origins import Origins, SizeLimit, quoted, shown
from olmo_resume.config.reading.yaml_reader import read_file
from olmo_resume.storage.disks import require_reachable
from olmo_resume.storage.files import is_url

EXTENDS = "extends"
MAX_FILES = 100
_BESIDE_A_STORED_CONFIG = (
    "events.jsonl",
    "metrics.jsonl",
    "status.json",
    "latest",
    "model.pt",
    "train.pt",
    "model.safetensors",
)


@dataclass(frozen=True)
class ConfigFile:
    """What one file states itself."""

    path: Path
    values: dict[str, Any]
    origins: Origins


def is_stored_config(path: Path) -> bool:
    """Whether this is the config.yaml of a run or a checkpoint, which may come from anyone."""
    return path.name == "config.yaml" and any(
        os.path.exists(path.with_name(name)) for name in _BESIDE_A_STORED_CONFIG
    )


def read_files(path: str | os.PathLike[str]) -> list[ConfigFile]:
    """The config and all that it extends, in the order in which they apply.

    A base that two files share applies once, before both. Otherwise the second would bring the
    base's values back, and undo the first one's changes.
    """
    in_order: list[ConfigFile] = []
    done: dict[Path, ConfigFile] = {}
    limit = SizeLimit()

    def visit(name: str | os.PathLike[str], children: Sequence[Path]) -> None:
        values, origins = read_file(name)
        limit.copy(values, origins.of(()))
        own = Path(os.path.expanduser(name))
        chain, already_applied = [*children, own], set(done)
        for keys, base in _bases(own, values.pop(EXTENDS, None), origins):
            if (real := base.resolve()) in (each.resolve() for each in chain):
                cycle = " extends ".join(map(str, [*chain, base]))
                raise origins.error(keys, f"makes a cycle: {cycle}. Remove one of them.")
            if len(in_order) + len(chain) >= MAX_FILES:
                raise origins.error(keys, f"leads to over {MAX_FILES} files. Merge some.")
            if real not in done:
                visit(base, chain)
            elif real not in already_applied:  # This very list puts it after a file that uses it.
                in_order.append(done[real])
        in_order.append(done.setdefault(own.resolve(), ConfigFile(own, values, origins)))

    visit(path, [])
    return in_order


def _bases(path: Path, stated: Any, origins: Origins) -> Iterator[tuple[Keys, Path]]:
    if stated is None:
        return
    if is_stored_config(path):
        raise origins.error(
            (EXTENDS,),
            "cannot be in the config.yaml of a run or a checkpoint, which may read no other "
            "file. If you wrote it, give it another name.",
        )
    folder = (path.resolve() if path.is_symlink() else path).parent
    for index, name in enumerate(stated if isinstance(stated, list) else [stated]):
        keys = (EXTENDS, index) if isinstance(stated, list) else (EXTENDS,)
        if not isinstance(name, str) or not name.strip():
            raise origins.error(
                keys, f"must be a file's path, or a list of them, not {shown(name)}."
            )
        if "${" in name or is_url(name):
            problem = f"is {quoted(name)}, but takes no interpolation and no URL"
            raise origins.error(keys, f"{problem}. Write the path of a local file.")
        base = folder / os.path.expanduser(name)
        if not os.path.isfile(base):
            require_reachable(str(base))
            problem = f"names {quoted(name)}, but there is no file {quoted(os.path.abspath(base))}"
            raise origins.error(keys, f"{problem}. Give its path from the folder of {path.name}.")
        shorter = Path(os.path.normpath(base))  # Unless `..` follows a link.
        yield keys, shorter if os.path.realpath(shorter) == os.path.realpath(base) else base


def merge(files: Sequence[ConfigFile]) -> tuple[dict[str, Any], Origins]:
    """Later files win. Mappings are merged key by key, and anything else is replaced."""
    origins = Origins(files[-1].origins.of(()))

    def merged(old: Any, new: Any, keys: Keys, file: ConfigFile) -> Any:
        if isinstance(new, dict) and isinstance(old, dict):
            origins.by_keys[keys] = file.origins.of(keys)
            return old | {key: merged(old.get(key), new[key], (*keys, key), file) for key in new}
        if isinstance(new, dict) and new and old is not None:
            problem = f"is a mapping, and cannot be merged into {shown(old)} ({origins.of(keys)})."
            raise file.origins.error(keys, f"{problem} Write it in the same form in both files.")
        for inner in _keys_within(old, keys):
            origins.by_keys.pop(inner, None)
        origins.by_keys |= {inner: file.origins.of(inner) for inner in _keys_within(new, keys)}
        return new

    values: dict[str, Any] = {}
    for file in files:
        values = merged(values, file.values, (), file)
    return values, origins


def _keys_within(value: Any, keys: Keys) -> Iterator[Keys]:
    yield keys
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _keys_within(item, (*keys, key))
