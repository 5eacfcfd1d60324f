"""Streaming the rows of a JSON Lines file, or of a JSON document of any size."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, TextIO

import ijson

from gprm_jax.errors import InputError
from gprm_jax.read.files.row import (
    MOST_CHARACTERS,
    MOST_NESTING,
    TOO_DEEP,
    TOO_LARGE,
    Row,
    bounded_lines,
    encoding_error,
)

Event = tuple[str, Any]

# The start of a JSON document, as opposed to JSON Lines: an array, unless it fills just the first
# line and an object follows it, or an object that goes on in the second line.
_DOCUMENT = re.compile(r'\s*+(\[(?!.*\][ \t]*+\n\s*+\{)|.*[\[{][ \t]*+\n|.*,[ \t]*+\n\s*+")')
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_TOO_LARGE = f"{TOO_LARGE} If this object holds the rows, name their place with --rows."

_BLOCK = 1 << 16
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UP_TO_LAST_STRING = re.compile(rf'(?s)(?:[^"]*+{_STRING})*+')
_STRING_OR_NAN = re.compile(rf"(?s)({_STRING})|NaN|-?Infinity")
_ESCAPE_OR_HALF_PAIR = re.compile(r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]\w\w")


def json_rows(text: TextIO, start: str, name: str, are_nested: bool) -> Iterator[Row]:
    """Yield the lines of JSON Lines, the items of an array, or the objects of a document.

    `start` is a copy of the text's beginning. If the rows `are_nested` in these values, the limit
    on a row's size does not apply to them.
    """
    if _DOCUMENT.match(start):
        return _document_rows(text, name, start.lstrip().startswith("["), are_nested)
    lines = enumerate(text if are_nested else bounded_lines(text), start=1)
    return (
        Row(f"{name}, line {number}", _parsed(line, are_nested))
        for number, line in lines
        if line.strip()
    )


def _parsed(line: str, is_unlimited: bool) -> Any:
    if len(line) > MOST_CHARACTERS and not is_unlimited:
        return InputError(_TOO_LARGE)
    try:
        # Concatenated files have a byte order mark at the start of each part.
        return encoding_error(line) or _unless_too_deep(json.loads(line.lstrip("\ufeff")))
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


def _document_rows(text: TextIO, name: str, is_array: bool, is_unlimited: bool) -> Iterator[Row]:
    blocks = ijson.from_iter(_standard_blocks(text))
    events = ijson.basic_parse(blocks, multiple_values=not is_array)
    number = 1
    try:
        if is_array:
            next(events)
        for event in events:
            if event[0] != "end_array":
                yield Row(f"{name}, item {number}", _built(chain([event], events), is_unlimited))
                number += 1
    except InputError as error:
        raise InputError(f"{name}, item {number}: {error}") from None
    # ijson raises the last two for a number of thousands of digits.
    except (ijson.JSONError, ArithmeticError, SystemError) as error:
        reason = " ".join(str(error).splitlines()[:2]).split()
        raise InputError(f"{name} is not valid JSON at item {number}: {' '.join(reason)}") from None


def _built(events: Iterator[Event], is_unlimited: bool) -> Any:
    """Consume the events of one value, and return it or the error that it exceeds a limit."""
    builder, depth, size, error = ijson.ObjectBuilder(), 0, 0, ""
    for kind, value in events:
        depth += _DEPTH_CHANGES.get(kind, 0)
        size += len(value) if type(value) is str else 1
        if depth > MOST_NESTING:
            error = TOO_DEEP
        elif size > MOST_CHARACTERS and not is_unlimited:
            error = _TOO_LARGE
        if not error:
            builder.event(kind, float(value) if type(value) is Decimal else value)
        if depth == 0:
            break
    return InputError(error) if error else builder.value


def _standard_blocks(text: TextIO) -> Iterator[bytes]:
    """Yield the text in blocks, without what Python's `json.dump` writes and ijson cannot read.

    NaN and infinity become null, and half of a surrogate pair becomes U+FFFD.
    """
    pending, is_whole = "", False
    while not is_whole:
        if len(pending) > MOST_CHARACTERS:
            raise InputError(TOO_LARGE)
        more = text.read(max(_BLOCK, len(pending)))
        pending, is_whole = pending + more, not more
        end = len(pending) if is_whole else _UP_TO_LAST_STRING.match(pending).end()  # type: ignore[union-attr]
        block, pending = pending[:end], pending[end:]
        if "NaN" in block or "Infinity" in block:
            block = _STRING_OR_NAN.sub(lambda match: match[1] or "null", block)
        if block:
            yield _ESCAPE_OR_HALF_PAIR.sub(lambda match: match[1] or "\ufffd", block).encode()
