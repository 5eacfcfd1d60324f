"""Parsing lists and indices that are written as text in one cell of a table."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from gprm_jax.errors import InputError

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|None"""
# A list of strings as Python prints it, or as NumPy prints an array (without commas).
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_QUOTED})[\s,]*+)++\]")
_LIST = re.compile(r"""\[\s*(\]$|[\[{]?\s*["']|null\b|None\b)""")
# What \boxed, \frac and \times become when their backslash is not doubled.
_TYPED_LATEX = re.compile(r"[\a\b\f\v]|\t(imes|ext|heta)|\right")


def listed(value: Any) -> Any:
    """Return the list that a text holds in JSON, Python or NumPy syntax, or else `value` itself.

    Raises InputError if the text looks like a list but has faulty quotes or backslashes.
    """
    if not (isinstance(value, str) and _LIST.match(value) and value.endswith("]")):
        return value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        items = _evaluated(value)
        if isinstance(items, list) and not any(_TYPED_LATEX.search(str(item)) for item in items):
            return items
    raise InputError(f"{value[:40]!r} is a list with faulty quotes or backslashes.")


def parsed(value: Any) -> Any:
    """Return what `listed` does, but a faulty list as the text that it is."""
    with suppress(InputError):
        return listed(value)
    return value


def is_a_list(value: Any) -> bool:
    """Return whether a cell is a list, or holds one as text."""
    return isinstance(parsed(value), list)


def _evaluated(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    # An invalid escape, as in '\sqrt', shows that the text was typed by hand with backslashes
    # not doubled. Python only warns of it, so make the warning an error.
    with warnings.catch_warnings(action="error"):
        if _PRINTED_LIST.fullmatch(text):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, text)]
        return ast.literal_eval(text)


def read_indices(value: Any) -> Any:
    """Return the whole numbers in a text such as "[0, 2]", or else `value` itself."""
    if isinstance(value, str) and re.fullmatch(r"\[?[\s,]*+(\d{1,9}+[\s,]*+)*+\]?", value):
        return list(map(int, re.findall(r"\d{1,9}", value)))
    return value
