"""Running tasks that arrive at any time, from any thread or event loop, in one batch.

`run_tasks` knows its tasks beforehand and blocks its caller. A `Dispatcher` runs the same event
loop on a thread of its own, so a server's callers cost no thread each.
"""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from gprm_jax.errors import summarise
from gprm_jax.forks import after_fork
from gprm_jax.generate.generator import Generator, Usage
from gprm_jax.generate.tasks import Runner, Subtask, Task

log = logging.getLogger(__name__)

T = TypeVar("T")

# While replies are awaited, new and cancelled tasks are noticed this often, in seconds.
_GLANCE = 0.02


class _Queued(NamedTuple):
    task: Task[Any]
    usage: Usage
    may_overtake: bool


class Dispatcher:
    """A queue of tasks for one generator, whose thread runs while there is work.

    Tasks start in order, as many as keep the generator busy. A few more may overtake: they start at
    once, and their requests are urgent. Those are too few to fill the batch, so no task starves.
    """

    def __init__(self, generator: Generator) -> None:
        self.failure: Exception | None = None  # the generator's error, until a task next succeeds
        self.most_urgent = max(1, generator.concurrency // 4)
        self._generator = generator
        self._begin()
        after_fork(self, Dispatcher._begin)

    def _begin(self) -> None:
        self._runner = Runner(self._generator)
        self._waiting: dict[Future[Any], _Queued] = {}  # in order of arrival
        self._running: dict[Subtask[Any], Future[Any]] = {}
        self._lock, self._is_working = threading.Lock(), False

    @property
    def running(self) -> int:
        """The number of tasks that have started and not ended."""
        return len(self._running)

    async def run(self, task: Task[T], usage: Usage | None = None, may_overtake: bool = False) -> T:
        """Return the result of `task`, adding its tokens to `usage`. Cancelling frees its slots."""
        future: Future[T] = Future()
        with self._lock:
            self._waiting[future] = _Queued(task, usage or Usage(), may_overtake)
            if not self._is_working:
                threading.Thread(target=self._work, name="gprm-dispatcher", daemon=True).start()
                self._is_working = True
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._lock:
                self._waiting.pop(future, None)

    def _work(self) -> None:
        runner = self._runner
        while True:
            for subtask in [each for each, future in self._running.items() if future.cancelled()]:
                self._end(subtask)
            with self._lock:
                if not (self._waiting or self._running):
                    self._is_working = False
                    return
                self._start_waiting()
            if runner.ready or runner.resting:
                self._advance()
            elif runner.owners:
                try:
                    runner.receive(_GLANCE)
                except Exception as error:
                    self.failure = error
                    log.error(f"The judge has failed: {summarise(error)}.")
                    for subtask in list(self._running):
                        self._end(subtask, error)

    def _start_waiting(self) -> None:
        """Start the tasks for which there is room."""
        urgent = sum(subtask.is_urgent for subtask in self._running)
        room = self._generator.concurrency - (len(self._running) - urgent)
        for future, (task, usage, may_overtake) in list(self._waiting.items()):
            is_urgent = may_overtake and urgent < self.most_urgent
            if is_urgent or room > 0:
                subtask = self._runner.start(task)
                subtask.usage, subtask.is_urgent = usage, is_urgent
                self._running[subtask] = future
                del self._waiting[future]
                urgent, room = urgent + is_urgent, room - (not is_urgent)
            elif urgent == self.most_urgent:
                return

    def _advance(self) -> None:
        """Advance the tasks that can, for about a glance. A task's error fails that task alone."""
        runner, until = self._runner, time.monotonic() + _GLANCE
        while (queue := runner.ready or runner.resting) and time.monotonic() < until:
            subtask = queue.popleft()
            try:
                runner.advance(subtask)
            except Exception as error:
                self._end(subtask.root, error)
            if subtask.is_done and subtask in self._running:
                if subtask.usage.calls:
                    self.failure = None
                self._end(subtask)

    def _end(self, subtask: Subtask[Any], error: Exception | None = None) -> None:
        """Stop a task, and give its result or `error` to its caller, unless they have left."""
        self._runner.stop(subtask)
        future = self._running.pop(subtask)
        with suppress(InvalidStateError):
            if error:
                future.set_exception(error)
            else:
                future.set_result(subtask.value)
