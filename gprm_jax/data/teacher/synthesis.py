"""Synthesis (GPRM's Stage I): a teacher injects an error into a solution, and analyses it.

Each correct solution gives two twins, or is dropped. The teacher rewrites both from the same step,
one with an error there and one without, and that step is the one to train on. The twins share their
earlier steps, their history and their number of steps, so none of these reveals the label.
"""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gprm_jax.data.shortcuts import Mixture
from gprm_jax.data.stats import Dropped
from gprm_jax.data.teacher.estimate import Estimate, tokens_in
from gprm_jax.data.teacher.teacher import ErrorKind, Teacher
from gprm_jax.generate.tasks import Task
from gprm_jax.seeds import derive_seed
from gprm_jax.text.trace import Trace

SAMPLES_PER_SOLUTION = 2


class Injection(NamedTuple):
    """An error to inject: its kind, and the index of the step that gets it."""

    kind: ErrorKind
    step: int


class Plan(NamedTuple):
    """The random choices for one solution."""

    kind: ErrorKind  # of the wrong twin's error
    step: int  # where the twins part
    earlier_error: Injection | None  # an error that both twins hold before `step`
    wrong_verdicts: tuple[int, ...]  # the earlier steps whose verdict both twins show wrongly


def plan(teacher: Teacher, mixture: Mixture, solution: Trace) -> Plan:
    """Return the plan for a solution, or raise Dropped if it is wrong or has a single step.

    The plan depends only on the settings and the solution, so that a rerun sends the same prompts.
    """
    if False in solution.labels:
        raise Dropped("the solution is not correct to begin with")
    if len(solution.steps) < 2:
        raise Dropped("the solution has a single step")
    rng = random.Random(derive_seed(teacher.seed, solution.problem, solution.steps))
    kinds, length = teacher.settings.error_kinds, len(solution.steps)
    kind = _draw_kind(rng, kinds)

    # The history is drawn first, and then a step that leaves room for it. In the other order, the
    # shares would fall short by all the twins that part at the first step.
    has_wrong_verdict = rng.random() < mixture.wrong_verdict_share
    earliest = 1 if kind.needs_earlier_step or has_wrong_verdict else 0
    fitting = [each for each in kinds if length > 2 or not each.needs_earlier_step]
    if rng.random() < mixture.second_error_share and fitting:
        earlier_kind = _draw_kind(rng, fitting)
        room = 1 if earlier_kind.needs_earlier_step else 0
        step = rng.randrange(room + 1, length)
        earlier_error = Injection(earlier_kind, rng.randrange(room, step))
    else:
        step, earlier_error = rng.randrange(earliest, length), None
    return Plan(kind, step, earlier_error, (rng.randrange(step),) if has_wrong_verdict else ())


def synthesize(teacher: Teacher, mixture: Mixture, solution: Trace) -> Task[list[Trace]]:
    """Return the wrong twin and the right one, or raise Dropped if either fails a check."""
    chosen = plan(teacher, mixture, solution)
    if error := chosen.earlier_error:
        rest = yield from teacher.rewrite(solution, error.step, error.kind)
        solution = _rewritten(solution, error.step, rest, error.kind)
    wrong = yield from _twin(teacher, solution, chosen, chosen.kind)
    right = yield from _twin(teacher, solution, chosen, None, like=wrong.steps[chosen.step :])
    return [wrong, right]


def estimate_synthesis(
    teacher: Teacher, mixture: Mixture, solution: Trace, estimate: Estimate
) -> None:
    """Add to `estimate` the calls that `synthesize` would make for this solution.

    The solution's own steps stand in for those that the teacher would write.
    """
    chosen = plan(teacher, mixture, solution)
    if error := chosen.earlier_error:
        rest = solution.steps[error.step :]
        estimate.add(teacher.rewrite_prompt(solution, error.step, error.kind), tokens_in(rest))
        solution = _rewritten(solution, error.step, rest, error.kind)
    rest = solution.steps[chosen.step :]
    for kind in (chosen.kind, None):
        estimate.add(teacher.rewrite_prompt(solution, chosen.step, kind), tokens_in(rest))
        twin = _rewritten(solution, chosen.step, rest, kind)
        estimate.add(teacher.analysis_prompt(twin, chosen.step))


def _draw_kind(rng: random.Random, kinds: Sequence[ErrorKind]) -> ErrorKind:
    return rng.choices(kinds, weights=[kind.share for kind in kinds])[0]


def _twin(
    teacher: Teacher,
    solution: Trace,
    chosen: Plan,
    kind: ErrorKind | None,
    like: Sequence[str] = (),
) -> Task[Trace]:
    """Return the analysed twin that has an error of `kind`, or the right twin if that is None."""
    rest = yield from teacher.rewrite(solution, chosen.step, kind, like)
    twin = replace(
        _rewritten(solution, chosen.step, rest, kind),
        id=f"{solution.id}-{'wrong' if kind else 'right'}",
        targets=(chosen.step,),
        wrong_verdicts=chosen.wrong_verdicts,
        labelled_by=f"model: {teacher.name}",
        analysed_by=f"model: {teacher.name}",
    )
    analyses = list(twin.analyses)
    analyses[chosen.step] = yield from teacher.analyse(twin, chosen.step)
    return replace(twin, analyses=tuple(analyses))


def _rewritten(solution: Trace, step: int, rest: Sequence[str], kind: ErrorKind | None) -> Trace:
    """Return the labelled solution with `rest` in place of its steps from `step` on."""
    earlier = [label is not False for label in solution.labels[:step]]
    kinds = [solution.error_kind if False in earlier else None, kind.name if kind else None]
    start = solution.rewritten_from
    return Trace(
        solution.problem,
        [*solution.steps[:step], *rest],
        id=solution.id,
        labels=[*earlier, kind is None, *[True] * (len(rest) - 1)],
        source=solution.source,
        error_kind=", ".join(filter(None, kinds)) or None,
        rewritten_from=step if start is None else min(start, step),
    )
