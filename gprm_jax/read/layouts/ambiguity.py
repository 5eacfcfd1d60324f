"""Noticing that a row has two readings, between which only the user can choose.

The evidence is in the columns' names and in their texts. One row can mislead, so the caller weighs
the evidence of many.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed
from gprm_jax.read.files.columns import USUAL_NAMES, NamedRow
from gprm_jax.read.layouts.chats import is_chat
from gprm_jax.read.layouts.detection import (
    REPLY_COLUMNS,
    fixed_layout,
    problem_columns,
    read_chat,
    solution_column,
    unsaid_replies,
)
from gprm_jax.text.splitting import split_steps

# The names of these columns do not suggest a reference, as `solution` or `answer` may.
_REPLIES = ("response", "completion", "completions", "generated_solution", "messages")

# These patterns match the words of a column's name.
_CONDITION = re.compile(r" (with|without|after|given) .*")  # as in `response_with_hint`
_SOMETHING_ELSE = re.compile(
    r"\b(gold(en)?|gt|ref(erence)?|truth|true|target(?! model| llm)|expected|correct(ed)?|official"
    r"|canonical|input|example|option|choice$|tool|rubric|label|feedback|critique|critic|comment"
    r"|note|review|analys[ie]|reason|error|judge|judge?ment|grader|verifier|verification"
    r"|(source|starter|test) code)s?\b"
)
# Such a word may also say how a solution was asked for, as in `zero_shot_cot`.
_OF_A_PROMPT = re.compile(
    r"\b(problem|question|query|prompt|instruction|system|context|passage|shot|hint)s?\b"
)
_LANGUAGE = re.compile(r"en|zh|cn|de|es|fr|it|ja|ko|pt|ru|ar|hi|vi|english|chinese|translat\w+")
_BY_A_MODEL = re.compile(
    r"\b(generat(ed|ions?)|pred(ict(ed|ions?)?)?s?|rollouts?)\b"
    r"|\b(model|llm|student) (answer|output|response|completion|solution)"
)
_A_REPLY = re.compile(r"\b(resp(onse)?|completion|reply|output|attempt|sample|candidate)s?\b")
_A_SOLUTION = re.compile(rf"{_A_REPLY.pattern}|\b(solution|code|cot|reasoning)s?\b")

_FINAL_ANSWER = re.compile(
    r"\\boxed\s*\{\s*[^\s}]|\banswer(?: is\b|:)|答案[是为：]|^#### *\S+$", re.I | re.M
)
_FIRST_STEP = re.compile(r"^[\W_]{0,9}step 1\b(?!\.\d)", re.I | re.M)
_SECOND_STEP = re.compile(r"[\W_]{0,9}step 2\b", re.I)
_GOES_ON = re.compile(r"\W{0,9}(then|next|now|finally|therefore|thus|hence)\b", re.I)
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
# Thai, Japanese and Chinese have no spaces, so two of their characters count as a word.
_UNSPACED = r"\u0e00-\u0e7f\u3040-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")
_FEWEST_WORDS = 6  # a text with fewer, on one line, is a final answer and no solution


def refusal_for(row: NamedRow) -> str | None:
    """Return why a row has two readings and which flags decide, or None if it has only one."""
    if row.columns.steps or row.columns.solutions or fixed_layout(row):
        return None
    with suppress(InputError):  # reading the row will report the error
        column = solution_column(row)
        # The name `steps` says what the column holds, as --steps-column does.
        if column == "steps":
            return None
        if rival := _rival(row, column) or _reply_to_the_chat(row, column):
            return (
                f"both {column!r} and {rival!r} could be the solution. Choose with --steps-column, "
                "or with --solutions-column for a list of whole solutions."
            )
        if _lists_solutions(row, listed(row[column])):
            return (
                f"{column!r} could list whole solutions or the steps of one. Say which with "
                f"--solutions-column {column} or --steps-column {column}."
            )
    return None


def warning_for(row: NamedRow) -> str | None:
    """Return a warning if the flag that the user gave seems to take whole solutions for steps."""
    with suppress(InputError):
        if row.columns.steps and _lists_solutions(row, listed(row["steps"])):
            return "lists read as steps that may be whole solutions (see --solutions-column)"
        solutions = listed(row["solutions"]) if row.columns.solutions else None
        if isinstance(solutions, list) and any(_lists_solutions(row, each) for each in solutions):
            return "inner lists read as steps that may be whole solutions (add [] to the path)"
    return None


def _rival(row: NamedRow, column: str) -> str | None:
    """Return another column with a worked solution or a chat, which `column` does not repeat."""
    problems = problem_columns(row, column)
    others = [name for name in row if name not in (column, *problems)]
    if "####" in str(row.get("answer")):  # GSM8K's reference
        others = [name for name in others if name != "answer"]
    problem = next((row[name] for name in problems if isinstance(row.get(name), str)), "")
    for name in others:
        if _is_a_translation(name, column):
            continue
        if not is_chat(row[column]) and _is_another_chat(row, name, column):
            return name
        texts = list(_texts(row[name], name))
        worked = [text for path, text in texts if _is_a_solution(path, text, problem, column)]
        if worked and not _repeats(worked, [text for _, text in _texts(row[column], column)]):
            return name
    return None


def _reply_to_the_chat(row: NamedRow, column: str) -> str | None:
    """Return a column that may answer the user's last message, which the chat leaves unanswered."""
    names = [name for name in (*USUAL_NAMES["steps"], *REPLY_COLUMNS, "responses") if name in row]
    if column == "messages" and names and read_chat(row[column]).ends_with_the_user:
        return next(iter(unsaid_replies(row, names)), None)
    return None


