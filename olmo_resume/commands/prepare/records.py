"""What a record holds, be it a JSON object or a table's row: text, a conversation or token ids."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from olmo_resume.errors import DataError

Fields = Mapping[str, Any]
Holds = Literal["text", "conversations", "token ids", "token ids with targets"]

TEXT, PROMPT = "text", "prompt"
CHATS = ("messages", "conversations", "conversation")
COMPLETIONS = ("completion", "response")
SYSTEM = ("system", "system_prompt")
BESIDE_CHATS = (*SYSTEM, "tools", "functions", "chat_template_kwargs")
IDS = ("input_ids", "token_ids", "tokens", "ids")
TARGETS = (
    "labels",
    "label_mask",
    "labels_mask",
    "loss_mask",
    "mask",
    "assistant_masks",
    "assistant_mask",
    "completion_mask",
)
BESIDE_IDS = ("attention_mask", "position_ids", "seq_lengths")
DOCUMENTS = (TEXT, *CHATS, PROMPT, *IDS)  # Each of these may hold one, or its start.
_BESIDE = (*BESIDE_CHATS, *TARGETS, *BESIDE_IDS)

# How a list begins that has been saved as a string, as in CSV.
_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_OF_OBJECTS, _OF_NUMBERS = re.compile(r"\s*\[\s*[{\]]"), re.compile(r"\s*\[\s*([-\d\]]|[TtFf])")


class Fragment(NamedTuple):
    """A text, or a stretch of a long one."""

    text: str
    ends_document: bool = True


class Row(NamedTuple):
    """A record that holds a conversation, or token ids."""

    holds: Holds
    key: str  # The field that has them.
    fields: Fields
    where: str


class Repeating(dict[str, Any]):
    """A JSON object that gives some key twice."""

    twice: Collection[str]


def columns_to_read(names: Collection[str], field: str | None) -> list[str]:
    """Those of a table's columns that its documents may need. Empty, if none holds them."""
    wanted: tuple[str, ...]
    if field is not None:
        wanted, has_documents = (field, *_BESIDE), field in names
    elif TEXT in names and not _may_outrank_text(names):
        wanted, has_documents = (TEXT,), True
    else:
        wanted = (*DOCUMENTS, *COMPLETIONS, *_BESIDE)
        has_documents = _has_documents(names)
    return [name for name in dict.fromkeys(wanted) if name in names] if has_documents else []


def _may_outrank_text(names: Collection[str]) -> bool:
    has_targets = IDS[0] in names and any(name in names for name in TARGETS)
    return has_targets or any(name in names for name in CHATS)


def _has_documents(names: Collection[str]) -> bool:
    has_pair = PROMPT in names and any(name in names for name in COMPLETIONS)
    return has_pair or any(name in names for name in DOCUMENTS if name != PROMPT)


def document_in(fields: object, field: str | None, where: str) -> Fragment | Row | None:
    """The record's document, in `field` or else in a usual one. None if that is null or blank."""
    if not isinstance(fields, dict):
        raise DataError(
            f'{where} is not a JSON object. Write each record as one, as in {{"text": "..."}} or '
            '{"messages": [...]}.'
        )
    key, holds = (field, _held_in(fields, field)) if field is not None else _usual_field(fields)
    if key not in fields:
        names = ", ".join(ascii(name[:40]) for name in list(fields)[:8]) or "none"
        raise DataError(
            f"{where} has no {what_is_sought(field)} (its fields: {names}). "
            "Name the right one with --text-field, or remove the record."
        )
    if isinstance(fields, Repeating) and key in fields.twice:
        raise DataError(f'{where}: the "{key}" field is given twice. Mend or remove the record.')
    value = fields[key]
    if holds != "text":
        return Row(holds, key, fields, where)
    if isinstance(value, str) and (key in (TEXT, field) or not value.strip()):
        return Fragment(text) if (text := value.strip()) else None
    if value is None or (isinstance(value, list | np.ndarray) and not len(value)):
        return None
    expected = "a list of messages or of token ids"
    if key in (TEXT, field):
        expected = f"a string, or {expected}"
    raise DataError(
        f'{where}: the "{key}" field holds {ascii(value)[:40]}, which is not {expected}. Mend the '
        "record, or name the field that has the text with --text-field."
    )


