"""Judging later steps before the verdicts that they depend on are known."""

from collections.abc import Callable, Sequence

from gprm_jax.errors import GprmError
from gprm_jax.generate.tasks import Task, guarded, together
from gprm_jax.judge.judgment import StepJudgment

# The verdicts so far -> the judgment of the next step.
JudgeStep = Callable[[Sequence[bool]], Task[StepJudgment]]


class Guessing:
    """Shares an engine's slots between the solutions that are being judged."""

    def __init__(self, slots: int, needs_history: bool) -> None:
        self._slots, self._needs_history = slots, needs_history
        self._solutions = 0

    def steps(self, judge: JudgeStep, count: int, stop_at_error: bool) -> Task[list[StepJudgment]]:
        """What judging `count` steps one by one gives."""
        steps: list[StepJudgment] = []
        verdicts = [True] * count  # of `steps`, and then guessed
        self._solutions += 1
        try:
            while len(steps) < count:
                yield []  # other solutions have the first claim on a slot
                share = max(1, self._slots // self._solutions)
                asked, guessed = range(count)[len(steps) :][:share], tuple(verdicts)
                judged = yield from together([guarded(judge(guessed[:step])) for step in asked])
                for step, result in zip(asked, judged, strict=True):
                    holds = not self._needs_history or guessed[:step] == tuple(verdicts[:step])
                    if isinstance(result, GprmError):
                        if holds and len(steps) == step:
                            raise result
                        continue
                    # One that is judged again will probably come out the same.
                    verdicts[step] = result.correct
                    if holds and len(steps) == step:
                        steps.append(result)
                        if stop_at_error and not result.correct:
                            return steps
        finally:
            self._solutions -= 1
        return steps
