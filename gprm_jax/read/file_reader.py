"""Reading each row of one file into a `Problem`, by the layout that was decided for the file."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed, read_indices
from gprm_jax.read.files.columns import (
    PROBLEM_NAMES,
    THOUGHT_NAME,
    Fields,
    joined,
)
from gprm_jax.read.files.paths import rows_hint
from gprm_jax.read.files.row import Row
from gprm_jax.read.files.sources import Part, Source
from gprm_jax.read.gold import gold_in
from gprm_jax.read.labels import first_error_labels, has_a_minus, read_labels
from gprm_jax.read.layouts.ambiguity import REPLIES, refuse_two_solutions
from gprm_jax.read.layouts.chats import BUDGET, chat_fields, is_chat, read_chat
from gprm_jax.read.layouts.detection import (
    ANSWERS,
    FLAGS,
    OUTCOME,
    REWARDS,
    Wants,
    detect,
    is_nested,
)
from gprm_jax.read.layouts.head import Head
from gprm_jax.read.layouts.published import ANNOTATION, gsm8k_steps
from gprm_jax.read.problems import Problem, Sampled
from gprm_jax.text.chat import chat_text
from gprm_jax.text.chat_markup import read_prompt, without_ending
from gprm_jax.text.chat_parts import json_text
from gprm_jax.text.splitting import Splitting, cut, split_steps
from gprm_jax.text.thoughts import END_THINK, THINK, sections
from gprm_jax.text.trace import INDICES, NOTES, Trace, checked_problem, checked_steps, is_text


class _Prompt(NamedTuple):
    """A problem's text, and what the chat template around it did."""

    text: str | None = None  # None if the solution is a chat that holds the problem
    was_rendered: bool = False
    opens_thought: bool = False


class _Solution(NamedTuple):
    """A solution and its problem, before `steps`, a list or a text, is checked and split."""

    problem: str | None
    steps: Any
    labels: Any
    splitting: Splitting
    text: str | None = None  # all that was written, with the tags of its thought


