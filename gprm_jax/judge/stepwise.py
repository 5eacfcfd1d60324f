"""Judging solutions step by step, and shortening prompts that exceed the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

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
        protocol = self.protocol
        tried: dict[int, tuple[tuple[Message, ...], int]] = {}

        def fits_without(dropped: int) -> bool:
            if dropped not in tried:
                chat = protocol.messages(trace, step, verdicts, self.scoring.added_tokens, dropped)
                excess = self.scoring.excess(chat)
                tried[dropped] = chat if excess <= 0 else (), excess
            return tried[dropped][1] <= 0

        later = len(trace.steps) - step - 1
        dropped = fewest_to_drop(trace, later, fits_without)
        if dropped > later:
            error = TooLong(
                f"Too long: without any later step, the prompt for step {step + 1} still has "
                f"at least {tried[later][1]} tokens more than fit beside "
                f"max_new_tokens={protocol.max_new_tokens} in the model's context and the cache."
            )
            error.fitting_steps = step
            raise error
        return tried[dropped][0], dropped


# With fewer later steps than this, bisection takes hardly more tries than a linear search.
_MANY_STEPS = 16
# The tries that the linear search gets before bisection takes over.
_LONGEST_WALK = 5

# Prompts for neighbouring steps drop nearly the same number of steps, so each search starts where
# the previous one ended. That cannot change its result as long as dropping a step never lengthens a
# prompt.
_last_dropped: WeakKeyDictionary[Trace, int] = WeakKeyDictionary()


def fewest_to_drop(trace: Trace, later: int, fits_without: Callable[[int], bool]) -> int:
    """Return the fewest steps to drop for a prompt to fit, or `later + 1` if `later` is too few."""
    dropped = _last_dropped.get(trace, 0) if later >= _MANY_STEPS else 0
    for _ in range(_LONGEST_WALK):
        if not 0 < dropped < later:
            break
        if not fits_without(dropped):
            dropped += 1
        elif fits_without(dropped - 1):
            dropped -= 1
        else:
            _last_dropped[trace] = dropped
            return dropped
    if fits_without(0):
        _last_dropped.pop(trace, None)
        return 0
    dropped = _last_dropped[trace] = bisect_left(range(later + 1), True, key=fits_without)
    return dropped
