"""The GRPO task of judging solutions, whose rewards compare a model's verdicts with labels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

from pydantic import field_validator

from gprm_jax import watchdog
from gprm_jax.data.mining.rollouts import Group, read_group, verdict_request
from gprm_jax.errors import InputError
from gprm_jax.generate.generator import Request
from gprm_jax.generate.samples import Samples
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.read.datasets import Record
from gprm_jax.text.trace import Trace, is_scorable
from gprm_jax.train.grpo import GrpoSettings, Rewards


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One answer that the model sampled about one step, as a reward function receives it.

    A one-pass judge answers about the whole solution. Its `step` is the last, and its `label` and
    `verdict` are about the final answer. Unless it gave every step a verdict, it has none at all.
    """

    trace: Trace
    step: int  # the 0-based index of the step that was judged
    label: bool  # the ground truth: whether that step is correct
    text: str  # the analysis and verdict as the model wrote them
    verdict: bool | None  # None if the model wrote none, or was cut off
    cut_off: bool  # whether the answer reached the protocol's max_new_tokens
    step_verdicts: tuple[bool, ...] | None = None  # a one-pass judge's verdict on each step


RewardFunction = Callable[[Rollout], float]


def verdict_match(rollout: Rollout) -> float:
    """Return the GPRM paper's reward: 1 if the verdict equals the label, and otherwise 0."""
    return float(rollout.verdict == rollout.label)


def first_error_match(rollout: Rollout) -> float:
    """Return 1 if a one-pass judge's first wrong step is the labelled one, or both have none."""
    trace, verdicts = rollout.trace, rollout.step_verdicts
    if not is_scorable(trace):
        raise InputError(f"grpo.reward=first_error needs step labels, which {trace.id!r} lacks.")
    if verdicts is None:
        return 0.0
    return float((verdicts.index(False) if False in verdicts else None) == trace.first_error)


# The rewards that a recipe can name as `grpo.reward`.
REWARDS: dict[str, RewardFunction] = {
    "verdict": verdict_match,
    "final_answer": verdict_match,
    "first_error": first_error_match,
}
ONE_PASS_REWARDS = ("final_answer", "first_error")
# A run folder records a reward function given to `run_recipe` as this prefix plus its name.
FROM_PYTHON = "python:"


class JudgeGrpoSettings(GrpoSettings):
    """The `grpo` section of a recipe that trains a judge."""

    reward: str = "verdict"  # `verdict`, or for a one-pass judge `first_error` or `final_answer`

    @field_validator("reward")
    @classmethod
    def _check_reward(cls, name: str) -> str:
        if name not in REWARDS and not name.startswith(FROM_PYTHON):
            known = ", ".join(REWARDS)
            raise ValueError(f"choose from: {known}. Pass any other function to run_recipe.")
        return name


@dataclass(frozen=True)
class JudgeTask:
    """The task of giving a labelled step, or a one-pass judge's whole solution, its verdict."""

    protocol: Protocol
    tokenizer: ChatTokenizer
    reward_of: RewardFunction = verdict_match

    def request(self, record: Record, size: int, seed: int) -> Request:
        return verdict_request(self.protocol, self.tokenizer, record, size, seed)

    def reward(self, records: Sequence[Record], sampled: Sequence[Samples]) -> Rewards:
        groups, rewards = [], []
        for record, samples in zip(records, sampled, strict=True):
            groups.append(read_group(self.protocol, self.tokenizer, record, samples))
            rewards.append(list(map(self._finite_reward, _rollouts(record, groups[-1]))))
        said = [(group.label, verdict) for group in groups for verdict in group.verdicts]
        observations = {
            "accuracy_on_correct": [float(verdict is True) for label, verdict in said if label],
            "accuracy_on_wrong": [float(verdict is False) for label, verdict in said if not label],
            "no_verdict_share": [float(verdict is None) for _, verdict in said],
        }
        return Rewards(rewards, observations)

    def _finite_reward(self, rollout: Rollout) -> float:
        reward = self.reward_of(rollout)
        watchdog.beat()
        if not (isinstance(reward, SupportsFloat) and math.isfinite(reward)):
            raise InputError(
                f"The reward function must return a finite number, but gave {reward!r:.60} "
                f"for step {rollout.step} of trace {rollout.trace.id!r}."
            )
        return float(reward)


def _rollouts(record: Record, group: Group) -> Iterator[Rollout]:
    answers = zip(group.completions, group.verdicts, group.step_verdicts, strict=True)
    for answer, verdict, step_verdicts in answers:
        yield Rollout(
            trace=record.trace,
            step=len(record.trace.steps) - 1 if record.step is None else record.step,
            label=group.label,
            text=answer.text,
            verdict=verdict,
            cut_off=answer.finish_reason == "length",
            step_verdicts=step_verdicts,
        )
