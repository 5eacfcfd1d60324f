"""A benchmark's scores, with what is needed to trust them: coverage, intervals and diagnostics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gprm_jax.evaluate.benchmarks.benchmark import Benchmark, Case, Scores
from gprm_jax.evaluate.breakdown import break_down
from gprm_jax.evaluate.first_error import bootstrap_interval, percent
from gprm_jax.evaluate.predictions import Prediction

Predictions = Mapping[str, Prediction | None]

_BINS = 10
_THRESHOLDS = [step / 20 for step in range(1, 20)]
HISTORY_FIXED = (
    "The sweep holds the history fixed: each step was judged after the verdicts given at the "
    "threshold in use, and another threshold would have changed what later steps saw."
)


def summarise(
    benchmark: Benchmark, cases: Sequence[Case], predictions: Predictions
) -> dict[str, Any]:
    """Return the benchmark's scores, the headline score's interval, coverage and diagnostics."""
    counts = _counts_by_problem(benchmark, cases, predictions)

    def headline(problems: np.ndarray) -> float:
        return _scores(benchmark, counts, problems)[benchmark.headline]

    answered = [(case, said) for case in cases if (said := predictions.get(case.id))]
    steps = [step for _, said in answered for step in said.steps]
    places = Counter(_place(case, said) for case, said in answered if case.first_error is not None)
    return _scores(benchmark, counts) | {
        "interval": bootstrap_interval(headline, len(next(iter(counts.values())))),
        "cases": len(cases),
        "coverage": percent(len(answered), len(cases)),
        "forced_share": np.mean([step.forced for step in steps]).item() if steps else None,
        "cut_off_share": np.mean([step.cut_off for step in steps]).item() if steps else None,
        "first_errors": {
            place: percent(places[place], places.total())
            for place in ("located", "misplaced", "missed")
        },
        "breakdown": break_down([benchmark.judged(c, predictions.get(c.id)) for c in cases]),
    }


def paired_difference(
    benchmark: Benchmark, cases: Sequence[Case], predictions: Predictions, baseline: Predictions
) -> dict[str, Any]:
    """Return the headline score less the baseline's, with a 95% interval over shared problems."""
    own, other = (_counts_by_problem(benchmark, cases, each) for each in (predictions, baseline))

    def difference(problems: Any = slice(None)) -> float:
        ours, theirs = (_scores(benchmark, each, problems) for each in (own, other))
        return ours[benchmark.headline] - theirs[benchmark.headline]

    interval = bootstrap_interval(difference, len(next(iter(own.values()))))
    return {"value": difference(), "interval": interval}


def calibration(cases: Sequence[Case], predictions: Predictions) -> dict[str, Any] | None:
    """Return how often labelled steps are right in each bin of predicted probability.

    The expected calibration error and the Brier score are included. The result is None if no
    labelled step has a score, or if the scores are not probabilities.
    """
    pairs = [
        (p_correct, label)
        for case in cases
        if case.trace and (said := predictions.get(case.id))
        for p_correct, label in zip(said.p_correct, case.trace.labels, strict=False)
        if label is not None
    ]
    if not pairs:
        return None
    said_N, right_N = np.array(pairs, float).T
    if not 0 <= said_N.min() <= said_N.max() <= 1:  # another PRM's scores may be on any scale
        return None
    bin_N = np.minimum(said_N * _BINS, _BINS - 1).astype(int)
    bins = [
        {
            "steps": int(inside.sum()),
            "p_correct": said_N[inside].mean(),
            "right": right_N[inside].mean(),
        }
        for inside in (bin_N == number for number in np.unique(bin_N))
    ]
    error = sum(each["steps"] * abs(each["p_correct"] - each["right"]) for each in bins) / len(
        pairs
    )
    return {"bins": bins, "expected_error": error, "brier": np.mean((said_N - right_N) ** 2)}


def threshold_sweep(
    benchmark: Benchmark, cases: Sequence[Case], predictions: Predictions
) -> dict[str, Any] | None:
    """Return the headline score at each of a range of thresholds on the steps' probabilities.

    The result is None unless every step of every answered case has a probability.
    """
    answered = {case.id: (case, said) for case in cases if (said := predictions.get(case.id))}
    for case, said in answered.values():
        steps = len(case.trace.steps) if case.trace else 1
        if len(said.p_correct) < steps or not said.has_probabilities:
            return None
    points = []
    for threshold in _THRESHOLDS:
        moved = {name: said.at_threshold(threshold) for name, (_, said) in answered.items()}
        scores = _scores(benchmark, _counts_by_problem(benchmark, cases, moved))
        points.append({"threshold": threshold, "score": scores[benchmark.headline]})
    return {"points": points, "note": HISTORY_FIXED}


def _counts_by_problem(
    benchmark: Benchmark, cases: Sequence[Case], predictions: Predictions
) -> dict[str, np.ndarray]:
    """Return each subset's counts summed by problem, as an array of shape [problems, counts]."""
    rows = {problem: row for row, problem in enumerate(sorted({case.problem for case in cases}))}
    counts: dict[str, np.ndarray] = {}
    for case in cases:
        own = benchmark.count(case, predictions.get(case.id))
        if case.subset not in counts:
            counts[case.subset] = np.zeros((len(rows), len(own)))
        counts[case.subset][rows[case.problem]] += own
    return counts


def _scores(
    benchmark: Benchmark, counts: dict[str, np.ndarray], problems: Any = slice(None)
) -> Scores:
    return benchmark.score(
        {name: rows[problems].sum(axis=0).tolist() for name, rows in counts.items()}
    )


def _place(case: Case, prediction: Prediction) -> str:
    """Return whether a case's first error was "located", "misplaced" or "missed"."""
    if prediction.first_error is None:
        return "missed"
    return "located" if prediction.first_error == case.first_error else "misplaced"
