"""The part of a `Generator` that all servers share: a pool of threads that make the calls."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection

from gprm_jax.forks import after_fork
from gprm_jax.generate.generator import Completion, Request, Usage


class Calls(ABC):
    """A generator that answers its requests in order, on a pool of at most `concurrency` threads.

    The threads are daemons, so that Ctrl-C does not wait for a server that hangs, as it would with
    a `ThreadPoolExecutor`. They end when no request waits, so the generator needs no closing.
    """

    tokenizer = None  # a server gives texts, and its tokens are unknown
    spare_rows = 0  # no speculation, since every call is paid for

    def __init__(self, concurrency: int) -> None:
        self.concurrency, self.usage = concurrency, Usage()
        self._tickets = itertools.count()
        self._begin()
        after_fork(self, Calls._begin)

    def _begin(self) -> None:
        self._changed, self._threads = threading.Condition(), 0
        self._waiting = deque[tuple[int, Request]]()
        # Each ticket's outcome, or None until it has one. Receiving or cancelling removes it.
        self._open: dict[int, list[Completion] | Exception | None] = {}

    @abstractmethod
    def _answer(self, ticket: int, request: Request) -> list[Completion]:
        """Call the server and return the reply. This may give up once `ticket` is not open."""

    def submit(self, request: Request) -> int:
        with self._changed:
            self._open[ticket := next(self._tickets)] = None
            if self._threads < self.concurrency:
                threading.Thread(target=self._work, args=(ticket, request), daemon=True).start()
                self._threads += 1
            elif request.is_urgent:
                self._waiting.appendleft((ticket, request))
            else:
                self._waiting.append((ticket, request))
        return ticket

    def receive(
        self, tickets: Collection[int], timeout: float | None = None
    ) -> dict[int, list[Completion]]:
        with self._changed:
            ready = self._changed.wait_for(lambda: [t for t in tickets if self._open[t]], timeout)
            replies = {}
            for ticket in ready:
                reply = self._open.pop(ticket)
                if not isinstance(reply, list):
                    raise reply or AssertionError
                replies[ticket] = reply
            return replies

    def cancel(self, ticket: int) -> None:
        with self._changed:
            self._open.pop(ticket, None)

    def warm_up(self) -> None:  # noqa: B027
        """Do nothing, since the server has its own programs."""

    def _work(self, ticket: int, request: Request) -> None:
        """Answer one request, and then those that wait."""
        outcome: list[Completion] | Exception
        while True:
            try:
                outcome = self._answer(ticket, request) if ticket in self._open else []
            except Exception as error:  # raised again where the ticket is received
                outcome = error
            with self._changed:
                if ticket in self._open:
                    self._open[ticket] = outcome
                    self._changed.notify_all()
                if not self._waiting:
                    self._threads -= 1
                    return
                ticket, request = self._waiting.popleft()
