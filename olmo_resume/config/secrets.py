"""Finds the secrets in a config's plain values, and what is stored in their place.

A secret from the environment is stored as `${oc.env:NAME,hidden}`, and one that was typed as
`***hidden***`, so a new key is no change of settings. A value that only may be a secret might also
steer training. Its `hidden-1a2b` keeps 16 bits of a hash, by which a resume sees that it changed.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from olmo_resume.storage.files import KEY_LIKE, SHORTEST_SECRET, environment_secrets, redact

HIDDEN = re.compile(r"hidden(?:-[0-9a-f]{4})?")
STAND_IN = re.compile(rf"\$\{{oc\.env:[^\s,{{}}]+,{HIDDEN.pattern}\}}|\*\*\*{HIDDEN.pattern}\*\*\*")

_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|pwd|credential|auth|authorization|bearer|cookie|"
    r"webhook|dsn|sas|jwt|connection_?string|(api|access|account|private|license|signing)_?key|"
    r"(api|access|auth|bot|hf|hub|refresh|session)_?token)s?(_(url|uri|key|token|id|header))?$"
)
_KEY_NAME = re.compile(r"(key|token|(^|_)pass)s?$")  # As often `text_key` or `eos_token`.
_WORD = re.compile(r"(?!.*secret)([<\[].*[>\]]|[a-z_. ]*\d?|[a-z_]+([./][\w-]+)+)", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)(?=[\w-]*[\dA-Z])"
    r"[\w-]{16,}|\b(Bearer|Basic) \S{8,}$|PRIVATE KEY-----|^https?://\S*(hook|/bot\d+:)|"
    r"(?i:(password|secret|api[_-]?key|account_?key|token)=\S)"
)
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{16}")
_WEB_PATH = re.compile(r"https?://[^/\s]+/[^\s?]")
_PLACE_OR_NUMBER = re.compile(r"(~|\.{0,2})/.*|(s3|r2|weka|gs|az|hf|file)://.*|[-+.\de_]+")
_OWN_CODE = ("olmo_resume.", "torch.optim.")

Keys = tuple[str | int, ...]


class _Secret(NamedTuple):
    variable: str | None
    certain: bool

    def stand_in(self, text: str, keys: Keys) -> str:
        word = "hidden" if self.certain or keys[0] == "sinks" else f"hidden-{_mark(text)}"
        return f"${{oc.env:{self.variable},{word}}}" if self.variable else f"***{word}***"


def _mark(text: str) -> str:
    return hashlib.sha256(redact(text).encode(errors="replace")).hexdigest()[:4]


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*keys, key))
    else:
        yield keys, value


def with_leaves(value: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    if isinstance(value, dict):
        return {key: with_leaves(item, change, (*keys, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [with_leaves(item, change, (*keys, at)) for at, item in enumerate(value)]
    return change(keys, value)


def _snake_case(name: str | int) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", str(name)).lower()


def _is_secret(name: str | int, value: str | int) -> bool:
    if _SECRET_NAME.search(name := _snake_case(name)):
        return True
    if not isinstance(value, str):
        return False
    is_token = name in ("token", "pass") and len(value) > 5 and value[0] not in "<["
    is_key = _KEY_NAME.search(name) and _RANDOM.search(value)
    return bool(is_token or is_key or _SECRET_TEXT.search(redact(value)))


def _may_be_secret(keys: Keys, text: str) -> bool:
    if _KEY_NAME.search(_snake_case(keys[-1])) and (
        keys[0] == "sinks" or not _WORD.fullmatch(text)
    ):
        return True
    # A model's or a dataset's arguments often hold a commit's hash, which is no secret.
    if _RANDOM.search(text) and not _PLACE_OR_NUMBER.fullmatch(text):
        return keys[0] in ("callbacks", "sinks")
    return keys[0] == "sinks" and _WEB_PATH.match(text) is not None


def _typed_secret(keys: Keys, value: Any) -> _Secret | None:
    """Judge an argument by its name and its look."""
    if "args" not in keys or type(value) not in (str, int) or value == "":
        return None
    if STAND_IN.search(str(value)):
        return None
    if any(_is_secret(name, value) for name in keys[keys.index("args") + 1 :]):
        return _Secret(None, certain=True)
    is_doubtful = isinstance(value, str) and _may_be_secret(keys, value)
    return _Secret(None, certain=False) if is_doubtful else None


class Secrets:
    """Those of these plain values. `from_environment` has the variables that their `args` read."""

    def __init__(self, values: Mapping[str, Any], from_environment: Mapping[str, str]) -> None:
        self._values = dict(values)
        found = list(leaves(self._values))
        self._own_code = {
            keys[:-1]
            for keys, value in found
            if keys[-1] == "name" and str(value).startswith(_OWN_CODE)
        }
        self._settings = "\n".join(str(value) for keys, value in found if "args" not in keys)
        self._by_text: dict[str, _Secret] = {}
        for keys, value in found:
            secret = _typed_secret(keys, value)
            if secret and secret.certain and len(str(value)) >= SHORTEST_SECRET:
                self._by_text[str(value)] = secret  # Another argument may quote it.
        for text, name in environment_secrets().items():
            if re.fullmatch(r"\w+", name, re.ASCII):
                self._by_text[text] = _Secret(name, certain=True)
        known = set(self._by_text)
        for name, text in from_environment.items():
            certain = _is_secret(name, text) or text in known
            is_plain = _PLACE_OR_NUMBER.fullmatch(text) or text in self._settings
            if len(text) >= (4 if certain else SHORTEST_SECRET) and (certain or not is_plain):
                self._by_text[text] = _Secret(name, certain)
        self._longest_first = sorted(self._by_text, key=len, reverse=True)

    def hidden(self, quote: Callable[[str], str] = str) -> dict[str, Any]:
        """The values with stand-ins. `quote` is applied to all other text."""

        def hide(keys: Keys, value: Any) -> Any:
            if isinstance(value, str):
                text = self._replace(value, keys, self._sought(keys), quote)
                if text != quote(value):
                    return redact(text)
            if secret := _typed_secret(keys, value):
                return secret.stand_in(str(value), keys)
            return quote(redact(value)) if isinstance(value, str) else value

        return with_leaves(self._values, hide)

    def as_references(self, quote: Callable[[str], str]) -> dict[str, Any]:
        """The values as they are, but that those from the environment are read from it again."""

        def refer(keys: Keys, value: Any) -> Any:
            sought = [text for text in self._sought(keys) if self._by_text[text].variable]
            return self._replace(value, keys, sought, quote) if isinstance(value, str) else value

        return with_leaves(self._values, refer)

    def texts(self) -> list[str]:
        """What no message may quote. A word that a setting has too would only garble them."""
        typed = (str(value) for keys, value in leaves(self._values) if _typed_secret(keys, value))
        return [text for text in {*self._by_text, *typed} if text not in self._settings]

    def _sought(self, keys: Keys) -> list[str]:
        certain = [text for text in self._longest_first if self._by_text[text].certain]
        if "args" not in keys:
            return list(filter(KEY_LIKE.fullmatch, certain))
        # The package's own arguments are needed with no consent to read the environment.
        return certain if keys[: keys.index("args")] in self._own_code else self._longest_first

    def _replace(
        self, text: str, keys: Keys, sought: list[str], quote: Callable[[str], str]
    ) -> str:
        for secret in sought:
            before, found, after = text.partition(secret)
            if found:
                lead = self._replace(before, keys, sought, quote)
                stand_in = self._by_text[secret].stand_in(secret, keys)
                if quote(stand_in) != stand_in:  # Backslashes before an interpolation are doubled.
                    lead += "\\" * (len(lead) - len(lead.rstrip("\\")))
                return lead + stand_in + self._replace(after, keys, sought, quote)
        return quote(text)


def without_secrets(values: Mapping[str, Any]) -> dict[str, Any]:
    """For stored values, of which it is not known what came from the environment."""
    return Secrets(values, {}).hidden()


def reconciled(old: Any, new: Any) -> Any:
    """`old`, but with `new`'s text wherever the two differ only in how a secret is stored."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: reconciled(item, new.get(key)) for key, item in old.items()}
    if isinstance(old, list) and isinstance(new, list):
        return [*map(reconciled, old, new), *old[len(new) :]]
    if not (isinstance(old, str) and isinstance(new, str)) or old == new:
        return old
    if _stands_for(new, old) or _stands_for(old, new):
        return new
    is_bare = STAND_IN.search(new) and not STAND_IN.search(old)  # So it may be the last secret.
    return f"***hidden-{_mark(old)}***" if is_bare else old


def _stands_for(stored: str, text: str) -> bool:
    if not (stand_ins := STAND_IN.findall(stored)):
        return False
    match = re.fullmatch("(.+)".join(map(re.escape, STAND_IN.split(stored))), text, re.DOTALL)
    return match is not None and all(map(_could_be, stand_ins, match.groups()))


def _could_be(stand_in: str, text: str) -> bool:
    word = HIDDEN.findall(stand_in)[-1]
    other = HIDDEN.findall(text)[-1] if STAND_IN.fullmatch(text) else f"hidden-{_mark(text)}"
    return word in ("hidden", other)


def missing_secrets(values: Mapping[str, Any]) -> Iterator[str]:
    """A sentence for each argument that holds a stand-in, and so cannot be passed on."""
    for keys, value in leaves(dict(values)):
        if "args" in keys and isinstance(value, str) and (found := STAND_IN.search(value)):
            key = ".".join(map(str, keys))
            variable = re.match(r"\$\{oc\.env:([^,]+)", found[0])
            instead = f", or set the variable {variable[1]}" if variable else ""
            yield f"{key} was a secret, and so was not stored. Pass --{key}=VALUE{instead}."
