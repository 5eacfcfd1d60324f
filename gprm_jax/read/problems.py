"""Reading maths problems, with their gold answers and any solutions that are stored with them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from gprm_jax.data.overlap import normalise
from gprm_jax.errors import InputError
from gprm_jax.read.files.formats import file_rows
from gprm_jax.read.files.row import Row
from gprm_jax.read.files.sources import Source
from gprm_jax.read.rows import ProblemRow, Sampled
from gprm_jax.storage.files import Path
from gprm_jax.text.splitting import Splitting
from gprm_jax.text.trace import checked_problem


@dataclass(frozen=True)
class Problem:
    """A problem to search, with the name of its set, its gold answer and its stored solutions."""

    id: str
    set: str
    text: str
    gold: str | None
    sampled: tuple[Sampled, ...]
    splitting: Splitting = field(default_factory=Splitting)  # also for a policy's solutions

    def can_be_graded(self, uses_flags: bool) -> bool:
        """Return whether there is a gold answer or, with `uses_flags`, a flag for each solution."""
        is_flagged = all(solution.is_right is not None for solution in self.sampled)
        return self.gold is not None or (uses_flags and is_flagged)

    def content(self) -> dict[str, Any]:
        """Return the problem as JSON, in the form whose hash is stored with a search's results."""
        sampled = [
            {"steps": s.steps, "is_right": s.is_right, "answer": s.answer, "reward": s.reward}
            for s in self.sampled
        ]
        content = {"id": self.id, "set": self.set, "text": self.text, "gold": self.gold}
        return content | {"sampled": sampled} | self.splitting.model_dump(exclude_defaults=True)


def read_problems(source: Source, needs_solutions: bool = True) -> Iterator[Problem]:
    """Yield the problems in `source`. Each file is one set of problems, named after the file."""
    reader = _Reader(source)
    for name, file in zip(_set_names(list(source.files())), source.files(), strict=True):
        for index, row in enumerate(file_rows(file, source.columns)):
            with _located(row):
                read = reader.row(row)
                text, number = read.problem(), read.id()
                if text is None:
                    raise InputError(
                        f"the problem is missing; the columns are {list(row.fields())[:20]}. "
                        "Name its column with --problem-column."
                    )
                problem = Problem(
                    str(index if number is None else number),
                    name,
                    checked_problem(text),
                    read.gold(),
                    read.sampled(needs_solutions),
                    source.columns.splitting,
                )
            yield problem
    reader.report()


def with_gold(problems: list[Problem], source: Source) -> list[Problem]:
    """Return `problems` with the gold answers that `source` has for them.

    Rows are matched by the problem's text. Only rows without a text are matched by id, because ids
    repeat between sets.
    """
    golds: dict[object, str | None] = {}
    reader = _Reader(source)
    for row in source.rows():
        with _located(row):
            read = reader.row(row)
            text, gold = read.problem(), read.gold()
            key = str(read.id()) if text is None else normalise(text)
            golds[key] = golds.get(key) or gold
    reader.report()
    return [
        replace(p, gold=golds.get(normalise(p.text)) or golds.get(p.id) or p.gold) for p in problems
    ]


class _Reader:
    """A record of the columns that a source's rows have, and of those that were used in any."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._present: dict[str, Any] = {}
        self._used: dict[str, None] = {}

    def row(self, row: Row) -> ProblemRow:
        self._present |= row.fields()
        return ProblemRow(row.fields(), self._source.columns, self._used, self._source.notes)

    def report(self) -> None:
        if self._present:
            self._source.say_columns(self._used, self._present)
        self._source.say_notes()


def _set_names(files: Sequence[Path]) -> list[str]:
    """Return each file's name without its ending, after its folders if two names would be equal."""
    paths = [re.sub(r"(\.(jsonl?|parquet|[ct]sv|gz))+$", "", str(file)) for file in files]
    names = list(map(os.path.basename, paths))
    if len(set(names)) == len(set(paths)):
        return names
    paths = list(map(os.path.abspath, paths))
    shared = os.path.commonpath(map(os.path.dirname, paths))
    return [os.path.relpath(path, shared) for path in paths]


@contextmanager
def _located(row: Row) -> Iterator[None]:
    """Turn an error in reading `row` into an InputError that says where the row is."""
    try:
        yield
    except (ValueError, TypeError, KeyError, IndexError) as error:
        reason = error if isinstance(error, InputError) else f"not a known layout ({error!r})."
        raise InputError(f"{row.place}: {reason}") from None
