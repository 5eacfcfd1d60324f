"""Choosing the threshold on `p_correct` that gives the best first-error F1.

Up to its first flag, a judge's history holds only `[CORRECT]`, whatever the threshold. So
judgments that were made with threshold 0, and flag nothing, give the exact F1 of every threshold.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pydantic import Field

from gprm_jax.evaluate.first_error import Counts
from gprm_jax.judge.judgment import Judgment
from gprm_jax.settings import Settings
from gprm_jax.text.trace import Trace

FEWEST_OF_A_KIND = 20  # with fewer solutions that have an error, or that have none, luck decides
_NEAREST_TO_CERTAIN = 2**-53  # keeps the log-odds of 0 and 1 finite


class ThresholdSettings(Settings):
    """The `threshold_fit` section of a recipe: the most validation solutions to fit on."""

    solutions: int = Field(default=512, ge=2 * FEWEST_OF_A_KIND)


class _Window(NamedTuple):
    """The thresholds at which a solution is a hit: those above `low`, up to and with `high`."""

    low: float
    high: float


class ThresholdCurve:
    """First-error F1 as a function of the threshold, from judgments made with threshold 0."""

    def __init__(self, traces: Sequence[Trace], judgments: Sequence[Judgment]) -> None:
        pairs = list(zip(traces, judgments, strict=True))
        self._with_error = _Hits([_window(t, j) for t, j in pairs if t.first_error is not None])
        self._without_error = _Hits([_window(t, j) for t, j in pairs if t.first_error is None])

    def f1(self, threshold: float) -> float:
        """Return the F1 of a judge that calls a step right if `p_correct >= threshold`."""
        wrong, right = self._with_error, self._without_error
        return Counts(wrong.at(threshold), wrong.solutions, right.at(threshold), right.solutions).f1

    def best(self, present: float) -> float:
        """Return the threshold with the highest F1, and of equals the nearest to `present`.

        The candidates are `present`, 0, and the points midway between neighbouring scores, among
        the scores at which some solution turns from a hit to a miss or back.
        """
        scores = sorted(self._with_error.edges() | self._without_error.edges())
        candidates = [present, 0.0, *(_midway(low, high) for low, high in pairwise(scores))]

        def merit(threshold: float) -> tuple[float, float]:
            return self.f1(threshold), -abs(_log_odds(threshold) - _log_odds(present))

        return max(candidates, key=merit)


class _Hits:
    """The number of hits among some solutions, as a function of the threshold."""

    def __init__(self, windows: Sequence[_Window | None]) -> None:
        self.solutions = len(windows)
        self._lows = sorted(window.low for window in windows if window)
        self._highs = sorted(window.high for window in windows if window)

    def at(self, threshold: float) -> int:
        """Return how many windows open below `threshold` and do not also close below it."""
        return bisect_left(self._lows, threshold) - bisect_left(self._highs, threshold)

    def edges(self) -> set[float]:
        """Return the scores at which the number of hits changes."""
        return set(filter(math.isfinite, self._lows + self._highs))


def _window(trace: Trace, judgment: Judgment) -> _Window | None:
    """Return the thresholds that make a solution a hit, or None if none does."""
    # Threshold 0 flags only a step whose score is not a number, and every threshold flags that.
    scores = [step.p_correct if step.correct else -math.inf for step in judgment.steps]
    error = trace.first_error
    high = min(scores[:error], default=math.inf)
    if judgment.error or high == -math.inf:
        return None
    low = -math.inf if error is None else scores[error]
    return _Window(low, high) if low < high else None


def _midway(low: float, high: float) -> float:
    """Return the point midway between two probabilities in log-odds, rounded to be readable."""
    middle = 1 / (1 + math.exp(-(_log_odds(low) + _log_odds(high)) / 2))
    for digits in range(3, 18):
        rounded = float(f"{middle:.{digits}g}")
        if low < rounded < high:
            return rounded
    return high  # no number lies between them, and a score equal to the threshold passes


def _log_odds(probability: float) -> float:
    clipped = min(max(probability, _NEAREST_TO_CERTAIN), 1 - _NEAREST_TO_CERTAIN)
    return math.log(clipped / (1 - clipped))
