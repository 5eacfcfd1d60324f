"""Writing rows of any shape to a Parquet file, a batch at a time."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_jsonable_python

from gprm_jax.errors import InputError
from gprm_jax.storage.files import Path, copy_file, is_remote, move_file
from gprm_jax.storage.scratch import draft_folder, scratch_folder

log = logging.getLogger(__name__)

_BATCH_ROWS = 1024
_AS_JSON = {b"encoding": b"json"}
_NO_ONE_TYPE = (pa.ArrowException, OverflowError, UnicodeError)


def as_json_value(value: Any) -> Any:
    """Return `value` with dates as text, bytes in base64, and None for a number that JSON lacks."""

    def converted(other: Any) -> Any:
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

    A column whose values share no type is JSON text.
    """
    known = known or {}
    fields: dict[str, pa.Field] = {}
    # The second pass finds early values that do not fit the type that later ones have led to.
    for change in (_widened, _checked):
        for batch in _batches(rows()):
            for name in dict.fromkeys(name for row in batch for name in row):
                field = fields.setdefault(name, pa.field(name, known.get(name, pa.null())))
                try:
                    if name not in known and field.metadata != _AS_JSON:
                        fields[name] = change(field, [row.get(name) for row in batch])
                except _NO_ONE_TYPE:
                    fields[name] = pa.field(name, pa.string(), metadata=_AS_JSON)
                    log.warning(
                        f"No Parquet type fits all of {name!r}, so it is kept as JSON text."
                    )
    return pa.schema(fields.values())


def _widened(field: pa.Field, values: list[Any]) -> pa.Field:
    both = pa.schema([field]), pa.schema({field.name: pa.array(values).type})
    return pa.unify_schemas(both, promote_options="permissive").field(0)


def _checked(field: pa.Field, values: list[Any]) -> pa.Field:
    """Return `field`, or raise if `values` cannot be written with its type."""
    array = pa.array(values, field.type)
    if "double" in str(field.type) and _booleans_in(values) != _booleans_in(array.to_pylist()):
        raise pa.ArrowInvalid("Arrow would write True as 1.0.")
    pq.write_table(pa.table({"": array}), pa.MockOutputStream())
    return field


def _booleans_in(value: Any) -> int:
    parts = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_booleans_in, parts)) if isinstance(parts, list) else isinstance(value, bool)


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
    if field.metadata == _AS_JSON:
        values = [None if value is None else json.dumps(as_json_value(value)) for value in values]
    return pa.array(values, field.type)


def _batches(rows: Iterable[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    rows = iter(rows)
    while batch := list(islice(rows, _BATCH_ROWS)):
        yield batch
