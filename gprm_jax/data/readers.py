"""Traces from a user's JSON or JSON Lines file."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.judge.trace import Trace
from gprm_jax.storage.files import Path, require_file

_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


@dataclass(frozen=True)
class BadRow:
    id: str
    error: str


def read_rows(path: Path) -> Iterator[Trace | BadRow]:
    """One item for each row. A row without an id is named by its 0-based index."""
    index = -1
    for index, (place, row) in enumerate(_json_rows(path)):
        name = str(row["id"] if isinstance(row, dict) and row.get("id") is not None else index)
        try:
            yield _trace(row, name)
        except InputError as error:
            yield BadRow(name.encode(errors="replace").decode(), f"{path.name}, {place}: {error}")
    if index < 0:
        raise InputError(f"{path} holds no rows.")


def read_traces(path: Path) -> Iterator[Trace]:
    """As `read_rows`, but a bad row is an error: training never skips data unasked."""
    for row in read_rows(path):
        if isinstance(row, BadRow):
            raise InputError(row.error)
        yield row


def _trace(row: Any, name: str) -> Trace:
    if isinstance(row, Exception):
        raise InputError(f"not valid JSON ({getattr(row, 'msg', row)}).")
    if not isinstance(row, dict):
        raise InputError("a row must be a JSON object.")
    row = row | {"id": name}
    trace = Trace.from_dict(row)
    first, count = row.get("label"), len(trace.steps)
    if row.get("labels") is not None or type(first) is not int or "final_answer_correct" not in row:
        return trace
    # ProcessBench: `label` is the first wrong step or -1, and later steps are unlabelled.
    if not -1 <= first < count:
        raise InputError(f"'label' is {first}, but there are {count} steps.")
    labels = (
        [True] * count if first < 0 else [*[True] * first, False, *[None] * (count - first - 1)]
    )
    return Trace.from_dict(row | {"labels": labels})


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    require_file(path)
    with path.open("rb") as file:
        raw: Any = file
        encoding = _BYTE_ORDER_MARKS.get(raw.read(2), "utf-8-sig")
        raw.seek(0)
        try:
            yield from _parse(io.TextIOWrapper(raw, encoding), path)
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 JSON Lines.") from None


def _parse(text: Iterable[str], path: Path) -> Iterator[tuple[str, Any]]:
    lines = enumerate(text, start=1)
    number, first = next(((n, line) for n, line in lines if line.strip()), (0, ""))
    if first.lstrip().startswith("[") or first.strip() == "{":  # one JSON document
        document = _decode("\n" * (number - 1) + first + "".join(line for _, line in lines))
        if isinstance(document, Exception):
            raise InputError(f"{path} is not valid JSON: {document}.")
        for item, row in enumerate(document if isinstance(document, list) else [document], start=1):
            yield f"item {item}", row
    else:
        for line_number, line in chain([(number, first)], lines):
            if line.strip():
                yield f"line {line_number}", _decode(line)


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return error
