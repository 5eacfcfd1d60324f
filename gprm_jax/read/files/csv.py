"""Reading the rows of a CSV or TSV file, as saved by a spreadsheet or written by hand."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TextIO

from gprm_jax.errors import InputError
from gprm_jax.read.files.row import MOST_CHARACTERS, TOO_LARGE, Row, bounded_lines, encoding_error

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 30  # lines that are not blank
_LONGEST_HEADER = 2**16  # characters
# Where a file has cells of several lines, a few such lines may look like rows by chance.
_ROWS_BY_CHANCE = 10


class _Header(NamedTuple):
    line: int  # the number of its last line
    names: list[str]
    separator: str
    is_spaced: bool  # whether a space follows the separator


def csv_rows(text: TextIO, name: str, is_known: Callable[[str], bool]) -> Iterator[Row]:
    """Yield the rows below the header, which is found by the column names that pass `is_known`.

    An unbalanced quote can merge rows, so it raises an InputError that names the line.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    # Concatenated files have a byte order mark at the start of each part.
    lines = (line.lstrip("\ufeff") for line in bounded_lines(text))
    top = list(_top_lines(lines))
    header = _find_header(top, name, is_known)
    for place, cells in _records(chain(top[header.line :], lines), header, name):
        if isinstance(cells, InputError):
            yield Row(place, cells)
        elif any(cells) and cells != header.names:
            yield Row(place, encoding_error("".join(cells)) or _named(header.names, cells))


def _top_lines(lines: Iterator[str]) -> Iterator[str]:
    filled = 0
    while filled < _HEADER_WITHIN and (line := next(lines, None)) is not None:
        filled += bool(line.strip(f"{_SEPARATORS} \n"))
        yield line


def _find_header(top: Sequence[str], name: str, is_known: Callable[[str], bool]) -> _Header:
    """Return the first row with two known names, or else with one, or else with several cells."""
    candidates = []
    for separator in _SEPARATORS:
        lines = (line[:_LONGEST_HEADER] for line in top)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        for cells in reader:
            if any(names := [cell.strip() for cell in cells]):
                is_spaced = f"{separator} " in top[reader.line_num - 1]
                candidates.append(_Header(reader.line_num, names, separator, is_spaced))
    if not candidates:
        raise InputError(f"{name}: there are no rows.")

    def merit(row: _Header) -> tuple[int, ...]:
        known = len(set(filter(is_known, row.names)))
        return min(2, known), len(row.names) > 1, -row.line, len(row.names)

    header = max(candidates, key=merit)
    if error := encoding_error("".join(header.names)):
        raise InputError(f"{name} is {error}")
    if repeated := [n for n in filter(is_known, header.names) if header.names.count(n) > 1]:
        raise InputError(f"{name}, line {header.line}: two columns are named {repeated[0]!r}.")
    return header


def _records(
    lines: Iterable[str], header: _Header, name: str
) -> Iterator[tuple[str, list[str] | InputError]]:
    """Yield each record's place, and its cells or the error that it is too large."""
    size = 0  # of the current record

    def within_limit(line: str) -> str:
        nonlocal size
        is_in_quotes = size > 0  # or else the record would have ended
        size += len(line)
        if size <= MOST_CHARACTERS:
            return _without_padding(line, header.separator, is_in_quotes)
        # Past the limit, the parser needs only to know whether a line opens or closes a quote.
        return '"' * (line.count('"') % 2) + "\n"

    reader = csv.reader(
        map(within_limit, lines), delimiter=header.separator, skipinitialspace=True, strict=True
    )
    place, most_rows = f"{name}, line {header.line + 1}", 1
    try:
        for cells in reader:
            last_line = header.line + reader.line_num
            if any("\n" in cell for cell in cells):
                if _rows_merged_in(cells, header) > most_rows:
                    raise InputError(
                        f"{place}: a quote is not closed until line {last_line}, and these lines "
                        "look like rows. If they are meant to be one, save the table as JSON Lines."
                    )
                most_rows = _ROWS_BY_CHANCE
            is_too_large = size > MOST_CHARACTERS
            yield place, InputError(TOO_LARGE) if is_too_large else [cell.strip() for cell in cells]
            place, size = f"{name}, line {last_line + 1}", 0
    except csv.Error:
        raise InputError(
            f'{place}: a quote is not closed, or one inside a quoted cell is not written "".'
        ) from None


def _without_padding(line: str, separator: str, is_in_quotes: bool) -> str:
    """Return a line without the spaces after its closing quotes, which a strict parser refuses."""
    if '" ' not in line:
        return line
    cell = rf'( *+"(?:[^"]++|"")*+"?)(?: ++(?=[{separator}\r\n]|$))?|([^{separator}]+)'
    return re.sub(cell, r"\1\2", '"' * is_in_quotes + line)[is_in_quotes:]


def _rows_merged_in(cells: Sequence[str], header: _Header) -> int:
    """Count the rows that two stray quotes seem to have merged into this one record.

    They seem to if, without the quotes, its first line, its last line and most of its lines would
    each be a row: words in a cell for every column, with separators spaced as in the header.
    """
    separator = header.separator

    def is_row(line: str) -> bool:
        parts = line.split(separator)
        is_prose = f"{separator} " in line and not header.is_spaced
        is_filled = sum(bool(part.strip()) for part in parts) > 1 and any(map(str.isalpha, line))
        return len(parts) == len(header.names) and is_filled and not is_prose

    unquoted = separator.join(c if "\n" in c else c.replace(separator, "") for c in cells)
    rows = [is_row(line) for line in unquoted.split("\n") if line.strip()]
    return sum(rows) if rows and rows[0] and rows[-1] and 2 * sum(rows) > len(rows) else 0


def _named(header: Sequence[str], cells: Sequence[str]) -> dict[str, str | None] | InputError:
    if len(cells) > len(header):
        return InputError(
            f"{len(cells)} cells under {len(header)} column names. "
            "A cell that holds the separator needs quotes"
            + ("." if cells[-1] else ", and a row may not end in a spare one.")
        )
    present = dict(zip(header, cells, strict=False))
    return {name: present.get(name) or None for name in header if name}
