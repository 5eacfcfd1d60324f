"""The first rows of a file, from which its layout is decided."""

from collections.abc import Callable, Iterable
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import Fields


class Head:
    """A file's first readable rows, by their places in it."""

    def __init__(self, file: str, rows: dict[str, Fields]) -> None:
        self.file, self.rows = file, rows
        self.names = list(dict.fromkeys(name for row in rows.values() for name in row))

    def values(self, name: str) -> list[Any]:
        """Return the values in a column, without its nulls."""
        return [row[name] for row in self.rows.values() if row.get(name) is not None]

    def any(self, name: str, test: Callable[[Any], Any]) -> bool:
        """Return whether some value in a column passes a test."""
        return any(map(test, self.values(name)))

    def most(self, name: str, test: Callable[[Any], Any]) -> bool:
        """Return whether most values in a column pass a test. The others may be bad rows."""
        values = self.values(name)
        return sum(bool(test(value)) for value in values) > len(values) / 2

    def filled(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that have a value in some row."""
        return [name for name in names if name in self.names and self.values(name)]

    def first_of(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the first filled one of `names`, and those that only other rows fill in its place.

        So a file that was joined from several is read whole, and yet a reference never stands in
        for a missing reply.
        """
        chosen: list[str] = []
        for name in self.filled(names):
            rows = (row for row in self.rows.values() if row.get(name) is not None)
            if all(row.get(other) is None for row in rows for other in chosen):
                chosen.append(name)
        return tuple(chosen)

    def check(self, rule: Callable[..., None], *arguments: Any) -> None:
        """Apply a rule to every row, so that the whole file is refused if one row is."""
        for place, row in self.rows.items():
            try:
                rule(row, *arguments)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
