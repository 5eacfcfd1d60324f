"""The `traces` benchmark: first-error F1 on any file of labelled traces."""

import logging
from collections import Counter
from collections.abc import Sequence

from gprm_jax.errors import InputError
from gprm_jax.evaluate.benchmarks.benchmark import Benchmark, Case, Scores, Totals
from gprm_jax.evaluate.first_error import Counts
from gprm_jax.evaluate.predictions import Prediction
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_traces
from gprm_jax.text.trace import is_scorable

log = logging.getLogger(__name__)


class Traces(Benchmark):
    """A benchmark that scores first-error F1 on labelled traces, all in one subset."""

    title, headline = "Labelled traces", "f1"

    def read(self, source: Source) -> list[Case]:
        traces = list(read_traces(source))
        cases = [Case.of(trace, self.subset_of(trace.id)) for trace in traces if is_scorable(trace)]
        if not cases:
            raise InputError(f"No solution in {source.name} is labelled up to its first error.")
        if len(cases) < len(traces):
            log.warning(
                f"{len(traces) - len(cases)} solutions are left out: their labels have gaps."
            )
        [(name, times)] = Counter(case.id for case in cases).most_common(1)
        if times > 1:
            raise InputError(f"{source.name} has the id {name!r} {times} times. Ids must differ.")
        return cases

    def subset_of(self, name: str) -> str:
        """Return the subset of the case whose id is `name`."""
        return "all"

    def count(self, case: Case, prediction: Prediction | None) -> Counts:
        is_hit = prediction is not None and self.is_right(case, prediction)
        return Counts.of(case.first_error is not None, is_hit)

    def score(self, totals: Totals) -> Scores:
        return {"f1": Counts(*totals["all"]).f1} | class_accuracies(totals)

    def warning(self, cases: Sequence[Case]) -> str | None:
        kinds = {(case.subset, case.first_error is None) for case in cases}
        if all((subset, not has_no_error) in kinds for subset, has_no_error in kinds):
            return None
        return "An F1 is 0 whatever the judge says: it needs solutions with an error and without."


def class_accuracies(totals: Totals) -> Scores:
    """Return the accuracies on solutions with an error and without, over all subsets together."""
    pooled, scores = Counts(*map(sum, zip(*totals.values(), strict=True))), {}
    if pooled.with_error:
        scores["accuracy_with_error"] = pooled.accuracy_with_error
    if pooled.without_error:
        scores["accuracy_without_error"] = pooled.accuracy_without_error
    return scores


BENCHMARK = Traces()
