"""Finds the bytes that a file's encoding could not decode. They are read as lone surrogates."""

from pathlib import Path

from olmo_resume.errors import DataError


def undecoded_at(text: str) -> int | None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if (at := undecoded_at(text)) is not None:
        line = first_line + text.count("\n", 0, at)
        raise DataError(
            f"{path}, line {line}: this is not valid Unicode. Save the file as UTF-8, "
            "or, if all the inputs are like it, name their encoding, as in --encoding cp1252."
        )
