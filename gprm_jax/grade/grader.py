"""Comparing answers under a time limit, in subprocesses because SymPy cannot be interrupted."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from typing import Any, NoReturn

from gprm_jax.errors import GprmError
from gprm_jax.forks import after_fork
from gprm_jax.grade.answers import gold_answer
from gprm_jax.grade.equivalence import Equivalence

RULES = 2  # raise this when an answer may be found or graded otherwise, to renew stored grades
MOST_WORKERS = 4

_COMMAND = (sys.executable, "-m", f"{__package__}.algebra")
_START_SECONDS = 60
_LONGEST_ANSWER = 2000  # characters; a longer one equals only its copy
_LONGEST_QUICK = 300  # characters; a longer one is read under the time limit


class NeedsWorker(Exception):
    """A comparison cannot be finished without algebra."""


class _NoAlgebra:
    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsWorker

    is_equal = factor = value = _refuse


_QUICK = Equivalence(_NoAlgebra())


def _quickly(*texts: str) -> Any:
    """Return the keys of one answer or compare two in this process, or raise `NeedsWorker`."""
    with suppress(RecursionError):
        if max(map(len, texts)) <= _LONGEST_QUICK:
            return _QUICK.keys(*texts) if len(texts) == 1 else _QUICK.is_same(*texts)
    raise NeedsWorker


class _Worker:
    """A subprocess that answers each line of JSON with another."""

    def __init__(self) -> None:
        # Unlike a pipe, a socket has time-outs, and they work however many files are open.
        self.socket, theirs = socket.socketpair()
        with theirs:
            end = theirs.fileno()
            self.process = subprocess.Popen(
                _COMMAND, stdin=end, stdout=end, stderr=subprocess.DEVNULL
            )

    def ask(self, seconds: float, *texts: str) -> Any:
        """Return the reply to `texts`. Raise TimeoutError, or another OSError if it has died."""
        self.socket.settimeout(seconds)
        self.socket.sendall(json.dumps([seconds, *texts]).encode() + b"\n")
        line = b""
        while not line.endswith(b"\n"):
            if not (more := self.socket.recv(65536)):
                raise ConnectionError("it has ended")
            line += more
        return json.loads(line)

    def stop(self) -> None:
        """End the process."""
        self.process.kill()
        self.process.wait()
        self.socket.close()


class Grader(AbstractContextManager["Grader"]):
    """A context manager whose cached `is_same` and `keys` each take at most `seconds` of work.

    Threads may share one. Each comparison that needs SymPy has a worker to itself, of which a few
    are started as they are needed. A forked process or a pickled copy starts its own.
    """

    def __init__(self, seconds: float = 5) -> None:
        self._seconds = seconds
        self._decided = lru_cache(maxsize=8192)(self._decide)
        self._workers: set[_Worker] = set()
        self._begin()
        after_fork(self, Grader._begin)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grader, (self._seconds,)

    def __exit__(self, *_: object) -> None:
        self._idle.clear()
        for worker in list(self._workers):
            self._stop(worker)

    def is_same(self, gold: str, answer: str, *, at_once: bool = False) -> bool | None:
        """Return whether `answer` equals `gold`, or None if that was not decided in time.

        With `at_once`, raise `NeedsWorker` instead of waiting for one.
        """
        gold = gold_answer(gold)
        if gold == answer or max(len(gold), len(answer)) > _LONGEST_ANSWER:
            return gold == answer
        return (_quickly if at_once else self._decided)(gold, answer)

    def keys(self, answer: str) -> frozenset[str]:
        """Return texts of which equal answers share at least one, and others seldom any."""
        return frozenset((len(answer) <= _LONGEST_ANSWER and self._decided(answer)) or [answer])

    def is_healthy(self) -> bool:
        """Return at once whether the last worker could be started. If not, another is tried."""
        if (has_failed := self._has_failed) and self._retrying.acquire(blocking=False):
            threading.Thread(target=self._retry, daemon=True).start()
        return not has_failed

    def _retry(self) -> None:
        with suppress(GprmError):
            self._idle.append(self._start())
        self._retrying.release()

    def _begin(self) -> None:
        """Begin with no worker. After a fork, those that there were are left to the parent."""
        for worker in self._workers:
            worker.socket.close()
            worker.process.returncode = 0  # it is not this process's to wait for
        self._workers, self._idle, self._has_failed = set(), list[_Worker](), False
        self._turns, self._retrying = threading.Semaphore(MOST_WORKERS), threading.Lock()

    def _decide(self, *texts: str) -> Any:
        """Return the keys of one answer or compare two, in this process if no algebra is needed."""
        with suppress(NeedsWorker):
            return _quickly(*texts)
        return self._ask(*texts)

    def _ask(self, *texts: str) -> Any:
        """Return a worker's reply to `texts`, or None if it did not come in time.

        A worker that has died is replaced. If a new one dies too, the texts are the cause.
        """
        with self._turns:
            while True:
                try:
                    worker, is_new = self._idle.pop(), False
                except IndexError:
                    worker, is_new = self._start(), True
                try:
                    reply = worker.ask(self._seconds, *texts)
                except BaseException as error:  # its late reply must not reach another caller
                    was_closed = worker not in self._workers
                    self._stop(worker)
                    if not isinstance(error, OSError | ValueError):
                        raise
                    if is_new or was_closed or isinstance(error, TimeoutError):
                        return None
                else:
                    self._idle.append(worker)
                    return reply

    def _start(self) -> _Worker:
        worker = None
        try:
            self._workers.add(worker := _Worker())
            worker.ask(_START_SECONDS, "x + x", "2x")  # so that no answer is timed on loading
        except (OSError, ValueError) as error:
            self._has_failed = True
            if worker:
                self._stop(worker)
            raise GprmError(
                f"The grader did not start ({error}). To see why, run: {' '.join(_COMMAND)}"
            ) from None
        self._has_failed = False
        return worker

    def _stop(self, worker: _Worker) -> None:
        self._workers.discard(worker)
        worker.stop()
