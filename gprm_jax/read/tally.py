"""Counting the rows that are read, and those that are left out."""

from collections import Counter


class Dropped(Exception):
    """The signal that a row is left out on purpose. Its message is counted as the reason."""


class Tally:
    """The number of rows that came in, and of those that were dropped, by reason."""

    def __init__(self) -> None:
        self.rows_in = 0
        self.dropped: Counter[str] = Counter()
