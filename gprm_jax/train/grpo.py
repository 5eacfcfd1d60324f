"""GRPO, which samples groups of answers from the current policy and trains on their rewards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import SupportsFloat

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from gprm_jax import hosts, watchdog
from gprm_jax.data.datasets import Record
from gprm_jax.data.mining.rollouts import Group, sample_groups
from gprm_jax.errors import InputError
from gprm_jax.generate.engine.sizes import Sizes
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.forest import Example
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.seeds import derive_seed
from gprm_jax.text.trace import Trace, is_scorable
from gprm_jax.train.learner import Learner, Metrics
from gprm_jax.train.live_engine import live_engine
from gprm_jax.train.programs import Arrays, Loss, MicroBatch
from gprm_jax.train.settings import TrainSettings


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


class GrpoSettings(TrainSettings):
    """The `grpo` section of a recipe."""

    group_size: int = Field(default=8, ge=2)
    clip: PositiveFloat = 0.2
    kl_weight: NonNegativeFloat = 0.0
    updates_per_rollout: PositiveInt = 1
    reward: str = "verdict"
    divide_by_std: bool = True
    skip_groups_without_signal: bool = False

    @field_validator("reward")
    @classmethod
    def _check_reward(cls, name: str) -> str:
        if name not in REWARDS and not name.startswith(FROM_PYTHON):
            known = ", ".join(REWARDS)
            raise ValueError(f"choose from: {known}. Pass any other function to run_recipe.")
        return name

    @property
    def loss(self) -> Loss:
        """GRPO's loss, which needs a reference model only if there is a KL penalty."""
        inputs = ["advantage", "sampled"]
        if self.kl_weight:
            inputs.append("reference")
        if self.updates_per_rollout > 1:
            inputs.append("old")
        return Loss(
            GrpoLoss(self.clip, self.kl_weight),
            "language",
            tuple(inputs),
            uses_reference=self.kl_weight > 0,
            is_on_samples=True,
            updates=self.updates_per_rollout,
            extra_forward_passes=1 if self.kl_weight else 0,
        )

    @property
    def rollouts_per_step(self) -> int:
        """The number of answers sampled in one training step, over all hosts."""
        return self.batch_size * self.group_size


@dataclass(frozen=True)
class GrpoLoss:
    """PPO's clipped surrogate for each token, plus a KL penalty against the reference model."""

    clip: float
    kl_weight: float

    def __call__(self, logprob_BT: jax.Array, entropy_BT: jax.Array, values: Arrays) -> Arrays:
        # In the first update on a batch, the policy is still the one that sampled it, so the old
        # log-probabilities need no forward pass of their own.
        old_BT = values.get("old", jax.lax.stop_gradient(logprob_BT))
        ratio_BT = jnp.exp(logprob_BT - old_BT)
        plain_BT = ratio_BT * values["advantage"]
        clipped_BT = jnp.clip(ratio_BT, 1 - self.clip, 1 + self.clip) * values["advantage"]
        result = {
            "loss": -jnp.minimum(plain_BT, clipped_BT),
            "entropy": entropy_BT,
            "clip_share": clipped_BT < plain_BT,
            "sampler_gap": jnp.abs(old_BT - values["sampled"]),
        }
        if self.kl_weight:
            log_ratio_BT = values["reference"] - logprob_BT
            result["kl"] = jnp.expm1(log_ratio_BT) - log_ratio_BT
            result["loss"] += self.kl_weight * result["kl"]
        return result


