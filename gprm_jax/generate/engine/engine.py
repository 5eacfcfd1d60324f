"""The local `Generator`: one batching loop on its own thread, shared by any number of callers.

The loop runs only while some caller is waiting in `receive`. A lone caller's requests therefore
join the same rounds (iterations of the loop) in every run, however fast the host or the devices
are. The devices do not idle meanwhile, because each round leaves them a decode call to work on.
"""

import atexit
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Collection
from dataclasses import replace

import jax

from gprm_jax import watchdog
from gprm_jax.compilation import free_memory_after_compiling, refuse_forked_child
from gprm_jax.errors import GprmError
from gprm_jax.generate.engine.batcher import Batcher
from gprm_jax.generate.engine.kernel_check import with_attention
from gprm_jax.generate.engine.pages import prefix_keys
from gprm_jax.generate.engine.programs import EnginePrograms
from gprm_jax.generate.engine.reshard import DecodingModel
from gprm_jax.generate.engine.scheduler import Job
from gprm_jax.generate.engine.sizes import Sizes
from gprm_jax.generate.generator import Completion, Cost, Request, TooLong, Usage
from gprm_jax.model.tokenizer import ChatTokenizer

_THREAD_NAME = "gprm-engine"
_SECONDS_TO_LEAVE = 2
# Waits are short, because Python handles a Ctrl-C that arrives just as a wait begins only when that
# wait is over.
_SECONDS_TO_NOTICE = 0.25


