"""Comparing a run's models on its held-out solutions."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

from gprm_jax.data.datasets import Record
from gprm_jax.errors import InputError
from gprm_jax.evaluate.breakdown import Judged, break_down
from gprm_jax.evaluate.first_error import EvaluationSettings, Outcomes
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.judge.choice import judging_for
from gprm_jax.judge.health import Health
from gprm_jax.judge.judging import Judging
from gprm_jax.judge.judgment import Judgment
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.storage.chunks import run_in_chunks
from gprm_jax.storage.files import Path
from gprm_jax.text.trace import Trace, is_scorable

log = logging.getLogger(__name__)


def scorable_traces(records: Iterable[Record], limit: int | None) -> list[Trace]:
    """Return the first `limit` traces whose labels settle where the first error is, if any."""
    return list(islice(filter(is_scorable, (record.trace for record in records)), limit))


def judge_held_out(
    engine: Engine,
    protocol: Protocol,
    traces: Sequence[Trace],
    settings: EvaluationSettings,
    out: Path,
) -> list[Judgment]:
    """Judge `traces` on all hosts, in resumable chunks that are saved in `out`.

    Every labelled step is judged. Chunks that an earlier version saved are used as they are,
    although their judgments end at the first step judged wrong.
    """
    judging = judging_for(engine, protocol)

    def judge_chunk(indices: Sequence[int]) -> list[dict[str, Any]]:
        engine.clear()
        tasks = (judge_labelled_steps(judging, traces[index]) for index in indices)
        return [judgment.to_dict() for judgment in run_tasks(engine, tasks)]

    rows = run_in_chunks(
        f"Evaluating {out.name}", out, len(traces), settings.chunk_size, judge_chunk
    )
    engine.clear()  # cancelled speculation may still hold memory that the next model needs
    return [Judgment.from_dict(row) for row in rows()]


def judge_labelled_steps(judging: Judging, trace: Trace) -> Task[Judgment]:
    """Judge `trace` up to the first step judged wrong, and then on to its last labelled step."""
    judgment = yield from judging.row(trace, stop_at_error=judging.saves_by_stopping)
    if judgment.error:
        return judgment
    steps = list(judgment.steps)
    # A flag in the history can make a prompt too long. That must not cost the first error's score.
    with suppress(InputError):
        while any(label is not None for label in trace.labels[len(steps) :]):
            step = yield from judging.step(trace, [step.correct for step in steps])
            steps.append(step)
    return replace(judgment, steps=tuple(steps))


def compare(traces: Sequence[Trace], judgments: dict[str, list[Judgment]]) -> dict[str, Any]:
    """Return each model's scores and breakdown, its gain over the one before, and an example.

    `judgments` holds each model's judgments of `traces`, in the order in which the models were
    trained. The example judgment and the printed warnings are the last model's.
    """
    outcomes = {name: Outcomes(traces, judged) for name, judged in judgments.items()}
    scores: dict[str, dict[str, Any]] = {
        name: outcomes[name].scores() | Health.of(judgments[name]).summary() for name in outcomes
    }
    for name in scores:
        scores[name]["breakdown"] = _breakdown(traces, judgments[name])
    last = list(judgments)[-1]
    Health.of(judgments[last]).report()
    for warning in scores[last]["breakdown"]["warnings"]:
        log.warning(warning)
    report: dict[str, Any] = {"evaluation": scores, "final": scores[last]}
    for before, name in pairwise(outcomes):
        report[f"{name}_gain"] = {"over": before, **outcomes[name].gain_over(outcomes[before])}
    judged = [pair for pair in zip(traces, judgments[last], strict=True) if not pair[1].error]
    if judged:
        # The example is chosen by its labels, not by how well it was judged: it is the first
        # solution whose first error is its last step, or failing that the first solution.
        trace, judgment = max(
            judged, key=lambda pair: pair[0].first_error == len(pair[0].steps) - 1
        )
        shown = {"problem": trace.problem, "steps": trace.steps, "judgment": judgment.to_dict()}
        report["example"] = shown
    return report


def _breakdown(traces: Sequence[Trace], judgments: Sequence[Judgment]) -> dict[str, Any]:
    verdicts = ([step.correct for step in judgment.steps] for judgment in judgments)
    return break_down(list(map(Judged.of, traces, verdicts)))
