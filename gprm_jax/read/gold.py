"""Choosing the column of a file's gold answers, and reading a gold answer from its value."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import reference_answer
from gprm_jax.read.files.columns import ANSWER_NAMES, GOLD_NAMES, Fields
from gprm_jax.read.layouts.head import Head

_TOO_MANY_TO_BE_RIGHT = 4  # solutions that reach the answer beside them, while none contradicts it
_BY_ACCIDENT = 0.1  # the share of rows in which an extraction fails, or unrelated columns agree
_NUMBER = re.compile(r"-?[\d.,]+")
_DIGITS = re.compile(r"\d+(?:[.,]\d+)*")


def gold_columns(head: Head, unread: Sequence[str], solutions: dict[str, str]) -> tuple[str, ...]:
    """Return the gold's column among `unread`, and those that agree with it and may fill its gaps.

    A name that only a gold can have wins. Under another, such as `answer`, the answers may be a
    model's own. So the file is refused if a second such column differs, or if the answers only
    repeat `solutions` (the texts of rows that have just one, by place).
    """
    names = [name for name in (*GOLD_NAMES, *ANSWER_NAMES, "solution") if name in unread]
    if not (names := head.filled(names) or names):
        return ()
    first, answers = names[0], _answers(head, names[0])
    rivals = {}
    for name in unread if first in ANSWER_NAMES else names:
        for place, other in _answers(head, name).items():
            if answers.get(place, other) != other and (
                name in names or _are_alike(answers[place], other)
            ):
                rivals[name] = place
                break
    if first in ANSWER_NAMES and answers:
        # An answer that is taken from a solution has one line, unlike a worked reference.
        bare = (place for place in answers if "\n" not in str(head.rows[place][first]).strip())
        pairs = [(solutions[place], answers[place]) for place in bare if place in solutions]
        repeated = sum(_repeats(*pair) for pair in pairs)
        are_own = repeated > 0 and not any(_contradicts(*pair) for pair in pairs)
        few = _BY_ACCIDENT * len(answers)
        for name, place in rivals.items():
            # A column that often agrees holds answers too, so a few odd rows do not rule it out.
            holds_answers = len(answers.items() & _answers(head, name).items()) > few
            may_be_own = are_own or (holds_answers and repeated >= len(answers) - few)
            if may_be_own or name in ANSWER_NAMES:
                raise InputError(
                    f"{place}: both {first!r} and {name!r} could be the gold answer, "
                    "and one may be the model's own. Choose with --gold-column."
                )
        if are_own and repeated >= _TOO_MANY_TO_BE_RIGHT:
            raise InputError(
                f"{next(iter(answers))}: no solution differs from its {first!r}, which may be the "
                f"model's own answer. If it is the gold answer, give --gold-column {first}."
            )
    return tuple(name for name in names if name not in rivals)


def _answers(head: Head, name: str) -> dict[str, str]:
    answers = {}
    for place, row in head.rows.items():
        with suppress(InputError):
            if answer := gold_in(row, name):
                answers[place] = answer
    return answers


def _are_alike(answer: str, other: str) -> bool:
    """Return whether both are numbers, or neither is and `other` is no longer than a line."""
    return "\n" not in other and bool(_NUMBER.fullmatch(answer)) == bool(_NUMBER.fullmatch(other))


def _ends_in(solution: str, answer: str) -> bool:
    ending = solution[-len(answer) - 20 :]
    return bool(re.search(rf"(?<![\w.-]){re.escape(answer)}\W*\Z", ending))


def _repeats(solution: str, answer: str) -> bool:
    """Return whether `answer` is the one that a solution states or, if it states none, ends in."""
    stated = reference_answer(solution)
    return stated == answer if stated else _ends_in(solution, answer)


def _contradicts(solution: str, answer: str) -> bool:
    """Return whether a solution reaches another answer, so that this one was not taken from it.

    A mark for a failed extraction, such as "N/A", is unlike what is reached, and proves nothing.
    """
    reached = reference_answer(solution) or "".join(_DIGITS.findall(solution)[-1:])
    if reached in ("", answer) or _ends_in(solution, answer):
        return False
    if _DIGITS.search(reached):
        return bool(_DIGITS.search(answer)) and _value(answer) != _value(reached)
    return len(answer) == 1 or len(reached) > 1  # a choice's letter is unlike any longer text


def _value(answer: str) -> str:
    """Return an answer without the marks that an extraction may drop."""
    return re.sub(r"\\[a-z]+|\.0+\b|[^\w.-]", "", answer)


def gold_in(row: Fields, name: str) -> str | None:
    """Return the gold answer in a column, which may be a reference solution or verl's object."""
    value = row.get(name)
    if name == "solution":
        value = reference_answer(value) if isinstance(value, str) else None
    elif name == "reward_model":
        value = value.get("ground_truth") if isinstance(value, dict) else None
    return gold_text(value)


def gold_text(gold: Any) -> str | None:
    """Return a gold answer as text, taking the first of a list and the end of a worked solution."""
    gold = next(iter(gold), None) if isinstance(gold, list) else gold
    if isinstance(gold, dict):
        raise InputError("the gold answer is an object. Give the path to it with --gold-column.")
    if gold is None or gold != gold:  # a table writes a missing number as NaN
        return None
    text = str(int(gold) if isinstance(gold, float) and gold.is_integer() else gold).strip()
    is_worked = re.search(r"^(A:|####)|\\boxed", text, re.MULTILINE)
    return (reference_answer(text) if is_worked else text) or None