class Engine:
    """A thread-safe `LocalGenerator` that runs a model on this host's devices."""

    def __init__(self, model: DecodingModel, tokenizer: ChatTokenizer, sizes: Sizes) -> None:
        refuse_forked_child()
        free_memory_after_compiling()
        config, weights, mesh, dtype = model
        words = tokenizer.size, tokenizer.stop_ids
        programs = EnginePrograms(config, mesh, dtype, sizes.page_size, *words)
        self.batcher = Batcher(with_attention(programs, sizes, weights), weights, tokenizer, sizes)
        self.tokenizer, self.sizes, self.usage = tokenizer, sizes, Usage()
        self.max_length = sizes.max_length(config)
        self.concurrency = 2 * sizes.slots * mesh.shape["data"]
        self._cheap_rows = sizes.cheap_rows * mesh.shape["data"]
        self._tickets = itertools.count()
        # `submit` and `cancel` take no lock: an abandoned iterator cancels from within the
        # garbage collector, on any thread. Each of their changes is one atomic operation.
        self._submitted: deque[Job] = deque()
        self._cancelled: deque[int] = deque()
        self._open_rows: dict[int, int] = {}  # the batch rows of each unanswered ticket
        self._replies: dict[int, list[Completion] | BaseException] = {}
        self._changed = threading.Condition()
        self._awaited: list[frozenset[int]] = []  # the tickets of each caller in `receive`
        self._thread: threading.Thread | None = None
        self._is_running = False
        # This lock keeps two loops from running if Ctrl-C strikes after a thread has started but
        # before `_is_running` is set.
        self._only_loop = threading.Lock()
        self._jobs: dict[int, Job] = {}  # the jobs in the batcher, by ticket

    @property
    def spare_rows(self) -> int:
        return self._cheap_rows - sum(self._open_rows.values())

    def submit(self, request: Request) -> int:
        refuse_forked_child()
        words = self.tokenizer
        prefix = words.encode(request.prefix) if request.prefix_ids is None else request.prefix_ids
        context = words.prompt_ids(request.messages, request.thinking) + tuple(prefix)
        given = [words.encode_after(request.prefix, text) for text in request.continuations]
        most_new = max(map(len, given), default=request.max_new_tokens)
        if len(context) + most_new > self.max_length:
            raise TooLong(
                f"{len(context)} prompt tokens and {most_new} new ones exceed the "
                f"{self.max_length} that the model's context and the cache allow."
            )
        keys = prefix_keys(context[:-1], self.sizes.page_size)
        job = Job(next(self._tickets), request, context, keys, given or [[]] * request.n)
        self._open_rows[job.ticket] = len(job.forced)
        self._submitted.append(job)
        return job.ticket

    def receive(
        self, tickets: Collection[int], timeout: float | None = None
    ) -> dict[int, list[Completion]]:
        refuse_forked_child()
        awaited = frozenset(tickets)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._changed:
            try:
                self._awaited.append(awaited)
                while self._needs_work(awaited):
                    if not self._is_running:
                        thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
                        thread.start()
                        self._thread, self._is_running = thread, True
                    if (left := deadline - time.monotonic()) <= 0:
                        return {}
                    self._changed.wait(min(left, _SECONDS_TO_NOTICE))
            finally:
                self._awaited.remove(awaited)
            ready = [ticket for ticket in list(self._replies) if ticket in awaited]
            replies = {}
            for ticket in ready:
                if isinstance(reply := self._replies.pop(ticket), BaseException):
                    raise reply
                replies[ticket] = reply
        if not replies:
            raise GprmError("The requests that were waited for have been cancelled.")
        return replies

    def cancel(self, ticket: int) -> None:
        self._open_rows.pop(ticket, None)
        self._replies.pop(ticket, None)
        self._cancelled.append(ticket)

    def warm_up(self) -> None:
        with self._only_loop, jax.set_mesh(self.batcher.programs.mesh):
            self.batcher.warm_up()

    def clear(self) -> None:
        """Wait until no caller waits, then drop all unfinished work and all cached prefixes."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running)
            if self._thread:  # until it exits, the thread keeps the engine's memory alive
                self._thread.join()
            for each in (self._submitted, self._open_rows, self._jobs, self.batcher):
                each.clear()

    def _needs_work(self, tickets: frozenset[int]) -> bool:
        """Return whether none of `tickets` has a reply and at least one is still open."""
        is_answered = not tickets.isdisjoint(list(self._replies))
        return not is_answered and any(ticket in self._open_rows for ticket in tickets)

    def _run(self) -> None:
        outcomes: dict[int, list[Completion] | BaseException] = {}
        with self._only_loop, jax.set_mesh(self.batcher.programs.mesh):
            while self._deliver(outcomes):
                try:
                    outcomes = dict(self._round())
                    watchdog.beat()
                except BaseException as error:  # a failed program loses the donated KV cache
                    outcomes = dict.fromkeys(self._jobs, error)
                    self._jobs.clear()
                    self.batcher.discard_cache()

    def _deliver(self, outcomes: dict[int, list[Completion] | BaseException]) -> bool:
        """Publish finished replies and errors, and return whether a caller needs another round."""
        with self._changed:
            for ticket, outcome in outcomes.items():
                if self._open_rows.pop(ticket, None):
                    self._replies[ticket] = outcome
            self._is_running = any(map(self._needs_work, self._awaited))
            if outcomes or not self._is_running:
                self._changed.notify_all()
            return self._is_running

    def _round(self) -> dict[int, list[Completion]]:
        """Apply cancellations and submissions, advance the batcher, and return finished replies."""
        while self._cancelled:
            self._replies.pop(ticket := self._cancelled.popleft(), None)
            if job := self._jobs.pop(ticket, None):
                self.batcher.cancel(job)
        while self._submitted:
            if (job := self._submitted.popleft()).ticket in self._open_rows:
                self._jobs[job.ticket] = job
                self.batcher.scheduler.queue(job)
        replies = {}
        for job in self.batcher.advance():
            del self._jobs[job.ticket]
            replies[job.ticket] = reply = [job.completions[i] for i in range(len(job.forced))]
            # An answer whose verdict is scored has been counted already, as a completion.
            written = len(job.request.prefix_ids or ()) if job.request.continuations else 0
            cost = Cost(1, len(job.context) - written, sum(len(each.ids) for each in reply))
            self.usage.add(cost)
            reply[0] = replace(reply[0], cost=cost)
        return replies


@atexit.register
def _let_rounds_end() -> None:
    """Wait briefly at exit for the engine threads to end.

    After Ctrl-C a round may still be running, and would crash if XLA were unloaded under it.
    """
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join(_SECONDS_TO_LEAVE)
