"""`Layout`, which decides from a file's first rows what its columns hold, and reads its rows so.

This class reads problems and gold answers. Its subclasses add the solutions: `TraceLayout` as steps
with labels, and `SampleLayout` as whole samples for a search.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed, parsed
from gprm_jax.read.files.columns import (
    ID_NAMES,
    PROBLEM_NAMES,
    THOUGHT_NAME,
    WORDINGS,
    Fields,
    joined,
)
from gprm_jax.read.files.paths import rows_hint
from gprm_jax.read.files.sources import Source
from gprm_jax.read.gold import gold_columns, gold_in
from gprm_jax.read.labels import Scale
from gprm_jax.read.layouts.ambiguity import refuse_two_problems, texts_in
from gprm_jax.read.layouts.chats import BUDGET, chat_solution, is_chat, read_chat
from gprm_jax.read.layouts.head import Head
from gprm_jax.read.problems import Problem, Sampled, Solution
from gprm_jax.text.chat import chat_text
from gprm_jax.text.chat_markup import read_prompt, without_ending
from gprm_jax.text.thoughts import END_THINK, THINK, sections
from gprm_jax.text.trace import checked_problem, is_text

_API_REPLIES = ("response", "completion", "output", "content")  # a thought may stand beside these


class Prompt(NamedTuple):
    """A problem's text, and what the chat template around it did."""

    text: str | None = None  # None if it is read together with the solution
    was_rendered: bool = False
    opens_thought: bool = False


class Layout:
    """The columns that one file is read by. Where several are named, a row uses its first filled.

    Creating one raises InputError if the file has two readings of what the layout reads.
    """

    ids: tuple[str, ...] = ("id", "idx")
    name = ""  # of the public data set that was recognised
    is_labelled = False

    def __init__(self, head: Head, source: Source) -> None:
        self.head, self.columns, self.notes = head, source.columns, source.notes
        self.splitting = source.columns.splitting
        self.solutions = self._solution_columns()
        self.problem = self._problem_columns()
        self.gold: tuple[str, ...] = ()
        self.scales: dict[str, Scale] = {}  # for each column of labels
        names = (self.columns.given.get(name, name).rpartition(".")[2] for name in self.solutions)
        self._has_thoughts = any(name in _API_REPLIES for name in names)

    def used(self) -> list[str]:
        """Return the columns that are read, if a row has them."""
        problem = [*self.problem, *(["input"] if "instruction" in self.problem else [])]
        thought = [THOUGHT_NAME] if self._has_thoughts and not self.is_labelled else []
        return [*problem, *self.solutions, *self.ids, *self.gold, *thought]

    def find_gold(self) -> Self:
        """Choose the columns of the gold answer, among those that are not read as anything else."""
        if self.columns.gold:
            self.gold = ("gold",)
            return self
        taken = {*self.used(), *WORDINGS, *ID_NAMES, *self.columns.paths}
        taken |= self.columns.reached_by(["steps", "solutions"])
        solutions = {}
        for place, row in self.head.rows.items():
            value = parsed(next(filter(None, map(row.get, self.solutions)), None))
            if self._is_one_solution(value):
                solutions[place] = "\n\n".join(texts_in(value))
        unread = [name for name in self.head.names if name not in taken]
        self.gold = gold_columns(self.head, unread, solutions)
        return self

    def read(self, row: Fields, name: str) -> Problem:
        """Return what a row holds, under the id `name`.

        Raises InputError for a faulty row, and Dropped for one that is left out on purpose.
        """
        prompt = self._prompt(row)
        sampled = tuple(self._sampled(row, prompt, name))
        text = sampled[0].trace.problem if sampled and sampled[0].trace else prompt.text or ""
        gold = next(filter(None, (gold_in(row, each) for each in self.gold)), None)
        return Problem(name, self.head.file, text, gold, sampled, self.splitting)

    def id_of(self, row: Fields) -> str | None:
        """Return a row's own id, if it has one."""
        name = first_filled(row, self.ids)
        return None if name is None else str(row[name])

    def _solution_columns(self) -> tuple[str, ...]:
        """Return the columns of the solutions. Here, these are only chats that hold the problem."""
        return () if self.head.filled(WORDINGS) else self._chat_columns()

    def _chat_columns(self) -> tuple[str, ...]:
        return tuple(n for n in ("steps", "messages", "conversations") if self.head.any(n, is_chat))

    def _problem_columns(self) -> tuple[str, ...]:
        """Return the columns of the problem, or none if the chat that is the solution holds it."""
        if not (names := self.head.first_of(PROBLEM_NAMES)):
            is_the_prompt = "messages" not in self.solutions and self.head.any("messages", is_chat)
            return ("messages",) if is_the_prompt else ()
        if names[0] != "problem":
            refuse_two_problems(self.head)
        return names

    def _is_one_solution(self, value: Any) -> bool:
        """Return whether a cell holds one solution, whose own answer might pass for the gold."""
        return False

    def _sampled(self, row: Fields, prompt: Prompt, name: str) -> Sequence[Sampled]:
        """Return a row's solutions."""
        return ()

    def _task(self, chat: Any) -> str | None:
        """Return the problem of a row that has it only in the chat that is its solution."""
        return checked_problem(read_chat(chat).task(self.notes))

    def _prompt(self, row: Fields, column: str | None = None) -> Prompt:
        """Return a row's problem, without the markup of any chat template around it."""
        if not (column := column or next(filter(row.get, self.problem), None)):
            if not is_chat(chat := row.get(first_filled(row, self.solutions) or "")):
                raise missing(row, "problem", self.problem or PROBLEM_NAMES[:3])
            return Prompt(self._task(chat))
        value = joined([row[column], row.get("input")]) if column == "instruction" else row[column]
        rendered = read_prompt(value) if isinstance(value, str) else None
        value = rendered.messages if rendered else listed(value)
        is_messages = not isinstance(value, str) and is_chat(value)
        text = checked_problem(chat_text(value, self.notes) if is_messages else value)
        if rendered:
            return Prompt(text, True, rendered.opens_thought)
        return Prompt(text, opens_thought=text.rstrip().endswith(f"\n{THINK}"))

    def _solution(self, row: Fields, value: Any, prompt: Prompt, labels: Any = None) -> Solution:
        """Return one solution, given as a text, a list of steps or a chat."""
        if is_chat(value):
            most = self.columns.chat_characters or BUDGET
            given = Solution(prompt.text, value, labels, self.splitting)
            return chat_solution(given, row, most, self.notes)
        steps: Any = listed(value) or ()
        text = None
        if is_text(steps):
            steps = text = self._reply(row, without_ending(steps) if prompt.was_rendered else steps)
        elif not (isinstance(steps, list | tuple) and all(map(is_text, steps))):
            raise InputError(
                f"'steps' must be a text, a list of texts or a chat, not {value!r:.60}. Give "
                "the path to the texts with --steps-column, or with --solutions-column if they are "
                "several solutions."
            )
        if prompt.opens_thought and not _has_a_thought(whole := text or "\n\n".join(steps)):
            text = f"{THINK}\n{whole}"  # the thought never ended
            steps = text if self.splitting.thoughts == "drop" else steps
        return Solution(prompt.text, steps, labels, self.splitting, text)

    def _reply(self, row: Fields, text: str) -> str:
        """Return a reply's text, after the thought beside it unless only the text has labels."""
        separator = (self.splitting.separator or "").replace("\r\n", "\n")
        if separator not in text.replace("\r\n", "\n"):
            self.notes[f"texts in which the separator {separator!r} does not occur"] += 1
        thought = row.get(THOUGHT_NAME) if self._has_thoughts and not self.is_labelled else None
        if isinstance(thought, str) and thought.strip() and not _has_a_thought(text):
            return f"{THINK}\n{thought}\n{END_THINK}\n\n{text}"
        return text


