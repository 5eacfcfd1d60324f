"""Finding where a CSV row with a bad quote ends, and the rows that two stray quotes swallow.

A wrong guess would swallow good rows, or turn the lines of a cell into rows. So the answer is often
that the end is unknown.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gprm_jax.read.files.row import MOST_CHARACTERS

_MOST_ROWS_IN_A_CELL = 10  # a problem may quote a small table of the same width
_MOST_ROWS_IN_A_TEXT = 100  # or a longer one, if its own words stand before or after it
_ONLY_NUMBERS = re.compile(r"(?:[-\d.,;|()\s]|\b[a-z]\b)*+")


class RowsWithin(NamedTuple):
    """How many lines of a quoted cell look like rows, and whether that is too many to be meant."""

    lines: int
    are_swallowed: bool


def bad_row_length(lines: Iterable[str], delimiter: str, width: int) -> int | None:
    """Return the number of lines in the malformed row that starts `lines`, or None if unsure.

    The row reaches to the last quote before the next quoted cell. `width` is the number of columns.
    """
    disputed = _until_a_quoted_cell(lines, delimiter)
    length = max((n for n, line in enumerate(disputed, start=1) if '"' in line), default=1)
    first, *later = disputed[:length]
    if any(_looks_like_a_row(line, delimiter, width) for line in later):
        return None
    # This quote ends a cell, as the last one in "a 5" pipe" does.
    mark = re.escape(delimiter)
    is_closed = re.search(rf'[^{mark}]" *({mark}[^"]*)?$', "".join(disputed[:length]).rstrip())
    if is_closed or (not later and first.count('"') % 2 == 0):
        return length
    # The cell is never closed, so it may go on. It does not if its row is complete on this line,
    # with cells after it, and only complete rows follow.
    has_cells_after = delimiter in first.rpartition('"')[2]
    filled = filter(str.strip, disputed)
    if has_cells_after and all(_looks_like_a_row(line, delimiter, width) for line in filled):
        return 1
    return None


def rows_within(cells: Sequence[str], delimiter: str, width: int, is_spaced: bool) -> RowsWithin:
    """Return the rows that seem to lie inside a cell, as they do between two stray quotes.

    A delimiter with a space after it is taken for prose, unless the table itself `is_spaced`.
    """

    def delimiters(line: str) -> int:
        return line.count(delimiter) - (0 if is_spaced else line.count(f"{delimiter} "))

    for column, cell in enumerate(cells):
        if width < 2 or "\n" not in cell:
            continue
        first, *inner, last = filter(str.strip, cell.split("\n"))
        rows = [line for line in inner if delimiters(line) == width - 1]
        # Such a cell starts with the rest of one row, and ends with the start of another.
        has_cut_rows = delimiters(first) >= width - 1 - column and delimiters(last) >= column
        if len(rows) > len(inner) / 2 or (has_cut_rows and len(rows) >= len(inner) / 2):
            most = _MOST_ROWS_IN_A_CELL if has_cut_rows else _MOST_ROWS_IN_A_TEXT
            worded = [row for row in rows if not _ONLY_NUMBERS.fullmatch(row)]
            return RowsWithin(len(inner) + 1, are_swallowed=len(worded) > most)
    return RowsWithin(0, are_swallowed=False)


def _looks_like_a_row(line: str, delimiter: str, width: int) -> bool:
    """Return whether a line has a cell for each column. In prose, a space follows each comma."""
    return 0 < line.count(delimiter) == width - 1 and f"{delimiter} " not in line


def _until_a_quoted_cell(lines: Iterable[str], delimiter: str) -> list[str]:
    """Return the first line, and those after it until one whose first quote opens a cell.

    Doubled quotes are removed. The next bad row cannot start before that line, so however many bad
    rows a file has, each of its lines is searched once.
    """
    mark = re.escape(delimiter)
    opens_a_cell = re.compile(rf'([^"]*{mark})?"[^{mark}\n]')
    found, size = list[str](), 0
    for line in lines:
        undoubled = line.replace('""', "")
        if (found and opens_a_cell.match(undoubled)) or size > MOST_CHARACTERS:
            break
        found.append(undoubled)
        size += len(line)
    return found
