"""A cache of a function's results that is bounded by their size and not by their number."""

import threading
from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

# An entry's slot in the dictionary and the headers of its objects take about this much.
_BYTES_PER_ENTRY = 200


class Memo(dict[Key, Value]):
    """`memo[key]` is `compute(key)`. Threads may share it, and a hit is a plain dict look-up.

    It holds two generations of at most `budget` bytes each, as `size` estimates them. When the
    young one is full, whatever has not been used since the last time is dropped.
    """

    def __init__(
        self, compute: Callable[[Key], Value], size: Callable[[Key, Value], int], budget: int
    ) -> None:
        self._compute, self._size, self._budget = compute, size, budget
        self._lock = threading.Lock()
        self._old: dict[Key, Value] = {}
        self._bytes = 0

    def __missing__(self, key: Key) -> Value:
        value = self._old.get(key)
        if value is None:
            value = self._compute(key)
        self.keep(key, value)
        return value

    def keep(self, key: Key, value: Value) -> None:
        """Store a result that is at hand already, unless it alone exceeds the budget."""
        size = self._size(key, value) + _BYTES_PER_ENTRY
        if size <= self._budget:
            with self._lock:
                if self._bytes + size > self._budget:
                    self._old, self._bytes = dict(self), 0
                    super().clear()
                self[key] = value
                self._bytes += size

    def clear(self) -> None:
        with self._lock:
            self._old, self._bytes = {}, 0
            super().clear()
