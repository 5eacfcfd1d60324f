"""Running tasks that arrive at any time, from any thread or event loop, in one batch.

`run_tasks` knows its tasks beforehand and blocks its caller. A `Dispatcher` runs the same event
loop on a thread of its own, so a server's callers cost no thread each.
"""

import asyncio
import logging
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from gprm_jax.errors import summarise
from gprm_jax.generate.generator import Generator, Usage
from gprm_jax.generate.tasks import Runner, Subtask, Task

log = logging.getLogger(__name__)

T = TypeVar("T")

# While replies are awaited, new and cancelled tasks are noticed this often, in seconds.
_GLANCE = 0.02


class Dispatcher:
    """A queue of tasks for one generator, whose thread runs while there is work."""

    def __init__(self, generator: Generator) -> None:
        self.failure: Exception | None = None  # the generator's error, until a task next succeeds
        self._generator, self._runner = generator, Runner(generator)
        self._waiting: deque[tuple[Future[Any], Task[Any], Usage]] = deque()
        self._running: dict[Future[Any], Subtask[None]] = {}
        self._lock, self._is_working = threading.Lock(), False

    @property
    def running(self) -> int:
        """The number of tasks that have started and not ended."""
        return len(self._running)

    async def run(self, task: Task[T], usage: Usage | None = None) -> T:
        """Return the result of `task`, adding its tokens to `usage`. Cancelling frees its slots."""
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, task, usage or Usage()))
            if not self._is_working:
                threading.Thread(target=self._work, name="gprm-dispatcher", daemon=True).start()
                self._is_working = True
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not (self._waiting or self._running):
                    self._is_working = False
                    return
                self._waiting = deque(each for each in self._waiting if not each[0].cancelled())
            try:
                self._advance()
            except Exception as error:  # tasks catch their own errors, so the generator has failed
                self.failure = error
                log.error(f"The judge has failed: {summarise(error)}.")
                for future, subtask in self._running.items():
                    self._runner.stop(subtask)
                    with suppress(InvalidStateError):
                        future.set_exception(error)
            for future in [future for future in self._running if future.done()]:
                self._runner.stop(self._running.pop(future))

    def _advance(self) -> None:
        """Take in the replies that come within a glance, and advance every task that can."""
        runner = self._runner
        if runner.owners:
            runner.receive(_GLANCE)
        while True:
            if runner.ready:
                runner.advance(runner.ready.popleft())
            elif self._waiting and runner.unfinished < self._generator.concurrency:
                future, task, usage = self._waiting.popleft()
                self._running[future] = runner.start(self._settling(future, task, usage))
                self._running[future].usage = usage
            elif runner.resting:
                runner.advance(runner.resting.popleft())
            else:
                return

    def _settling(self, future: Future[T], task: Task[T], usage: Usage) -> Task[None]:
        """Run `task`, and give its result or its error to `future` unless that is cancelled."""
        with suppress(InvalidStateError):
            try:
                result = yield from task
            except Exception as error:
                future.set_exception(error)
            else:
                if usage.calls:
                    self.failure = None
                future.set_result(result)
