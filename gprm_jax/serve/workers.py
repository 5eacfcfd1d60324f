"""Processes for the work whose cost a caller chooses, by the size of what they send.

A thread would not do: it would slow the event loop and the engine through the GIL, and could not be
stopped when its caller leaves.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from gprm_jax.errors import GprmError, summarise

log = logging.getLogger(__name__)

# One process takes the bodies up to each of these sizes in bytes, and one more all larger ones. A
# body therefore waits only for bodies of about its own size.
SIZES = (2**13, 2**17, 2**21)
_NICENESS = (0, 0, 5, 10)  # of each process, so that large bodies take little CPU from the engine
_GLANCE = 0.05  # a process is stopped within this many seconds after its caller has left

_CONTEXT = multiprocessing.get_context("forkserver")


def preload(modules: list[str]) -> None:
    """Begin to import `modules` in the process that workers are forked from."""
    _CONTEXT.set_forkserver_preload(modules)
    forkserver.ensure_running()


class Workers:
    """Processes that each have a copy of `target`, and are started when they are needed."""

    def __init__(self, target: object) -> None:
        self._lanes = [_Lane(target, niceness) for niceness in _NICENESS]

    @property
    def failure(self) -> Exception | None:
        """The error with which a process could not be started, unless it has been since."""
        return next((lane.failure for lane in self._lanes if lane.failure), None)

    def start(self) -> None:
        """Start the process for the smallest bodies, which waits for the preloading."""
        self._lanes[0].start()

    def retry(self) -> None:
        """Try again, in the background, to start the processes that could not be."""
        for lane in self._lanes:
            if lane.failure:
                lane.thread.submit(lane.start)

    async def run(self, method: Callable[[Any, bytes], Any], body: bytes) -> Any:
        """Return `method(target, body)`, or raise its error. Cancelling this stops the work."""
        lane, is_abandoned = self._lanes[bisect_left(SIZES, len(body))], threading.Event()
        try:
            return await asyncio.wrap_future(
                lane.thread.submit(lane.call, (method, body), is_abandoned)
            )
        finally:
            is_abandoned.set()


class _Lane:
    """One process, and the thread that hands it calls in order."""

    def __init__(self, target: object, niceness: int) -> None:
        self.thread = ThreadPoolExecutor(1, "gprm-reading")
        self.failure: Exception | None = None
        self._arguments = target, niceness
        self._started: tuple[BaseProcess, Connection] | None = None

    def start(self) -> tuple[BaseProcess, Connection]:
        """Return the process and the connection to it, starting one if there is none."""
        if not self._started:
            try:
                ours, theirs = _CONTEXT.Pipe()
                with theirs:
                    process = _CONTEXT.Process(target=_work, args=(theirs, *self._arguments))
                    process.daemon = True
                    process.start()
                ours.recv()
            except (OSError, EOFError) as error:
                self.failure = error
                log.error(f"No process could be started to read requests: {summarise(error)}.")
                raise GprmError("The server cannot read requests.") from None
            self._started, self.failure = (process, ours), None
        return self._started

    def call(self, job: Any, is_abandoned: threading.Event) -> Any:
        """Return the process's answer. One that has died is replaced, and asked once more."""
        for _ in range(2):
            process, connection = self.start()
            with suppress(OSError, EOFError):
                connection.send(job)
                while not (is_done := connection.poll(_GLANCE)) and not is_abandoned.is_set():
                    pass
                if is_done:
                    if isinstance(outcome := connection.recv(), GprmError):
                        raise outcome
                    return outcome
            process.kill()
            connection.close()
            self._started = None
            if is_abandoned.is_set():
                break
        raise GprmError("The request could not be read. It may need too much memory.")


def _work(connection: Connection, target: object, niceness: int) -> None:
    """Answer calls until the server has gone."""
    os.nice(niceness)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C lets the requests in hand finish
    with suppress(OSError, EOFError):
        connection.send("ready")
        while True:
            connection.send(_outcome(target, *connection.recv()))


def _outcome(target: object, method: Callable[[Any, bytes], Any], body: bytes) -> Any:
    try:
        return method(target, body)
    except GprmError as error:
        return error
    except Exception:
        log.exception("A request could not be read.")
        return GprmError("The request could not be read. The server's log has the error.")
