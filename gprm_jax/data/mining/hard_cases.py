"""Choosing hard labelled steps and giving them futures, before mining (GPRM's Stage II).

A case is one labelled step in its trace. A future is a list of later steps that a teacher model
writes to continue the solution from that step.
"""

import heapq
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gprm_jax.data.stats import Dropped, Funnel
from gprm_jax.data.teacher.teacher import Teacher
from gprm_jax.errors import InputError
from gprm_jax.generate.tasks import Task
from gprm_jax.judge.judging import Judging
from gprm_jax.read.datasets import Record
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.outputs import Shard
from gprm_jax.text.trace import Trace, trained_steps


def latest_cases(traces: Iterable[Trace], count: int, seed: int, funnel: Funnel) -> list[Record]:
    """Return the cases that lie latest in their solutions: about `count`, half of them wrong.

    Each label gets at most half of `count`, rounded up. The cases keep the order of `traces`.
    """
    heaps: dict[bool, list[tuple[int, int, int, Record]]] = {True: [], False: []}
    for number, trace in enumerate(traces):
        tie_break = derive_seed(seed, trace.problem, trace.steps)
        for step in _cases_in(trace, random.Random(tie_break)):
            funnel.rows_in += 1
            heap = heaps[bool(trace.labels[step])]
            push = heapq.heappush if 2 * len(heap) < count else heapq.heappushpop
            if push(heap, (step, tie_break, number, Record(trace, step))):
                funnel.dropped["later steps were available"] += 1
    return [case for *_, case in sorted(heaps[True] + heaps[False], key=lambda entry: entry[2::-1])]


def share_of(cases: Sequence[Record], shard: Shard, funnel: Funnel) -> list[Record]:
    """Return a shard's part of `cases`. Each label is dealt out on its own, to keep the balance."""
    by_label = (_places_of(label, cases, range(len(cases))) for label in (True, False))
    own = sorted(place for places in by_label for place in shard.share(places))
    funnel.dropped["it belongs to another shard"] += len(cases) - len(own)
    return [cases[place] for place in own]


def confidence(judging: Judging, case: Record) -> Task[float | None]:
    """Return the model's log-odds for the step's label, or None if the prompt is too long."""
    trace, step = case.trace, case.step or 0
    try:
        judged = yield from judging.step(trace, trace.history[:step])
    except InputError:
        return None
    return judged.log_odds if trace.labels[step] else -judged.log_odds


def least_confident(
    cases: Sequence[Record], confidences: Iterable[float | None], count: int, funnel: Funnel
) -> list[Record]:
    """Return the cases with the lowest confidence, up to half of `count` for each label."""
    ranked = sorted((value, place) for place, value in enumerate(confidences) if value is not None)
    chosen = []
    for label in (True, False):
        chosen += _places_of(label, cases, (place for _, place in ranked))[: -(-count // 2)]
    funnel.dropped["too long"] += len(cases) - len(ranked)
    funnel.dropped["the model was more confident of it"] += len(ranked) - len(chosen)
    return [cases[place] for place in sorted(chosen)]


def with_futures(teacher: Teacher, case: Record, count: int, funnel: Funnel) -> Task[list[Trace]]:
    """Return a trace for each distinct valid future, out of `count` that the teacher writes.

    The future replaces the solution's own later steps for right and wrong steps alike, so that the
    teacher's style does not reveal the label.
    """
    trace, step, rewritten = case.trace, case.step or 0, case.trace.rewritten_from
    funnel.rows_in += count
    kept: list[list[str]] = []
    for future in (yield from teacher.futures(trace, step, count)):
        if isinstance(future, Dropped) or future in kept:
            funnel.dropped[str(future) if isinstance(future, Dropped) else "a repeated future"] += 1
        else:
            kept.append(future)
    return [
        replace(
            trace,
            id=f"{trace.id}+{number}",
            steps=(*trace.steps[: step + 1], *future),
            labels=(*trace.labels[: step + 1], *[None] * len(future)),
            analyses=None,  # type: ignore[arg-type]
            analysed_by=None,
            targets=(step,),
            wrong_verdicts=tuple(n for n in trace.wrong_verdicts or () if n < step),
            rewritten_from=rewritten if rewritten is not None and rewritten <= step else None,
            source=f"{trace.source or 'traces'}, continued by {teacher.name}",
        )
        for number, future in enumerate(kept)
    ]


def _places_of(label: bool, cases: Sequence[Record], places: Iterable[int]) -> list[int]:
    return [p for p in places if cases[p].trace.labels[cases[p].step or 0] == label]


def _cases_in(trace: Trace, rng: random.Random) -> list[int]:
    """Return a trace's candidate steps: its first wrong step and the last right one before it.

    A trace without an error gives one random step from its second half.
    """
    steps, error = trained_steps(trace), trace.first_error
    right = [step for step in steps if error is None or step < error]
    if error is None:
        return rng.sample(right[len(right) // 2 :], min(1, len(right)))
    return [*right[-1:], error] if error in steps else right[-1:]
