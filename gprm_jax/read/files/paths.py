"""Looking up a value in a row by a column's name, or by a JMESPath such as `doc.problem`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed

# A name that is looked up in the row itself, as it follows no dot, or else a literal to pass over.
_COLUMN = re.compile(r"""'[^']*'|`[^`]*`|\.(?:"[^"]*"|\w+)|"([^"]*)"|([A-Za-z_]\w*+)(?![(:])""")
_BARE_KEY = re.compile(r'(^|\.)([^."\[\]*]+)')
_MOST_SUGGESTED = 5


def folded(name: str) -> str:
    """Return a column's name in the form in which names are compared."""
    return name.strip().casefold()


def value_at(path: str, row: dict[str, Any]) -> Any:
    """Return the column named `path`, in any letter case, or else what `path` selects in `row`.

    A null is returned as None. A path that leads nowhere raises InputError, since it may be a typo.
    """
    by_name = {folded(name): value for name, value in row.items()}
    if folded(path) in by_name:
        return by_name[folded(path)]
    tops = {
        top: _unpacked(row.get(top, by_name[folded(top)]))
        for top in columns_in(path)
        if folded(top) in by_name
    }
    if not tops:
        dotted = [name for name in row if path.startswith((f"{name}.", f"{name}["))]
        hint = f' In a path, write "{dotted[0]}" in double quotes.' if dotted else rows_hint(row)
        raise InputError(f"there is no column {path!r}; the columns are {list(row)[:20]}.{hint}")
    value = _search(path, tops)
    if value is None and not _ends_at_null(_as_jmespath(path), tops):
        inside = {top: list(each)[:20] for top, each in tops.items() if isinstance(each, dict)}
        raise InputError(f"there is nothing at {path!r}" + (f", in {inside}." if inside else "."))
    return value


def values_beside(path: str, row: dict[str, Any]) -> dict[str, Any]:
    """Return the other values of the nested object in which `path` ends, by their own paths."""
    parent, _, last = path.rpartition(".")
    with suppress(InputError):
        if parent and isinstance(holder := _unpacked(value_at(parent, row)), dict):
            own = last.partition("[")[0].strip('"')
            return {f"{parent}.{key}": value for key, value in holder.items() if key != own}
    return {}


def rows_at(path: str, holder: dict[str, Any]) -> list[Any]:
    """Return the rows in the list, or the list of lists, that `path` selects in `holder`."""
    found = holder[path] if path in holder else _search(path, holder)
    if not isinstance(found, list):
        raise InputError(f"--rows {path} selects no list.{rows_hint(holder)}")
    return [row for each in found for row in (each if isinstance(each, list) else [each])]


def rows_hint(holder: dict[str, Any]) -> str:
    """Return a sentence that names --rows and where `holder` may keep rows, or "" if nowhere."""
    paths = [f"--rows '{path}'" for path in islice(_paths_to_objects(holder), _MOST_SUGGESTED)]
    return f" If the rows lie inside this object, give {' or '.join(paths)}." if paths else ""


def _paths_to_objects(holder: dict[str, Any], prefix: str = "") -> Iterator[str]:
    def has_objects(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and isinstance(value[0], dict)

    values = [value for value in holder.values() if value != []]
    if len(values) > 1 and all(isinstance(v, dict) or has_objects(v) for v in values):
        yield f"{prefix}*"
    for key, value in holder.items():
        path = prefix + (key if key.isidentifier() and key.isascii() else json.dumps(key))
        if has_objects(value):
            yield path
        elif isinstance(value, dict):
            yield from _paths_to_objects(value, f"{path}.")


@cache
def columns_in(path: str) -> frozenset[str]:
    """Return the names of the columns that a path may start from."""
    return frozenset(filter(None, map("".join, _COLUMN.findall(_as_jmespath(path)))))


def _search(path: str, row: dict[str, Any]) -> Any:
    try:
        return jmespath.search(_as_jmespath(path), row)
    except (JMESPathError, TypeError, RecursionError) as error:
        raise InputError(f"the path {path!r} cannot be followed: {error}") from None


@cache
def _as_jmespath(path: str) -> str:
    """Return `path` if it is a JMESPath, or else its keys quoted, as in `gpt-4.text` or `a.0`."""
    with suppress(JMESPathError, RecursionError):
        jmespath.compile(path)
        return path
    return _BARE_KEY.sub(
        lambda key: f"[{key[2]}]" if key[1] and key[2].isdecimal() else f'{key[1]}"{key[2]}"', path
    )


def _unpacked(cell: Any) -> Any:
    """Return the object or list that a table's cell holds as text, or else the cell itself."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell) if cell.startswith("{") else listed(cell)
    return cell


def _ends_at_null(path: str, row: dict[str, Any]) -> bool:
    """Return whether a path's last key exists, since JMESPath gives None for a missing one too."""
    parent, _, key = path.rpartition(".")
    with suppress(JMESPathError):
        holder = jmespath.search(parent, row)
        return isinstance(holder, dict) and key.strip('"') in holder
    return False
