"""The scheduler's sequences, as the fixed-shape rows that the engine's programs take."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from gprm_jax.generate.engine.programs import Chunks, Slots
from gprm_jax.generate.engine.sampling import Sampling
from gprm_jax.generate.engine.scheduler import Branch

T = TypeVar("T")

STEPS_PER_DISPATCH = 8


def by_row(per_replica: Sequence[Sequence[T]], rows_each: int) -> dict[int, T]:
    return {
        replica * rows_each + row: item
        for replica, items in enumerate(per_replica)
        for row, item in enumerate(items)
    }


def empty_chunks(rows: int, page_size: int, table_width: int) -> Chunks:
    shapes = [(rows, page_size), rows, (rows, table_width)]
    return Chunks(*(np.zeros(shape, np.int32) for shape in shapes))


def empty_slots(rows: int, table_width: int) -> Slots:
    def integers(*shape: int) -> np.ndarray:
        return np.zeros((rows, *shape), np.int32)

    sampling = Sampling(
        seed=np.zeros((rows, 2), np.uint32),
        sample=integers(),
        temperature=np.zeros(rows, np.float32),
        top_k=integers(),
        top_p=np.ones(rows, np.float32),
    )
    return Slots(
        token=integers(),
        position=integers(),
        remaining=integers(),
        table=integers(table_width),
        fork=integers(2),
        forced=integers(STEPS_PER_DISPATCH) - 1,
        sampling=sampling,
    )


def fill_slot(slots: Slots, row: int, branch: Branch) -> None:
    request, context, done = branch.job.request, branch.job.context, len(branch.ids)
    slots.token[row] = (branch.ids or context)[-1]
    slots.position[row] = len(context) + done - 1
    slots.remaining[row] = branch.limit - done
    slots.table[row, : len(branch.table)] = branch.table
    slots.fork[row] = branch.fork
    if forced := branch.forced[done : done + STEPS_PER_DISPATCH]:
        slots.forced[row, : len(forced)] = forced
        return  # scored as greedy tokens are: at temperature 1
    slots.sampling.seed[row] = divmod(request.seed % 2**64, 2**32)
    slots.sampling.sample[row] = branch.index
    slots.sampling.temperature[row] = request.temperature
    slots.sampling.top_k[row] = request.top_k
    slots.sampling.top_p[row] = request.top_p