class Golds(Layout):
    """The layout of a file of gold answers, in which a row with an id needs no problem."""

    def _prompt(self, row: Fields, column: str | None = None) -> Prompt:
        is_by_id = self.id_of(row) and not any(map(row.get, (*self.problem, *self.solutions)))
        return Prompt("") if is_by_id else super()._prompt(row, column)


class Wordings(Layout):
    """The layout of a list of problems to exclude, in which every wording of a problem counts."""

    def read(self, row: Fields, name: str) -> Problem:
        texts = (self._prompt(row, each).text or "" for each in self.problem if row.get(each))
        return replace(super().read(row, name), wordings=tuple(texts))

    def _problem_columns(self) -> tuple[str, ...]:
        return tuple(self.head.filled(WORDINGS))


def first_filled(row: Fields, names: Sequence[str]) -> str | None:
    """Return the first of the columns `names` that is not null in a row."""
    return next((name for name in names if row.get(name) is not None), None)


def missing(row: Fields, field: str, names: Sequence[str]) -> InputError:
    """Return the error for a row in which none of the columns `names` holds `field`."""
    if present := [name for name in names if name in row]:
        return InputError(f"{present[0]!r} is empty.")
    for_lists = " (--solutions-column for a list of whole solutions)" if field == "steps" else ""
    return InputError(
        f"{field!r} is missing; the columns are {list(row)[:20]}. Call one {' or '.join(names)}, "
        f"or name it with --{field}-column{for_lists}.{rows_hint(row)}"
    )


def each_solution(cell: Any) -> list[Any]:
    """Return the whole solutions in a cell, which may also hold just one."""
    solutions = listed(cell)
    return solutions if isinstance(solutions, list) and not is_chat(solutions) else [solutions]


def _has_a_thought(text: str) -> bool:
    return any(section.is_thought for section in sections(text))
