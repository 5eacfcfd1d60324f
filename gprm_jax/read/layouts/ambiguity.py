"""Refusing a file that has two readings, between which only the user can choose.

Beside a column that may be a reference, such as `solution`, any other is a rival if some row has a
different worked text there. Beside a model's reply, only a chat or another reply is.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import final_answer
from gprm_jax.read.files.cells import parsed
from gprm_jax.read.files.columns import (
    MAY_BE_REFERENCES,
    PROBLEM_NAMES,
    REPLIES,
    SAMPLED_REPLIES,
    Fields,
)
from gprm_jax.read.layouts.chats import awaits_a_reply, is_chat, read_chat
from gprm_jax.read.layouts.head import Head
from gprm_jax.text.chat import chat_text
from gprm_jax.text.chat_markup import read_prompt
from gprm_jax.text.splitting import split_steps

_GSM8K_RESULT = re.compile(r"\n#### *-?[\d,.]+\s*\Z")
# A sentence's last number, as in "She has 3 pens." A title such as "AMC Problem 5" has capitals.
_CONCLUSION = re.compile(r"[^\W\d] [a-z]+ [-$]{0,2}\d[\d.,/]*+( [a-z]+)?[\s.!$%]*+\Z")
_FEWEST_WORDS = 4  # in a line that is more than a final answer


def refuse_two_problems(head: Head) -> None:
    """Refuse a `question` beside a `prompt`, unless that is one template around several questions.

    Whatever else a prompt adds may be facts that the question needs.
    """
    places, questions, templates = [], set(), set()
    for place, row in head.rows.items():
        question, prompt = _asked(row.get("question")), _asked(row.get("prompt"))
        if question and prompt not in question:
            places.append(place)
            questions.add(question)
            templates.add(prompt.replace(question, "") if question in prompt else None)
    if places and (None in templates or len(templates) > 1 or len(questions) == 1):
        raise InputError(
            f"{places[0]}: both 'question' and 'prompt' could be the problem. "
            "Choose with --problem-column."
        )


def _asked(value: Any) -> str:
    """Return the text of a problem without white space, or the markup of a chat."""
    rendered = read_prompt(value) if isinstance(value, str) else None
    value = rendered.messages if rendered else parsed(value)
    is_messages = not isinstance(value, str) and is_chat(value)
    return _squeezed([chat_text(value)] if is_messages else _within(value))


def refuse_two_solutions(row: Fields, column: str, others: Iterable[str]) -> None:
    """Refuse a row in which one of the columns `others` has as good a claim as `column`."""
    for name in others if row.get(column) is not None else ():
        if texts_in(row.get(name)) and _is_a_rival(row, name, column):
            raise InputError(
                f"both {column!r} and {name!r} could be the solution. Choose with --steps-column, "
                "or with --solutions-column for a list of whole solutions."
            )


def _is_a_rival(row: Fields, name: str, column: str) -> bool:
    if name in SAMPLED_REPLIES and not (is_chat(row[name]) or is_chat(row[column])):
        return texts_in(row[name]) != texts_in(row[column])
    if not (texts := _other_texts(row, name, column)):
        return False
    if is_chat(row[name]) or (name in (*REPLIES, "solution") and awaits_a_reply(row[column])):
        return True
    if column not in MAY_BE_REFERENCES:
        # Beside a reply, a bare answer was taken from it, and a worked text may be the reference.
        return (name in REPLIES or column in name) and any(map(is_worked, texts))
    # Only its name tells a reply in one plain sentence from a note.
    is_a_reply = name in REPLIES or (_names_a_reply(name) and any(map(_is_a_sentence, texts)))
    return is_a_reply or any(map(is_worked, texts))


def _names_a_reply(name: str) -> bool:
    return any(each in name.lower() for each in REPLIES)


def _other_texts(row: Fields, name: str, column: str) -> list[str]:
    """Return what the column `name` says beyond the row's problem and its solution in `column`."""
    texts = _said_otherwise(texts_in(row.get(name)), texts_in(row.get(column)))
    problem = next(filter(None, map(row.get, PROBLEM_NAMES)), None)
    if is_chat(row.get(name)) or _names_a_reply(name) or not isinstance(problem, str):
        return texts
    # A text that holds the problem is a prompt, unless an answer follows.
    return [t for t in texts if problem not in t or final_answer(t.rpartition(problem)[2])]


def is_worked(text: str) -> bool:
    """Return whether a text has several steps, or is a sentence that reaches a result."""
    has_a_result = _is_a_sentence(text) and ("=" in text or final_answer(text) is not None)
    return has_a_result or bool(_CONCLUSION.search(text[-200:])) or len(split_steps(text)) > 1


def has_gsm8k_result(answer: Any) -> bool:
    """Return whether a text's last line is `####` and a number, and not one of several headings."""
    has_one_mark = isinstance(answer, str) and answer.count("####") == 1
    return has_one_mark and bool(_GSM8K_RESULT.search(answer))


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
    whole = _squeezed(solution)
    # Any text may happen to hold a bare answer.
    is_bare = not _is_a_sentence(" ".join(solution))
    squeezed = {text: "".join(text.split()) for text in texts}
    return [t for t, s in squeezed.items() if s not in whole and (is_bare or whole not in s)]


def _squeezed(texts: Iterable[str]) -> str:
    return "".join("".join(texts).split())
