"""PRMBench: PRMScore over every step, pooled in each of nine categories."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.evaluate.benchmarks.benchmark import Benchmark, Case, Scores, Totals, first_of_each_id
from gprm_jax.evaluate.breakdown import Judged, percent
from gprm_jax.evaluate.predictions import Prediction
from gprm_jax.read.files.columns import Fields
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.published import prmbench_trace

# "redundency" is the publisher's spelling.
GROUPS = {
    "simplicity": ("redundency", "circular"),
    "soundness": ("counterfactual", "step_contradiction", "domain_inconsistency", "confidence"),
    "sensitivity": ("missing_condition", "deception", "multi_solutions"),
}
_CATEGORIES = [category for group in GROUPS.values() for category in group]
_COLUMNS = (
    "idx",
    "classification",
    "original_question",
    "modified_question",
    "modified_process",
    "error_steps",
)


class PrmBench(Benchmark):
    """The benchmark, whose PRMScore is the mean of the F1 on right steps and on wrong steps."""

    title, headline, whole_size, needs_every_step = "PRMBench", "overall", 6216, True
    default_data = "prmbench"
    uncovered = "As in the official scorer, the others are left out, which can raise the score."

    def read(self, source: Source) -> list[Case]:
        return list(first_of_each_id(_items(source)))

    def originals(self, cases: Sequence[Case]) -> list[Case]:
        """Return the unmodified solutions of `cases`, whose ids begin with `correct_`.

        The official scorer expects predictions for them, though no PRMScore uses those.
        """
        return [case.original() for case in cases if isinstance(case, _Item) and case.unmodified]

    def count(self, case: Case, prediction: Prediction | None) -> Sequence[float]:
        """Return the numbers of right steps passed and failed, and wrong ones missed and caught.

        As in the official scorer, a case without a prediction adds nothing.
        """
        pairs = Counter(self._labels_and_verdicts(case, prediction) if prediction else ())
        return [pairs[label, verdict] for label in (True, False) for verdict in (True, False)]

    def score(self, totals: Totals) -> Scores:
        present = {name: totals[name] for name in _CATEGORIES if any(totals.get(name, ()))}
        scores = {
            name: _good_f1(*counts) if name == "multi_solutions" else _prm_score(*counts)
            for name, counts in present.items()
        }
        for group, names in GROUPS.items():
            if scores.keys() >= set(names):
                scores[group] = fmean(scores[name] for name in names)
        passed, failed, missed, caught = map(sum, zip(*totals.values(), strict=True))
        return scores | {
            "overall": _prm_score(passed, failed, missed, caught),
            "accuracy_on_wrong_steps": percent(caught, caught + missed),
            "accuracy_on_right_steps": percent(passed, passed + failed),
        }

    def is_right(self, case: Case, prediction: Prediction) -> bool:
        """Return whether every verdict agrees with its step's label."""
        return all(label == said for label, said in self._labels_and_verdicts(case, prediction))

    def judged(self, case: Case, prediction: Prediction | None) -> Judged:
        """Return the verdicts that the score uses. A case without a prediction adds nothing."""
        assert case.trace
        if prediction is None:
            return Judged((), ())
        return Judged.of(
            case.trace, [said for _, said in self._labels_and_verdicts(case, prediction)]
        )

    def _labels_and_verdicts(
        self, case: Case, prediction: Prediction
    ) -> Iterator[tuple[bool, bool]]:
        """Return a (label, verdict) pair for each verdict, however many steps the case has."""
        assert isinstance(case, _Item)
        verdicts = prediction.verdicts
        if case.subset in GROUPS["simplicity"] and prediction.redundant is not None:
            verdicts = tuple(not redundant for redundant in prediction.redundant)
        return ((n not in case.error_steps, said) for n, said in enumerate(verdicts, start=1))


@dataclass(frozen=True)
class _Item(Case):
    """A case of PRMBench, which labels every wrong step and not only the first."""

    error_steps: frozenset[int]  # counted from 1; some lie past the last step
    unmodified: Fields | None  # the row of its original solution, which only one category brings

    def original(self) -> Case:
        """Return the case of the solution before it was modified."""
        assert self.unmodified
        try:
            return _item(self.unmodified, ("correct",))
        except InputError as error:
            raise InputError(f"The original solution of {self.id}: {error}") from None


def official_row(name: str, prediction: Prediction | None) -> dict[str, Any]:
    """Return the prediction for the case `name` in the layout that PRMBench's scorer reads."""
    if prediction is None:
        return {"idx": name, "validity": False}
    scores: dict[str, Any] = {"step_level_validity_labels": prediction.verdicts}
    if prediction.p_correct:
        scores["step_level_validity_scores"] = prediction.p_correct
    if prediction.redundant is not None:
        scores["step_level_redundancy_labels"] = prediction.redundant
    return {"idx": name, "scores": scores}


def _items(source: Source) -> Iterator[_Item]:
    for row in source.rows():
        try:
            fields = row.fields()
            source.say_columns([name for name in _COLUMNS if name in fields], fields)
            yield _item(fields)
        except InputError as error:
            raise InputError(f"{row.place}: {error}") from None


def _item(row: Fields, categories: Sequence[str] = _CATEGORIES) -> _Item:
    trace, category = prmbench_trace(row), row["classification"]
    if category not in categories:
        raise InputError(f"{category!r} is none of PRMBench's categories.")
    problem = str(row.get("original_question") or trace.problem)
    wrong = frozenset(row["error_steps"])
    unmodified = _as_original(row) if category == "redundency" else None
    return _Item(trace.id, category, problem, trace.first_error, trace, wrong, unmodified)


def _as_original(row: Fields) -> Fields:
    original = {f"modified_{part}": row.get(f"original_{part}") for part in ("question", "process")}
    return row | original | {"classification": "correct", "error_steps": []}


def _good_f1(passed: float, failed: float, missed: float, caught: float) -> float:
    """Return the F1, from 0 to 100, with right steps as the positive class."""
    return percent(2 * passed, 2 * passed + failed + missed)


def _prm_score(passed: float, failed: float, missed: float, caught: float) -> float:
    return (_good_f1(passed, failed, missed, caught) + _good_f1(caught, missed, failed, passed)) / 2


BENCHMARK = PrmBench()
