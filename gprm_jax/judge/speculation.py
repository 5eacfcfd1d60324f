"""Judging later steps before the verdicts that they depend on are known."""

from collections.abc import Callable, Sequence

from gprm_jax.generate.tasks import Run, Subtask, Task
from gprm_jax.judge.judgment import StepJudgment

# The verdicts so far -> the judgment of the next step.
JudgeStep = Callable[[Sequence[bool]], Task[StepJudgment]]

_SHORTEST_REACH = 8


def judge_steps(
    judge: JudgeStep,
    count: int,
    has_spare_rows: Callable[[], bool],
    needs_history: bool,
    stop_at_error: bool,
) -> Task[list[StepJudgment]]:
    """Return what judging `count` steps one by one gives, using spare rows for later steps.

    The first guess of a verdict is "correct", and a later one is what the step came out as before.
    """
    steps: list[StepJudgment] = []
    verdicts = [True] * count  # those of `steps`, and then guesses
    ahead: list[Subtask[StepJudgment]] = []  # the next steps, in order
    wrong_guesses = 0

    def may_guess(step: int) -> bool:
        # Every wrong guess wastes the prompts behind it, so many of them shorten the reach.
        reach = max(_SHORTEST_REACH, 2 * len(steps) // wrong_guesses) if wrong_guesses else count
        is_wanted = step < count and not (stop_at_error and False in verdicts[len(steps) : step])
        return is_wanted and len(ahead) < reach and has_spare_rows()

    while len(steps) < count:
        step = len(steps) + len(ahead)
        is_starting = not ahead or may_guess(step)
        if is_starting:
            ahead.append(Subtask(judge(tuple(verdicts[:step]))))
        # Other solutions have their turn before this one takes another row.
        yield Run(ahead, wait=not is_starting)

        outdated_from = len(ahead)
        for place, subtask in enumerate(ahead):
            if subtask.value and subtask.value.correct != verdicts[len(steps) + place]:
                verdicts[len(steps) + place] = subtask.value.correct
                outdated_from = min(outdated_from, place + 1)
        if needs_history and outdated_from < len(ahead):
            wrong_guesses += 1
            del ahead[outdated_from:]
        while ahead and ahead[0].is_done:
            steps.append(ahead.pop(0).result())
            if stop_at_error and not steps[-1].correct:
                return steps
    return steps
