"""Finding a problem, its gold answer and its stored solutions among the columns of one row."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import final_answer
from gprm_jax.grade.boxes import last_boxed
from gprm_jax.read.files.cells import listed, read_labels
from gprm_jax.read.files.columns import USUAL_NAMES, Columns, Fields, joined
from gprm_jax.read.layouts.chats import BUDGET, chat_fields, is_chat
from gprm_jax.text.chat import Conversation, chat_text
from gprm_jax.text.splitting import split_steps
from gprm_jax.text.trace import checked_steps, is_text

_GOLDS = ("final_answer", "gt", "ground_truth", "expected_answer", "answer")
_SOLUTIONS = ("solutions", "code", "steps")  # the first takes priority over the rest
# These are read only if none of the above is present, and only if they agree with each other.
_OTHER_SOLUTIONS = ("completions", "responses", "generations", "response", "completion")
_CHATS = ("messages", "conversations")


@dataclass(frozen=True)
class Sampled:
    """A solution from the input file, with any right/wrong flag, answer and reward stored there."""

    steps: tuple[str, ...]
    is_right: bool | None = None
    answer: str | None = None
    reward: float | None = None
    text: str | None = None  # the text that was split into the steps, if any
    pred_score: Any = None  # as the file has it; an earlier version hashed its first number


class ProblemRow:
    """One row of a file of problems. Its methods add the columns that they read to `used`."""

    def __init__(
        self, row: Fields, columns: Columns, used: dict[str, None], notes: Counter[str]
    ) -> None:
        self._row, self._fields = row, columns.renamed(row)
        self._columns, self._used, self._notes = columns, used, notes

    def id(self) -> Any:
        """Return the row's id, or None."""
        return self._first("id", "idx")

    def problem(self) -> Any:
        """Return the problem's text, or None."""
        problem = self._first(*USUAL_NAMES["problem"])
        if problem is not None:
            return chat_text(listed(problem), self._notes) if is_chat(problem) else problem
        if self._fields.get("instruction"):
            return joined([self._first("instruction"), self._first("input")])
        for name in ("steps", *_CHATS):
            if is_chat(self._fields.get(name)):
                return self._chat(self._first(name)).task(self._notes)
        return None

    def gold(self) -> str | None:
        """Return the first gold answer that is not blank, or None."""
        if "gold" in self._columns.given:
            return gold_text(self._first("gold"))
        # A column that the user names as the model's solution is not the reference.
        taken = self._columns.reached_by(["steps", "solutions"])
        row = {name: value for name, value in self._fields.items() if name not in taken}
        worked, verl = row.get("solution"), row.get("reward_model")
        golds = {name: row.get(name) for name in _GOLDS} | {
            "solution": last_boxed(worked) if isinstance(worked, str) else None,
            "reward_model": verl.get("ground_truth") if isinstance(verl, dict) else None,
            "gold": row.get("gold"),
        }
        for name, value in golds.items():
            if gold := gold_text(value):
                self._used[name] = None
                return gold
        return None

    def sampled(self, is_needed: bool) -> tuple[Sampled, ...]:
        """Return the stored solutions. Unless they are needed, their columns count as ignored."""
        reader = self if is_needed else ProblemRow(self._row, self._columns, {}, Counter())
        return (
            reader._nested(is_flagged=True)
            or reader._parallel(is_needed)
            or reader._nested(is_flagged=False)
        )

    def _nested(self, is_flagged: bool) -> tuple[Sampled, ...]:
        """Return the solutions that are objects in columns of their own, as in GSM8K's samples.

        An object with no flag that also holds the problem is a copy of a data set's row, and its
        solution is the reference.
        """
        if {"solutions", "steps"} & self._columns.given.keys():
            return ()
        named = {k: v for k, v in self._fields.items() if isinstance(v, dict) and "solution" in v}
        if is_flagged and not any("is_correct" in each for each in named.values()):
            return ()
        named = {
            k: v
            for k, v in named.items()
            if "is_correct" in v or v.keys().isdisjoint(USUAL_NAMES["problem"])
        }
        self._used |= dict.fromkeys(named)
        return tuple(
            replace(self._solution(each["solution"]), is_right=_flag(each.get("is_correct")))
            for each in named.values()
        )

    def _parallel(self, is_needed: bool) -> tuple[Sampled, ...]:
        """Return the solutions in one column, with the flags, answers and rewards in others."""
        solutions = self._solutions(is_needed)
        if not solutions:
            return ()
        flags, answers, rewards = (
            self._for_each(len(solutions), *names)
            for names in [("labels", "score"), ("pred",), ("pred_score", "agg_scores")]
        )
        pred_scores = self._for_each(len(solutions), "pred_score")
        if any(isinstance(each, list) and len(each) > 1 for each in rewards):
            self._notes["rows whose rewards are ignored, since a solution has several"] += 1
            rewards = [None] * len(solutions)
        return tuple(
            replace(
                self._solution(solution),
                is_right=_flag(flag),
                answer=None if answer is None else str(answer),
                reward=_reward(reward),
                pred_score=pred_score,
            )
            for solution, flag, answer, reward, pred_score in zip(
                solutions, flags, answers, rewards, pred_scores, strict=True
            )
        )

    def _solutions(self, is_needed: bool) -> list[Any]:
        """Return the row's solutions, each as a text, a list of steps or a chat."""
        given = [name for name in ("solutions", "steps") if name in self._columns.given]
        filled = [name for name in given or _SOLUTIONS if self._fields.get(name) is not None]
        if is_needed and not (given or filled):
            filled = self._other_solutions()
        if not filled:
            return []
        name, value = filled[0], listed(self._first(filled[0]))
        if not isinstance(value, list) or is_chat(value):
            return [value] if value else []
        if name == "steps" and any(isinstance(each, str) for each in value):
            if given:
                return [value]
            raise InputError(
                "'steps' is a list of texts. Give --solutions-column steps if each is a whole "
                "solution, or --steps-column steps if they are the steps of one."
            )
        return value

    def _other_solutions(self) -> list[str]:
        """Return the filled columns among `_OTHER_SOLUTIONS`, if they have only one reading."""
        row = self._fields
        filled = [name for name in _OTHER_SOLUTIONS if row.get(name)]
        if rivals := [name for name in filled if row[name] != row[filled[0]]]:
            raise InputError(
                f"both {filled[0]!r} and {rivals[0]!r} could hold the solutions. "
                "Choose with --solutions-column."
            )
        if "completions" in filled and row.get("labels") is not None:
            raise InputError(
                "beside 'labels', 'completions' may be the steps of one solution, as in TRL's "
                "layout. Say which with --solutions-column or --steps-column."
            )
        chats = (name for name in _CHATS if is_chat(row.get(name)))
        return filled or [name for name in chats if self._chat(row[name]).turns]

    def _chat(self, value: Any) -> Conversation:
        return Conversation.read(listed(value), Counter())

    def _solution(self, value: Any) -> Sampled:
        if not isinstance(value, str) and is_chat(value):
            value = chat_fields(
                value,
                {},
                problem=self.problem(),
                max_characters=self._columns.chat_characters or BUDGET,
                notes=self._notes,
                drop_thoughts=self._columns.splitting.thoughts == "drop",
            )["steps"]
        if is_text(value):
            return Sampled(tuple(split_steps(value, self._columns.splitting)), text=value)
        if value and not (isinstance(value, list) and all(map(is_text, value))):
            raise InputError(
                f"a solution must be a text, a list of steps or a chat, not {value!r:.60}. "
                "Give the path to the texts with --solutions-column."
            )
        return Sampled(checked_steps(value or (), self._columns.splitting))

    def _for_each(self, count: int, *names: str) -> list[Any]:
        """Return the first of the columns `names` that has a value for each of `count` solutions.

        A single value beside several solutions describes the whole row, and is ignored.
        """
        for name in names:
            value, is_given = self._fields.get(name), name in self._columns.given
            if name == "labels" and isinstance(value, str):
                value = read_labels(value)
            value = listed(value)
            if value is None or value == []:
                continue
            if not isinstance(value, list):
                if not is_given:
                    continue
                value = [value]
            if len(value) != count:
                if "steps" in self._columns.given and not is_given:
                    continue  # it describes the steps of the one solution, or other solutions
                raise InputError(f"{name!r} has {len(value)} entries for {count} solutions.")
            self._used[name] = None
            return value
        return [None] * count

    def _first(self, *names: str) -> Any:
        """Return the value in the first of the columns `names` that has one, or None."""
        for name in names:
            if self._fields.get(name) is not None:
                self._used[name] = None
                return self._fields[name]
        return None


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


def _flag(value: Any) -> bool | None:
    if value not in (None, 0, 1):
        raise InputError(f"a right/wrong flag must be true or false, not {value!r}.")
    return None if value is None else bool(value)


def _reward(value: Any) -> float | None:
    """Return a reward, which may be alone in a list, or None if it is missing or NaN."""
    value = next(iter(value), None) if isinstance(value, list) else value
    return None if value is None or math.isnan(float(value)) else float(value)
