"""What the files beside a tokenizer.json add to it, read as `transformers` reads them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from olmo_resume.errors import ConfigError

Settings = dict[str, Any]

CONFIG, ROLES_FILE, ADDED_FILE = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
# In the order in which those that have no id yet are given one.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")  # They alter no step.
_OF_BERT = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def apply_settings(backend: tokenizers.Tokenizer, folder: Path) -> Settings:
    """Put the folder's tokens and options into `backend`.

    Return the folder's settings as one tokenizer_config.json, which names each token by its text.
    """
    config = _read(folder / CONFIG)
    roles = _read(folder / ROLES_FILE)
    try:
        if "added_tokens_decoder" in config:  # Then the older files add no token.
            known = (k for k in roles if k in _ROLES and _has(backend, roles[k]))
            settings = {key: roles[key] for key in known} | config
            listed = {int(n): _token(each) for n, each in config["added_tokens_decoder"].items()}
        else:
            settings = _merged(config, roles)
            special = {_text(token) for token in _special_tokens(settings)}
            listed = {
                int(number): AddedToken(
                    text, normalized=text not in special, special=text in special
                )
                for text, number in _read(folder / ADDED_FILE).items()
            } | backend.get_added_tokens_decoder()
        _add_tokens(backend, listed, settings)
        if settings.get("tokenizer_class") not in _PLAIN_CLASSES:
            _set_options(backend, settings)
        return {key: _by_text(key, value) for key, value in settings.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ConfigError(
            f"{CONFIG}, {ROLES_FILE} or {ADDED_FILE} in {folder} describes a token wrongly "
            f"({type(error).__name__}: {error}). Copy the tokenizer's files again."
        ) from None


def named_tokens(settings: Settings) -> dict[str, str]:
    """The text of each token that has a role, from what `apply_settings` returned."""
    named = {key: value for key, value in settings.items() if _names_a_token(key, value)}
    return named | (extra if isinstance(extra := settings.get(_LISTS[0]), dict) else {})


def _read(path: Path) -> Settings:
    try:
        content = dict(json.loads(path.read_bytes() or "{}")) if path.is_file() else {}
    except (ValueError, TypeError):
        raise ConfigError(f"{path} is not a JSON object. Copy it again, or remove it.") from None
    return {key: value for key, value in content.items() if value is not None}


def _merged(config: Settings, roles: Settings) -> Settings:
    settings = config | roles
    for key in _LISTS:
        if isinstance(config.get(key), list) and isinstance(roles.get(key), list):
            settings[key] = list({_text(t): t for t in (*config[key], *roles[key])}.values())
    return settings


def _text(token: str | Settings) -> str:
    return token if isinstance(token, str) else token["content"]


def _token(token: str | Settings, **flags: bool) -> AddedToken:
    stated = {} if isinstance(token, str) else {k: token[k] for k in _FLAGS if k in token}
    return AddedToken(_text(token), **stated | flags)


def _has(backend: tokenizers.Tokenizer, token: str | Settings) -> bool:
    return backend.token_to_id(_text(token)) is not None


def _names_a_token(key: str, value: object) -> bool:
    return key.endswith("_token") and isinstance(value, str | dict)


def _named_tokens(settings: Settings) -> Iterator[str | Settings]:
    """Those with a role: the usual ones, then such as `image_token`."""
    for key in dict.fromkeys((*_ROLES, *settings)):
        if _names_a_token(key, settings.get(key)):
            yield settings[key]
    if isinstance(named := settings.get(_LISTS[0]), dict):
        yield from named.values()


def _special_tokens(settings: Settings) -> Iterator[str | Settings]:
    yield from _named_tokens(settings)
    for key in _LISTS:
        if isinstance(listed := settings.get(key), list):
            yield from listed


def _add_tokens(
    backend: tokenizers.Tokenizer, listed: dict[int, AddedToken], settings: Settings
) -> None:
    """A token that has no id gets the next free one, whichever number it is listed under."""
    present = backend.get_added_tokens_decoder().values()
    as_they_are = set(map(repr, present))
    named = set(map(_text, _named_tokens(settings)))
    tokens = [token for _, token in sorted(listed.items()) if repr(token) not in as_they_are]
    for token in tokens:
        if token.content in named:
            token.special = True
    seen = {token.content for token in (*present, *tokens)}
    for each in _special_tokens(settings):
        if _text(each) not in seen:
            seen.add(_text(each))
            tokens.append(_token(each, special=True))
    if tokens:
        backend.add_tokens(tokens)


def _set_options(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """A model's own tokenizer class puts these in the place of what tokenizer.json says."""
    if isinstance(backend.normalizer, tokenizers.normalizers.BertNormalizer):
        for key in settings.keys() & _OF_BERT:
            setattr(backend.normalizer, _OF_BERT[key], settings[key])
    if not isinstance(prefix := settings.get("add_prefix_space"), bool):
        return
    for name in ("normalizer", "pre_tokenizer"):
        if (step := getattr(backend, name)) is not None:
            before = json.loads(step.__getstate__())
            if (after := _with_prefix(before, prefix)) != before:
                step.__setstate__(json.dumps(after).encode())
                setattr(backend, name, step)


def _with_prefix(step: Settings, prefix: bool) -> Settings:
    """One step of normalizing or splitting, which puts a space before a text or does not."""
    for key in step.keys() & {"normalizers", "pretokenizers"}:
        kept = (each for each in step[key] if prefix or each["type"] != "Prepend")
        return step | {key: [_with_prefix(each, prefix) for each in kept]}
    if step["type"] == "ByteLevel" and "add_prefix_space" in step:
        return step | {"add_prefix_space": prefix}
    if step["type"] == "Metaspace" and prefix == (step["prepend_scheme"] == "never"):
        return step | {"prepend_scheme": "first" if prefix else "never"}
    return step


def _by_text(key: str, value: Any) -> Any:
    if _names_a_token(key, value):
        return _text(value)
    if key in _LISTS and isinstance(value, dict):
        return {name: _text(token) for name, token in value.items()}
    return list(map(_text, value)) if key in _LISTS else value
