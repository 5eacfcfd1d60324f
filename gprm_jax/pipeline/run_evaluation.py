"""A run's last stage: each of its models judges the held-out solutions, and any other sets."""

from collections.abc import Callable, Mapping
from itertools import islice

from gprm_jax.console import say
from gprm_jax.data.datasets import Dataset
from gprm_jax.data.readers import read_traces
from gprm_jax.data.sources import Source
from gprm_jax.errors import InputError
from gprm_jax.evaluate.first_error import EvaluationSettings, is_scorable
from gprm_jax.evaluate.held_out import compare, judge_held_out, scorable_traces
from gprm_jax.evaluate.sampling import balanced_sample
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.judge.protocol import Protocol
from gprm_jax.pipeline.run_folder import Summary
from gprm_jax.storage.files import Path


def evaluate_run(
    engines: Mapping[str, Callable[[], Engine]],
    protocol: Protocol,
    settings: EvaluationSettings,
    dataset: Callable[[str], Dataset],
    out: Path,
) -> Summary:
    """`engines` load the models in the order trained. Only one is in memory at a time."""
    split = "test" if len(dataset("test")) else "validation"
    traces = scorable_traces(dataset(split), settings.limit)
    if not traces:
        say("Evaluation is skipped: no held-out solution is labelled up to its first error.")
        return {}
    sets = {"": traces}
    for name, source in settings.others.items():
        scorable = filter(is_scorable, read_traces(Source(source)))
        sets[name] = balanced_sample(list(scorable), settings.limit, seed=0)
        if not sets[name]:
            raise InputError(f"No solution in {source} is labelled up to its first error.")
    everything = [trace for chosen in sets.values() for trace in chosen]
    judged = {
        name: iter(judge_held_out(load(), protocol, everything, settings, out / name))
        for name, load in engines.items()
        if name != "untrained" or settings.untrained
    }
    reports = {
        name: compare(chosen, {m: list(islice(rest, len(chosen))) for m, rest in judged.items()})
        for name, chosen in sets.items()
    }
    return {"evaluated_on": split, **reports.pop(""), "others": reports}
