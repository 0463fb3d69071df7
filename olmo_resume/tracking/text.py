"""Text that is safe to show and to store."""

import os
import re
from typing import Any

from olmo_resume.storage.files import environment_secrets, redact

# C0 and C1 controls but tab and newline, direction overrides, and halves of surrogate pairs.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def scrub(value: Any) -> Any:
    """Copy text or JSON data without URL credentials, or secrets from the environment."""
    secrets = environment_secrets()

    def clean(item: Any) -> Any:
        if isinstance(item, str | os.PathLike):
            text = redact(str(item))
            for secret in secrets:
                text = text.replace(secret, "***")
            return text
        if isinstance(item, dict):
            return {clean(key): clean(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [clean(entry) for entry in item]
        return item

    return clean(value)


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
