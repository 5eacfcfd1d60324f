"""Turning SIGTERM into a stop that all hosts make at the same point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gprm_jax import hosts

_signalled = threading.Event()


@contextmanager
def deferring_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: _signalled.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)
        _signalled.clear()


def requested() -> bool:
    """Whether any host has been told to stop. All hosts call this together."""
    return any(hosts.gather(_signalled.is_set()))
