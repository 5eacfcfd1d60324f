"""First-error F1, as ProcessBench defines it, with bootstrap intervals over solutions."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from gprm_jax.judge.judgment import Judgment
from gprm_jax.judge.trace import Trace
from gprm_jax.settings import Settings

RESAMPLES = 2000


class EvaluationSettings(Settings):
    limit: PositiveInt | None = None
    untrained: bool = True  # whether to score the starting model as well
    others: dict[Annotated[str, Field(min_length=1)], str] = Field(default_factory=dict)
    chunk_size: PositiveInt = 512


def is_scorable(trace: Trace) -> bool:
    """Whether the labels settle which step is the first wrong one, or that none is."""
    return None not in trace.labels[: trace.first_error]


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def harmonic_mean(first: float, second: float) -> float:
    return 2 * first * second / (first + second) if first + second else 0.0


class Outcomes:
    """For each solution: whether it has an error, and whether the judge named exactly the first."""

    def __init__(self, traces: Sequence[Trace], judgments: Sequence[Judgment]) -> None:
        pairs = list(zip(traces, judgments, strict=True))
        self.has_error = np.array([trace.first_error is not None for trace in traces], bool)
        self.hit = np.array(
            [not j.error and j.first_error == t.first_error for t, j in pairs], bool
        )
        self.judged = np.array([not judgment.error for judgment in judgments], bool)

    def accuracy(self, has_error: bool, chosen: Any = slice(None)) -> float:
        hits = self.hit[chosen][self.has_error[chosen] == has_error]
        return percent(int(hits.sum()), len(hits))

    def f1(self, chosen: Any = slice(None)) -> float:
        return harmonic_mean(self.accuracy(True, chosen), self.accuracy(False, chosen))

    def scores(self) -> dict[str, Any]:
        return {
            "f1": self.f1(),
            "f1_interval": bootstrap_interval(self.f1, len(self.hit)),
            "accuracy_with_error": self.accuracy(True),
            "accuracy_without_error": self.accuracy(False),
            "coverage": 100 * float(self.judged.mean()),
            "solutions": len(self.hit),
            "solutions_with_error": int(self.has_error.sum()),
        }

    def gain_over(self, other: "Outcomes") -> dict[str, Any]:
        """The difference in F1 on the same solutions, with a paired interval."""
        interval = bootstrap_interval(lambda rows: self.f1(rows) - other.f1(rows), len(self.hit))
        return {"f1": self.f1() - other.f1(), "f1_interval": interval}


def bootstrap_interval(statistic: Callable[[np.ndarray], float], rows: int) -> list[float]:
    """The central 95% of `statistic` over resampled row indices."""
    rng = np.random.default_rng(0)
    values = [statistic(rng.integers(rows, size=rows)) for _ in range(RESAMPLES)]
    return np.percentile(values, [2.5, 97.5]).tolist()