def what_is_sought(field: str | None) -> str:
    if field is not None:
        return f'"{field}" field'
    return '"text" field (or "messages", "conversations", "prompt" and "completion", "input_ids")'


def _usual_field(fields: Fields) -> tuple[str, Holds]:
    """Of several, what says which tokens are targets counts first, and then the text."""
    has_text = fields.get(TEXT) is not None
    if _is_ids(fields.get(IDS[0])) and _has_targets(fields):
        return IDS[0], "token ids with targets"
    for key in CHATS:
        if key in fields and _is_messages(fields[key], with_roles=has_text):
            return key, "conversations"
    if has_text:
        return TEXT, "text"
    if PROMPT in fields and (key := next((k for k in COMPLETIONS if k in fields), "")):
        return key, "conversations" if fields[PROMPT] or fields[key] else "text"
    for key in IDS:
        if _is_ids(fields.get(key)):
            return key, _held_in(fields, key)
    return next((key for key in (TEXT, *CHATS, *IDS) if key in fields), TEXT), "text"


def _held_in(fields: Fields, key: str) -> Holds:
    value = fields.get(key)
    if key == TEXT and isinstance(value, str):
        return "text"
    if _is_messages(value, with_roles=isinstance(value, str)):
        return "conversations"
    if _is_ids(value) and (key in IDS or not isinstance(value, str)):
        return "token ids with targets" if _has_targets(fields) else "token ids"
    return "text"


def _is_messages(value: object, *, with_roles: bool) -> bool:
    """Without `with_roles`, any list of objects counts, and a lack of roles is reported later."""
    if isinstance(value, str):
        return bool((_OF_MESSAGES if with_roles else _OF_OBJECTS).match(value))
    if isinstance(value, dict):  # A list for each key, as older `datasets` save them.
        return isinstance(value.get("role", value.get("from")), list)
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, str):  # Each message is a string of JSON.
        return _is_messages(f"[{first[:100]}", with_roles=with_roles)
    return isinstance(first, dict) and (not with_roles or "role" in first or "from" in first)


def _is_ids(value: object) -> bool:
    if isinstance(value, str):
        return bool(_OF_NUMBERS.match(value))
    if isinstance(value, np.ndarray):
        return len(value) > 0
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], int | float)


def _has_targets(fields: Fields) -> bool:
    return any(_is_ids(fields.get(name)) for name in TARGETS)


def list_in(row: Row, key: str) -> Any:
    """The field's list or object, which may have been saved as a string. None if it is absent."""
    value = row.fields.get(key)
    return (unpacked(value, key, row.where) if value else None) if isinstance(value, str) else value


def numbers_in(row: Row, key: str) -> np.ndarray | None:
    """The field's list of whole numbers. None if it holds no list, as a class's label does not."""
    value = row.fields.get(key)
    is_list = "[" in value if isinstance(value, str) else isinstance(value, list) and bool(value)
    if not (is_list or _is_ids(value)):
        return None
    try:
        values = np.asarray(list_in(row, key))
    except ValueError:  # It holds lists too.
        values = np.array(None)
    # pandas makes floats of a column that has a null.
    if values.dtype.kind == "f" and (np.abs(values) < 2**53).all() and not (values % 1).any():
        values = values.astype(np.int64)
    if values.ndim != 1 or values.dtype.kind not in "iub":
        raise DataError(
            f'{row.where}: "{key}" is not a list of whole numbers. Mend or remove the record.'
        )
    return values


def unpacked(text: str, key: str, where: str) -> Any:
    """A list or an object that was saved as JSON, or as pandas saves one in CSV."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise DataError(
            f'{where}: "{key}" is a string that is not valid JSON, and begins {text[:40]!a}. Save '
            "it as JSON, or name another field with --text-field."
        ) from None
