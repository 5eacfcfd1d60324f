"""DPO, which trains the model to prefer the answer with the right verdict in each pair."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from pydantic import PositiveFloat

from gprm_jax import hosts
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.forest import Example, Forest
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.read.datasets import Record
from gprm_jax.train.learner import Learner, Metrics, PackedBatch
from gprm_jax.train.programs import Arrays, Loss, MicroBatch
from gprm_jax.train.settings import TrainSettings


class DpoSettings(TrainSettings):
    """The `dpo` section of a recipe."""

    beta: PositiveFloat = 0.1  # the scale of the margin in the loss

    @property
    def loss(self) -> Loss:
        """DPO's surrogate loss, which needs a reference model."""
        # The model and the reference each make a forward pass to find the pairs' margins.
        return Loss(
            dpo_surrogate, "language", ("slope",), uses_reference=True, extra_forward_passes=2
        )


def dpo_surrogate(logprob_BT: jax.Array, entropy_BT: jax.Array, values: Arrays) -> Arrays:
    """Return a per-token loss whose gradient, though not its value, equals that of DPO's loss.

    `values["slope"]` is the derivative of DPO's loss with respect to the log-probability of the
    answer that each token belongs to.
    """
    return {"loss": values["slope"] * logprob_BT}


@dataclass
class Dpo:
    """The DPO objective, as the training loop calls it.

    A pair may span packed rows and micro-batches, so forward passes first find every pair's margin,
    and the update then weights each answer's tokens by the slope of the loss at that margin.
    """

    learner: Learner
    protocol: Protocol
    tokenizer: ChatTokenizer
    beta: float

    def prepare(self, records: Sequence[Record]) -> PackedBatch:
        """Pack each record's chosen and rejected answers, leaving out pairs that are too long."""
        pairs = []
        for trace, step, chosen, rejected in records:
            added = self.tokenizer.added_tokens
            messages = self.protocol.messages(trace, step or 0, trace.history, added)
            prompt = self.tokenizer.prompt_ids(messages, self.protocol.thinking)
            pairs.append((Example(prompt, chosen), Example(prompt, rejected)))
        fitting = [p for p in pairs if max(p[0].length, p[1].length) <= self.learner.max_length]
        return self.learner.pack([e for pair in fitting for e in pair], len(pairs) - len(fitting))

    def step(self, prepared: PackedBatch, step: int, rate: float) -> Metrics:
        """Make one update on the mean loss per pair, and return the global batch's metrics."""
        counts = hosts.add_up(prepared.counts)
        if not counts["examples"]:
            return counts
        batches, metrics = self.micro_batches(prepared.forest)
        return self.learner.update(batches, counts["examples"] / 2, rate)[0] | metrics | counts

    def validate(self, records: Sequence[Record]) -> Metrics:
        """Return the loss and preference metrics of held-out pairs, averaged over all hosts."""
        return self.micro_batches(self.prepare(records).forest)[1]

    def micro_batches(self, forest: Forest) -> tuple[list[MicroBatch], Metrics]:
        """Return micro-batches with slopes for `dpo_surrogate`, and all hosts' mean metrics."""
        learner, is_answer = self.learner, forest.sequence >= 0
        batches, answer = learner.micro_batches(forest, {}), forest.sequence[is_answer]
        now, then = (
            np.bincount(answer, learner.own_scores(weights, batches, forest)[is_answer])
            for weights in (learner.weights, learner.reference)
        )
        chosen, rejected = (self.beta * (now - then)).reshape(-1, 2).T
        margin = chosen - rejected
        pull = self.beta * np.exp(-np.logaddexp(0, margin))
        slope = np.zeros(is_answer.shape, np.float32)
        slope[is_answer] = np.stack([-pull, pull], axis=1).ravel()[answer]
        per_pair = {
            "loss": np.logaddexp(0, -margin),
            "margin": margin,
            "preference_accuracy": margin > 0,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        sums = hosts.add_up({name: float(values.sum()) for name, values in per_pair.items()})
        pairs = sum(hosts.gather(len(margin)))
        means = {name: total / pairs for name, total in sums.items()} if pairs else {}
        return learner.micro_batches(forest, {"slope": slope}), means
