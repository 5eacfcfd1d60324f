"""Streaming the rows of a JSON Lines file, or of a JSON document of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from gprm_jax.errors import InputError
from gprm_jax.read.files.row import (
    MOST_CHARACTERS,
    MOST_NESTING,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    fault_in,
)

_BLOCK = 1 << 16
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# The start of a JSON document, as opposed to JSON Lines: an object spread over several lines, or
# an array, unless the array fills just the first line and an object follows it.
_DOCUMENT = re.compile(r"\s*(\[(?!.*\][ \t\r]*+\n\s*+\{)|\{[ \t]*\r?\n)")


def json_rows(text: TextIO, name: str) -> Iterator[Row]:
    """Yield the rows of `text`, detecting whether it is JSON Lines or a JSON document."""
    is_document = _DOCUMENT.match(text.read(_BLOCK))
    text.seek(0)
    if is_document:
        return _items(text, name)
    numbered = enumerate(bounded_lines(text), start=1)
    return (Row(f"{name}, line {n}", _parsed(line)) for n, line in numbered if line.strip())


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Yield the lines of `text`, cutting any over-long line to one character above the limit.

    This bounds memory, and still lets the caller see that the line was too long.
    """
    while line := text.readline(MOST_CHARACTERS + 1):
        rest = line
        while len(line) > MOST_CHARACTERS and rest and not rest.endswith("\n"):
            rest = text.readline(MOST_CHARACTERS)
        yield line


def _parsed(line: str) -> Any:
    try:
        # Concatenated files have a byte order mark at the start of each part.
        return fault_in(line) or _unless_too_deep(json.loads(line.lstrip("\ufeff")))
    except RecursionError:
        return InputError(TOO_DEEP)
    except ValueError as error:
        return InputError(f"not valid JSON ({getattr(error, 'msg', error)}).")


def _unless_too_deep(value: Any) -> Any:
    level = [value]
    for _ in range(MOST_NESTING + 1):
        if not (containers := [each for each in level if isinstance(each, list | dict)]):
            return value
        level = [v for each in containers for v in (each.values() if type(each) is dict else each)]
    return InputError(TOO_DEEP)


def _items(text: TextIO, name: str) -> Iterator[Row]:
    """Yield the items of one JSON array, or a sequence of JSON objects, reading in blocks."""
    decode, pending = json.JSONDecoder().raw_decode, text.read(_BLOCK).lstrip()
    in_array = pending.startswith("[")
    place, item, is_whole = int(in_array), 1, False
    while True:
        place = _BETWEEN_ITEMS.match(pending, place).end()  # type: ignore[union-attr]
        if in_array and pending.startswith("]", place):
            if (pending[place + 1 :] + text.read(_BLOCK)).strip():
                raise InputError(f"{name} is not valid JSON: more follows the end of its list.")
            return
        if is_whole and place == len(pending) and not in_array:
            return
        try:
            value, end = decode(pending, place)
            if end < len(pending) or is_whole:  # otherwise a number may go on in the next block
                fault = fault_in(pending[place:end])
                yield Row(f"{name}, item {item}", fault or _unless_too_deep(value))
                place, item = end, item + 1
                continue
        except RecursionError:
            raise InputError(f"{name}, item {item}: {TOO_DEEP}") from None
        except ValueError as error:
            reason = getattr(error, "msg", error)
            if is_whole:
                raise InputError(f"{name} is not valid JSON at item {item}: {reason}.") from None
            if len(pending) - place > MOST_CHARACTERS:
                raise InputError(
                    f"{name}, item {item} is not valid JSON ({reason}), or too large: {TOO_LARGE}"
                ) from None
        more = text.read(max(_BLOCK, len(pending) - place))
        pending, place, is_whole = pending[place:] + more, 0, not more
