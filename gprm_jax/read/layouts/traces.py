"""The layout of a file of solutions that are read as traces: steps, with labels if it has any."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import is_a_list, listed, parsed, read_indices
from gprm_jax.read.files.columns import (
    ID_NAMES,
    NOT_SOLUTIONS,
    PROBLEM_NAMES,
    REPLIES,
    SOLUTION_NAMES,
    Fields,
)
from gprm_jax.read.files.sources import Source
from gprm_jax.read.labels import Scale, first_error_labels, read_labels
from gprm_jax.read.layouts import ambiguity
from gprm_jax.read.layouts.chats import awaits_a_reply, has_a_reply, is_chat, opens_with_a_user
from gprm_jax.read.layouts.head import Head
from gprm_jax.read.layouts.layout import Layout, Prompt, each_solution, first_filled, missing
from gprm_jax.read.problems import Sampled
from gprm_jax.text.chat import SYSTEM_COLUMNS, TOOLS_COLUMNS
from gprm_jax.text.chat_parts import json_text
from gprm_jax.text.trace import INDICES, NOTES, Trace, step_counts

OUTCOME = "final_answer_correct"


class TraceLayout(Layout):
    """A row has one solution or, with --solutions-column, a list of them."""

    ids: tuple[str, ...] = ("id",)

    def __init__(self, head: Head, source: Source) -> None:
        super().__init__(head, source)
        self.labels = self._labels_column()
        self.first_step = self.columns.first_step  # if set, `labels` numbers the first wrong step
        self.is_labelled = bool(head.values(self.labels)) or self.first_step is not None
        if self.first_step is None:
            self.scales[self.labels] = Scale(head.values(self.labels))
        self.assumed: Fields = {}  # what is known of every row of a public data set
        self._signature: set[str] = set()  # its columns, if all its solutions are right
        self._doubt = self._doubt_about_the_flag()
        self._unseen = [name for name in REPLIES if not head.any(name, bool)]
        if not (self.columns.steps or self.columns.solutions):
            self._refuse_two_readings()

    def used(self) -> list[str]:
        used = super().used()
        if any(self.head.any(name, is_chat) for name in self.solutions):
            used += [*SYSTEM_COLUMNS, *TOOLS_COLUMNS]
        if not self.columns.solutions:
            used += [self.labels, "analyses", OUTCOME, *(INDICES if self.is_labelled else ())]
        elif self.labels in self.columns.given or self.head.any(self.labels, _is_nested):
            used.append(self.labels)
        return [*used, *NOTES]

    def assume_right(self, name: str, signature: set[str], labelled_by: str) -> None:
        """Label every step right, if the file has the columns of that data set and no other.

        Any further column could say that the solutions are a model's attempts.
        """
        harmless = {*ID_NAMES, *self.columns.paths}
        filled = set(self.head.filled(self.head.names))
        if filled - harmless == signature and "labels" not in self.head.names:
            self.name = f"{name}, so every step is labelled right"
            self.assumed = {"source": name, "labelled_by": labelled_by}
            self._signature = signature | harmless

    def _solution_columns(self) -> tuple[str, ...]:
        """Return the column of the solution: as named, by its usual name, or else any chat."""
        head = self.head
        if self.columns.steps or self.columns.solutions:
            return ("steps" if self.columns.steps else "solutions",)
        is_the_prompt = _messages_are_the_prompt(head)
        names = [name for name in SOLUTION_NAMES if name != "messages" or not is_the_prompt]
        names += [name for name in self._free_columns() if head.any(name, has_a_reply)]
        if not head.filled(names) and head.most("answer", lambda v: ambiguity.is_worked(str(v))):
            return ("answer",)
        return head.first_of(dict.fromkeys(names))

    def _free_columns(self) -> list[str]:
        """Return the columns that have no other part to play, by their names or by the flags."""
        named = self.columns.paths.keys()
        taken = NOT_SOLUTIONS | self.columns.reached_by(named) | named
        taken |= {"messages"} if _messages_are_the_prompt(self.head) else set()
        return [name for name in self.head.names if name not in taken]

    def _problem_columns(self) -> tuple[str, ...]:
        """Prefer the task in a solution's chat to any column but `problem`."""
        solutions = [value for name in self.solutions for value in self.head.values(name)]
        have_tasks = solutions and all(map(opens_with_a_user, solutions))
        return () if have_tasks and not self.head.values("problem") else super()._problem_columns()

    def _labels_column(self) -> str:
        """Return the column of the labels. A `label` counts only if it has one for each step."""
        if self.columns.first_error or self.columns.labels:
            return "first_error" if self.columns.first_error else "labels"
        if names := self.head.filled(["labels", "step_labels"]):
            return names[0]
        rows = () if self.columns.solutions else self.head.rows.values()
        pairs = ((row.get("label"), row.get(name)) for row in rows for name in self.solutions)
        return "label" if any(self._labels_each_step(*pair) for pair in pairs) else "labels"

    def _labels_each_step(self, label: Any, solution: Any) -> bool:
        with suppress(InputError):
            if isinstance(labels := read_labels(label), list) and (
                len(labels) > 1 or "[" in str(label)
            ):
                is_certain = isinstance(label, list) or is_chat(solution)
                return is_certain or len(labels) in step_counts(parsed(solution), self.splitting)
        return False

    def _refuse_two_readings(self) -> None:
        """Raise InputError if another column could be the solution, or a list holds several."""
        head = self.head
        others = [name for name in self._free_columns() if name not in self.solutions]
        if head.any("answer", ambiguity.has_gsm8k_result):  # this is a reference
            others = [name for name in others if name != "answer"]
        for name in self.solutions:
            if name != "steps":  # that name says what the column holds, as --steps-column does
                head.check(ambiguity.refuse_two_solutions, name, others)
                # Only step labels, or the name `solution`, show that a list's texts are steps.
                are_steps = self.is_labelled or name == "solution"
                if not are_steps or ambiguity.are_whole(head.values(name), self.is_labelled):
                    head.check(ambiguity.refuse_a_list, name)
            elif all(str(value).isdecimal() for value in head.values(name)):
                for usual in head.filled(n for n in SOLUTION_NAMES if n in others):
                    raise InputError(
                        f"'steps' is a number. If {usual!r} is the solution, give --steps-column."
                    )

    def _doubt_about_the_flag(self) -> list[str]:
        """Return a warning if the user's flag seems to take whole solutions for steps."""
        if self.columns.steps and ambiguity.are_whole(self.head.values("steps"), self.is_labelled):
            return ["lists read as steps that may be whole solutions (see --solutions-column)"]
        inner = chain.from_iterable(map(parsed, filter(is_a_list, self.head.values("solutions"))))
        if self.columns.solutions and ambiguity.are_whole(inner, self.is_labelled):
            return ["inner lists read as steps that may be whole solutions (add [] to the path)"]
        return []

    def _is_one_solution(self, value: Any) -> bool:
        return not self.columns.solutions or isinstance(value, str) or is_chat(value)

    def _task(self, chat: Any) -> None:
        """Leave the task to `chat_solution`, which adds the tools and shortens it."""

    def _sampled(self, row: Fields, prompt: Prompt, name: str) -> Sequence[Sampled]:
        if not (column := first_filled(row, self.solutions)):
            raise missing(row, "steps", self.solutions or ("steps", "solution", "response"))
        if column not in ("steps", "solutions"):  # a rival may first appear further down the file
            ambiguity.refuse_two_solutions(row, column, [n for n in self._unseen if n in row])
        if self._signature and (further := first_filled(row, sorted(row.keys() - self._signature))):
            raise InputError(
                f"the first rows are {self.assumed['source']}'s, and count as right, but this one "
                f"also has {further!r}. To assume no labels, give --steps-column {column}."
            )
        self.notes.update(self._doubt)
        if self.columns.solutions:
            return self._traces(row, prompt, name)
        return [self._trace(row, row[column], prompt, row.get(self.labels), name)]

    def _traces(self, row: Fields, prompt: Prompt, name: str) -> list[Sampled]:
        """Return a trace for each solution in a row's list, with its index added to the id."""
        solutions, found = each_solution(row["solutions"]), []
        labels = self._labels_of_each(listed(row.get(self.labels)), len(solutions))
        # What else the row says of steps is not about any one of its solutions.
        shared = {k: v for k, v in row.items() if k not in ("analyses", OUTCOME, *INDICES)}
        for index, (solution, own) in enumerate(zip(solutions, labels, strict=True)):
            if solution in (None, []) or (isinstance(solution, str) and not solution.strip()):
                self.notes["empty solutions, left out"] += 1
                continue
            try:
                found.append(self._trace(shared, solution, prompt, own, f"{name}-{index}"))
            except InputError as error:
                raise InputError(f"solution {index}: {error}") from None
        if not found:
            raise InputError(f"{self.columns.solutions!r} is empty.")
        return found

    def _labels_of_each(self, labels: Any, count: int) -> list[Any]:
        """Return the labels of each solution's steps. A flag for a whole solution is no label."""
        is_first_error = self.first_step is not None
        has_one_each = isinstance(labels, list) and len(labels) == count
        if has_one_each and (is_first_error or _is_nested(labels)):
            return labels
        if is_first_error or (self.columns.labels and labels is not None):
            what = "a first error" if is_first_error else "a list of step labels"
            given = self.columns.given[self.labels]
            raise InputError(f"{given!r} must hold {what} for each of the {count} solutions.")
        return [None] * count

    def _trace(self, row: Fields, value: Any, prompt: Prompt, given: Any, name: str) -> Sampled:
        """Return the solution `value` as a trace, with the labels that are `given`."""
        if self.first_step is None:
            labels = self.scales[self.labels].read(given, self.notes)
            problem, steps, labels, splitting, text = self._solution(row, value, prompt, labels)
        elif given is None and self.name:  # only a column that the user names may be null
            raise InputError(f"{self.labels!r} is empty.")
        else:
            problem, steps, _, splitting, text = self._solution(row, value, prompt)
            labels = first_error_labels(given, self.first_step, step_counts(steps, splitting))
        fields = {"id": name, "problem": problem, "steps": steps, "labels": labels}
        fields |= {"analyses": listed(row.get("analyses")), OUTCOME: self._outcome(row)}
        fields |= {} if labels is None else _indices(row)
        # A user's own column with the name of a note may have any type.
        fields |= {note: json_text(row[note]) for note in NOTES if row.get(note) is not None}
        trace = Trace.from_dict(fields | self.assumed, splitting)
        if self._signature:  # given with the text, labels would have to fit both its readings
            vars(trace)["labels"] = (True,) * len(trace.steps)
        return Sampled.of(trace, text)

    def _outcome(self, row: Fields) -> bool | None:
        """Return a row's flag for its final answer, which a table may hold as text or a number."""
        try:
            return read_labels([row.get(OUTCOME)])[0]
        except InputError:
            self.notes[f"values of {OUTCOME!r} that are neither true nor false, ignored"] += 1
            return None


def _messages_are_the_prompt(head: Head) -> bool:
    """Return whether a file's `messages` are only the prompts of solutions in another column."""
    chats, replies = head.values("messages"), head.filled(set(SOLUTION_NAMES) - {"messages"})
    if not (chats and replies and all(map(awaits_a_reply, chats))):
        return False
    if not any(map(has_a_reply, chats)):
        return True
    return not head.filled([*PROBLEM_NAMES, "solution"]) and any(
        ambiguity.texts_in(row.get(name)) not in ([], ambiguity.texts_in(row.get("messages"))[-1:])
        for row in head.rows.values()
        for name in replies
    )


def _is_nested(labels: Any) -> bool:
    """Return whether `labels` has a list for each solution, as opposed to a flag for each."""
    return is_a_list(labels) and all(isinstance(each, list | None) for each in parsed(labels))


def _indices(row: Fields) -> Fields:
    """Return a row's fields that point at steps, which a table holds as text."""
    start = row.get("rewritten_from")
    start = int(start) if isinstance(start, str) and start.isdecimal() else start
    lists = {name: read_indices(row.get(name)) for name in ("targets", "wrong_verdicts")}
    return lists | {"rewritten_from": start}
