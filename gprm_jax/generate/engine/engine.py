"""The local Generator: admit, prefill, decode, finish."""

import itertools
import math
import threading
from collections.abc import Collection
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from pydantic import PositiveInt

from gprm_jax import hosts
from gprm_jax.compilation import keep_compiled_programs
from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.engine import programs
from gprm_jax.generate.engine.pages import prefix_keys
from gprm_jax.generate.engine.reshard import move_to_decoding
from gprm_jax.generate.engine.rows import (
    STEPS_PER_DISPATCH,
    by_row,
    empty_chunks,
    empty_slots,
    fill_slot,
)
from gprm_jax.generate.engine.scheduler import NO_FORK, Branch, Job, Scheduler
from gprm_jax.generate.generator import Completion, Request, Usage
from gprm_jax.model.decoder import Decoder
from gprm_jax.model.loading import StoredModel
from gprm_jax.model.sharding import compute_dtype, decoding_mesh, sharding
from gprm_jax.model.tokenizer import ChatTokenizer
from gprm_jax.settings import Settings

T = TypeVar("T")


class EngineSettings(Settings):
    """Sizes for each replica."""

    slots: PositiveInt = 32
    cache_tokens: PositiveInt = 32_768
    prefill_tokens: PositiveInt = 512
    page_size: PositiveInt = 32
    guess: bool = True  # whether free slots judge later steps on guessed verdicts

    @property
    def pages(self) -> int:
        # Beside the budget: the spare page, and the one that a longest sequence forks from.
        return -(-self.cache_tokens // self.page_size) + 2

    # Each number of rows is a compiled program, so there are few.
    @property
    def prefill_rows(self) -> tuple[int, ...]:
        most = max(1, self.prefill_tokens // self.page_size)
        return -(-most // 4), most

    @property
    def decode_rows(self) -> tuple[int, ...]:
        return -(-self.slots // 4), -(-self.slots // 2), self.slots

    def table_width(self, context_length: int) -> int:
        block = self.page_size * programs.PAGES_PER_BLOCK
        return -(-min(self.cache_tokens, context_length) // block) * programs.PAGES_PER_BLOCK


class Engine:
    def __init__(self, model: Decoder, tokenizer: ChatTokenizer, settings: EngineSettings) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self._replicas = model.mesh.shape["data"]
        self.max_length = min(model.config.context_length, settings.cache_tokens)
        self.concurrency = 2 * settings.slots * self._replicas
        # Decoding computes the rows of its smallest batch size whether or not they are in use.
        self.slots_to_guess_in = settings.guess * settings.decode_rows[0] * self._replicas
        self.prefilled_tokens, self.usage = 0, Usage()
        self._table_width = settings.table_width(model.config.context_length)
        self._tickets = itertools.count()
        self._finished: dict[int, list[Completion]] = {}
        self._lock = threading.RLock()
        self.clear()

    @classmethod
    def load(
        cls, stored: StoredModel, dtype: str, settings: EngineSettings, mesh: Mesh | None = None
    ) -> Self:
        """An engine on this host's devices. With a job's `mesh`, each host reads only its share."""
        keep_compiled_programs()
        mesh = mesh or decoding_mesh(stored.config)
        dtype, tokenizer = compute_dtype(dtype, mesh), stored.tokenizer
        weights = stored.read_weights(mesh, dtype)
        if mesh.is_multi_process:
            hosts.gather(None)  # a device collective would not wait for a slow download
        return cls(move_to_decoding(stored.config, weights, mesh, dtype), tokenizer, settings)

    def clear(self) -> None:
        """Drop all unfinished work and free the cache. It is allocated again when needed."""
        sizes = self.settings
        self._cache: programs.Cache | None = None
        self._scheduler = Scheduler(self._replicas, sizes.slots, sizes.pages, sizes.page_size)

    def allocate(self) -> None:
        if self._cache is None:
            model, sizes = self.model, self.settings
            layout = programs.cache_layout(
                model.config, model.mesh, model.dtype, sizes.pages, sizes.page_size
            )
            self._cache = jax.tree.map(jnp.zeros_like, layout)

    def submit(self, request: Request) -> int:
        encode = self.tokenizer.encode
        prefix = encode(request.prefix) if request.prefix_ids is None else request.prefix_ids
        context = (*self.tokenizer.prompt_ids(request.messages, request.thinking), *prefix)
        given = [self.tokenizer.encode_after(request.prefix, c) for c in request.continuations]
        forced = given or [[]] * request.n
        limits = [len(ids) or request.max_new_tokens for ids in forced]
        if len(context) + max(limits) > self.max_length:
            raise InputError(
                f"{len(context)} prompt tokens and {max(limits)} new ones exceed the "
                f"{self.max_length} that the model's context and the cache allow."
            )
        keys = prefix_keys(context[:-1], self.settings.page_size)
        with self._lock:
            job = Job(next(self._tickets), request, context, keys, [None] * len(forced))
            self._scheduler.queue(job, [Branch(job, i, limits[i], f) for i, f in enumerate(forced)])
        return job.ticket

    def receive(self, tickets: Collection[int]) -> dict[int, list[Completion]]:
        with self._lock, jax.set_mesh(self.model.mesh):
            while not (ready := [ticket for ticket in self._finished if ticket in tickets]):
                try:
                    self._advance()
                except BaseException:  # an interrupt leaves pages promised but not written
                    self.clear()
                    raise
            return {ticket: self._finished.pop(ticket) for ticket in ready}

    def cancel(self, ticket: int) -> None:
        with self._lock:
            self._finished.pop(ticket, None)
            self._scheduler.cancel(ticket)

    def _advance(self) -> None:
        self._scheduler.admit()
        if not any(replica.running for replica in self._scheduler.replicas):
            raise GprmError("The requests that were waited for have been cancelled.")
        self.allocate()
        while any(replica.unfilled for replica in self._scheduler.replicas):
            self._prefill()
        self._decode()

    def _prefill(self) -> None:
        size, replicas = self.settings.page_size, self._scheduler.replicas
        few, many = self.settings.prefill_rows
        # Two small calls cost less than a half-empty large one.
        taken = few if all(len(replica.unfilled) <= 2 * few for replica in replicas) else many
        places = by_row([replica.unfilled[:taken] for replica in replicas], taken)
        chunks = empty_chunks(taken * len(replicas), size, self._table_width)
        for row, (branch, page) in places.items():
            tokens = branch.job.context[:-1][page * size : (page + 1) * size]
            chunks.token[row, : len(tokens)] = tokens
            chunks.start[row] = page * size
            chunks.table[row, : page + 1] = branch.table[: page + 1]
            self.prefilled_tokens += len(tokens)
        for replica in replicas:
            del replica.unfilled[:taken]
        self._cache = programs.prefill(self.model, self._cache, self._to_devices(chunks))

    def _decode(self) -> None:
        replicas = self._scheduler.replicas
        busiest = max(len(replica.running) for replica in replicas)
        rows = min(rows for rows in self.settings.decode_rows if rows >= busiest)
        places = by_row([replica.running for replica in replicas], rows)
        slots = empty_slots(rows * len(replicas), self._table_width)
        for row, branch in places.items():
            fill_slot(slots, row, branch)
            branch.fork = NO_FORK
        words = self.tokenizer
        self._cache, *produced = programs.decode(
            self.model, self._cache, self._to_devices(slots), words.size, words.stop_ids
        )
        tokens, logprobs = (array.tolist() for array in jax.device_get(produced))
        for row, branch in places.items():
            new = [token for token in tokens[row] if token >= 0]
            branch.ids += new
            branch.logprobs += logprobs[row][: len(new)]
            if completion := self._completion(branch):
                self._scheduler.retire(replicas[row // rows], branch)
                job = branch.job
                job.completions[branch.index] = completion
                if all(job.completions):
                    self._finished[job.ticket] = reply = list(filter(None, job.completions))
                    self.usage.add(len(job.context), sum(len(each.ids) for each in reply))

    def _completion(self, branch: Branch) -> Completion | None:
        ids, stops, decode = branch.ids, branch.job.request.stops, self.tokenizer.decode
        if any(map(math.isnan, branch.logprobs[-STEPS_PER_DISPATCH:])):
            raise GprmError("The model's logits are not finite. Its weights may be damaged.")
        ended = not branch.forced and ids[-1] in self.tokenizer.stop_ids
        if not (ended or stops or len(ids) == branch.limit):
            return None
        text = decode(ids[:-1] if ended else ids)
        if not branch.forced and any(stop in text for stop in stops):
            while any(stop in decode(ids[:-1]) for stop in stops):
                ids = ids[:-1]
            text = decode(ids)
            text, ended = text[: min(text.find(stop) for stop in stops if stop in text)], True
        elif not ended and len(ids) < branch.limit:
            return None
        reason: Any = "stop" if ended or branch.forced else "length"
        return Completion(text, reason, tuple(ids), tuple(branch.logprobs[: len(ids)]))

    def _to_devices(self, rows: T) -> T:
        return jax.device_put(rows, sharding(self.model.mesh, "B"))
