"""Sampling several answers to each of many prompts, with the token ids that training needs."""

from collections.abc import Iterable
from typing import NamedTuple

from gprm_jax.generate.generator import Completion, LocalGenerator, Request
from gprm_jax.generate.tasks import Task, run_tasks


class Samples(NamedTuple):
    """A request, the token ids of its prompt, and the answers that were sampled for it."""

    request: Request
    prompt: tuple[int, ...]
    completions: list[Completion]


def sample_all(
    generator: LocalGenerator, requests: Iterable[Request], max_length: int | None = None
) -> list[Samples | None]:
    """Return the samples of each request.

    A request gets None if its prompt plus its longest allowed answer would exceed `max_length` or
    the generator's own limit.
    """
    limit = min(generator.max_length, max_length or generator.max_length)

    def sample(request: Request) -> Task[Samples | None]:
        prompt = generator.tokenizer.prompt_ids(request.messages, request.thinking)
        if len(prompt) + request.max_new_tokens > limit:
            return None
        [completions] = yield [request]
        return Samples(request, prompt, completions)

    return list(run_tasks(generator, map(sample, requests)))
