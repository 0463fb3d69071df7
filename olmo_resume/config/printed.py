"""Words of the commands that messages suggest, in a form that can be pasted into a shell."""

import os
import shlex

from olmo_resume.config.dump import escape


def shell_path(path: str | os.PathLike[str]) -> str:
    """A path as one argument, which no program takes for an option."""
    text = os.fspath(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


def shell_override(key: str, text: str) -> str:
    """The override that sets a setting to this very text."""
    return f"--{key}={shlex.quote(escape(text))}"
