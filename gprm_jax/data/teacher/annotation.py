"""Annotation: a teacher writes analyses for labelled steps, and the labels never change."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gprm_jax.data.stats import Dropped, Funnel
from gprm_jax.data.teacher.teacher import Teacher
from gprm_jax.generate.tasks import Task, together
from gprm_jax.seeds import derive_seed
from gprm_jax.text.trace import Trace, trained_steps

Feature = tuple[str, int]  # its name and its value

_AFTER_FLAG = ("a step is flagged", True)


class StepChooser:
    """The choice of steps to annotate, in traces that are given to it one after another.

    With `teacher.balance`, it takes a trace's wrong steps and as many right ones (at least one).
    Right steps drawn at random would lie earlier than the wrong ones, or after a flagged step, and
    so give their label away. It takes those that are most like the wrong steps of all the traces so
    far, in position and history.
    """

    def __init__(self, teacher: Teacher) -> None:
        self._teacher = teacher
        self._steps = Counter[bool]()  # the chosen steps, by label
        self._features = {True: Counter[Feature](), False: Counter[Feature]()}  # and their features

    def choose(self, trace: Trace) -> list[int]:
        """Return the chosen steps to train on that have no analysis yet."""
        steps = self._balanced(trace) if self._teacher.settings.balance else trained_steps(trace)
        return [step for step in steps if trace.analyses[step] is None]

    def _balanced(self, trace: Trace) -> list[int]:
        history = trace.history
        features = {step: _features(history, step) for step in trained_steps(trace)}
        chosen = [step for step in features if not trace.labels[step]]
        for step in chosen:
            self._count(features[step], False)
        right = [step for step in features if trace.labels[step]]
        if not self._features[False][_AFTER_FLAG]:  # a flag would then mean that a step is right
            right = [step for step in right if _AFTER_FLAG not in features[step]]
        # The shuffle breaks ties.
        random.Random(derive_seed(self._teacher.seed, trace.problem, trace.steps)).shuffle(right)
        for _ in range(min(len(right), max(1, len(chosen)))):
            best = max(right, key=lambda step: sum(map(self._shortfall, features[step])))
            right.remove(best)
            chosen.append(best)
            self._count(features[best], True)
        return sorted(chosen)

    def _count(self, features: Sequence[Feature], label: bool) -> None:
        self._steps[label] += 1
        self._features[label].update(features)

    def _shortfall(self, feature: Feature) -> float:
        """Return the share of the wrong steps that have `feature`, less that of the right ones."""
        wrong = self._features[False][feature] / max(1, self._steps[False])
        right = self._features[True][feature] / max(1, self._steps[True])
        return wrong - right


def _features(history: Sequence[bool | None], step: int) -> list[Feature]:
    return [
        ("earlier steps", step),
        ("later steps", len(history) - step - 1),
        ("a step is flagged", False in history[:step]),
        ("the previous step is flagged", step > 0 and history[step - 1] is False),
    ]


def annotate(teacher: Teacher, trace: Trace, steps: Sequence[int], funnel: Funnel) -> Task[Trace]:
    """Return `trace` with the teacher's analyses of `steps` added.

    A step whose analysis fails its checks keeps its label, which is all that GRPO needs.
    """

    def analysis(step: int) -> Task[str | None]:
        funnel.rows_in += 1
        try:
            text = yield from teacher.analyse(trace, step)
        except Dropped as reason:
            funnel.dropped[str(reason)] += 1
            return None
        funnel.keep(trace, step)
        return text

    written = dict(zip(steps, (yield from together(list(map(analysis, steps)))), strict=True))
    if not any(text is not None for text in written.values()):
        return trace
    authors = dict.fromkeys(filter(None, [trace.analysed_by, f"model: {teacher.name}"]))
    analyses = tuple(written.get(step, old) for step, old in enumerate(trace.analyses))
    return replace(trace, analyses=analyses, analysed_by="; ".join(authors))
