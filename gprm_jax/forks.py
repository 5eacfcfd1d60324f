"""Giving a forked process threads, locks and connections of its own."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_renewals: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()


def after_fork(owner: T, renew: Callable[[T], None]) -> None:
    """Call `renew(owner)` in each process that is forked while `owner` lives.

    A child inherits the parent's sockets, from which it would read the parent's replies, and its
    locks and counts of threads, but none of the threads.
    """
    _renewals[owner] = renew


def _renew_all() -> None:
    for owner, renew in list(_renewals.items()):
        renew(owner)


os.register_at_fork(after_in_child=_renew_all)
