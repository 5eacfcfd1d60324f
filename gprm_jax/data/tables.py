"""The rows of one JSON, JSON Lines or Parquet file, gzipped or not, a few at a time."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from gprm_jax.errors import InputError
from gprm_jax.storage.files import Path, require_file

_BYTE_ORDER_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_BLOCK = 1 << 16
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# An array, or an object that is laid out over several lines.
_DOCUMENT = re.compile(r"\s*(\[|\{[ \t]*\r?\n)")


class Row(NamedTuple):
    place: str  # for messages
    value: Any  # or the exception that parsing it raised

    def fields(self) -> dict[str, Any]:
        if isinstance(self.value, Exception):
            raise InputError(f"not valid JSON ({getattr(self.value, 'msg', self.value)}).")
        if not isinstance(self.value, dict):
            raise InputError("a row must be a JSON object.")
        return self.value


def file_rows(path: Path) -> Iterator[Row]:
    """The format is told by the content, whatever the name."""
    require_file(path)
    with path.open("rb") as opened:
        file: Any = opened
        try:
            if _start_of(file).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file)
            if _start_of(file) == b"PAR1":
                yield from _parquet_rows(file, path)
                return
            text = io.TextIOWrapper(file, _BYTE_ORDER_MARKS.get(_start_of(file)[:2], "utf-8-sig"))
            is_document = _DOCUMENT.match(text.read(_BLOCK))
            text.seek(0)
            yield from _items(text, path) if is_document else _lines(text, path)
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 JSON Lines.") from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}.") from None


def _start_of(file: Any) -> bytes:
    start = file.read(4)
    file.seek(0)
    return start


def _lines(text: io.TextIOWrapper, path: Path) -> Iterator[Row]:
    for number, line in enumerate(text, start=1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                value = error
            yield Row(f"{path.name}, line {number}", value)


def _items(text: io.TextIOWrapper, path: Path) -> Iterator[Row]:
    """Of one array, or of objects that follow each other."""
    decode, pending = json.JSONDecoder().raw_decode, text.read(_BLOCK).lstrip()
    in_array = pending.startswith("[")
    place, item, is_whole = int(in_array), 1, False
    while True:
        place = _BETWEEN_ITEMS.match(pending, place).end()  # type: ignore[union-attr]
        if in_array and pending.startswith("]", place):
            if (pending[place + 1 :] + text.read(_BLOCK)).strip():
                raise InputError(f"{path} is not valid JSON: more follows the end of its list.")
            return
        if is_whole and place == len(pending) and not in_array:
            return
        try:
            value, end = decode(pending, place)
            if end < len(pending) or is_whole:  # or else a number may go on
                yield Row(f"{path.name}, item {item}", value)
                place, item = end, item + 1
                continue
        except (ValueError, RecursionError) as error:
            if is_whole:
                reason = getattr(error, "msg", error)
                raise InputError(f"{path} is not valid JSON at item {item}: {reason}.") from None
        more = text.read(max(_BLOCK, len(pending) - place))
        pending, place, is_whole = pending[place:] + more, 0, not more


def _parquet_rows(file: Any, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(batch_size=1024, use_threads=False)
        for number, value in enumerate(
            (r for batch in batches for r in batch.to_pylist()), start=1
        ):
            yield Row(f"{path.name}, row {number}", value)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from None
