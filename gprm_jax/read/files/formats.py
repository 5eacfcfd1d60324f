"""Streaming the rows of one JSON, JSON Lines, CSV, TSV or Parquet file, gzipped or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import Columns
from gprm_jax.read.files.csv import csv_rows
from gprm_jax.read.files.json import json_rows
from gprm_jax.read.files.paths import rows_at
from gprm_jax.read.files.row import NOT_UTF8, Row
from gprm_jax.storage.files import Path, require_file

_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_OBJECT = re.compile(r'[\s\[]*\{\s*["}]')
_START_BYTES = 1 << 16


def file_rows(path: Path, columns: Columns | None = None, name: str = "") -> Iterator[Row]:
    """Yield the rows of a file, which is opened once and read once.

    Messages about a row call the file `name`, which by default is its base name.
    """
    require_file(path)
    columns = columns or Columns()
    with path.open("rb") as file:
        try:
            for row in _rows_by_format(file, path, columns, name or path.name):
                yield from _rows_inside(row, columns.rows) if columns.rows else [row]
        except UnicodeError:
            raise InputError(f"{path} is {NOT_UTF8}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}.") from None


def _rows_by_format(opened: Any, path: Path, columns: Columns, name: str) -> Iterator[Row]:
    """Choose the file's reader by its first bytes; the extension only tells JSON from CSV."""
    file = io.BufferedReader(opened, _START_BYTES)
    if file.peek().startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file), _START_BYTES)
    first_bytes = file.peek()
    if first_bytes.startswith(b"PAR1"):
        return _parquet_rows(file, path, name)
    if first_bytes.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive. Save it as CSV in UTF-8.")
    encoding = _BYTE_ORDER_MARKS.get(first_bytes[:2], "utf-8-sig")
    start = io.TextIOWrapper(io.BytesIO(first_bytes), encoding, errors="replace").read()
    if "\0" in start[:4]:
        raise UnicodeError
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    if _is_json(path.name, start):
        return json_rows(text, start, name, are_nested=bool(columns.rows))
    return csv_rows(text, name, columns.is_known)


def _is_json(name: str, start: str) -> bool:
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    if suffix in ("csv", "tsv"):
        return bool(_OBJECT.match(start))
    # The second line is checked too, since the first row may be malformed.
    first, _, rest = start.lstrip().partition("\n")
    return suffix in ("json", "jsonl") or first[:1] in "[{" or bool(_OBJECT.match(rest))


def _parquet_rows(file: Any, path: Path, name: str) -> Iterator[Row]:
    # pyarrow is slow to import.
    import pyarrow

    from gprm_jax.storage.parquet import read_parquet

    try:
        for number, value in enumerate(read_parquet(file), start=1):
            yield Row(f"{name}, row {number}", value)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from None


def _rows_inside(outer: Row, path: str) -> list[Row]:
    """Return the rows at `path` in an object, or one bad row if there are none."""
    try:
        values = rows_at(path, outer.fields())
    except InputError as error:
        return [Row(outer.place, error)]
    return [Row(f"{outer.place}, row {number}", v) for number, v in enumerate(values, start=1)]