class FileReader:
    """The reader of one file, which decides its layout from its first rows and says what it is."""

    def __init__(self, source: Source, part: Part, first_rows: Sequence[Row], wants: Wants) -> None:
        self._part, self._wants = part, wants
        self._columns, self._notes = source.columns, source.notes
        self._minus_ones: dict[str, bool] = {}
        readable = list(self._readable(first_rows))
        head = Head({row.place: fields for row, fields in readable})
        self._layout = layout = detect(head, self._columns, wants)
        self._unseen = [name for name in REPLIES if not head.any(name, bool)]
        if readable and (layout.read or layout.solutions or layout.gold or not wants.solutions):
            every = {name: value for row, _ in readable for name, value in row.fields().items()}
            used = [*layout.used(), *self._columns.paths.keys() & {"group"}]
            source.say_columns(used, every, layout.remark())

    def id_of(self, row: Fields) -> str | None:
        """Return a row's own id, if it has one."""
        name = _first_filled(row, self._layout.id)
        return None if name is None else str(row[name])

    def problem(self, row: Fields, name: str) -> Problem:
        """Return what a row holds, under the id `name`.

        Raises InputError for a faulty row, and Dropped for one that is left out on purpose.
        """
        layout, wants, splitting = self._layout, self._wants, self._columns.splitting
        column = _first_filled(row, layout.solutions)
        prompt = self._prompt(row, next((each for each in layout.problem if row.get(each)), None))
        if layout.read:
            sampled = tuple(map(Sampled.of, layout.read(row, name, splitting)))
        elif prompt.text is None and not (column and is_chat(row[column])):
            if not (wants.problem == "optional" and self.id_of(row)):
                raise _missing(row, "problem", layout.problem or PROBLEM_NAMES[:3])
            sampled = ()
        elif wants.solutions == "traces":
            sampled = self._traces(row, column, prompt, name)
        else:
            if column and prompt.text is None:
                prompt = _Prompt(checked_problem(read_chat(row[column]).task(self._notes)))
            sampled = self._samples(row, column, prompt) if wants.solutions and column else ()
        text = sampled[0].trace.problem if sampled and sampled[0].trace else prompt.text or ""
        gold = next(filter(None, (gold_in(row, each) for each in layout.gold)), None)
        others = layout.problem if wants.problem == "any" else ()
        wordings = (self._prompt(row, each).text for each in others if row.get(each))
        return Problem(
            name,
            str(self._part.path),
            text,
            gold,
            sampled,
            splitting,
            tuple(filter(None, wordings)),
        )

    def _readable(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Fields]]:
        for row in rows:
            with suppress(InputError):
                yield row, self._columns.renamed(row.fields())

    def _prompt(self, row: Fields, column: str | None) -> _Prompt:
        """Return the problem in a column, without the markup of any chat template around it."""
        if column is None:
            return _Prompt()
        value = joined([row[column], row.get("input")]) if column == "instruction" else row[column]
        rendered = read_prompt(value) if isinstance(value, str) else None
        value = rendered.messages if rendered else listed(value)
        is_messages = not isinstance(value, str) and is_chat(value)
        text = checked_problem(chat_text(value, self._notes) if is_messages else value)
        if rendered:
            return _Prompt(text, True, rendered.opens_thought)
        return _Prompt(text, opens_thought=text.rstrip().endswith(f"\n{THINK}"))

    def _solution(self, row: Fields, value: Any, prompt: _Prompt, labels: Any = None) -> _Solution:
        """Return one solution, given as a text, a list of steps or a chat."""
        splitting = self._columns.splitting
        if is_chat(value):
            chat = chat_fields(
                value,
                row,
                problem=prompt.text,
                labels=labels,
                max_characters=self._columns.chat_characters or BUDGET,
                notes=self._notes,
                drop_thoughts=splitting.thoughts == "drop",
            )
            if isinstance(chat["steps"], str):
                return _Solution(**chat, splitting=splitting, text=chat["steps"])
            # The turns' thoughts are dealt with, and their results may quote the tags.
            return _Solution(**chat, splitting=splitting.model_copy(update={"thoughts": "split"}))
        steps: Any = listed(value) or ()
        text = None
        if self._layout.name == "GSM8K":
            steps, text = [ANNOTATION.sub("", step) for step in gsm8k_steps(value)], value
        elif is_text(steps):
            steps = text = self._reply(row, without_ending(steps) if prompt.was_rendered else steps)
        elif not (isinstance(steps, list | tuple) and all(map(is_text, steps))):
            raise InputError(
                f"'steps' must be a text, a list of texts or a chat, not {value!r:.60}. Give "
                "the path to the texts with --steps-column, or with --solutions-column if they are "
                "several solutions."
            )
        if prompt.opens_thought and not _has_a_thought(whole := text or "\n\n".join(steps)):
            text = f"{THINK}\n{whole}"  # the thought never ended
            steps = text if splitting.thoughts == "drop" else steps
        return _Solution(prompt.text, steps, labels, splitting, text)

    def _reply(self, row: Fields, text: str) -> str:
        """Return a solution's text, after any thought that an API returned beside it."""
        separator = (self._columns.splitting.separator or "").replace("\r\n", "\n")
        if separator not in text.replace("\r\n", "\n"):
            self._notes[f"texts in which the separator {separator!r} does not occur"] += 1
        thought = row.get(THOUGHT_NAME) if self._layout.has_thoughts else None
        if isinstance(thought, str) and thought.strip() and not _has_a_thought(text):
            return f"{THINK}\n{thought}\n{END_THINK}\n\n{text}"
        return text

    def _traces(
        self, row: Fields, column: str | None, prompt: _Prompt, name: str
    ) -> tuple[Sampled, ...]:
        """Return a row's solutions as traces. Those of a list have their index added to the id."""
        layout = self._layout
        if column is None:
            raise _missing(row, "steps", layout.solutions or ("steps", "solution", "response"))
        if column not in ("steps", "solutions"):  # a rival may first appear further down the file
            refuse_two_solutions(row, column, [each for each in self._unseen if each in row])
        self._notes.update([layout.doubt] if layout.doubt else [])
        if layout.form == "one":
            return (self._trace(row, row[column], prompt, row.get(layout.labels), name),)
        solutions, found = _each(row[column]), []
        labels = self._labels_of_each(listed(row.get(layout.labels)), len(solutions))
        # What else the row says of steps is not about any one of its solutions.
        shared = {k: v for k, v in row.items() if k not in ("analyses", OUTCOME, *INDICES)}
        for index, (solution, own) in enumerate(zip(solutions, labels, strict=True)):
            if solution in (None, []) or (isinstance(solution, str) and not solution.strip()):
                self._notes["empty solutions, left out"] += 1
                continue
            try:
                found.append(self._trace(shared, solution, prompt, own, f"{name}-{index}"))
            except InputError as error:
                raise InputError(f"solution {index}: {error}") from None
        if not found:
            raise InputError(f"{self._columns.solutions!r} is empty.")
        return tuple(found)

    def _labels_of_each(self, labels: Any, count: int) -> list[Any]:
        """Return the labels of each solution's steps. A flag for a whole solution is no label."""
        is_first_error = self._layout.first_step is not None
        if (
            isinstance(labels, list)
            and len(labels) == count
            and (is_first_error or is_nested(labels))
        ):
            return labels
        if is_first_error or (self._columns.labels and labels is not None):
            what = "a first error" if is_first_error else "a list of step labels"
            raise InputError(
                f"{self._columns.given[self._layout.labels]!r} must hold {what} for each of the "
                f"{count} solutions."
            )
        return [None] * count

    def _trace(self, row: Fields, value: Any, prompt: _Prompt, given: Any, name: str) -> Sampled:
        layout = self._layout
        labels = self._labels(given, layout.labels) if layout.first_step is None else None
        solution = self._solution(row, value, prompt, labels)
        labels = solution.labels
        if layout.first_step is not None:
            if given is None and layout.name:  # only a column that the user names may be null
                raise InputError(f"{layout.labels!r} is empty.")
            labels = first_error_labels(given, layout.first_step, _count_of_steps(solution))
        fields = {
            "id": name,
            "problem": solution.problem,
            "steps": solution.steps,
            "labels": labels,
        }
        fields |= {"analyses": listed(row.get("analyses")), OUTCOME: self._outcome(row)}
        fields |= {} if labels is None else _indices(row)
        trace = Trace.from_dict(fields | _notes_in(row) | layout.notes, solution.splitting)
        if layout.is_all_right:  # given with the text, labels would have to fit both its readings
            vars(trace)["labels"] = (True,) * len(trace.steps)
        return Sampled.of(trace, solution.text)

    def _labels(self, value: Any, column: str) -> Any:
        def zero_is_neutral() -> bool:
            if is_neutral := self._has_minus_one(column):
                self._notes["rows whose 0 is no label, since the file marks wrong with -1"] += 1
            return is_neutral

        return read_labels(value, zero_is_neutral)

    def _has_minus_one(self, column: str) -> bool:
        """Return whether any row of the whole file has -1 in a column of labels."""
        if column not in self._minus_ones:
            rows = self._readable(self._part.read_again())
            self._minus_ones[column] = any(has_a_minus(fields.get(column)) for _, fields in rows)
        return self._minus_ones[column]

    def _outcome(self, row: Fields) -> bool | None:
        """Return a row's flag for its final answer, which a table may hold as text or a number."""
        try:
            return read_labels([row.get(OUTCOME)])[0]
        except InputError:
            self._notes[f"values of {OUTCOME!r} that are neither true nor false, ignored"] += 1
            return None

    def _samples(self, row: Fields, column: str, prompt: _Prompt) -> tuple[Sampled, ...]:
        """Return a row's whole solutions, with the flags, answers and rewards beside them."""
        layout = self._layout
        if layout.form == "objects":
            objects = [each for each in map(row.get, layout.solutions) if isinstance(each, dict)]
            values = [each.get("solution") for each in objects]
            row = {"labels": [each.get("is_correct") for each in objects]}
        else:
            values = _each(row[column]) if layout.form == "list" else [row[column]]
        flags, answers, rewards = (
            self._for_each(row, names, len(values)) for names in (FLAGS, ANSWERS, REWARDS)
        )
        if any(isinstance(each, list) and len(each) > 1 for each in rewards):
            self._notes["rows whose rewards are ignored, since a solution has several"] += 1
            rewards = [None] * len(values)
        samples = []
        for value, flag, answer, reward in zip(values, flags, answers, rewards, strict=True):
            solution = self._solution(row, value, prompt)
            split = split_steps if isinstance(solution.steps, str) else checked_steps
            steps = tuple(split(solution.steps, solution.splitting))
            answer = None if answer is None else str(answer)
            samples.append(Sampled(steps, flag, answer, _reward(reward), solution.text))
        return tuple(samples)

    def _for_each(self, row: Fields, names: Sequence[str], count: int) -> list[Any]:
        """Return the first of the columns `names` that has a value for each of `count` solutions.

        Unless the user names it, a single value describes the whole row, and a list beside a row's
        one solution describes its steps. Both are ignored.
        """
        for name in names:
            value, is_given = row.get(name), name in self._columns.given
            value = (
                read_labels(value) if name == "labels" and isinstance(value, str) else listed(value)
            )
            if value in (None, []) or not (is_given or isinstance(value, list)):
                continue
            value = value if isinstance(value, list) else [value]
            if len(value) == count:
                return self._labels(value, name) if name in FLAGS else value
            if is_given or self._layout.form != "one":
                raise InputError(f"{name!r} has {len(value)} entries for {count} solutions.")
        return [None] * count


