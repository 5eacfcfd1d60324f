"""Reading step labels: a mark for each step, or the number of the first wrong one."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gprm_jax.errors import InputError

_NULLS = ("null", "none", "nan", "")
_LABELS = {
    **dict.fromkeys(("true", "1", "+1", "+"), True),
    **dict.fromkeys(("false", "0", "-1", "-"), False),
    **dict.fromkeys(_NULLS, None),
}
_NO_ERROR = (*_NULLS, "-1", "n/a")
_MINUS = re.compile("[-−]")
_ZERO = re.compile(r"(?<![\w.])0(\.0)?(?![\w.])")
_KEYED = re.compile(r"[{(]")  # labels with keys have a scale of their own


class Scale:
    """The meaning of 0 in one column of a file: wrong, or no label if the column also has -1."""

    def __init__(self, first_values: Iterable[Any]) -> None:
        self._zero_is_neutral = any(_MINUS.search(str(value)) for value in first_values)
        self._zero_was_wrong = False

    def follow(self, value: Any, place: str) -> None:
        """Take note of a row's labels, and raise InputError if they overturn what 0 has meant."""
        if self._zero_is_neutral or _KEYED.search(text := str(value)):
            return
        self._zero_is_neutral = bool(_MINUS.search(text))
        if self._zero_is_neutral and self._zero_was_wrong:
            raise InputError(
                f"{place}: this row marks a wrong step with -1, but 0 was read as wrong in the "
                "rows above. If 0 means no label, move this row to the top of the file."
            )
        self._zero_was_wrong |= bool(_ZERO.search(text))

    def read(self, value: Any, notes: Counter[str]) -> Any:
        """Return a row's labels as `read_labels` does, and count the row if a 0 is no label."""
        if self._zero_is_neutral and _ZERO.search(text := str(value)) and not _KEYED.search(text):
            notes["rows whose 0 is no label, since the file marks wrong with -1"] += 1
        return read_labels(value, self._zero_is_neutral)


def read_labels(value: Any, zero_is_neutral: bool = False) -> Any:
    """Return step labels as a list of True, False and None, given a list or one text.

    Labels may be written as true/false, 1/0, 1/-1 or +/-. A blank text gives None, labels with
    keys give a dict, and any other value is unchanged.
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
    meanings = _LABELS | {"0": None} if zero_is_neutral else _LABELS
    return [meanings[mark] for mark in marks]


def first_error_labels(value: Any, first_step: int, counts: set[int]) -> list[bool | None]:
    """Return a solution's labels, given the number of its first wrong step and its `step_counts`.

    `value` may also list all the wrong steps. Steps after the first wrong one are left unlabelled.
    """
    if len(counts) > 1:
        raise InputError(
            "the text's steps can be counted in two ways, so the first error's number is unclear. "
            "Give the steps as a list, or choose them with --separator or --thoughts drop."
        )
    [count] = counts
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
