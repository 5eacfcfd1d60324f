"""Judging solutions step by step, and shortening prompts that exceed the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from gprm_jax.generate.generator import Generator, TooLong
from gprm_jax.generate.tasks import Task
from gprm_jax.judge.judging import Judging, Question
from gprm_jax.judge.judgment import Judgment, StepJudgment
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.scoring import judgment_of_samples, scoring_for
from gprm_jax.judge.speculation import judge_steps
from gprm_jax.model.tokenizer import Message
from gprm_jax.seeds import derive_seed
from gprm_jax.text.trace import Trace


class Stepwise(Judging):
    """GPRM's way of judging: one analysis for each step, after the verdicts on those before it."""

    def __init__(self, generator: Generator, protocol: Protocol, seed: int = 0) -> None:
        super().__init__(generator, protocol, seed)
        self.scoring = scoring_for(generator, protocol)

    def solution(self, trace: Trace, stop_at_error: bool = False) -> Task[Judgment]:
        self._require_room(trace)
        steps = yield from judge_steps(
            partial(self.step, trace),
            len(trace.steps),
            has_spare_rows=lambda: self.generator.spare_rows >= self.protocol.samples,
            needs_history=self.protocol.history,
            stop_at_error=stop_at_error,
        )
        return Judgment(id=trace.id, steps=tuple(steps), trace=trace)

    def step(self, trace: Trace, verdicts: Sequence[bool | None]) -> Task[StepJudgment]:
        protocol, step = self.protocol, len(verdicts)
        messages, future_dropped = self.fit(trace, step, verdicts)
        seed = derive_seed(self.seed, trace.problem, trace.steps, step)
        request = protocol.judging_request(messages, seed)
        [answers] = yield [request]
        scores = yield from self.scoring.score(request, answers)
        analyses = [answer.text for answer in answers]
        judged = judgment_of_samples(answers, scores, analyses, protocol.threshold)
        span = trace.spans[step] if trace.spans else None
        return replace(judged, future_dropped=future_dropped, span=span)

    def has_room(self, trace: Trace, spare_tokens: int) -> bool:
        if not self.generator.tokenizer:
            return True
        last = len(trace.steps) - 1
        longest = self.protocol.messages(trace, last, [False] * last, ())
        return self.scoring.excess(longest) <= -spare_tokens

    def choose(self, trace: Trace, step: int, analysis: str, question: Question) -> Task[str]:
        chat = (Message("assistant", analysis), Message("user", question.text))
        asked = self.fit(trace, step, [True] * step)[0] + chat
        return (yield from question.put_to(self.generator, asked))

    def _require_room(self, trace: Trace) -> None:
        """Raise if the last step's prompt is too long, before paying for the other steps."""

        def is_too_long(step: int) -> bool:
            later = len(trace.steps) - step - 1
            chat = self.protocol.messages(trace, step, passed, self.scoring.added_tokens, later)
            return self.scoring.excess(chat) > 0

        last, passed = len(trace.steps) - 1, [True] * len(trace.steps)
        try:
            self.fit(trace, last, passed)
        except TooLong as error:
            error.fitting_steps = bisect_left(range(last), True, key=is_too_long)
            raise

    def fit(
        self, trace: Trace, step: int, verdicts: Sequence[bool | None]
    ) -> tuple[tuple[Message, ...], int]:
        """Return a prompt for `step` that fits the context, and the number of steps dropped.

        As few steps as possible are dropped, from the end of the solution. If the prompt is too
        long even without any later step, this raises `TooLong`.
        """
        protocol, later = self.protocol, len(trace.steps) - step - 1

        @cache
        def prompt(dropped: int) -> tuple[tuple[Message, ...], int]:
            chat = protocol.messages(trace, step, verdicts, self.scoring.added_tokens, dropped)
            return chat, self.scoring.excess(chat)

        def fits(dropped: int) -> bool:
            return prompt(dropped)[1] <= 0

        dropped = 0 if fits(0) else bisect_left(range(later + 1), True, key=fits)
        if dropped > later:
            error = TooLong(
                f"Too long: without any later step, the prompt for step {step + 1} still has "
                f"at least {prompt(later)[1]} tokens more than fit beside "
                f"max_new_tokens={protocol.max_new_tokens} in the model's context and the cache."
            )
            error.fitting_steps = step
            raise error
        return prompt(dropped)[0], dropped
