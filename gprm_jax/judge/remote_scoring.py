"""From an endpoint's answers to the probability that the step is correct."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.generator import Completion, Request
from gprm_jax.generate.tasks import Task, together
from gprm_jax.judge import markers
from gprm_jax.judge.protocol import Protocol
from gprm_jax.judge.scoring import Score
from gprm_jax.model.tokenizer import Message

_VERDICT_TOKENS = 32


class EndpointFailed(GprmError):
    """Another try may succeed. What the endpoint will never judge is an InputError instead."""


class RemoteScoring:
    """By the log-probabilities where the two verdicts part or, without any, by votes."""

    added_tokens: tuple[str, ...] = ()

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol

    def excess(self, messages: tuple[Message, ...]) -> int:
        return 0  # only the server knows

    def score(self, asked: Request, answers: Sequence[Completion]) -> Task[list[Score]]:
        _require_success(answers)
        return (yield from together([self._score(asked, answer) for answer in answers]))

    def _score(self, asked: Request, answer: Completion) -> Task[Score]:
        protocol = self._protocol
        if verdict := protocol.verdict(answer):
            return Score(self._log_odds(answer, verdict.correct), forced=False)
        # A new turn, because not every server can continue an answer.
        lines = " or ".join(f'"{protocol.verdict_line(side)}"' for side in (True, False))
        chat = (Message("assistant", answer.text), Message("user", f"Reply with only {lines}."))
        request = Request(
            asked.messages + chat, max_new_tokens=_VERDICT_TOKENS, temperature=0, alternatives=True
        )
        [[reply]] = yield [replace(request, seed=asked.seed)]
        _require_success([reply])
        if verdict := protocol.verdict(reply):
            return Score(self._log_odds(reply, verdict.correct), forced=True)
        raise InputError("The endpoint wrote no verdict, not even when asked for one alone.")

    def _log_odds(self, answer: Completion, correct: bool) -> float:
        protocol, vote = self._protocol, math.inf if correct else -math.inf
        text = "".join(token.text for token in answer.tokens)
        verdict = markers.find_verdict(text, protocol.wording)
        if not verdict or verdict.correct != correct:
            return vote
        in_common = takewhile(bool, map(operator.eq, protocol.correct, protocol.incorrect))
        parting = verdict.start + sum(in_common)
        start = 0
        for token in answer.tokens:
            if start + len(token.text) > parting:
                break
            start += len(token.text)

        def support(side: bool) -> list[float]:
            wanted = (text[: verdict.start] + protocol.marker(side))[start:]
            return [
                logprob
                for other, logprob in token.alternatives.items()
                if start + len(other) > parting
                and (wanted.startswith(other) or other.startswith(wanted))
            ]

        written, rival = support(correct), support(not correct)
        if not written or len(token.alternatives) < 2:
            return vote
        # A verdict that is not listed is at most as likely as the least likely token that is.
        rival = rival or [min(token.alternatives.values())]
        return float(np.logaddexp.reduce(written) - np.logaddexp.reduce(rival)) * (2 * correct - 1)


def _require_success(answers: Sequence[Completion]) -> None:
    for answer in answers:
        if answer.failure:
            is_refusal = answer.failure in ("status 400", "status 413", "status 422")
            raise (InputError if is_refusal else EndpointFailed)(
                f"The endpoint failed: {answer.detail}."
            )
