"""One row of a file, and the limits on its size and nesting."""

from typing import Any, NamedTuple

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
    doubt: str = ""  # a reason to think that the row is not what its writer meant

    def fields(self) -> dict[str, Any]:
        """Return the row as a dict, or raise InputError if it is unreadable or not an object."""
        if isinstance(self.value, InputError):
            raise self.value
        if not isinstance(self.value, dict):
            raise InputError("a row must be a JSON object.")
        return self.value


def fault_in(text: str) -> InputError | None:
    """Return the error in a row's raw text if it is too long or not UTF-8, or else None.

    The text must have been decoded with `surrogateescape`, which keeps bad bytes as surrogates.
    """
    if len(text) > MOST_CHARACTERS:
        return InputError(TOO_LARGE)
    return None if is_text(text) else InputError(NOT_UTF8)
