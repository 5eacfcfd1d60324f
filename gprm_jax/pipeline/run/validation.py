"""First-error F1 on held-out solutions, measured on the weights that are being trained."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gprm_jax import hosts
from gprm_jax.data.datasets import Record
from gprm_jax.evaluate.first_error import Counts, count_judgment
from gprm_jax.evaluate.held_out import scorable_traces
from gprm_jax.evaluate.sampling import balanced_sample
from gprm_jax.generate.engine.sizes import Sizes
from gprm_jax.judge.choice import judging_for
from gprm_jax.judge.judgment import Judgment
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.text.trace import Trace
from gprm_jax.train.learner import Learner
from gprm_jax.train.live_engine import live_engine
from gprm_jax.train.loop import Validation


def validation_solutions(records: Iterable[Record], limit: int) -> list[Trace]:
    """Choose up to `limit` solutions to validate on, balancing those with and without an error."""
    return balanced_sample(scorable_traces(records, None), limit, seed=0) if limit else []


@dataclass(frozen=True)
class LiveJudge:
    """A judge that uses a learner's current weights, and judges as `Judge` would after export."""

    learner: Learner
    tokenizer: ChatTokenizer
    protocol: Protocol
    sizes: Sizes

    def validate(self, traces: Sequence[Trace], analyses: int) -> Validation:
        """Score `traces`, split between the hosts, and return the metrics and sample analyses.

        One analysis is quoted from each of the first `analyses` traces.
        """
        own = hosts.own_share(traces)
        with live_engine(self.learner, self.tokenizer, self.sizes) as engine:
            judgments = list(judging_for(engine, self.protocol).stream(own, stop_at_error=True))
        counts = _from_all_hosts(list(map(count_judgment, own, judgments)))
        total = Counts(*map(sum, zip(*counts, strict=True)))
        shown = judgments[: len(hosts.own_share(range(analyses)))]
        quoted = _from_all_hosts(list(map(_last_analysis, own, shown)))
        metrics = {
            "f1": total.f1,
            "accuracy_with_error": total.accuracy_with_error,
            "accuracy_without_error": total.accuracy_without_error,
            "solutions": len(traces),
        }
        return Validation(metrics, [analysis for analysis in quoted if analysis])


def _from_all_hosts(own: list[Any]) -> list[Any]:
    return [value for share in hosts.gather(own) for value in share]


def _last_analysis(trace: Trace, judgment: Judgment) -> dict[str, Any] | None:
    """Describe the step that decided a judgment: the first one judged wrong, or else the last."""
    if judgment.error:
        return None
    index, judged = len(judgment.steps) - 1, judgment.steps[-1]
    return {
        "id": trace.id,
        "problem": trace.problem,
        "step_index": index,
        "step_text": trace.steps[index],
        "label": trace.labels[index],
        "verdict": judged.correct,
        "p_correct": judged.p_correct,
        "analysis": judged.analysis,
    }
