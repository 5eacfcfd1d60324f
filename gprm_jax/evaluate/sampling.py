"""A smaller sample of a labelled set."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain, islice, zip_longest

from gprm_jax.generate.generator import derive_seed
from gprm_jax.judge.trace import Trace


def has_error(trace: Trace) -> bool:
    return trace.first_error is not None


def balanced_sample(
    traces: Sequence[Trace],
    limit: int | None,
    seed: int,
    group_of: Callable[[Trace], Hashable] = has_error,
) -> list[Trace]:
    """From each group in turn, so that a larger sample begins with the smaller one."""
    if limit is None:
        return list(traces)
    groups: dict[Hashable, list[Trace]] = defaultdict(list)
    for trace in traces:
        groups[group_of(trace)].append(trace)
    shuffled = (
        sorted(group, key=lambda trace: derive_seed(seed, trace.id, trace.problem))
        for group in groups.values()
    )
    return list(islice(filter(None, chain.from_iterable(zip_longest(*shuffled))), limit))
