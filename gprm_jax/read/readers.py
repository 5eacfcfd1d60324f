"""The one pass over a source's rows, and its views: traces, problems, gold answers and wordings."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TypeVar

from gprm_jax import watchdog
from gprm_jax.errors import InputError
from gprm_jax.read.file_reader import FileReader
from gprm_jax.read.files.row import Row
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.detection import Wants
from gprm_jax.read.problems import Problem, normalise
from gprm_jax.read.tally import Dropped, Tally
from gprm_jax.storage.files import Path
from gprm_jax.text.trace import Trace

log = logging.getLogger(__name__)

T = TypeVar("T")
# A view turns what a row holds into traces. It may raise Dropped, or InputError for a bad row.
View = Callable[[Problem], list[Trace]]

UNREADABLE = "cannot be read"

_FIRST_ROWS = 100  # from which a file's layout is decided


@dataclass(frozen=True)
class BadRow:
    """A row that could not be read: its id, and an error message that says where and why."""

    id: str
    error: str


def traces_in(problem: Problem) -> list[Trace]:
    """Return the traces of a problem's stored solutions."""
    return [solution.trace for solution in problem.sampled if solution.trace]


def read_with_rows(
    source: Source,
    tally: Tally | None = None,
    view: View = traces_in,
    limit: int | None = None,
    every: tuple[int, int] = (0, 1),
    gold: bool = False,
) -> Iterator[tuple[Trace | BadRow, Row]]:
    """Yield the traces of the first `limit` rows, or a BadRow, each with the row that it is from.

    With `every` set to (i, n), only the rows with the indices i, i + n, i + 2n and so on are read.
    With `gold`, the view is given gold answers too. Raises InputError if a file has two readings.
    """
    return _read(source, Wants("traces", gold), view, tally, limit, every)


def read_rows(
    source: Source,
    tally: Tally | None = None,
    view: View = traces_in,
    limit: int | None = None,
) -> Iterator[Trace | BadRow]:
    """Yield what `read_with_rows` does, without the rows."""
    return (trace for trace, _ in read_with_rows(source, tally, view, limit))


def read_traces(
    source: Source, tally: Tally | None = None, view: View = traces_in
) -> Iterator[Trace]:
    """Yield the traces of a source, and raise InputError at the first unreadable row.

    Training reads through this function, so that it never skips data silently.
    """
    return (trace for trace, _ in _strictly(read_with_rows(source, tally, view)))


def read_problems(source: Source, needs_solutions: bool = True) -> Iterator[Problem]:
    """Yield the problems in `source`. Each file is one set of problems, named after the file.

    The rows of a file that agree in the column for grouping are joined into one problem.
    """
    columns, names = source.columns, _set_names(list(source.files()))
    wants = Wants("samples" if needs_solutions else None, gold=True)
    groups: dict[tuple[str, str], list[Problem]] = {}
    for problem, row in _strictly(_read(source, wants, lambda problem: [problem])):
        key = repr(columns.renamed(row.fields())["group"]) if columns.group else row.place
        group = groups.setdefault((problem.set, key), [])
        group.append(problem)
        if group[0].text != problem.text or len({group[0].gold, problem.gold} - {None}) > 1:
            raise InputError(
                f"{row.place}: an earlier row with the same {columns.group!r} has another problem "
                "or gold answer, so --group-by cannot join them."
            )
    if not columns.group:
        _warn_of_a_row_for_each_sample(source, [problem for [problem] in groups.values()])
    for group in groups.values():
        yield replace(
            group[0],
            set=names.get(group[0].set, source.short_name),
            gold=next((each.gold for each in group if each.gold), None),
            sampled=tuple(solution for each in group for solution in each.sampled),
        )


def with_gold(problems: list[Problem], source: Source) -> list[Problem]:
    """Return `problems` with the gold answers that `source` has for them.

    Rows are matched by the problem's text. Only rows without a text are matched by id, because ids
    repeat between sets.
    """
    golds: dict[object, str | None] = {}
    wants = Wants(None, gold=True, problem="optional")
    for row, _ in _strictly(_read(source, wants, lambda problem: [problem])):
        key = normalise(row.text) if row.text else row.id
        golds[key] = golds.get(key) or row.gold
    return [
        replace(p, gold=golds.get(normalise(p.text)) or golds.get(p.id) or p.gold) for p in problems
    ]


def read_wordings(source: Source) -> Iterator[str]:
    """Yield every text of every problem in `source`, and raise InputError if a row has none."""
    rows = _read(source, Wants(None, problem="any"), lambda each: each.wordings or [each.text])
    return (text for text, _ in _strictly(rows))


def _read(
    source: Source,
    wants: Wants,
    view: Callable[[Problem], Iterable[T]],
    tally: Tally | None = None,
    limit: int | None = None,
    every: tuple[int, int] = (0, 1),
) -> Iterator[tuple[T | BadRow, Row]]:
    """Yield what `view` makes of each row. `tally` counts the rows in, and those dropped.

    A row without an id is named by its 0-based index: in the source for a trace, and in its file
    for a problem, whose set has a name too.
    """
    tally, (first, stride) = tally or Tally(), every
    source.notes = Counter()
    rows = islice(enumerate(_with_readers(source, wants)), first, limit, stride)
    for index, (reader, index_in_file, row) in rows:
        tally.rows_in += 1
        watchdog.beat()
        name = str(index if wants.solutions == "traces" else index_in_file)
        try:
            fields = source.columns.renamed(row.fields())
            name = name if (own := reader.id_of(fields)) is None else own
            found = view(reader.problem(fields, name))
        except Dropped as reason:
            tally.dropped[str(reason)] += 1
        except InputError as error:
            tally.dropped[UNREADABLE] += 1
            yield BadRow(name.encode(errors="replace").decode(), f"{row.place}: {error}"), row
        else:
            yield from ((each, row) for each in found)
    source.say_notes()


def _with_readers(source: Source, wants: Wants) -> Iterator[tuple[FileReader, int, Row]]:
    """Yield each row with the reader of its file, and its index there."""
    for part in source.parts():
        first_rows = list(islice(part.rows, _FIRST_ROWS))
        reader = FileReader(source, part, first_rows, wants)
        yield from ((reader, *pair) for pair in enumerate(chain(first_rows, part.rows)))


def _strictly(rows: Iterable[tuple[T | BadRow, Row]]) -> Iterator[tuple[T, Row]]:
    for found, row in rows:
        if isinstance(found, BadRow):
            raise InputError(found.error)
        yield found, row


def _warn_of_a_row_for_each_sample(source: Source, problems: Sequence[Problem]) -> None:
    counts = Counter((each.set, each.text) for each in problems if len(each.sampled) == 1)
    if repeats := counts.total() - len(counts):
        column = source.columns.given.get("problem", "COLUMN")
        log.warning(
            f"{source.short_name}: {repeats:,} rows repeat the problem of an earlier one, and each "
            f"is searched alone. If they are samples of one problem, give --group-by {column}."
        )


def _set_names(files: Sequence[Path]) -> dict[str, str]:
    """Return each file's name without its ending, after its folders if two names would be equal."""
    paths = [re.sub(r"(\.(jsonl?|parquet|[ct]sv|gz))+$", "", str(file)) for file in files]
    names = list(map(os.path.basename, paths))
    if len(set(names)) < len(set(paths)):
        paths = list(map(os.path.abspath, paths))
        shared = os.path.commonpath(map(os.path.dirname, paths))
        names = [os.path.relpath(path, shared) for path in paths]
    return dict(zip(map(str, files), names, strict=True))
