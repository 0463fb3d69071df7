"""OLMo's `${path.*:...}` resolvers."""

import glob
import os
import re
from collections.abc import Callable
from functools import partial

from olmo_resume.config.reading.origins import quoted
from olmo_resume.errors import ConfigError
from olmo_resume.storage import remote
from olmo_resume.storage.disks import require_reachable
from olmo_resume.storage.files import is_url
from olmo_resume.storage.retry import wait_if_requeued

_BARE_CALL = re.compile(r"""(?<!\\)(\$\{path\.\w+:)([^${}'"\\]+)\}""")


def quote_arguments(text: str) -> str:
    """OmegaConf takes `~`, `[0-9]` and accents in an argument only if it is in quotes."""

    def quote(call: re.Match[str]) -> str:
        return call[1] + ",".join(f"'{each.strip()}'" for each in call[2].split(",")) + "}"

    return _BARE_CALL.sub(quote, text)


def _matches(pattern: str) -> list[str]:
    if not (matches := sorted(glob.glob(pattern))):
        require_reachable(pattern)
        raise FileNotFoundError(pattern)
    return matches


def path_glob(unmatched: list[str] | None, *patterns: object) -> list[str]:
    """Each pattern's matches, sorted, one pattern after another."""
    found: list[str] = []
    for pattern in patterns:
        look = partial(_matches, expanded := os.path.expanduser(str(pattern)))
        try:
            found += wait_if_requeued(expanded, look) if unmatched is None else look()
        except FileNotFoundError:
            problem = (
                f"no file matches {quoted(pattern)} from {os.getcwd()}. "
                "`olmo-resume prepare` makes token files of your text, and "
                "`olmo-resume init --data-only .` makes the sample ones in data/tiny"
            )
            if unmatched is None:
                raise ConfigError(problem) from None
            unmatched.append(problem)
    return found


def path_choose(*locations: object) -> str:
    """The first that is a URL or exists."""
    for location in map(str, locations):
        if is_url(location) or os.path.exists(location := os.path.expanduser(location)):
            return location
    for location in map(str, locations):
        require_reachable(os.path.expanduser(location))
    raise ConfigError(f"none of {', '.join(map(quoted, locations))} exists")


def path_last_checkpoint(folder: object) -> str:
    """The whole checkpoint of the highest step, sharded ones winning ties."""
    base = os.path.expanduser(str(folder)).rstrip("/")
    try:
        names = remote.list_names(base)
    except (FileNotFoundError, NotADirectoryError):
        require_reachable(base)
        names = []
    matches = filter(None, (re.fullmatch(r"step([0-9]+)(-unsharded)?", name) for name in names))
    for match in sorted(matches, key=lambda each: (int(each[1]), not each[2]), reverse=True):
        location = f"{base}/{match[0]}"
        if remote.exists(f"{location}/manifest.json", listable=True):
            # A bucket may still hold abandoned steps. Given the run, the trainer passes over them.
            return base if is_url(base) else location
        if remote.exists(f"{location}/config.yaml", listable=True):  # OLMo writes this last.
            return location
    raise ConfigError(f"{quoted(folder)} holds no checkpoint")


def resolvers(unmatched_globs: list[str] | None) -> dict[str, Callable[..., object]]:
    return {
        "path.glob": partial(path_glob, unmatched_globs),
        "path.choose": path_choose,
        "path.last_checkpoint": path_last_checkpoint,
    }
