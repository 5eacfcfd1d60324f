"""Comparing answers under a time limit, in a subprocess because SymPy cannot be interrupted."""

import json
import select
import subprocess
import sys
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from typing import Any

from gprm_jax.errors import GprmError
from gprm_jax.grade.notation import spelling


class Grader(AbstractContextManager["Grader"]):
    """A context manager whose cached `is_same` and `keys` each take at most `seconds`."""

    def __init__(self, seconds: float = 5) -> None:
        self._seconds = seconds
        self._worker: subprocess.Popen[bytes] | None = None
        self.is_same = lru_cache(maxsize=4096)(self._is_same)
        self.keys = lru_cache(maxsize=4096)(self._keys)

    def __exit__(self, *_: object) -> None:
        if worker := self._worker:
            self._worker = None
            with suppress(BrokenPipeError), worker:  # closing flushes what a dead one never read
                worker.kill()

    def _is_same(self, gold: str, answer: str) -> bool | None:
        """Return whether two answers are equivalent, or None if that was not decided in time."""
        return spelling(gold) == spelling(answer) or self._ask(gold, answer)

    def _keys(self, answer: str) -> frozenset[str]:
        """Return texts of which equivalent answers share at least one, and others seldom any."""
        return frozenset([spelling(answer), *(self._ask(answer) or ())])

    def _ask(self, *texts: str) -> Any:
        """Return the worker's reply to `texts`, or None if it did not come in time.

        A worker that has died is replaced. If the next one dies too, the texts are the cause.
        """
        for _ in range(2):
            worker = self._worker or self._start()
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError):
                worker.stdin.write(json.dumps(texts).encode() + b"\n")
                worker.stdin.flush()
            has_answered = select.select([worker.stdout], [], [], self._seconds)[0]
            if has_answered and (line := worker.stdout.readline()):
                return json.loads(line)
            self.__exit__()
            if not has_answered:
                break
        return None

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", f"{__package__}.equivalence"]
        pipe = subprocess.PIPE
        self._worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        if not (self._worker.stdout and self._worker.stdout.readline()):
            raise GprmError(f"math-verify did not start. To see why, run: {' '.join(command)}")
        return self._worker
