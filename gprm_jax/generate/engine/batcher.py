"""One round of the engine: schedule, prefill, decode, and collect the round before."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gprm_jax.errors import GprmError
from gprm_jax.generate.engine.programs import Cache, Chunks, Decoded, Programs, Slots
from gprm_jax.generate.engine.sampling import Sampling
from gprm_jax.generate.engine.scheduler import STEPS_PER_DISPATCH, Branch, Job, Scheduler
from gprm_jax.generate.engine.sizes import Sizes
from gprm_jax.generate.generator import Completion
from gprm_jax.model.sharding import sharding
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.model.weights import Weights

T = TypeVar("T")


class Batcher:
    """Keeps the devices one dispatch ahead of the host. One thread uses it at a time.

    A dispatch is planned before the tokens of the last one are read. It takes each row's newest
    token from the devices, and skips a row that has ended there.
    """

    def __init__(
        self, programs: Programs, weights: Weights, tokenizer: ChatTokenizer, sizes: Sizes
    ) -> None:
        self.programs, self.weights = programs, weights
        self.tokenizer, self.sizes = tokenizer, sizes
        self.prefilled_tokens = 0
        self._rows = sharding(programs.mesh, "B")
        self.clear()
        self.allocate()  # now, so that a second model is fitted into what is really left

    def clear(self) -> None:
        """Drop all work, and forget what the pages hold."""
        sizes, replicas = self.sizes, self.programs.mesh.shape["data"]
        self.scheduler = Scheduler(replicas, sizes.slots, sizes.pages, sizes.page_size)
        self._places: dict[Branch, int] = {}  # the rows of the dispatch under way
        self._decoded = Decoded(None, None, self._put(empty_newest(replicas, sizes)))

    def allocate(self) -> None:
        layout = self.programs.pages_layout(self.sizes.pages)
        layers = self.programs.config.num_hidden_layers
        self._cache: Cache = [jnp.zeros_like(layout) for _ in range(layers)]

    def discard_cache(self) -> None:
        """After a failed program it may be gone, or hold NaNs. The next round makes another."""
        self._cache = []
        self.clear()

    def advance(self) -> list[Job]:
        """Start the next dispatch, wait for the one before, and return the jobs that it ended."""
        if not self._cache:
            self.allocate()
        self.scheduler.schedule()
        while any(replica.unfilled for replica in self.scheduler.replicas):
            self._prefill()
        places, decoded = self._places, self._decoded
        self._decode()
        return self._collect(places, decoded) if places else []

    def _prefill(self) -> None:
        size, replicas = self.sizes.page_size, self.scheduler.replicas
        few, many = self.sizes.prefill_rows
        # Up to three small calls cost less than a large one.
        taken = few if all(len(replica.unfilled) <= 3 * few for replica in replicas) else many
        places = _by_row([replica.unfilled[:taken] for replica in replicas], taken)
        width = self.sizes.table_width(self.programs.config, max(page for _, page in places) + 1)
        chunks = empty_chunks(taken * len(replicas), size, width)
        previous = None
        for (branch, page), row in places.items():
            if branch is not previous:
                previous, prompt = branch, branch.tokens if branch.ids else branch.job.context
                table = np.array(branch.table[:width])
            tokens = prompt[page * size : min((page + 1) * size, len(prompt) - 1)]
            chunks.token[row, : len(tokens)] = tokens
            chunks.end[row] = (page + 1) * size
            chunks.table[row, : len(table)] = table
            self.prefilled_tokens += len(tokens)
        for replica in replicas:
            del replica.unfilled[:taken]
        self._cache = self.programs.prefill(self.weights, self._cache, self._put(chunks))

    def _decode(self) -> None:
        replicas = self.scheduler.replicas
        busiest = max(len(replica.running) for replica in replicas)
        rows = min(rows for rows in self.sizes.decode_rows if rows >= busiest)
        # Attention reads a page once for neighbouring rows, so rows that share pages sit together.
        in_order = [sorted(replica.running, key=lambda b: b.table) for replica in replicas]
        earlier, self._places = self._places, _by_row(in_order, rows)
        if not self._places:
            return
        longest = max(len(branch.table) for branch in self._places)
        width = self.sizes.table_width(self.programs.config, longest)
        slots = empty_slots(rows * len(replicas), width)
        earlier_rows = len(self._decoded.tokens) // len(replicas) if earlier else 0
        for branch, row in self._places.items():
            _fill_slot(slots, row, branch)
            if branch in earlier:
                slots.source[row] = earlier[branch] % earlier_rows
        self._cache, self._decoded = self.programs.decode(
            self.weights, self._cache, self._put(slots), self._decoded.newest
        )
        self.scheduler.dispatched()

    def _collect(self, places: dict[Branch, int], decoded: Decoded) -> list[Job]:
        tokens, logprobs = jax.device_get((decoded.tokens, decoded.logprobs))
        if np.isnan(logprobs).any():
            raise GprmError("The model's logits are not finite. Its weights may be damaged.")
        counts, tokens, logprobs = (a.tolist() for a in ((tokens >= 0).sum(1), tokens, logprobs))
        finished = []
        for branch, row in places.items():
            if not branch.replica:  # it ended, or lost its pages, while this was under way
                continue
            branch.ids += tokens[row][: counts[row]]
            branch.logprobs += logprobs[row][: counts[row]]
            if completion := self._completion(branch):
                self.scheduler.retire(branch)
                branch.job.completions[branch.index] = completion
                if not branch.job.branches:
                    finished.append(branch.job)
        return finished

    def _completion(self, branch: Branch) -> Completion | None:
        ids, request, decode = branch.ids, branch.job.request, self.tokenizer.decode
        is_scored, stops = bool(request.continuations), request.stops
        ended = not is_scored and ids[-1] in self.tokenizer.stop_ids
        if not (ended or stops or len(ids) == branch.limit):
            return None
        text = decode(ids[:-1] if ended else ids)
        if not is_scored and any(stop in text for stop in stops):
            while any(stop in decode(ids[:-1]) for stop in stops):
                ids = ids[:-1]
            text = decode(ids)
            text, ended = text[: min(text.find(stop) for stop in stops if stop in text)], True
        elif not ended and len(ids) < branch.limit:
            return None
        reason: Any = "stop" if ended or is_scored else "length"
        return Completion(text, reason, tuple(ids), tuple(branch.logprobs[: len(ids)]))

    def _put(self, rows: T) -> T:
        return jax.device_put(rows, self._rows)


def _by_row(per_replica: Sequence[Sequence[T]], rows_each: int) -> dict[T, int]:
    return {
        item: replica * rows_each + row
        for replica, items in enumerate(per_replica)
        for row, item in enumerate(items)
    }


def empty_newest(replicas: int, sizes: Sizes) -> np.ndarray:
    return np.zeros(replicas * max(sizes.decode_rows), np.int32)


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
        source=integers() - 1,
        position=integers(),
        remaining=integers(),
        table=integers(table_width),
        copy=integers(2),
        forced=integers(STEPS_PER_DISPATCH) - 1,
        sampling=sampling,
    )


def _fill_slot(slots: Slots, row: int, branch: Branch) -> None:
    job, done = branch.job, branch.planned
    request, position = job.request, len(job.context) + done - 1
    slots.token[row] = (branch.ids or job.context)[-1]
    slots.position[row] = position
    slots.remaining[row] = branch.limit - done
    slots.table[row, : len(branch.table)] = branch.table
    if branch.copy:
        slots.copy[row] = branch.copy
    if forced := job.forced[branch.index][done : done + STEPS_PER_DISPATCH]:
        slots.forced[row, : len(forced)] = forced
    elif request.temperature:  # greedy and forced tokens are scored at temperature 1
        slots.sampling.seed[row] = divmod(request.seed % 2**64, 2**32)
        slots.sampling.sample[row] = branch.index
        slots.sampling.temperature[row] = request.temperature
        slots.sampling.top_k[row] = request.top_k
        slots.sampling.top_p[row] = request.top_p
