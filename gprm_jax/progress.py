"""Progress through long work, as log records from which a command draws its progress bars."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gprm_jax import watchdog

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


class Count(NamedTuple):
    """How far some work has come. A log record carries it as `count`."""

    title: str
    done: int
    total: int | None
    note: str = ""
    has_ended: bool = False

    def __str__(self) -> str:
        return f"{self.title} {self.done}{f'/{self.total}' * bool(self.total)} {self.note}".rstrip()


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield a function `show(done, note)` that logs progress and feeds the watchdog.

    Every call is logged at DEBUG, for a bar. An occasional one is logged at INFO, for a log file.
    """
    count, last_line = Count(title, done, total), time.monotonic()

    def show(done: int, note: str) -> None:
        nonlocal count, last_line
        watchdog.beat()
        count, level = Count(title, done, total, note), logging.DEBUG
        if done == total or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            level, last_line = logging.INFO, time.monotonic()
        log.log(level, "%s", count, extra={"count": count})

    log.debug("%s", count, extra={"count": count})
    try:
        yield show
    finally:
        log.debug("%s", count, extra={"count": count._replace(has_ended=True)})