def _is_another_chat(row: NamedRow, name: str, column: str) -> bool:
    """Return whether `name` holds a chat in which the assistant does more than give `column`."""
    if not is_chat(row[name]) or _names_something_else(_words_of(name)):
        return False
    turns = [turn.text for turn in read_chat(row[name]).turns]
    return len(turns) > 1 or not _repeats(turns, [text for _, text in _texts(row[column], column)])


def _is_a_translation(name: str, column: str) -> bool:
    """Return whether a name is that of `column` with a language added, as `solution_zh` is."""
    words = _words_of(name)
    rest = words.replace(_words_of(column), "").strip()
    return rest != words and bool(_LANGUAGE.fullmatch(rest))


def _words_of(path: str) -> str:
    """Return the words of a column's name or path, in lower case and with spaces between them."""
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", path)).lower()


def _names_something_else(words: str) -> bool:
    """Return whether a name is that of a reference, a comment or a part of the prompt."""
    words = _CONDITION.sub("", words)
    names_a_solution = _A_SOLUTION.search(words) or _BY_A_MODEL.search(words)
    last_word = words.rpartition(" ")[2]
    is_a_prompt = _OF_A_PROMPT.search(last_word if names_a_solution else words)
    return bool(is_a_prompt or _SOMETHING_ELSE.search(words))


def _texts(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield every text within a value, with the keys that lead to it."""
    with suppress(InputError):
        value = listed(value)
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, path)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _texts(each, f"{path} {key}")


def _is_a_solution(path: str, text: str, problem: str, column: str) -> bool:
    """Return whether a text has as good a claim to be the solution as `column` has."""
    if problem.strip():  # a prompt may hold worked examples before the problem
        text = text.rpartition(problem.strip())[2]
    if not _is_worked(text):
        return False
    words = _words_of(path)
    if _names_something_else(words):
        return False
    if _BY_A_MODEL.search(words) or (column == "messages" and path in _REPLIES):
        return True
    if column in _REPLIES:
        return bool(_A_REPLY.search(words))
    is_a_calculation = text.count("=") > 1 and "\n" in text.strip()
    is_marked = _FINAL_ANSWER.search(text) or _FIRST_STEP.search(text)
    return bool(_A_SOLUTION.search(words) or is_marked or is_a_calculation)


def _is_worked(text: str) -> bool:
    """Return whether a text is long enough to be more than a final answer."""
    words = list(islice(_WORD.finditer(text), _FEWEST_WORDS))
    return len(words) >= _FEWEST_WORDS or "\n" in text.strip() or text.count("=") > 1


def _repeats(texts: list[str], solution: list[str]) -> bool:
    """Return whether `texts` are parts of the solution, or one of them holds all of it."""
    whole = "".join("".join(solution).split())
    squeezed = ["".join(text.split()) for text in texts]
    if all(text in whole for text in squeezed):
        return True
    # Any text may happen to hold a bare answer.
    return _is_worked("\n".join(solution)) and any(whole in text for text in squeezed)


def _lists_solutions(row: NamedRow, value: Any) -> bool:
    """Return whether `value` is a list of texts that look like whole solutions.

    Steps go on from each other, while solutions each start afresh and reach an answer.
    """
    if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        return False
    texts = [text.strip() for text in value if text.strip()]
    is_labelled = row.get("labels") is not None or isinstance(row.get("label"), list)
    if len(texts) < 2:
        return bool(texts) and not is_labelled and "\n" in texts[0]
    if sum(bool(_FIRST_STEP.search(text)) for text in texts) > 1:
        return True
    if _SECOND_STEP.match(texts[1]):
        return False
    # The last two steps of one solution often both state its answer.
    concluded = [bool(_FINAL_ANSWER.search(text)) for text in texts]
    if concluded[0] and sum(concluded) > len(texts) / 2:
        return True
    if is_labelled or sum(_goes_on(*pair) for pair in pairwise(texts)) >= len(texts) // 2:
        return False
    # A lead-in and its line are one step, unless every text starts from the same numbers.
    same_numbers = len({tuple(_NUMBER.findall(text)[:2]) for text in texts}) == 1
    has_steps = all("\n" in text and (same_numbers or len(split_steps(text)) > 1) for text in texts)
    starts_alike = len({tuple(text.split()[:3]) for text in texts}) <= len(texts) / 2
    # If only the last text concludes, the others lead up to it.
    return (has_steps or starts_alike) and (any(concluded[:-1]) or not concluded[-1])


def _goes_on(before: str, text: str) -> bool:
    """Return whether a text goes on from the one before it, in words or by using its result."""
    earlier, numbers = _NUMBER.findall(before), _NUMBER.findall(text)
    # Another solution of the same problem starts from the same numbers, or ends at the same one.
    is_afresh = earlier[:2] == numbers[:2] or earlier[-1:] == numbers[-1:]
    uses_its_result = bool(earlier) and earlier[-1] in numbers[:2] and not is_afresh
    return uses_its_result or bool(_GOES_ON.match(text))
