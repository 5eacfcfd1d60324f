"""Choosing the column of a file's gold answers, and reading a gold answer from its value."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import final_answer
from gprm_jax.read.files.columns import ANSWER_NAMES, GOLD_NAMES, Fields
from gprm_jax.read.layouts.head import Head

_TOO_MANY_TO_BE_RIGHT = 20  # rows, all of whose solutions reach the answer beside them
_NUMBER = re.compile(r"-?[\d.,]+")


def gold_columns(head: Head, unread: Sequence[str], solutions: dict[str, str]) -> tuple[str, ...]:
    """Return the gold's column among `unread`, and those that agree with it and may fill its gaps.

    A name that only a gold can have wins. Under another, such as `answer`, the answers may be a
    model's own. So the file is refused if a second such column differs, or if all `solutions` (the
    texts of rows that have just one, by place) end in that answer and that cannot be by chance.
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
        are_own = all(_ends_in(solutions.get(place, ""), each) for place, each in answers.items())
        if shown := [name for name in rivals if are_own or name in ANSWER_NAMES]:
            raise InputError(
                f"{rivals[shown[0]]}: both {first!r} and {shown[0]!r} could be the gold answer, "
                "and one may be the model's own. Choose with --gold-column."
            )
        if are_own and len(answers) >= _TOO_MANY_TO_BE_RIGHT:
            raise InputError(
                f"{next(iter(answers))}: every solution ends in its {first!r}, which may be the "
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
    ending = re.search(rf"(?<![\w.-]){re.escape(answer)}\W*\Z", solution[-len(answer) - 20 :])
    return bool(ending) or final_answer(solution) == answer


def gold_in(row: Fields, name: str) -> str | None:
    """Return the gold answer in a column, which may be a reference solution or verl's object."""
    value = row.get(name)
    if name == "solution":
        value = final_answer(value) if isinstance(value, str) else None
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
    return (final_answer(text) if is_worked else text) or None
