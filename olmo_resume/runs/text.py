"""Text that is safe to show and to store."""

import os
import re
from collections.abc import Iterable
from typing import Any

from olmo_resume.storage.files import SHORTEST_SECRET, environment_secrets, redact

# C0 and C1 controls but tab and newline, direction overrides, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_withheld: list[str] = []


def withhold(secrets: Iterable[str]) -> None:
    """Name the secrets of this process's config, which any message might quote."""
    _withheld[:] = (secret for secret in secrets if len(secret) >= SHORTEST_SECRET)


def scrub(value: Any) -> Any:
    """Copy text or JSON data without URL credentials, or the environment's or config's secrets."""
    secrets = sorted({*environment_secrets(), *_withheld}, key=len, reverse=True)

    def clean(item: Any) -> Any:
        if isinstance(item, str | os.PathLike):
            text = str(item)
            for secret in secrets:
                text = text.replace(secret, "***")
            return redact(text)
        if isinstance(item, dict):
            return {clean(key): clean(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [clean(entry) for entry in item]
        return item

    return clean(value)


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
