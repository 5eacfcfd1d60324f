"""The layout of a file for a search: whole solutions, each with any flag, answer and reward."""

import math
from collections.abc import Sequence
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import is_a_list, listed
from gprm_jax.read.files.columns import SAMPLED_REPLIES, SAMPLES_NAMES, Fields
from gprm_jax.read.files.sources import Source
from gprm_jax.read.labels import Scale, read_labels
from gprm_jax.read.layouts.ambiguity import refuse_a_list, refuse_two_solutions
from gprm_jax.read.layouts.chats import has_a_reply, is_chat
from gprm_jax.read.layouts.head import Head
from gprm_jax.read.layouts.layout import Layout, Prompt, each_solution, first_filled
from gprm_jax.read.problems import Sampled
from gprm_jax.text.splitting import split_steps
from gprm_jax.text.trace import checked_steps

# Each of these columns has a value for every sample.
_FLAGS, _ANSWERS, _REWARDS = ("labels", "score"), ("pred",), ("pred_score", "agg_scores")


class SampleLayout(Layout):
    """A row has a list of samples, a single one, or a column with an object for each."""

    def __init__(self, head: Head, source: Source) -> None:
        columns = source.columns
        # A first error is counted among the steps of a row's one solution.
        self._is_single = bool(columns.steps or columns.first_error) and not columns.solutions
        self._objects = [name for name in head.names if head.any(name, _is_an_object)]
        if self._is_single or columns.solutions:
            self._objects = []
        super().__init__(head, source)
        self.scales = {name: Scale(head.values(name)) for name in self.used() if name in _FLAGS}

    def used(self) -> list[str]:
        beside = () if self._objects else (*_FLAGS, *_ANSWERS, *_REWARDS)
        given = self.columns.given
        return [*super().used(), *(n for n in beside if n in given or self.head.any(n, is_a_list))]

    def _solution_columns(self) -> tuple[str, ...]:
        head = self.head
        if self.columns.steps or self.columns.solutions:
            return ("steps" if self.columns.steps else "solutions",)
        if self._objects:
            return tuple(self._objects)
        chats = (name for name in self._chat_columns() if head.any(name, has_a_reply))
        for name in (names := head.first_of([*SAMPLES_NAMES, *chats])):
            # TRL's layout has the steps of one solution in `completions`, beside their `labels`.
            may_be_steps = name == "steps" or (name == "completions" and head.values("labels"))
            if may_be_steps and not self._is_single:
                head.check(refuse_a_list, name)
            if name in SAMPLED_REPLIES:
                head.check(refuse_two_solutions, name, SAMPLED_REPLIES)
        return names

    def _is_one_solution(self, value: Any) -> bool:
        return self._is_single or isinstance(value, str) or is_chat(value)

    def _sampled(self, row: Fields, prompt: Prompt, name: str) -> Sequence[Sampled]:
        if self._objects:
            objects = [each for each in map(row.get, self.solutions) if isinstance(each, dict)]
            values = [each.get("solution") for each in objects]
            row = {"labels": [each.get("is_correct") for each in objects]}
        elif column := first_filled(row, self.solutions):
            values = [row[column]] if self._is_single else each_solution(row[column])
        else:
            return ()
        flags, answers, rewards = (
            self._for_each(row, names, len(values)) for names in (_FLAGS, _ANSWERS, _REWARDS)
        )
        if any(isinstance(each, list) and len(each) > 1 for each in rewards):
            self.notes["rows whose rewards are ignored, since a solution has several"] += 1
            rewards = [None] * len(values)
        samples = []
        for value, flag, answer, reward in zip(values, flags, answers, rewards, strict=True):
            solution = self._solution(row, value, prompt)
            split = split_steps if isinstance(solution.steps, str) else checked_steps
            steps = tuple(split(solution.steps, solution.splitting))
            answer = None if answer is None else str(answer)
            samples.append(Sampled(steps, flag, answer, _reward(reward), solution.text))
        return samples

    def _for_each(self, row: Fields, names: Sequence[str], count: int) -> list[Any]:
        """Return the first of the columns `names` that has a value for each of `count` solutions.

        Unless the user names it, a single value describes the whole row, and a list beside a row's
        one solution describes its steps. Both are ignored.
        """
        for name in names:
            value, is_given = row.get(name), name in self.columns.given
            is_marks = name == "labels" and isinstance(value, str)
            value = read_labels(value) if is_marks else listed(value)
            if value in (None, []) or not (is_given or isinstance(value, list)):
                continue
            value = value if isinstance(value, list) else [value]
            if len(value) == count:
                scale = self.scales.get(name, Scale(()))
                return scale.read(value, self.notes) if name in _FLAGS else value
            if is_given or not self._is_single:
                raise InputError(f"{name!r} has {len(value)} entries for {count} solutions.")
        return [None] * count


def _is_an_object(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"solution", "is_correct"}


def _reward(value: Any) -> float | None:
    """Return a reward, which may be alone in a list, or None if it is missing or NaN."""
    value = next(iter(value), None) if isinstance(value, list) else value
    try:
        return None if value is None or math.isnan(float(value)) else float(value)
    except (TypeError, ValueError):
        raise InputError(f"a reward must be a number, not {value!r:.60}.") from None
