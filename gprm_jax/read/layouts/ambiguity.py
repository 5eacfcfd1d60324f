"""Refusing a file that has two readings, between which only the user can choose.

Two columns with usual names for the solution are rivals if they say different things. Beside a name
that a reference may have, such as `solution`, so is any other column that holds a worked text.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import final_answer
from gprm_jax.read.files.cells import listed
from gprm_jax.read.files.columns import PROBLEM_NAMES, Fields
from gprm_jax.read.layouts.chats import is_chat, read_chat
from gprm_jax.text.splitting import split_steps

_REFERENCES = ("solution", "output", "answer")  # columns that may hold a reference solution
# A column with one of these names can only hold what a model wrote.
REPLIES = (
    *("response", "responses", "completion", "completions", "generation", "generations"),
    *("generated_solution", "output", "model_output", "prediction", "predictions"),
)

_USUAL = {"solution", "response", "responses", "completion", "completions", "generations"}
_FEWEST_WORDS = 4  # in a line that is more than a final answer


def refuse_two_problems(row: Fields) -> None:
    """Refuse a `question` beside a `prompt`, unless the prompt is a template around it."""
    question, prompt = (list(_within(row.get(name))) for name in ("question", "prompt"))
    if prompt and _said_otherwise(question, prompt):
        raise InputError(
            "both 'question' and 'prompt' could be the problem. Choose with --problem-column."
        )


def refuse_two_solutions(row: Fields, column: str, others: Iterable[str]) -> None:
    """Refuse a row in which one of the columns `others` has as good a claim as `column`."""
    for name in others if row.get(column) is not None else ():
        if (texts := texts_in(row.get(name))) and _is_a_rival(row, name, texts, column):
            raise InputError(
                f"both {column!r} and {name!r} could be the solution. Choose with --steps-column, "
                "or with --solutions-column for a list of whole solutions."
            )


def _is_a_rival(row: Fields, name: str, texts: list[str], column: str) -> bool:
    if {name, column} <= _USUAL:
        return row[name] != row[column]
    if not (texts := _said_otherwise(texts, texts_in(row[column]))):
        return False
    if is_chat(row[name]) or (name in (*REPLIES, "solution") and awaits_a_reply(row[column])):
        return True
    if column in _REFERENCES:
        problem = next(filter(None, map(row.get, PROBLEM_NAMES)), None)
        if any(reply in name.casefold() for reply in REPLIES):
            return name in REPLIES or any(_is_a_sentence(t) or is_worked(t) for t in texts)
        return any(is_worked(text, problem) for text in texts)
    # Beside a reply, a bare answer was taken from it, and a worked text may be the reference.
    return (name in REPLIES or column in name) and any(map(is_worked, texts))


def is_worked(text: str, problem: Any = None) -> bool:
    """Return whether a text has several steps, or is a sentence with an equation or an answer."""
    if isinstance(problem, str) and problem.strip() and problem.strip() in text:
        # This is a prompt, unless a solution follows the problem.
        return final_answer(text.rpartition(problem.strip())[2]) is not None
    has_a_result = _is_a_sentence(text) and ("=" in text or final_answer(text) is not None)
    return has_a_result or len(split_steps(text)) > 1


def _is_a_sentence(text: str) -> bool:
    return len(text.split(maxsplit=_FEWEST_WORDS)) >= _FEWEST_WORDS


def awaits_a_reply(value: Any) -> bool:
    """Return whether `value` is a chat in which the user spoke last, or the assistant never."""
    return is_chat(value) and ((chat := read_chat(value)).ends_with_the_user or not chat.turns)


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


def parsed(value: Any) -> Any:
    """Return the list that a cell holds as text, or else the cell. A faulty one is a bad row."""
    with suppress(InputError):
        return listed(value)
    return value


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
