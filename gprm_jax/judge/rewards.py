"""Turning a completion's judged steps and its final answer into one reward."""

import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from queue import LifoQueue
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator

from gprm_jax.errors import InputError
from gprm_jax.grade.answers import final_answer
from gprm_jax.grade.grader import Grader
from gprm_jax.grade.notation import spelling
from gprm_jax.judge.completions import Attempt, step_scores
from gprm_jax.judge.judgment import StepJudgment, combined
from gprm_jax.judge.protocol.markers import THINK
from gprm_jax.read.gold import gold_text
from gprm_jax.settings import Settings
from gprm_jax.text.splitting import Splitting

_GRADERS = 4


class RewardSettings(Settings):
    """The choices that make a reward, which `Reward` describes."""

    combine: str = "min"
    binary: bool = False
    answer_weight: float = Field(default=0, ge=0, le=1)
    require_answer: bool = False
    answer_pattern: str | None = None
    thoughts: Literal["split", "drop"] = "split"
    starts_in_thought: bool = False

    @field_validator("combine")
    @classmethod
    def _know_combine(cls, combine: str) -> str:
        combined([], combine)
        return combine

    @field_validator("answer_pattern")
    @classmethod
    def _compile_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern

    @property
    def splitting(self) -> Splitting:
        """How completions are split into steps."""
        return Splitting(thoughts=self.thoughts)


class StepScore(NamedTuple):
    """A step's score from 0 to 1, and its (start, end) in the text. An agent's turn has none."""

    score: float
    span: tuple[int, int] | None


@dataclass(frozen=True, kw_only=True)
class Scored:
    """A completion's reward, with the parts that it is made of."""

    reward: float
    process: float  # the steps' scores, combined
    steps: tuple[StepScore, ...]
    judged_steps: int  # the steps after these did not fit the judge's context, and score 0
    text: str  # what the spans refer to: the completion without its end-of-turn tokens
    answer: str | None  # the final answer that the completion gives
    is_right: bool | None  # whether that equals the gold answer, or None if it was not graded

    def on_tokens(self, ids: Sequence[int], tokenizer: Any) -> list[float]:
        """Return a number for each of the completion's `ids`: a step's score at its last token.

        Other tokens get 0. `tokenizer` is the policy's, from transformers. The ids are used as they
        were sampled, since tokenising the text again may give others.
        """
        ids = list(map(int, ids))
        for skip in (True, False):
            options = {"skip_special_tokens": skip, "clean_up_tokenization_spaces": False}
            whole = tokenizer.decode(ids, **options)
            if (offset := whole.find(self.text)) >= 0:
                break
        else:
            raise InputError("These token ids do not spell the completion that was scored.")
        values = [0.0] * len(ids)
        for score, span in reversed(self.steps):
            if span is None:
                raise InputError("An agent's turns have no spans, so they have no tokens.")
            so_far = whole[: offset + span[1]]

            def reaches_end(last: int, so_far: str = so_far) -> bool:
                return tokenizer.decode(ids[: last + 1], **options).startswith(so_far)

            values[bisect_left(range(len(ids)), True, key=reaches_end)] = score
        return values


class Scorer:
    """The maker of `Scored` results under some settings. Threads may share one."""

    def __init__(self, settings: RewardSettings) -> None:
        # A slow answer holds up only one grader. Each starts its process when it is first needed.
        self.settings, self._graders = settings, LifoQueue[Grader]()
        for _ in range(_GRADERS):
            self._graders.put(Grader())

    def gold(self, given: Any, name: str) -> str | None:
        """Return a gold answer as text if the reward uses one. `name` says where it was given."""
        if not self.settings.answer_weight:
            return None
        value = given.tolist() if hasattr(given, "tolist") else given
        value = next(iter(value), None) if isinstance(value, list | tuple) else value
        if isinstance(value, Mapping | list) or not (gold := gold_text(value)):
            raise InputError(
                f"With answer_weight, {name} must hold the gold answer, not {given!r:.60}."
            )
        return gold

    def score(self, attempt: Attempt, judged: Sequence[StepJudgment], gold: str | None) -> Scored:
        """Return the reward of `attempt`, given the judgments of its steps that fit."""
        settings = self.settings
        scores = [float(step.correct) if settings.binary else step.p_correct for step in judged]
        scores = step_scores(attempt, scores)
        written = f"{THINK}\n{attempt.text}" if attempt.starts_in_thought else attempt.text
        answer = final_answer(written, settings.answer_pattern) or None
        is_right = None if gold is None else self._is_same(gold, answer)
        process, weight = combined(scores, settings.combine), settings.answer_weight
        reward = (1 - weight) * process + weight * bool(is_right)
        return Scored(
            reward=0.0 if settings.require_answer and answer is None else reward,
            process=process,
            steps=tuple(map(StepScore, scores, (step.span for step in attempt.steps))),
            judged_steps=len(judged),
            text=attempt.text,
            answer=answer,
            is_right=is_right,
        )

    def _is_same(self, gold: str, answer: str | None) -> bool:
        """Return whether the answer is right. One that takes too long to grade is wrong."""
        if answer is None or spelling(answer) == spelling(gold):
            return answer is not None
        grader = self._graders.get()
        try:
            return bool(grader.is_same(gold, answer))
        finally:
            self._graders.put(grader)
