"""`Reward` and `verl_reward`, the judge in the shapes that RL trainers call."""

import asyncio
import inspect
import json
import threading
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, Literal

from gprm_jax.errors import InputError
from gprm_jax.judge.completions import judge_attempts, read_attempts
from gprm_jax.judge.judge import Judge
from gprm_jax.judge.rewards import RewardSettings, Scored, Scorer
from gprm_jax.storage.files import PathLike
from gprm_jax.text.chat import Chat

_PROMPT_KEYS = ("prompt", "question", "problem")  # where verl's `extra_info` may hold the prompt
_VERL_ADDS = ("reward_router_address", "reward_model_tokenizer")  # for its own reward models
_opening = threading.Lock()
_verl_rewards: dict[str, "Reward"] = {}


class Reward:
    """A reward from 0 to 1 for TRL or Tunix. It pickles, and opens its judge at the first call."""

    def __init__(
        self,
        model: PathLike | Judge,
        *,
        combine: str = "min",
        binary: bool = False,
        answer_weight: float = 0,
        answer_column: str = "answer",
        require_answer: bool = False,
        answer_pattern: str | None = None,
        thoughts: Literal["split", "drop"] = "split",
        starts_in_thought: bool = False,
        **judge_options: Any,
    ) -> None:
        """Make a reward of a `Judge`, or of what `Judge.from_pretrained` takes.

        A step scores its `p_correct` or, with `binary`, 1 or 0 by its verdict. `combine` makes one
        score of the steps': "min", "softmin", "mean", "product" or "last". `answer_weight` is the
        share of the reward that is paid for the right final answer, whose gold is in the data set's
        `answer_column`. With `require_answer`, a completion that gives no final answer gets 0.
        `answer_pattern` is a regular expression that finds the answer, in place of our own rules.
        Set `starts_in_thought` if the policy's chat template opens a thought for it.
        """
        chosen = {"combine": combine, "binary": binary, "thoughts": thoughts}
        chosen |= {"answer_weight": answer_weight, "require_answer": require_answer}
        chosen |= {"answer_pattern": answer_pattern, "starts_in_thought": starts_in_thought}
        self._settings = RewardSettings.parse(chosen, "Reward")
        known = (
            () if isinstance(model, Judge) else inspect.signature(Judge.from_pretrained).parameters
        )
        if unknown := [name for name in judge_options if name not in known]:
            raise InputError(f"Reward takes no {unknown[0]!r} with this model.")
        self._model, self._judge_options, self._answer_column = model, judge_options, answer_column
        self._opened: tuple[Judge, Scorer] | None = None
        self.__name__ = "gprm_reward"  # trainers log a reward under its function's name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None}

    def __call__(
        self,
        prompts: Sequence[Chat],
        completions: Sequence[Chat],
        completion_ids: Any = None,
        **columns: Any,
    ) -> list[float]:
        """Return each completion's reward. If the judge fails, this raises."""
        return [scored.reward for scored in self.details(prompts, completions, **columns)]

    async def acall(
        self,
        prompts: Sequence[Chat],
        completions: Sequence[Chat],
        completion_ids: Any = None,
        **columns: Any,
    ) -> list[float]:
        """Return each completion's reward, without blocking the event loop."""
        return await asyncio.to_thread(lambda: self(prompts, completions, **columns))

    def details(
        self, prompts: Sequence[Chat], completions: Sequence[Chat], **columns: Any
    ) -> list[Scored]:
        """Return each completion's reward together with its steps' scores and its answer."""
        settings, name = self._settings, self._answer_column
        reading = settings.splitting, settings.starts_in_thought
        attempts = read_attempts(prompts, completions, columns, *reading)
        judge, scorer = self._open()
        given = columns.get(name) if settings.answer_weight else None
        given = (
            [given] * len(attempts)
            if isinstance(given, str | Mapping | Number | None)
            else list(given)
        )
        if len(given) != len(attempts):
            raise InputError(f"The column {name!r} must have one entry for each completion.")
        golds = [scorer.gold(gold, f"the column {name!r} (answer_column)") for gold in given]
        return list(map(scorer.score, attempts, judge_attempts(judge.judging, attempts), golds))

    def _open(self) -> tuple[Judge, Scorer]:
        with _opening:
            if not self._opened:
                model = self._model
                if not isinstance(model, Judge):
                    model = Judge.from_pretrained(model, **self._judge_options)
                self._opened = model, Scorer(self._settings)
            return self._opened


def verl_reward(
    data_source: Any,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    *,
    model: str,
    **options: Any,
) -> dict[str, float]:
    """Return one sample's reward as verl's `score`. `model` and `options` are those of `Reward`.

    verl does not pass the prompt, so `extra_info` needs a "prompt", "question" or "problem".
    """
    prompts: list[Any] = [(extra_info or {}).get(key) for key in _PROMPT_KEYS]
    prompts = [each.tolist() if hasattr(each, "tolist") else each for each in prompts]
    if not (prompt := next(filter(None, prompts), None)):
        raise InputError(f"extra_info must hold the prompt, as one of {', '.join(_PROMPT_KEYS)}.")
    options = {name: value for name, value in options.items() if name not in _VERL_ADDS}
    key = json.dumps([model, options], sort_keys=True, default=str)
    if key not in _verl_rewards:  # each process opens a judge once
        _verl_rewards.setdefault(key, Reward(model, answer_column="ground_truth", **options))
    [scored] = _verl_rewards[key].details([prompt], [solution_str], ground_truth=[ground_truth])
    graded = {} if scored.is_right is None else {"acc": float(scored.is_right)}
    return {"score": scored.reward, "process": scored.process, **graded}
