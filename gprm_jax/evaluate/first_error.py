"""First-error F1, as ProcessBench defines it, with bootstrap intervals over solutions."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from gprm_jax.judge.judgment import Judgment
from gprm_jax.settings import Settings
from gprm_jax.text.trace import Trace

RESAMPLES = 2000


class ValidationSettings(Settings):
    """The `validation` section of a recipe: what the model judges while it is being trained."""

    solutions: NonNegativeInt = 64  # held-out solutions for first-error F1; 0 turns that off
    analyses: NonNegativeInt = 4  # how many of those solutions have an analysis logged


class EvaluationSettings(Settings):
    """The `evaluation` section of a recipe: what its models are scored on at the end."""

    limit: PositiveInt | None = None
    untrained: bool = True  # whether to score the starting model as well
    others: dict[Annotated[str, Field(min_length=1)], str] = Field(default_factory=dict)
    chunk_size: PositiveInt = 512


def percent(part: float, whole: float) -> float:
    """Return `part` as a percentage of `whole`, or 0 if `whole` is 0."""
    return 100 * part / whole if whole else 0.0


def harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0


class Counts(NamedTuple):
    """The four numbers that first-error F1 is made of, for one solution or summed over many.

    A hit is a judgment that finds exactly the first wrong step or, in a solution without an error,
    finds no step wrong.
    """

    hits_with_error: float
    with_error: float
    hits_without_error: float
    without_error: float

    @classmethod
    def of(cls, has_error: bool, is_hit: bool) -> Self:
        """Return the counts of a single solution."""
        return cls(is_hit, 1, 0, 0) if has_error else cls(0, 0, is_hit, 1)

    @property
    def accuracy_with_error(self) -> float:
        return percent(self.hits_with_error, self.with_error)

    @property
    def accuracy_without_error(self) -> float:
        return percent(self.hits_without_error, self.without_error)

    @property
    def f1(self) -> float:
        """The harmonic mean of the two accuracies, from 0 to 100."""
        return harmonic_mean(self.accuracy_with_error, self.accuracy_without_error)


def count_judgment(trace: Trace, judgment: Judgment) -> Counts:
    """Return the counts of one judged solution. A solution that could not be judged is a miss."""
    is_hit = not judgment.error and judgment.first_error == trace.first_error
    return Counts.of(trace.first_error is not None, is_hit)


class Outcomes:
    """One model's hits and misses, kept for each solution so that they can be bootstrapped."""

    def __init__(self, traces: Sequence[Trace], judgments: Sequence[Judgment]) -> None:
        pairs = zip(traces, judgments, strict=True)
        self.counts = np.array([count_judgment(*pair) for pair in pairs], int)
        self.judged = sum(not judgment.error for judgment in judgments)

    def total(self, chosen: Any = slice(None)) -> Counts:
        """Return the counts summed over the solutions at the indices `chosen`, by default all."""
        return Counts(*self.counts[chosen].sum(axis=0).tolist())

    def scores(self) -> dict[str, Any]:
        """Return F1 with its 95% interval, both accuracies, coverage and the solution counts."""
        total, solutions = self.total(), len(self.counts)
        return {
            "f1": total.f1,
            "f1_interval": bootstrap_interval(lambda rows: self.total(rows).f1, solutions),
            "accuracy_with_error": total.accuracy_with_error,
            "accuracy_without_error": total.accuracy_without_error,
            "coverage": percent(self.judged, solutions),
            "solutions": solutions,
            "solutions_with_error": total.with_error,
        }

    def gain_over(self, other: "Outcomes") -> dict[str, Any]:
        """Return this F1 minus that of `other` on the same solutions, with a paired interval."""

        def gain(rows: Any = slice(None)) -> float:
            return self.total(rows).f1 - other.total(rows).f1

        return {"f1": gain(), "f1_interval": bootstrap_interval(gain, len(self.counts))}


def bootstrap_interval(statistic: Callable[[np.ndarray], float], rows: int) -> list[float]:
    """Return the 95% bootstrap interval of `statistic`, a function of indices below `rows`."""
    rng = np.random.default_rng(0)
    values = [statistic(rng.integers(rows, size=rows)) for _ in range(RESAMPLES)]
    return np.percentile(values, [2.5, 97.5]).tolist()
