"""Reading a Parquet file's rows, and writing rows of any shape to one, a batch at a time."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_jsonable_python

from gprm_jax.errors import InputError
from gprm_jax.storage.files import Path, copy_file, is_remote, move_file
from gprm_jax.storage.scratch import draft_folder, scratch_folder

log = logging.getLogger(__name__)

_BATCH_ROWS = 1024
_AS_JSON = {b"encoding": b"json"}
_GATHERED = _AS_JSON | {b"holds": b"columns"}
_PLAIN_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_SURROGATE = re.compile("[\ud800-\udfff]")
_NO_CONVERSION = (pa.ArrowException, ArithmeticError, ValueError, LookupError)
# A struct has a cell for every key in every row, which is quadratic if the keys are data, such as
# ids. So a column, or the table, may have only this many cells for each of its rows and values.
_CELLS_PER_ROW, _CELLS_PER_VALUE = 32, 4


@dataclass(frozen=True)
class ArrowValue:
    """A cell that Python cannot represent, such as a date after the year 9999, kept as it is."""

    array: pa.Array  # of this one cell

    def __repr__(self) -> str:
        return self.array.to_string(skip_new_lines=True)


def read_parquet(file: IO[bytes]) -> Iterator[dict[str, Any]]:
    """Yield the rows of an open Parquet file."""
    table = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for batch in table.iter_batches(batch_size=_BATCH_ROWS, use_threads=False):
        names = batch.schema.names
        for values in zip(*map(_python_values, batch.columns), strict=True):
            yield dict(zip(names, values, strict=True))


def _python_values(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except _NO_CONVERSION:
        if len(column) == 1:
            return [ArrowValue(column)]
        return [_python_values(column.take([row]))[0] for row in range(len(column))]


def as_json_value(value: Any) -> Any:
    """Return `value` with dates as text, bytes in base64, and None for a number that JSON lacks."""

    def converted(other: Any) -> Any:
        if isinstance(other, ArrowValue):
            return repr(other)
        return to_jsonable_python(other, bytes_mode="base64", serialize_unknown=True)

    return json.loads(json.dumps(value, default=converted), parse_constant=lambda _: None)


def stored_types(files: Iterable[Path]) -> dict[str, pa.DataType]:
    """Return the column types on which `files` agree, or none unless all are Parquet files."""
    types: dict[str, set[pa.DataType]] = defaultdict(set)
    try:
        for file in files:
            with file.open("rb") as opened:
                for field in pq.read_schema(opened):
                    types[field.name].add(field.type)
    except (pa.ArrowInvalid, InputError):  # a TFDS data set lists no files
        return {}
    return {name: found.pop() for name, found in types.items() if len(found) == 1}


def schema_of(
    rows: Callable[[], Iterable[dict[str, Any]]], known: Mapping[str, pa.DataType] | None = None
) -> pa.Schema:
    """Return a schema that fits all rows, with the `known` types for the columns that have one.

    A column is JSON text if its values share no type, or if its objects have few keys in common.
    If the rows themselves have few, one last column stands for all the rare ones: see `fitted`.
    """
    known, table = known or {}, _Values()
    for row in rows():
        table.add({name: None if name in known else value for name, value in row.items()})
    fields, columns = [], table.fields
    values = sum(column.count for column in columns.values())
    if len(columns) * table.count > _CELLS_PER_ROW * table.count + _CELLS_PER_VALUE * values:
        columns = {n: c for n, c in columns.items() if _CELLS_PER_VALUE * c.count >= table.count}
    for name, column in columns.items():
        try:
            most_cells = _CELLS_PER_ROW * table.count + _CELLS_PER_VALUE * column.total()
            if column.cells(table.count) > most_cells:
                raise TypeError
            fields.append(pa.field(name, known.get(name, column.arrow_type())))
        except (TypeError, UnicodeError):
            fields.append(pa.field(name, pa.string(), metadata=_AS_JSON))
            log.warning(f"No Parquet type fits all of {name!r}, so it is kept as JSON text.")
    if rare := len(table.fields) - len(columns):
        name = "other_columns"
        while name in table.fields:
            name = f"_{name}"
        fields.append(pa.field(name, pa.string(), metadata=_GATHERED))
        log.warning(f"{rare:,} columns are in few rows, so they are kept as JSON text in {name!r}.")
    return pa.schema(fields)


def fitted(row: dict[str, Any], schema: pa.Schema) -> dict[str, Any]:
    """Return a row with its rare columns gathered in one object, if `schema` has a place for it."""
    if not len(schema) or (last := schema.field(len(schema) - 1)).metadata != _GATHERED:
        return row
    names = set(schema.names)
    return row | {last.name: {name: v for name, v in row.items() if name not in names} or None}


class _Values:
    """A summary of the values at one place in all rows, such as a column or a key within it."""

    def __init__(self) -> None:
        self.count = 0
        self.kinds: set[Any] = set()  # Python's types, or Arrow's for values that JSON lacks
        self.largest_integer = 0
        self.fields: dict[str, _Values] = defaultdict(_Values)  # of the values that are objects
        self.items: _Values | None = None  # of those that are lists

    def add(self, value: Any) -> None:
        self.count += 1
        kind = type(value)
        if isinstance(value, dict):
            kind = dict
            for key, inner in value.items():
                self.fields[key].add(inner)
        elif isinstance(value, list | tuple):
            kind, self.items = list, self.items or _Values()
            for item in value:
                self.items.add(item)
        elif kind is int:
            self.largest_integer = max(self.largest_integer, abs(value))
        elif kind is str and _SURROGATE.search(value):
            kind = object
        elif value is None:
            return
        elif kind not in _PLAIN_TYPES:
            kind = value.array.type if kind is ArrowValue else pa.infer_type([value])
        self.kinds.add(kind)

    def arrow_type(self) -> pa.DataType:
        """Return the type that holds every value exactly, or raise TypeError if there is none."""
        if self.kinds == {int, float} and self.largest_integer <= 2**53:
            return pa.float64()
        if len(self.kinds) > 1 or self.largest_integer >= 2**63:
            raise TypeError
        if self.items:
            return pa.list_(self.items.arrow_type())
        if self.fields:
            return pa.struct({key: each.arrow_type() for key, each in self.fields.items()})
        kind = next(iter(self.kinds), pa.null())
        if kind in (dict, object):  # Parquet has no struct without fields
            raise TypeError
        return _PLAIN_TYPES.get(kind, kind)

    def total(self) -> int:
        """Count the values here and inside them."""
        inside = sum(each.total() for each in self.fields.values())
        return self.count + inside + (self.items.total() if self.items else 0)

    def cells(self, rows: int) -> int:
        """Count the cells, null or not, that Arrow needs for `rows` rows of these values."""
        inside = sum(each.cells(rows) for each in self.fields.values())
        return rows + inside + (self.items.cells(self.items.count) if self.items else 0)


def write_parquet(path: Path, rows: Iterable[dict[str, Any]], schema: pa.Schema) -> None:
    """Write the columns of `schema` to a local or gs:// file, which appears whole or not at all."""
    parent = scratch_folder() if is_remote(path) else str(path.parent)
    with draft_folder(parent, f".{path.name}") as folder:
        draft = Path(folder) / path.name
        with pq.ParquetWriter(str(draft), schema) as writer:
            for batch in _batches(rows):
                writer.write_table(
                    pa.table([_column(batch, each) for each in schema], schema=schema)
                )
        (copy_file if is_remote(path) else move_file)(draft, path)


def _column(rows: list[dict[str, Any]], field: pa.Field) -> pa.Array:
    values = [row.get(field.name) for row in rows]
    if field.metadata in (_AS_JSON, _GATHERED):
        values = [None if value is None else json.dumps(as_json_value(value)) for value in values]
    return pa.array([v.array[0] if type(v) is ArrowValue else v for v in values], field.type)


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    rows = iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield batch