def _first_filled(row: Fields, names: Sequence[str]) -> str | None:
    return next((name for name in names if row.get(name) is not None), None)


def _missing(row: Fields, field: str, names: Sequence[str]) -> InputError:
    if present := [name for name in names if name in row]:
        return InputError(f"{present[0]!r} is empty.")
    for_lists = " (--solutions-column for a list of whole solutions)" if field == "steps" else ""
    return InputError(
        f"{field!r} is missing; the columns are {list(row)[:20]}. Call one {' or '.join(names)}, "
        f"or name it with --{field}-column{for_lists}.{rows_hint(row)}"
    )


def _has_a_thought(text: str) -> bool:
    return any(section.is_thought for section in sections(text))


def _each(solutions: Any) -> list[Any]:
    """Return the whole solutions in a cell, which may also hold just one."""
    solutions = listed(solutions)
    return solutions if isinstance(solutions, list) and not is_chat(solutions) else [solutions]


def _count_of_steps(solution: _Solution) -> int:
    """Return the number of steps among which a first error was counted, if that is certain."""
    if not isinstance(solution.steps, str):
        return len(solution.steps)
    steps, splitting = cut(solution.steps, solution.splitting), solution.splitting
    is_chosen = splitting.separator or splitting.thoughts == "drop"
    if not is_chosen and len(cut(solution.steps, splitting, bare=True)) != len(steps):
        raise InputError(
            "the text's steps can be counted in two ways, so the first error's number is unclear. "
            "Give the steps as a list, or choose them with --separator or --thoughts drop."
        )
    return len(steps)


def _indices(row: Fields) -> Fields:
    """Return a row's fields that point at steps, which a table holds as text."""
    start = row.get("rewritten_from")
    start = int(start) if isinstance(start, str) and start.isdecimal() else start
    lists = {name: read_indices(row.get(name)) for name in ("targets", "wrong_verdicts")}
    return lists | {"rewritten_from": start}


def _notes_in(row: Fields) -> Fields:
    """Return a row's notes, such as `source`. A user's column of any type is kept, as JSON text."""
    return {name: json_text(row[name]) for name in NOTES if row.get(name) is not None}


def _reward(value: Any) -> float | None:
    """Return a reward, which may be alone in a list, or None if it is missing or NaN."""
    value = next(iter(value), None) if isinstance(value, list) else value
    try:
        return None if value is None or math.isnan(float(value)) else float(value)
    except (TypeError, ValueError):
        raise InputError(f"a reward must be a number, not {value!r:.60}.") from None
