"""A run's last stage, which scores its models on held-out solutions and any other named sets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from gprm_jax.data.datasets import Dataset
from gprm_jax.errors import InputError
from gprm_jax.evaluate.first_error import EvaluationSettings
from gprm_jax.evaluate.held_out import compare, judge_held_out, scorable_traces
from gprm_jax.evaluate.sampling import balanced_sample
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.pipeline.run.folder import Summary
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_traces
from gprm_jax.storage.files import Path
from gprm_jax.text.trace import Trace, is_scorable

log = logging.getLogger(__name__)

_FEWEST_OF_A_KIND = 5
_FITTED = "fitted"  # the name of the last model, when it judges at its fitted threshold


def held_out_solutions(
    settings: EvaluationSettings, dataset: Callable[[str], Dataset]
) -> tuple[str, list[Trace]]:
    """Return the split that a run is scored on and its solutions, and warn if they are too few."""
    split = "test" if len(dataset("test")) else "validation"
    traces = scorable_traces(dataset(split), settings.limit)
    remedy = "Give data.test or data.validation, or raise data.validation_share"
    if len(traces) == settings.limit:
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


def evaluate_run(
    engines: Mapping[str, Callable[[], Engine]],
    protocol: Protocol,
    settings: EvaluationSettings,
    dataset: Callable[[str], Dataset],
    others: Mapping[str, Source],
    fitted_threshold: float | None,
    out: Path,
) -> Summary:
    """Score each model on the held-out solutions and the sets in `others`, and return the summary.

    `engines` maps each model's name, in training order, to a function that loads it. Only one model
    is in memory at a time. With a `fitted_threshold`, the last model is scored again at that one,
    and those scores are the `final` ones.
    """
    split, traces = held_out_solutions(settings, dataset)
    if not traces:
        log.info("Evaluation is skipped: no held-out solution is labelled up to its first error.")
        return {}
    sets = {"": traces}
    for name, source in others.items():
        scorable = filter(is_scorable, read_traces(source))
        sets[name] = balanced_sample(list(scorable), settings.limit, seed=0)
        if not sets[name]:
            raise InputError(f"No solution in {source.name} is labelled up to its first error.")
        warn_if_lopsided(f"evaluation.others.{name}", sets[name], "Give it more of each")
    everything = [trace for chosen in sets.values() for trace in chosen]
    judges = {name: (load, protocol) for name, load in engines.items()}
    if fitted_threshold is not None:
        *_, load_last = engines.values()
        judges[_FITTED] = load_last, protocol.changed({"threshold": fitted_threshold})
    judged = {
        name: iter(judge_held_out(load(), its_protocol, everything, settings, out / name))
        for name, (load, its_protocol) in judges.items()
        if name != "untrained" or settings.untrained
    }
    reports = {
        name: compare(chosen, {m: list(islice(rest, len(chosen))) for m, rest in judged.items()})
        for name, chosen in sets.items()
    }
    for report in reports.values():
        report["evaluation"].pop(_FITTED, None)  # it compares the stages, all at one threshold
    return {"evaluated_on": split, **reports.pop(""), "others": reports}
