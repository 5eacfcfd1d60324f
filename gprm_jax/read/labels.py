"""Reading step labels: a mark for each step, or the number of the first wrong one."""

import json
import re
from collections.abc import Callable
from typing import Any

from gprm_jax.errors import InputError

_NULLS = ("null", "none", "nan", "")
_LABELS = {
    **dict.fromkeys(("true", "1", "+1", "+"), True),
    **dict.fromkeys(("false", "0", "-1", "-"), False),
    **dict.fromkeys(_NULLS, None),
}
_NO_ERROR = (*_NULLS, "-1", "n/a")


def read_labels(value: Any, zero_is_neutral: Callable[[], bool] = lambda: False) -> Any:
    """Return step labels as a list of True, False and None, given a list or one text.

    Labels may be written as true/false, 1/0, 1/-1 or +/-. `zero_is_neutral` is asked only if there
    is a 0. A blank text gives None, labels with keys give a dict, and any other value is unchanged.
    """
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError:
            raise InputError("the labels are not valid JSON.") from None
    if isinstance(value, str):
        text = value.strip("[] \n")
        value = (list(text) if re.fullmatch(r"[-−+]+", text) else _items(text)) if text else None
    if not isinstance(value, list):
        return value
    if value and all(isinstance(pair, tuple) for pair in value):  # a map in a Parquet file
        return dict(value)
    marks = list(map(_mark, value))
    if unknown := [mark for mark in marks if mark not in _LABELS]:
        raise InputError(f"the label {unknown[0][:20]!r} is none of true/false, 1/0, 1/-1 or +/-.")
    meanings = _LABELS | {"0": None} if "0" in marks and zero_is_neutral() else _LABELS
    return [meanings[mark] for mark in marks]


def has_a_minus(labels: Any) -> bool:
    """Return whether labels, however they are written, mark a wrong step with -1 or -."""
    return bool(re.search("[-−]", str(labels)))


def first_error_labels(value: Any, first_step: int, count: int) -> list[bool | None]:
    """Return the labels of `count` steps, given the number of the first wrong one.

    `value` may also list all the wrong steps. Steps after the first wrong one are left unlabelled.
    """
    items = _items(value.strip("[] \n")) if isinstance(value, str) else value
    marks = map(_mark, items if isinstance(items, list) else [items])
    numbers = [mark for mark in marks if mark not in _NO_ERROR]
    if not numbers:
        return [True] * count
    are_numbers = all(re.fullmatch(r"\d{1,9}", number) for number in numbers)
    first = min(map(int, numbers)) - first_step if are_numbers else -1
    if not 0 <= first < count:
        raise InputError(
            f"the first error is {value!r:.40}, but the {count} steps are numbered {first_step} to "
            f"{count - 1 + first_step}, and only null, -1 and N/A mean that none is wrong."
        )
    return [*[True] * first, False, *[None] * (count - first - 1)]


def _items(text: str) -> list[str]:
    return re.split(r"\s*[,;|]\s*|\s+", text)


def _mark(value: Any) -> str:
    """Return one spelling for a label or a number, which a table may hold as 1.0 or as text."""
    return re.sub(r"(?<=\d)\.0?$", "", str(value).strip("'\" ").casefold().replace("−", "-"))
