"""What the server does for its callers, apart from HTTP: queueing, judging and rewarding."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt

from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.dispatcher import Dispatcher
from gprm_jax.generate.generator import TooLong, Usage
from gprm_jax.generate.tasks import Task, together
from gprm_jax.judge.completions import TRIVIAL, Attempt, RewardSettings, gold_of
from gprm_jax.judge.health import Health
from gprm_jax.judge.judging import Judging, Question
from gprm_jax.judge.judgment import Judgment, StepJudgment
from gprm_jax.judge.rewards import Scorer
from gprm_jax.serve.schemas import ChooseRequest, JudgeRequest, Solution, StepRequest
from gprm_jax.settings import Settings
from gprm_jax.text.splitting import Splitting, cut
from gprm_jax.text.trace import MOST_STEPS, Trace, is_text

log = logging.getLogger(__name__)

# A longer text is split on another thread, so that it does not hold up the event loop.
_QUICK_CHARACTERS = 20_000
_SECONDS_BETWEEN_PROBES = 5
_GRADING_THREADS = 256


class Limits(Settings):
    """The most that the server takes from its callers."""

    max_body_bytes: PositiveInt
    max_steps: int = Field(ge=1, le=MOST_STEPS)
    max_queue: PositiveInt  # solutions, running and waiting together


class Busy(GprmError):
    """The refusal of a request for which the queue has no room at the moment."""


class Sample(NamedTuple):
    """A completion to reward, with the names that the request gave to its parts."""

    prompt: Any
    response: Any
    label: Any
    fields: tuple[str, str, str] = ("prompt", "response", "label")
    cut_off: bool = False


class Service:
    """A judge that all callers share. Its coroutines must run on one event loop."""

    def __init__(self, judging: Judging, reward: RewardSettings, limits: Limits) -> None:
        self.judging, self.limits, self._scorer = judging, limits, Scorer(reward)
        self.dispatcher = Dispatcher(judging.generator)
        self.in_hand = self.unjudged_steps = 0
        self.health = Health()
        self._variant = lru_cache(maxsize=16)(judging.varied)
        self._has_noted = False
        self._probe: asyncio.Future[None] | None = None
        # Requests that wait for a slow answer to be graded must not take the threads that read.
        self._grading = ThreadPoolExecutor(_GRADING_THREADS)

    @property
    def failure(self) -> Exception | None:
        """The error with which the engine has failed, unless it has worked since."""
        return self.dispatcher.failure

    def check_again(self) -> None:
        """Try a failed judge in the background, since a load balancer sends it no more work."""

        async def probe() -> None:
            with suppress(Exception):  # the dispatcher has recorded it
                await self.dispatcher.run(self.judging.solution(TRIVIAL))
            await asyncio.sleep(_SECONDS_BETWEEN_PROBES)

        if not self._probe or self._probe.done():
            self._probe = asyncio.ensure_future(probe())

    async def judge(self, asked: JudgeRequest, usage: Usage) -> Judgment:
        """Judge a solution, adding the tokens that it takes to `usage`."""
        with self._place():
            judging, trace = await self._read(asked, asked.id)
            task = judging.solution(trace, asked.stop_at_error)
            self.health.add(judgment := await self.dispatcher.run(task, usage))
            return judgment

    async def step(self, asked: StepRequest, usage: Usage) -> StepJudgment:
        """Judge one step, after the verdicts that the caller gives."""
        with self._place():
            judging, trace = await self._read(asked)
            if len(asked.verdicts) >= len(trace.steps):
                raise InputError("'verdicts' must have fewer entries than there are steps.")
            step = await self.dispatcher.run(judging.step(trace, asked.verdicts), usage)
            self.health.add(Judgment(id="", steps=(step,)))
            return step

    async def choose(self, asked: ChooseRequest, usage: Usage) -> str:
        """Put a multiple-choice question about a step to the judge."""
        with self._place():
            judging, trace = await self._read(asked)
            if asked.step >= len(trace.steps):
                raise InputError("'step' must be the index of a step, from 0.")
            for name in ("analysis", "text", "heading", "options"):
                _require_text(name, "".join(getattr(asked, name)))
            question = Question(asked.text, asked.heading, asked.options)
            task = judging.choose(trace, asked.step, asked.analysis, question)
            return await self.dispatcher.run(task, usage)

    async def rewards(self, samples: Sequence[Sample], usage: Usage) -> list[float]:
        """Return each sample's reward. Steps past the limit score 0, as do any that do not fit."""
        with self._place(len(samples)):
            attempts = await asyncio.to_thread(lambda: list(map(self._read_sample, samples)))
            judged = await self.dispatcher.run(self._judge_all(attempts), usage)
            for attempt, steps in zip(attempts, judged, strict=True):
                self.health.add(Judgment(id="", steps=steps))
                self.unjudged_steps += attempt.count - len(steps)
            scoring = self._grading.submit(list, map(self._scorer.score, attempts, judged))
            self._scorer.report(scored := await asyncio.wrap_future(scoring))
            return [each.reward for each in scored]

    def _judge_all(self, attempts: Sequence[Attempt]) -> Task[list[tuple[StepJudgment, ...]]]:
        distinct = list(dict.fromkeys(attempts))
        tasks = [attempt.judged(self.judging) for attempt in distinct]
        try:
            found = dict(zip(distinct, (yield from together(tasks)), strict=True))
        except InputError as error:  # the input has been checked, so the judge is at fault
            raise GprmError(str(error)) from None
        return [found[attempt] for attempt in attempts]

    @contextmanager
    def _place(self, solutions: int = 1) -> Iterator[None]:
        """Hold places in the queue, or raise if there are none."""
        most = self.limits.max_queue
        if solutions > most:
            raise TooLong(f"'query' has {solutions:,} entries, and the queue holds {most:,}.")
        if self.in_hand + solutions > most:
            raise Busy(f"The queue of {most:,} solutions is full.")
        self.in_hand += solutions
        try:
            yield
        finally:
            self.in_hand -= solutions

    async def _read(self, asked: Solution, name: str = "") -> tuple[Judging, Trace]:
        _require_text("domain", asked.domain or "")
        judging = self._variant(asked.domain, asked.seed)
        if isinstance(asked.steps, str) and len(asked.steps) > _QUICK_CHARACTERS:
            return judging, await asyncio.to_thread(self._trace, asked, name)
        return judging, self._trace(asked, name)

    def _trace(self, asked: Solution, name: str) -> Trace:
        steps, most = asked.steps, self.limits.max_steps
        count = len(cut(steps, Splitting()) if isinstance(steps, str) else steps)
        if count > most:
            error = TooLong(f"'steps' has {count:,} steps, and this server takes {most:,}.")
            error.fitting_steps = most
            raise error
        return Trace(asked.problem, steps, id=name)

    def _read_sample(self, sample: Sample) -> Attempt:
        prompt, response, label = sample.fields
        notes, settings = Counter[str](), self._scorer.settings
        gold = gold_of(sample.label, f"'{label}'", settings)
        try:
            attempt = Attempt.read(
                sample.prompt,
                sample.response,
                settings,
                notes,
                gold=gold,
                cut_off=sample.cut_off,
                most_steps=self.limits.max_steps,
            )
        except InputError as error:
            raise InputError(f"'{prompt}' and '{response}' cannot be read: {error}") from None
        if notes and not self._has_noted:
            self._has_noted = True
            log.warning(f"In the chats to reward, {'; '.join(notes)}. This is said only once.")
        return attempt


def _require_text(name: str, value: str) -> None:
    if not is_text(value):
        raise InputError(f"'{name}' is not valid Unicode text.")