@dataclass(frozen=True)
class RewardedGroup(Group):
    """A group of answers sampled for one prompt, with a reward for each answer."""

    rewards: list[float]

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ. If they do not, every advantage is zero."""
        return len(set(self.rewards)) > 1

    def advantages(self, divide_by_std: bool) -> np.ndarray:
        """Return the rewards minus their mean, optionally divided by their standard deviation."""
        centred = np.array(self.rewards) - np.mean(self.rewards)
        return centred / (np.std(self.rewards) + 1e-6) if divide_by_std else centred


@dataclass
class Grpo:
    """The GRPO objective, as the training loop calls it."""

    learner: Learner
    protocol: Protocol
    tokenizer: ChatTokenizer
    settings: GrpoSettings
    engine_sizes: Sizes
    seed: int
    reward: RewardFunction = verdict_match

    def prepare(self, records: Sequence[Record]) -> Sequence[Record]:
        """Return the records unchanged, since sampling needs the current weights."""
        return records

    def step(self, prepared: Sequence[Record], step: int, rate: float) -> Metrics:
        """Sample and reward answers, make `updates_per_rollout` updates, and return the metrics."""
        sampled = self.roll_out(prepared, step)
        groups = [group for group in sampled if group]
        batches, counts = self.micro_batches(groups, too_long=len(sampled) - len(groups))
        metrics = reward_metrics(groups) | counts
        if not counts["examples"]:
            return metrics
        tokens = counts["loss_tokens"]
        first, old = self.learner.update(batches, tokens, rate)
        batches = [_with(batch, old=logprobs) for batch, logprobs in zip(batches, old, strict=True)]
        later = range(self.settings.updates_per_rollout - 1)
        updates = [first, *(self.learner.update(batches, tokens, rate)[0] for _ in later)]
        means = {name: float(np.mean([update[name] for update in updates])) for name in first}
        return metrics | means | {"updates": len(updates)}

    def validate(self, records: Sequence[Record]) -> Metrics:
        """Sample answers for held-out records, and return their reward and verdict metrics."""
        return reward_metrics([group for group in self.roll_out(records, step=0) if group])

    def roll_out(self, records: Sequence[Record], step: int) -> list[RewardedGroup | None]:
        """Sample and reward a group of answers for each of this host's records.

        A record that is too long for a packed row gives None. `step` is the training step, which
        seeds the sampling.
        """
        places = hosts.own_share(range(len(records) * jax.process_count()))
        seeds = [derive_seed(self.seed, "grpo", step, place) for place in places]
        size, longest = self.settings.group_size, self.learner.max_length
        with live_engine(self.learner, self.tokenizer, self.engine_sizes) as engine:
            groups = sample_groups(engine, self.protocol, records, seeds, size, longest)
        rewarded: list[RewardedGroup | None] = []
        # `hosts.together` raises on every host if the reward function fails on any one.
        hosts.together(lambda: rewarded.extend(map(self._rewarded, records, groups)))
        return rewarded

    def _rewarded(self, record: Record, group: Group | None) -> RewardedGroup | None:
        if group is None:
            return None
        rewards, on_steps = [], group.step_verdicts or [None] * len(group.completions)
        for answer, verdict, steps in zip(group.completions, group.verdicts, on_steps, strict=True):
            rollout = Rollout(
                trace=record.trace,
                step=len(record.trace.steps) - 1 if record.step is None else record.step,
                label=group.label,
                text=answer.text,
                verdict=verdict,
                cut_off=answer.finish_reason == "length",
                step_verdicts=steps,
            )
            reward = self.reward(rollout)
            watchdog.beat()
            if not (isinstance(reward, SupportsFloat) and math.isfinite(reward)):
                raise InputError(
                    f"The reward function must return a finite number, but gave {reward!r:.60} "
                    f"for step {rollout.step} of trace {record.trace.id!r}."
                )
            rewards.append(float(reward))
        return RewardedGroup(**vars(group), rewards=rewards)

    def micro_batches(
        self, groups: Sequence[RewardedGroup], too_long: int
    ) -> tuple[list[MicroBatch], Metrics]:
        """Return this host's groups as micro-batches, and counts summed over all hosts."""
        settings, sampled = self.settings, len(groups)
        if settings.skip_groups_without_signal:
            groups = [group for group in groups if group.has_signal]
        answers = [answer for group in groups for answer in group.completions]
        examples = [Example(g.prompt, answer.ids) for g in groups for answer in g.completions]
        forest, counts = self.learner.pack(examples, too_long)
        advantages = (a for group in groups for a in group.advantages(settings.divide_by_std))
        values = {
            "advantage": forest.spread(
                [[a] * len(c.ids) for a, c in zip(advantages, answers, strict=True)]
            ),
            "sampled": forest.spread([answer.logprobs for answer in answers]),
        }
        batches = self.learner.micro_batches(forest, values)
        if reference := self.learner.reference:
            batches = [_with(b, reference=self.learner.scores(reference, b)) for b in batches]
        return batches, hosts.add_up(counts | {"skipped_groups": sampled - len(groups)})


def reward_metrics(groups: Sequence[RewardedGroup]) -> Metrics:
    """Average the reward and verdict metrics over all hosts, omitting any that has no data."""
    answers = [(c, v) for g in groups for c, v in zip(g.completions, g.verdicts, strict=True)]
    observations = {
        "reward": [reward for g in groups for reward in g.rewards],
        "accuracy_on_correct": [float(v is True) for g in groups if g.label for v in g.verdicts],
        "accuracy_on_wrong": [float(v is False) for g in groups if not g.label for v in g.verdicts],
        "no_signal_share": [float(not group.has_signal) for group in groups],
        "cut_off_share": [float(answer.finish_reason == "length") for answer, _ in answers],
        "no_verdict_share": [float(verdict is None) for _, verdict in answers],
    }
    sums = hosts.add_up({name: sum(values) for name, values in observations.items()})
    counts = hosts.add_up({name: len(values) for name, values in observations.items()})
    return {name: sums[name] / count for name, count in counts.items() if count}


def _with(batch: MicroBatch, **values: jax.Array) -> MicroBatch:
    return batch._replace(values=batch.values | values)
