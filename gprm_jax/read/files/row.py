"""One row of a file, and the limits on its size and nesting."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from gprm_jax.errors import InputError
from gprm_jax.text.trace import is_text

MOST_CHARACTERS = 2**25
MOST_NESTING = 64

TOO_LARGE = f"a row may have at most {MOST_CHARACTERS:,} characters."
TOO_DEEP = f"a row may be nested at most {MOST_NESTING} levels deep."
NOT_UTF8 = "not UTF-8 text. Save the file as UTF-8."


class Row(NamedTuple):
    """A row as read from a file: where it is, and its parsed value or the error in it."""

    place: str  # the file and position, for error messages
    value: Any  # the parsed row, or the InputError that says why it could not be read

    def fields(self) -> dict[str, Any]:
        """Return the row as a dict, or raise InputError if it is unreadable or not an object."""
        if isinstance(self.value, InputError):
            raise self.value
        if not isinstance(self.value, dict):
            raise InputError("a row must be a JSON object.")
        return self.value


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Yield the lines of `text`, cutting a line that is too long for a row just past the limit.

    A cut line keeps an odd number of quotes if it had one, which shows where a CSV row ends.
    """
    while line := text.readline(MOST_CHARACTERS + 1):
        rest, lost_quotes = line, 0
        while len(line) > MOST_CHARACTERS and rest and not rest.endswith("\n"):
            rest = text.readline(MOST_CHARACTERS)
            lost_quotes += rest.count('"')
        yield line + '"' * (lost_quotes % 2)


def encoding_error(text: str) -> InputError | None:
    """Return an error if `text`, decoded with `surrogateescape`, had bytes that are not UTF-8."""
    return None if is_text(text) else InputError(NOT_UTF8)
