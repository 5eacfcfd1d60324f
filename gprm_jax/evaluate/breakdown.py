"""A judge's accuracy by error kind, by position and after a flagged step, with warnings.

One score hides a judge that has learned a shortcut, such as flagging every first step, or passing
whatever follows a flag. A step is flagged when it is judged wrong.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple, Self

from gprm_jax.text.trace import Trace, error_kinds

# The first and last step of each group, counted from 1. Late steps are few, so they are pooled.
_POSITIONS = {"1": (1, 1), "2": (2, 2), "3": (3, 3), "4-6": (4, 6), "7+": (7, inf)}
_NO_KIND = "unspecified"

# A warning takes this percentage of mistakes, in at least this many solutions.
_NEARLY_ALL = 90
_FEWEST_SOLUTIONS = 10


def percent(part: float, whole: float) -> float:
    """Return `part` as a percentage of `whole`, or 0 if `whole` is 0."""
    return 100 * part / whole if whole else 0.0


class _Step(NamedTuple):
    """A step that has both a label and a verdict."""

    number: int  # counted from 1
    is_right: bool
    is_misjudged: bool
    follows_flag: bool


@dataclass(frozen=True)
class Judged:
    """A solution's labels beside a judge's verdicts, both True for a right step."""

    labels: Sequence[bool | None]
    verdicts: Sequence[bool]  # may end early, and is empty if the solution was not judged
    kind: str | None = None  # the kind of the first error

    @classmethod
    def of(cls, trace: Trace, verdicts: Sequence[bool]) -> Self:
        """Pair a trace's labels with `verdicts`."""
        kinds = error_kinds(trace)
        return cls(trace.labels, verdicts, kinds[0] if kinds else None)

    @property
    def first_error(self) -> int | None:
        return self.labels.index(False) if False in self.labels else None

    @property
    def first_flag(self) -> int | None:
        return self.verdicts.index(False) if False in self.verdicts else None

    @property
    def stopped_at_flag(self) -> bool:
        """Whether the verdicts end at the first flag, although labelled steps follow it."""
        judged = len(self.verdicts)
        return self.first_flag == judged - 1 and any(
            label is not None for label in self.labels[judged:]
        )

    def steps(self) -> list[_Step]:
        """Return the steps that have both a label and a verdict."""
        flag = self.first_flag
        return [
            _Step(index + 1, label, verdict != label, flag is not None and index > flag)
            for index, (label, verdict) in enumerate(zip(self.labels, self.verdicts, strict=False))
            if label is not None
        ]


def break_down(solutions: Sequence[Judged]) -> dict[str, Any]:
    """Return the accuracies, each with its counts, and the warnings that they call for."""
    steps = [step for solution in solutions for step in solution.steps()]
    by_position = {
        name: _step_accuracies(inside)
        for name, (first, last) in _POSITIONS.items()
        if (inside := [step for step in steps if first <= step.number <= last])
    }
    return {
        "by_error_kind": _by_error_kind(solutions),
        "by_position": by_position,
        "until_flag": _step_accuracies([step for step in steps if not step.follows_flag]),
        "after_flag": _step_accuracies([step for step in steps if step.follows_flag]),
        "stopped_at_flag": sum(solution.stopped_at_flag for solution in solutions),
        "warnings": _warnings(solutions),
    }


def _accuracy(hits: int, count: int) -> dict[str, Any]:
    return {"accuracy": percent(hits, count) if count else None, "hits": hits, "count": count}


def _step_accuracies(steps: Sequence[_Step]) -> dict[str, Any]:
    """Return the share of right steps that were passed, and of wrong steps that were flagged."""
    right = [not step.is_misjudged for step in steps if step.is_right]
    wrong = [not step.is_misjudged for step in steps if not step.is_right]
    return {"right": _accuracy(sum(right), len(right)), "wrong": _accuracy(sum(wrong), len(wrong))}


def _by_error_kind(solutions: Sequence[Judged]) -> dict[str, Any]:
    """Return how often a first error of each kind is found exactly, the commonest kind first."""
    flawed = [solution for solution in solutions if solution.first_error is not None]
    if not any(solution.kind for solution in flawed):
        return {}
    counts = Counter(solution.kind or _NO_KIND for solution in flawed)
    hits = Counter(each.kind or _NO_KIND for each in flawed if each.first_flag == each.first_error)
    return {kind: _accuracy(hits[kind], count) for kind, count in counts.most_common()}


def _warnings(solutions: Sequence[Judged]) -> list[str]:
    """Return at most one warning of too many flags, and one of too few."""
    steps = [solution.steps() for solution in solutions]

    def misjudged(is_chosen: Callable[[_Step], bool]) -> str | None:
        return _nearly_all([step.is_misjudged for step in own if is_chosen(step)] for own in steps)

    flawless = [each for each in solutions if each.verdicts and each.first_error is None]
    warnings = []
    if count := misjudged(lambda step: step.is_right and step.number == 1):
        warnings.append(f"The judge flags nearly everything: {count} right first steps.")
    elif count := misjudged(lambda step: step.is_right):
        warnings.append(f"The judge flags nearly everything: {count} right steps.")
    elif count := _nearly_all([each.first_flag is not None] for each in flawless):
        warnings.append(f"The judge flags nearly everything: {count} solutions without an error.")
    if count := misjudged(lambda step: not step.is_right and not step.follows_flag):
        warnings.append(f"The judge flags nearly nothing: it passed {count} wrong steps.")
    elif count := misjudged(lambda step: not step.is_right and step.follows_flag):
        warnings.append(
            f"The judge flags nearly nothing after a flagged step: it passed {count} wrong steps "
            "there. Its training data may lack second errors and false alarms."
        )
    return warnings


def _nearly_all(mistakes: Iterable[list[bool]]) -> str | None:
    """Return a count such as "19 of 20" if nearly all verdicts are mistakes, or else None.

    `mistakes` has a list for each solution. A few solutions prove nothing, however long they are.
    """
    solutions = [own for own in mistakes if own]
    made, possible = sum(map(sum, solutions)), sum(map(len, solutions))
    if len(solutions) < _FEWEST_SOLUTIONS or percent(made, possible) < _NEARLY_ALL:
        return None
    return f"{made:,} of {possible:,}"
