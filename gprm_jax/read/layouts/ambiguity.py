"""Refusing a file that has two readings, between which only the user can choose.

A column that is named like a solution is a rival if, in any row, it says something else than the
chosen one. Beside a name that a reference may have, such as `solution`, so is a column of any name
that reaches a result in most rows.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import final_answer
from gprm_jax.read.files.cells import parsed
from gprm_jax.read.files.columns import PROBLEM_NAMES, REPLIES, Fields
from gprm_jax.read.layouts.chats import awaits_a_reply, is_chat, read_chat
from gprm_jax.read.layouts.head import Head
from gprm_jax.text.splitting import split_steps

_REFERENCES = ("solution", "output", "answer")  # columns that may hold a reference solution
_USUAL = {"solution", "response", "responses", "completion", "completions", "generations"}
_LIKE_A_REPLY = re.compile("|".join(REPLIES), re.IGNORECASE)
_LIKE_A_SOLUTION = re.compile(r"solution|answer|attempt|reasoning|cot|code|pred", re.IGNORECASE)
_GSM8K_RESULT = re.compile(r"\n#### *-?[\d,.]+\s*\Z")
_FEWEST_WORDS = 4  # in a line that is more than a final answer


def refuse_two_problems(row: Fields) -> None:
    """Refuse a `question` beside a `prompt`, unless the prompt is a template around it."""
    question, prompt = (list(_within(row.get(name))) for name in ("question", "prompt"))
    if prompt and _said_otherwise(question, prompt):
        raise InputError(
            "both 'question' and 'prompt' could be the problem. Choose with --problem-column."
        )


def refuse_rivals(head: Head, column: str, others: Sequence[str]) -> None:
    """Refuse a file in which one of the columns `others` has as good a claim as `column`."""
    if head.any("answer", has_gsm8k_result):  # this is a reference
        others = [name for name in others if name != "answer"]
    head.check(refuse_two_solutions, column, others)
    for name in others if column in _REFERENCES else ():
        places = [
            place
            for place, row in head.rows.items()
            if any(map(_has_a_result, _other_texts(row, name, column)))
        ]
        if len(places) > len(head.rows) / 2:
            raise InputError(f"{places[0]}: {_both(column, name)}")


def refuse_two_solutions(row: Fields, column: str, others: Iterable[str]) -> None:
    """Refuse a row in which a chat or a column named like a solution contradicts `column`."""
    for name in others if row.get(column) is not None else ():
        if texts_in(row.get(name)) and _is_a_rival(row, name, column):
            raise InputError(_both(column, name))


def _both(column: str, rival: str) -> str:
    return (
        f"both {column!r} and {rival!r} could be the solution. Choose with --steps-column, "
        "or with --solutions-column for a list of whole solutions."
    )


def _is_a_rival(row: Fields, name: str, column: str) -> bool:
    if {name, column} <= _USUAL:
        return row[name] != row[column]
    if not (texts := _other_texts(row, name, column)):
        return False
    if is_chat(row[name]) or (name in (*REPLIES, "solution") and awaits_a_reply(row[column])):
        return True
    if column not in _REFERENCES:
        # Beside a reply, a bare answer was taken from it, and a worked text may be the reference.
        return (name in REPLIES or column in name) and any(map(is_worked, texts))
    if _LIKE_A_REPLY.search(name):
        return name in REPLIES or any(_is_a_sentence(text) or is_worked(text) for text in texts)
    return bool(_LIKE_A_SOLUTION.search(name)) and any(map(is_worked, texts))


def _other_texts(row: Fields, name: str, column: str) -> list[str]:
    """Return what the column `name` says beyond the row's problem and its solution in `column`."""
    texts = _said_otherwise(texts_in(row.get(name)), texts_in(row.get(column)))
    problem = next(filter(None, map(row.get, PROBLEM_NAMES)), None)
    if is_chat(row.get(name)) or _LIKE_A_REPLY.search(name) or not isinstance(problem, str):
        return texts
    # A text that holds the problem is a prompt, unless an answer follows.
    return [t for t in texts if problem not in t or final_answer(t.rpartition(problem)[2])]


def is_worked(text: str) -> bool:
    """Return whether a text has several steps, or is a sentence with an equation or an answer."""
    return _has_a_result(text) or len(split_steps(text)) > 1


def has_gsm8k_result(answer: Any) -> bool:
    """Return whether `answer` is a text whose last line is `####` and a number."""
    return isinstance(answer, str) and bool(_GSM8K_RESULT.search(answer))


def _has_a_result(text: str) -> bool:
    return _is_a_sentence(text) and ("=" in text or final_answer(text) is not None)


def _is_a_sentence(text: str) -> bool:
    return len(text.split(maxsplit=_FEWEST_WORDS)) >= _FEWEST_WORDS


def refuse_a_list(row: Fields, column: str) -> None:
    """Refuse a list of texts, in a column of which it is not known what its lists are."""
    if _listed_texts(row.get(column)):
        raise InputError(
            f"{column!r} could list whole solutions or the steps of one. Say which with "
            f"--solutions-column {column} or --steps-column {column}."
        )


def are_whole(values: Iterable[Any], is_labelled: bool) -> bool:
    """Return whether the lists among `values` mostly hold whole solutions before their last.

    Such a text states a final answer or, if nobody labelled it as one step, has several steps.
    """
    texts = [text for value in values for text in _listed_texts(value)[:-1]]
    whole = (final_answer(t) or (not is_labelled and len(split_steps(t)) > 1) for t in texts)
    return sum(map(bool, whole)) > len(texts) / 2


def _listed_texts(value: Any) -> list[str]:
    items = parsed(value)
    return [each for each in items if isinstance(each, str)] if isinstance(items, list) else []


def texts_in(value: Any) -> list[str]:
    """Return the texts within a value. Of a chat, they are only the assistant's."""
    texts = [turn.said for turn in read_chat(value).turns] if is_chat(value) else _within(value)
    return [text for text in texts if text.strip()]


def _within(value: Any) -> Iterator[str]:
    if isinstance(value := parsed(value), str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each)


def _said_otherwise(texts: list[str], solution: list[str]) -> list[str]:
    """Return the texts that are not part of `solution` and do not hold it, white space aside."""
    whole = "".join("".join(solution).split())
    # Any text may happen to hold a bare answer.
    is_bare = not _is_a_sentence(" ".join(solution))
    squeezed = {text: "".join(text.split()) for text in texts}
    return [t for t, s in squeezed.items() if s not in whole and (is_bare or whole not in s)]
