"""The fixed-shape inputs of the prefill and decode programs, built from scheduled sequences."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gprm_jax.generate.engine.sampling import Sampling
from gprm_jax.generate.engine.scheduler import STEPS_PER_DISPATCH, Branch

# Any lower temperature is treated as greedy, since dividing float32 logits by it would lose them to
# rounding.
_COLDEST = 1e-5


class Chunks(NamedTuple):
    """A prefill batch: prompt tokens, with one page in each batch row."""

    token: Any  # [B, page size]
    end: Any  # [B] the position after the page; 0 in an empty row
    table: Any  # [B, P] the page table

    @classmethod
    def empty(cls, rows: int, page_size: int, table_width: int) -> Self:
        """Return a batch in which every row is empty."""
        shapes = [(rows, page_size), rows, (rows, table_width)]
        return cls(*(np.zeros(shape, np.int32) for shape in shapes))

    def fill(self, row: int, branch: Branch, pages: range) -> int:
        """Write `pages` of a branch's prompt from `row` on, and return the number of tokens."""
        size, rows = self.token.shape[1], slice(row, row + len(pages))
        prompt = branch.tokens
        tokens = prompt[pages.start * size : min(pages.stop * size, len(prompt) - 1)]
        self.token[rows].reshape(-1)[: len(tokens)] = tokens
        self.end[rows] = np.arange(pages.start + 1, pages.stop + 1) * size
        self.table[rows, : pages.stop] = branch.table[: pages.stop]
        return len(tokens)


class Slots(NamedTuple):
    """A decode batch: the sequences being extended, with one in each batch row."""

    token: Any  # [B] the newest token, not yet in the cache
    source: Any  # [B] the row of the previous dispatch whose last token replaces `token`, or -1
    position: Any  # [B] the token's position
    remaining: Any  # [B] tokens still allowed; 0 in an empty slot
    table: Any  # [B, P] the page table
    copy: Any  # [B, 2] the source and destination of a page to copy before decoding
    forced: Any  # [B, decode steps] tokens to score instead of sampling, or -1
    sampling: Sampling

    @classmethod
    def empty(cls, rows: int, table_width: int) -> Self:
        """Return a batch in which every slot is empty."""

        def integers(*shape: int) -> np.ndarray:
            return np.zeros((rows, *shape), np.int32)

        sampling = Sampling(
            seed=np.zeros((rows, 2), np.uint32),
            sample=integers(),
            temperature=np.zeros(rows, np.float32),
            top_k=integers(),
            top_p=np.ones(rows, np.float32),
        )
        return cls(
            token=integers(),
            source=integers() - 1,
            position=integers(),
            remaining=integers(),
            table=integers(table_width),
            copy=integers(2),
            forced=integers(STEPS_PER_DISPATCH) - 1,
            sampling=sampling,
        )

    def fill(self, row: int, branch: Branch) -> None:
        """Write the inputs for a branch's next dispatch into `row`."""
        job, done = branch.job, branch.planned
        request = job.request
        self.token[row] = (branch.ids or job.context)[-1]
        self.position[row] = len(job.context) + done - 1
        self.remaining[row] = branch.limit - done
        self.table[row, : len(branch.table)] = branch.table
        if branch.copy:
            self.copy[row] = branch.copy
        if forced := job.forced[branch.index][done : done + STEPS_PER_DISPATCH]:
            self.forced[row, : len(forced)] = forced
        elif request.temperature >= _COLDEST:  # other rows get log-probabilities at temperature 1
            self.sampling.seed[row] = divmod(request.seed % 2**64, 2**32)
            self.sampling.sample[row] = branch.index
            self.sampling.temperature[row] = request.temperature
            # Clamped, because an int32 overflow would fail every request in the batch.
            self.sampling.top_k[row] = min(request.top_k, 2**30)
            self.sampling.top_p[row] = request.top_p


@jax.tree_util.register_dataclass
@dataclass
class FlatBatch:
    """A batch as one matrix of 32-bit words, since each array sent to a device costs time."""

    words: Any
    structure: Any = field(metadata={"static": True})
    layouts: tuple[tuple[tuple[int, ...], Any], ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, rows: Chunks | Slots) -> Self:
        """Pack a batch's arrays side by side, on the host."""
        arrays, structure = jax.tree.flatten(rows)
        words = np.concatenate([a.reshape(len(a), -1).view(np.int32) for a in arrays], axis=1)
        return cls(words, structure, tuple((a.shape[1:], a.dtype) for a in arrays))

    def unpack(self) -> Any:
        """Return the `Chunks` or `Slots` that were packed. This works under `jax.jit`."""
        arrays, start = [], 0
        for shape, dtype in self.layouts:
            part = self.words[:, start : (start := start + math.prod(shape))]
            arrays.append(part.view(dtype).reshape(len(part), *shape))
        return jax.tree.unflatten(self.structure, arrays)
