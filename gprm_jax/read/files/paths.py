"""Looking up a value in a row by a column's name, or by a JMESPath such as `doc.problem`."""

import json
import re
from contextlib import suppress
from functools import cache
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed

# The kinds of expression in which only the first part is looked up in the row itself.
_CHAINS = ("subexpression", "index_expression", "projection", "pipe")
# This matches one key of a dotted path, and captures it and any indices, as in "gpt-4[0]".
_KEY = re.compile(r'([^"\[\]]+)((?:\[[^\]]*\])*)')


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
        hint = f' In a path, write "{dotted[0]}" in double quotes.' if dotted else ""
        raise InputError(f"there is no column {path!r}; the columns are {list(row)}.{hint}")
    try:
        value = jmespath.search(_as_jmespath(path), tops)
    except (JMESPathError, TypeError) as error:
        raise InputError(f"the path {path!r} cannot be followed: {error}") from None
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


@cache
def columns_in(path: str) -> frozenset[str]:
    """Return the names of the columns that a path starts from, or none if it is not a path."""

    def starts(node: Any) -> set[str]:
        if not isinstance(node, dict):  # the bounds of a slice
            return set()
        if node["type"] == "field":
            return {node["value"]}
        parts = node["children"][: 1 if node["type"].endswith(_CHAINS) else None]
        return set().union(*map(starts, parts))

    try:
        return frozenset(starts(jmespath.compile(_as_jmespath(path)).parsed))
    except (JMESPathError, RecursionError):
        return frozenset()


@cache
def _as_jmespath(path: str) -> str:
    """Return a path in JMESPath's syntax, which does not allow `gpt-4.text` or `resps.0`."""
    with suppress(JMESPathError, RecursionError):
        jmespath.compile(path)
        return path
    spelled = ""
    for part in path.split("."):
        if not (key := _KEY.fullmatch(part)):
            return path
        name, indices = key.groups()
        spelled += f"[{name}]" if spelled and name.isdecimal() else f".{json.dumps(name)}"
        spelled += indices
    return spelled.removeprefix(".")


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
