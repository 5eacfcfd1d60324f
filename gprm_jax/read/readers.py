"""Reading traces from any source, in any supported layout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from gprm_jax import watchdog
from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import Fields
from gprm_jax.read.files.row import Row
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.ambiguity import refusal_for, warning_for
from gprm_jax.read.layouts.detection import traces_in
from gprm_jax.read.tally import Dropped, Tally
from gprm_jax.text.trace import Trace

# A layout is a function from a row's fields and id to the traces in that row.
Layout = Callable[[Fields, str], list[Trace]]

UNREADABLE = "cannot be read"

_ROWS_WEIGHED = 60
_AMBIGUOUS_SHARE = 1 / 3


@dataclass(frozen=True)
class BadRow:
    """A row that could not be read: its id, and an error message that says where and why."""

    id: str
    error: str


def read_rows(
    source: Source,
    funnel: Tally | None = None,
    layout: Layout = traces_in,
    limit: int | None = None,
) -> Iterator[Trace | BadRow]:
    """Yield the traces of the first `limit` rows, and a BadRow for each unreadable row.

    A row without an id is named by its 0-based index. `funnel` counts rows in and rows dropped.
    The user is told which columns are read. Raises InputError if a file has two readings.
    """
    return (trace for trace, _ in read_with_rows(source, funnel, layout, limit))


def read_with_rows(
    source: Source,
    funnel: Tally | None = None,
    layout: Layout = traces_in,
    limit: int | None = None,
    every: tuple[int, int] = (0, 1),
) -> Iterator[tuple[Trace | BadRow, Row]]:
    """Yield what `read_rows` does, each with the row that it comes from.

    With `every` set to (i, n), only the rows with the indices i, i + n, i + 2n and so on are read.
    """
    funnel = funnel or Tally()
    source.notes = notes = Counter[str]()
    first, stride = every
    for index, row in islice(enumerate(_unambiguous_rows(source, limit)), first, limit, stride):
        funnel.rows_in += 1
        watchdog.beat()
        name = str(index)
        try:
            fields = source.columns.renamed(row.fields())
            name = name if fields.get("id") is None else str(fields["id"])
            doubts = [_as_note(refusal_for(fields)), warning_for(fields)]
            traces = layout(fields, name)
        except Dropped as reason:
            funnel.dropped[str(reason)] += 1
        except InputError as error:
            funnel.dropped[UNREADABLE] += 1
            yield BadRow(name.encode(errors="replace").decode(), f"{row.place}: {error}"), row
        else:
            if fields.used:  # its start is the problem and the solution, or the chat
                source.say_columns(fields.used, fields, layout=" ".join(fields.used[:2]))
            notes.update(fields.notes)
            notes.update(filter(None, doubts))
            yield from ((trace, row) for trace in traces)
    source.say_notes()


def read_traces(
    source: Source, funnel: Tally | None = None, layout: Layout = traces_in
) -> Iterator[Trace]:
    """Yield the traces of a source, and raise InputError at the first unreadable row.

    Training reads through this function, so that it never skips data silently.
    """
    for row in read_rows(source, funnel, layout):
        if isinstance(row, BadRow):
            raise InputError(row.error)
        yield row


def _unambiguous_rows(source: Source, limit: int | None) -> Iterator[Row]:
    """Yield the rows of a source, refusing a file if many of its first rows have two readings.

    The whole file is refused, since its other rows have the same columns with less to show for it.
    """
    weighed = min(_ROWS_WEIGHED, limit or _ROWS_WEIGHED)
    for rows in source.parts():
        first, places = list(islice(rows, weighed)), defaultdict(list)
        for row in first:
            with suppress(InputError):
                if refusal := refusal_for(source.columns.renamed(row.fields())):
                    places[refusal].append(row.place)
        for refusal, found in places.items():
            if len(found) >= _AMBIGUOUS_SHARE * len(first):
                raise InputError(f"{found[0]}: {refusal}")
        yield from chain(first, rows)


def _as_note(refusal: str | None) -> str | None:
    return refusal and f"rows read like the others, although {refusal.removesuffix('.')}"
