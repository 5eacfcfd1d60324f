"""Scoring a run's models on the `traces` benchmark, which is also the run's last stage."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, pairwise
from typing import Self

from gprm_jax.errors import InputError
from gprm_jax.evaluate.benchmarks.benchmark import Case, balanced_sample
from gprm_jax.evaluate.benchmarks.traces import BENCHMARK as TRACES
from gprm_jax.evaluate.predictions import Prediction
from gprm_jax.evaluate.scoring import Scored
from gprm_jax.generate.load import LocalModel, SizesRecord
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.judge.choice import JudgeChoice, judging_for
from gprm_jax.judge.health import Health
from gprm_jax.judge.judging import Judging
from gprm_jax.judge.judgment import Judgment
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.saved import fitted_threshold
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.run.folder import RESULTS, Summary
from gprm_jax.pipeline.run.setup import RunSetup
from gprm_jax.storage.files import Path
from gprm_jax.storage.results import Identity, Result, Results
from gprm_jax.text.trace import Trace, is_scorable

log = logging.getLogger(__name__)

_FEWEST_OF_A_KIND = 5
_FITTED = "fitted"  # the name of the last model, when it judges at its fitted threshold


@dataclass(frozen=True)
class RunJudge:
    """One of a run's models as a judge, which is loaded only if a judgment is missing."""

    model: LocalModel
    protocol: Protocol
    sizes: SizesRecord

    @classmethod
    def of(cls, setup: RunSetup, model: StoredModel) -> Self:
        """Return `model` as a judge with the run's protocol."""
        return cls(setup.local(model), setup.protocol, setup.folder.sizes_record("file"))

    def at_threshold(self, threshold: float) -> Self:
        """Return the same judge with another threshold."""
        return replace(self, protocol=self.protocol.changed({"threshold": threshold}))

    def judge(self, traces: Sequence[Trace], chunk_size: int, out: Path) -> list[Result]:
        """Judge every labelled step of `traces` on all hosts, resuming the work in `out`."""
        results = Results(out / RESULTS, JudgeChoice(self.model, self.protocol).origin(self.sizes))
        opened = cache(lambda: self.model.open_engine("file", self.sizes))

        def work(share: Sequence[Trace]) -> list[Result]:
            engine = opened()
            judging = judging_for(engine, self.protocol)
            tasks = (_judge_labelled_steps(judging, trace) for trace in share)
            rows = [judgment.to_dict() for judgment in run_tasks(engine, tasks)]
            engine.clear()  # each chunk starts alike, and cancelled speculation frees its memory
            return rows

        title = f"Evaluating {out.name}"
        rows = results.fill_together(traces, work, _identity, title=title, chunk_size=chunk_size)
        return list(rows)


def score_judgments(traces: Sequence[Trace], rows: Iterable[Result]) -> Scored:
    """Score the stored judgments of `traces`. A solution that could not be judged is a miss."""
    return Scored(TRACES, TRACES.cases(traces), list(map(Prediction.of, rows)))


def f1_and_accuracies(scores: Mapping[str, float]) -> dict[str, float]:
    """Return F1 and its two accuracies, with 0 for a kind of solution that the set lacks."""
    keys = "f1", "accuracy_with_error", "accuracy_without_error"
    return {key: scores.get(key, 0.0) for key in keys}


def balanced_traces(cases: Iterable[Case], limit: int | None) -> list[Trace]:
    """Choose up to `limit` solutions, taking those with an error and without in turn."""
    return [case.trace for case in balanced_sample(cases, limit, seed=0) if case.trace]


def held_out_solutions(setup: RunSetup, limit: int | None) -> tuple[str, list[Trace]]:
    """Return the split that a run is scored on and its solutions, and warn if they are too few."""
    split = "test" if len(setup.dataset("test")) else "validation"
    scorable = filter(is_scorable, (record.trace for record in setup.dataset(split)))
    traces = list(islice(scorable, limit))
    remedy = "Give data.test or data.validation, or raise data.validation_share"
    if len(traces) == limit:
        remedy = "Raise evaluation.limit"
    warn_if_lopsided(f"The {split} set", traces, remedy)
    return split, traces


