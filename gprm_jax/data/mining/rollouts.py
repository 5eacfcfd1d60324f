"""Sampling a model's verdicts on labelled steps, for hard mining and for GRPO."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gprm_jax.data.datasets import Record
from gprm_jax.errors import InputError
from gprm_jax.generate.generator import Completion, LocalGenerator
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.judge.protocol.protocol import Protocol, opens_thought
from gprm_jax.text.trace import Trace


@dataclass(frozen=True)
class Group:
    """The answers sampled for one step's prompt, with their verdicts and the step's label.

    For a one-pass judge, the label and the verdicts are about the solution's final answer.
    """

    prompt: tuple[int, ...]
    label: bool
    completions: list[Completion]
    verdicts: list[bool | None]  # None where the model wrote none or was cut off
    step_verdicts: list[tuple[bool, ...] | None] | None = field(default=None, kw_only=True)

    @property
    def has_both_verdicts(self) -> bool:
        """Whether the answers include both verdicts. A missing verdict counts as neither."""
        return {True, False} <= set(self.verdicts)


def sample_groups(
    generator: LocalGenerator,
    protocol: Protocol,
    records: Sequence[Record],
    seeds: Sequence[int],
    size: int,
    max_length: int | None = None,
) -> list[Group | None]:
    """Return a group of `size` sampled answers for each record.

    A record gets None if its prompt plus the longest allowed answer would exceed `max_length` or
    the generator's own limit.
    """
    tokenizer = generator.tokenizer
    room = min(generator.max_length, max_length or generator.max_length) - protocol.max_new_tokens

    def sample(record: Record, seed: int) -> Task[Group | None]:
        trace, step = record.trace, record.step
        if protocol.is_stepwise == (step is None):
            raise InputError(
                f"Only a stepwise judge is asked about single steps, not {protocol.kind}."
            )
        request = protocol.rollout_request(tokenizer, trace, step or 0, size, seed)
        prompt = tokenizer.prompt_ids(request.messages, request.thinking)
        if len(prompt) > room:
            return None
        in_thought = opens_thought(tokenizer, request)
        [completions] = yield [request]
        if step is None:
            read = [_all_verdicts(protocol, trace, each, in_thought) for each in completions]
            finals = [each[-1] if each else None for each in read]
            steps = [each and each[:-1] for each in read]
            return Group(prompt, bool(trace.outcome), completions, finals, step_verdicts=steps)
        found = [protocol.verdict(completion, in_thought) for completion in completions]
        verdicts = [verdict.correct if verdict else None for verdict in found]
        return Group(prompt, bool(trace.labels[step]), completions, verdicts)

    return list(run_tasks(generator, map(sample, records, seeds)))


def _all_verdicts(
    protocol: Protocol, trace: Trace, answer: Completion, in_thought: bool
) -> tuple[bool, ...] | None:
    """Return a one-pass answer's verdicts, the final answer's last, or None if any is missing."""
    found = protocol.verdicts_in(answer.text, in_thought)
    places = [*range(len(trace.steps)), None]
    if answer.finish_reason != "stop" or not all(place in found for place in places):
        return None
    return tuple(found[place].correct for place in places)
