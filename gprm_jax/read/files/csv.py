"""Reading the rows of a CSV or TSV file, as saved by a spreadsheet or written by hand."""

import csv
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TextIO

from gprm_jax.errors import InputError
from gprm_jax.read.files.json import bounded_lines
from gprm_jax.read.files.quotes import bad_row_length, rows_within
from gprm_jax.read.files.row import MOST_CHARACTERS, Row, fault_in

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30  # rows
_ROWS_IN_A_CELL = "quoted cells whose lines look like rows of the table: check for a stray quote"
_BAD_QUOTE = 'a quote is not closed, or one inside a cell is not written "".'

# The line on which a CSV record starts, and either its cells or the error in it.
Record = tuple[int, list[str] | InputError]


class _LostPlace(InputError):
    """The error in a row whose end is unknown, so that no row below it can be trusted."""


def csv_rows(text: TextIO, name: str, is_known: Callable[[str], bool]) -> Iterator[Row]:
    """Yield the rows below the header, detecting both the header and the delimiter.

    The header is the row near the top with the most column names that pass `is_known`. Names beyond
    the second do not count, and the earlier row wins a tie. A row with a bad quote is an error of
    its own if its end is clear. Otherwise the file is refused with an InputError.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    header_line, header, delimiter = _find_header(text, name, is_known)
    is_spaced = _is_spaced(text, delimiter)
    for line, cells in _records(text, delimiter, len(header)):
        place = f"{name}, line {line}"
        if line <= header_line or cells == header:
            continue
        if isinstance(cells, _LostPlace):
            raise InputError(f"{place}: {cells}")
        if isinstance(cells, InputError):
            yield Row(place, cells)
            continue
        # Two stray quotes make a well-formed cell of all the rows between them.
        within = rows_within(cells, delimiter, len(header), is_spaced)
        if within.are_swallowed:
            raise InputError(
                f"{place}: a quote is not closed until {within.lines:,} rows below. If they are "
                "meant to be one cell, save the table as JSON Lines."
            )
        yield Row(place, _named(header, cells), _ROWS_IN_A_CELL if within.lines else "")


def _is_spaced(text: TextIO, delimiter: str) -> bool:
    """Return whether a space may follow the delimiter between cells, going by the first rows."""
    text.seek(0)
    with suppress(csv.Error):
        for cells in islice(csv.reader(bounded_lines(text), delimiter=delimiter), _HEADER_WITHIN):
            if len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]):
                return True
    return delimiter == "\t"  # prose has no tabs


def _find_header(
    text: TextIO, name: str, is_known: Callable[[str], bool]
) -> tuple[int, list[str], str]:
    """Return the header's line number, its cells, and the file's delimiter."""
    candidates = [
        (line, cells, delimiter)
        for delimiter in _DELIMITERS
        for line, cells in islice(_records(text, delimiter), _HEADER_WITHIN)
        if isinstance(cells, list)
    ]
    if not candidates:
        _, fault = next(_records(text, ","), (0, "there are no rows."))
        raise InputError(f"{name}: {fault}")

    def merit(candidate: tuple[int, list[str], str]) -> tuple[int, ...]:
        line, cells, _ = candidate
        return min(2, len(set(filter(is_known, cells)))), len(cells) > 1, -line, len(cells)

    line, header, delimiter = max(candidates, key=merit)
    if repeated := [cell for cell in filter(is_known, header) if header.count(cell) > 1]:
        raise InputError(f"{name}, line {line}: two columns are named {repeated[0]!r}.")
    return line, header, delimiter


def _records(text: TextIO, delimiter: str, width: int = 0) -> Iterator[Record]:
    """Yield the file's records that are not blank. `width` is the header's, once that is known."""
    text.seek(0)
    lines = _Lines(text)
    while True:
        try:
            reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            line, fault = lines.number, fault_in(next(iter(lines)))
            length = 1 if fault else bad_row_length(lines, delimiter, width)
            if length is None:
                yield line, _LostPlace(f"{_BAD_QUOTE} Nothing shows where this row ends.")
            else:
                extent = f" The row goes on to line {line + length - 1}." if length > 1 else ""
                yield line, fault or InputError(_BAD_QUOTE + extent)
            lines.skip(length or 1)
        else:
            if any(cells):
                yield lines.number, fault_in("".join(cells)) or cells
            lines.skip(reader.line_num)


class _Lines:
    """The lines of a file from the current record on, which can be iterated more than once."""

    def __init__(self, text: TextIO) -> None:
        self.number = 1  # of the first line
        self._unread, self._ahead = bounded_lines(text), deque[str]()

    def __iter__(self) -> Iterator[str]:
        yield from self._ahead
        for line in self._unread:
            # Concatenated files have a byte order mark at the start of each part.
            self._ahead.append(line.lstrip("\ufeff"))
            yield self._ahead[-1]

    def skip(self, count: int) -> None:
        """Move on by `count` lines, which must have been read."""
        self.number += count
        for _ in range(count):
            self._ahead.popleft()


def _named(header: Sequence[str], cells: Sequence[str]) -> dict[str, str | None] | InputError:
    if len(cells) > len(header):
        return InputError(
            f"{len(cells)} cells under {len(header)} column names. "
            "A cell that holds the separator needs quotes"
            + ("." if cells[-1] else ", and a row may not end in a spare one.")
        )
    present = dict(zip(header, cells, strict=False))
    return {name: present.get(name) or None for name in header if name}