def warn_if_lopsided(name: str, traces: Sequence[Trace], remedy: str) -> None:
    """Warn if `traces` has too few solutions with an error, or too few without, for a useful F1."""
    wrong = sum(trace.first_error is not None for trace in traces)
    if (fewest := min(wrong, len(traces) - wrong)) >= _FEWEST_OF_A_KIND:
        return
    outcome = "says little" if fewest else "is 0 for any model" if traces else "cannot be measured"
    log.warning(
        f"{name} has too few solutions to score: {wrong} with an error and {len(traces) - wrong} "
        f"without. F1 needs both kinds, and here it {outcome}. {remedy}."
    )


def evaluate_run(setup: RunSetup, models: Mapping[str, StoredModel], out: Path) -> Summary:
    """Score each model on the held-out solutions and the other sets, and return the summary.

    `models` are in training order, and only one is in memory at a time. If the last has a fitted
    threshold, it is scored again at that one, and those scores are the `final` ones.
    """
    settings = setup.recipe.evaluation
    assert settings
    split, traces = held_out_solutions(setup, settings.limit)
    if not traces:
        log.info("Evaluation is skipped: no held-out solution is labelled up to its first error.")
        return {}
    sets = {"": traces}
    for name, source in setup.others.items():
        sets[name] = balanced_traces(TRACES.read(source), settings.limit)
        warn_if_lopsided(f"evaluation.others.{name}", sets[name], "Give it more of each")
    everything = [trace for chosen in sets.values() for trace in chosen]
    judges = {name: RunJudge.of(setup, model) for name, model in models.items()}
    *_, last = models
    if fitted := fitted_threshold(models[last]):
        judges[_FITTED] = judges[last].at_threshold(fitted.value)
    judged = {
        name: iter(judge.judge(everything, settings.chunk_size, out / name))
        for name, judge in judges.items()
        if name != "untrained" or settings.untrained
    }
    reports = {
        name: compare(chosen, {m: list(islice(rest, len(chosen))) for m, rest in judged.items()})
        for name, chosen in sets.items()
    }
    for report in reports.values():
        report["evaluation"].pop(_FITTED, None)  # it compares the stages, all at one threshold
    checkpoints = {
        name: "/".join(model.checkpoint.parts[-3:])  # relative, as the run folder may move
        for name, model in models.items()
        if name != "untrained" and model.checkpoint
    }
    return {"evaluated_on": split, **reports.pop(""), "others": reports, "checkpoints": checkpoints}


def compare(traces: Sequence[Trace], judged: Mapping[str, Sequence[Result]]) -> Summary:
    """Return each model's scores and breakdown, its gain over the one before, and an example.

    `judged` holds each model's judgments of `traces`, in the order in which the models were
    trained. The example judgment and the warnings are the last model's.
    """
    scored = {name: score_judgments(traces, rows) for name, rows in judged.items()}
    health = {name: Health.of(map(Judgment.from_dict, rows)) for name, rows in judged.items()}
    scores = {name: _model_scores(scored[name], health[name]) for name in judged}
    *_, last = judged
    health[last].report()
    for warning in scores[last]["breakdown"]["warnings"]:
        log.warning(warning)
    report: Summary = {"evaluation": scores, "final": scores[last]}
    for before, name in pairwise(judged):
        gap = scored[name].difference(scored[before])
        report[f"{name}_gain"] = {
            "over": before,
            "f1": gap["value"],
            "f1_interval": gap["interval"],
        }
    if pairs := [pair for pair in zip(traces, judged[last], strict=True) if "error" not in pair[1]]:
        # The example is chosen by its labels, not by how well it was judged: it is the first
        # solution whose first error is its last step, or failing that the first solution.
        trace, row = max(pairs, key=lambda pair: pair[0].first_error == len(pair[0].steps) - 1)
        report["example"] = {"problem": trace.problem, "steps": trace.steps, "judgment": row}
    return report


def _model_scores(scored: Scored, health: Health) -> Summary:
    """Return one model's scores under the keys of a run's report."""
    summary = scored.summary()
    return {
        **f1_and_accuracies(summary),
        "f1_interval": summary["interval"],
        "coverage": summary["coverage"],
        "solutions": summary["cases"],
        "solutions_with_error": sum(case.first_error is not None for case in scored.cases),
        **health.summary(),
        "breakdown": summary["breakdown"],
    }


def _judge_labelled_steps(judging: Judging, trace: Trace) -> Task[Judgment]:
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


def _identity(trace: Trace) -> Identity:
    """Return what a judgment depends on, which includes the labels, as they say where it ends."""
    return Identity(trace.id, [trace.problem, trace.steps, trace.labels])
