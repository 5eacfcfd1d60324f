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
from gprm_jax.read.files.row import NOT_UTF8, Row
from gprm_jax.storage.files import Path, require_file

_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_OBJECT = re.compile(r'[\s\[]*\{\s*["}]')
_SAMPLE = 4096


def file_rows(path: Path, columns: Columns | None = None, name: str = "") -> Iterator[Row]:
    """Yield the rows of a file, detecting its format from its content.

    The file's extension only helps to decide between JSON and CSV. Messages about a row call the
    file `name`, which by default is its base name.
    """
    require_file(path)
    name = name or path.name
    with path.open("rb") as opened:
        file: Any = opened
        try:
            if _start_of(file).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            if (start := _start_of(file)) == b"PAR1":
                yield from _parquet_rows(file, path, name)
                return
            if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
                raise InputError(f"{path} is a workbook or an archive. Save it as CSV in UTF-8.")
            encoding = _BYTE_ORDER_MARKS.get(start[:2], "utf-8-sig")
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            sample = text.read(_SAMPLE)
            text.seek(0)
            if "\0" in sample[:4]:
                raise UnicodeError
            if _is_json(path.name, sample):
                yield from json_rows(text, name)
            else:
                yield from csv_rows(text, name, (columns or Columns()).is_known)
        except UnicodeError:
            raise InputError(f"{path} is {NOT_UTF8}") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}.") from None


def _is_json(name: str, sample: str) -> bool:
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    if suffix in ("csv", "tsv"):
        return bool(_OBJECT.match(sample))
    # The second line is checked too, since the first row may be malformed.
    first, _, rest = sample.lstrip().partition("\n")
    return suffix in ("json", "jsonl") or first[:1] in "[{" or bool(_OBJECT.match(rest))


def _start_of(file: Any) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def _parquet_rows(file: Any, path: Path, name: str) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=1024, use_threads=False)
        for number, value in enumerate(
            (r for batch in batches for r in batch.to_pylist()), start=1
        ):
            yield Row(f"{name}, row {number}", value)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from None
