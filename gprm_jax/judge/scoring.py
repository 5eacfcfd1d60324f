"""From a written answer to the probability that the step is correct."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gprm_jax.generate.generator import Completion, Request
from gprm_jax.judge import markers
from gprm_jax.judge.protocol import Protocol, opens_thought
from gprm_jax.model.tokenizer import ChatTokenizer

# Tokens for what may stand between an answer and its verdict, such as the end of a thought.
_SLACK = 8


def tokens_to_score(protocol: Protocol, tokenizer: ChatTokenizer) -> int:
    """The room that scoring needs after the longest answer."""
    lines = (f"\n{protocol.verdict_heading} {protocol.marker(side)}" for side in (True, False))
    return max(len(tokenizer.encode(line)) for line in lines) + _SLACK


def scoring_request(
    protocol: Protocol, tokenizer: ChatTokenizer, asked: Request, answer: Completion
) -> tuple[Request, bool]:
    """A request to score both verdicts after `answer`'s own ids, and whether it forces one."""
    ids = answer.ids[:-1] if answer.ids[-1] in tokenizer.stop_ids else answer.ids
    text, in_thought = answer.text, opens_thought(tokenizer, asked)

    def reach(count: int) -> int:
        return len(tokenizer.decode(ids[:count]))

    if verdict := protocol.verdict(answer, in_thought):
        # The tokens at a verdict's edges may hold more, as " [" and "]**" do. Both get it.
        first = bisect_left(range(len(ids) + 1), verdict.start + 1, key=reach) - 1
        last = bisect_left(range(len(ids) + 1), verdict.end, key=reach)
        before, after = text[reach(first) : verdict.start], text[verdict.end : reach(last)]
        ids, text = ids[:first], text[: reach(first)]
    else:
        thinking = markers.ends_in_thought(markers.THINK * in_thought + text)
        lead = f"\n{markers.END_THINK}\n" * thinking + f"\n{protocol.verdict_heading}"
        ids, text = (*ids, *tokenizer.encode(lead)), text + lead
        before, after = " " * bool(protocol.verdict_heading), ""
    both = tuple(before + protocol.marker(side) + after for side in (True, False))
    return replace(asked, prefix=text, prefix_ids=ids, continuations=both), verdict is None


def log_odds(scored: Sequence[Completion]) -> float:
    correct, incorrect = scored
    return sum(correct.logprobs) - sum(incorrect.logprobs)


def average(sample_log_odds: Sequence[float]) -> tuple[float, float]:
    """The mean probability of the samples, and its log-odds, exact even where it rounds to 1."""
    odds = np.array(sample_log_odds)
    log_yes, log_no = (np.logaddexp.reduce(-np.logaddexp(0, x)) for x in (-odds, odds))
    return float(np.exp(log_yes - np.logaddexp(log_yes, log_no))), float(log_yes - log_no)
