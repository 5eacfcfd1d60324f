"""Sampling a model's verdicts on labelled steps, for hard mining and for GRPO."""

from collections.abc import Sequence
from dataclasses import dataclass

from gprm_jax.generate.generator import Completion, LocalGenerator, Request
from gprm_jax.generate.samples import Samples, sample_all
from gprm_jax.judge.protocol.protocol import Protocol, opens_thought
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.read.datasets import Record


@dataclass(frozen=True)
class Group:
    """The answers sampled for one step's prompt, with their verdicts and the step's label.

    For a one-pass judge, the label and the verdicts are about the solution's final answer.
    """

    label: bool
    completions: list[Completion]
    verdicts: list[bool | None]  # None where the model wrote none or was cut off
    step_verdicts: list[tuple[bool, ...] | None]  # None unless an answer judges every step

    @property
    def has_both_verdicts(self) -> bool:
        """Whether the answers include both verdicts. A missing verdict counts as neither."""
        return {True, False} <= set(self.verdicts)


def verdict_request(
    protocol: Protocol, tokenizer: ChatTokenizer, record: Record, size: int, seed: int
) -> Request:
    """Return a request for `size` answers about `record`, or raise if the protocol has none."""
    protocol.true_verdict(record.trace, record.step)  # raises before any answer is paid for
    return protocol.rollout_request(tokenizer, record.trace, record.step, size, seed)


def read_group(
    protocol: Protocol, tokenizer: ChatTokenizer, record: Record, samples: Samples
) -> Group:
    """Read the verdicts in the answers that were sampled about `record`."""
    in_thought, answers = opens_thought(tokenizer, samples.request), samples.completions
    read = [protocol.read_rollout(record.trace, answer, in_thought) for answer in answers]
    label = protocol.true_verdict(record.trace, record.step)
    return Group(label, answers, [each.verdict for each in read], [each.steps for each in read])


def sample_groups(
    generator: LocalGenerator,
    protocol: Protocol,
    records: Sequence[Record],
    seeds: Sequence[int],
    size: int,
) -> list[Group | None]:
    """Return a group of `size` sampled answers for each record, or None if it is too long."""
    words, seeded = generator.tokenizer, zip(records, seeds, strict=False)
    requests = (verdict_request(protocol, words, record, size, seed) for record, seed in seeded)
    return [
        read_group(protocol, words, record, samples) if samples else None
        for record, samples in zip(records, sample_all(generator, requests), strict=True)
    ]
