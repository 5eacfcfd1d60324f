"""JSON Lines files that are appended to, and whose last line a kill may have left unfinished."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gprm_jax.errors import InputError
from gprm_jax.storage.files import Path


class Line(NamedTuple):
    """A complete line: where it starts in its file, its bytes, and the object that they hold."""

    offset: int
    text: bytes
    row: dict[str, Any]


def json_line(row: Any) -> bytes:
    """Return a row's line in UTF-8, in which a lone surrogate becomes its JSON escape."""
    return (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def complete_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines without an unfinished last one. A missing file has none."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def all_lines(path: Path) -> Iterator[bytes]:
    """Yield the lines of a file that was written whole, each with its line end."""
    if path.exists():
        with path.open("rb") as file:
            yield from (line.removesuffix(b"\n") + b"\n" for line in file)


def parsed_lines(path: Path) -> Iterator[Line]:
    """Yield each complete line that is not blank, or raise InputError at one that is no object."""
    offset = 0
    for number, text in enumerate(complete_lines(path), start=1):
        if text.strip():
            try:
                row = dict(json.loads(text))
            except (ValueError, TypeError):
                raise InputError(f"{path}, line {number}: not a result.") from None
            yield Line(offset, text, row)
        offset += len(text)


def lines_at(path: Path, offsets: Iterable[int]) -> Iterator[bytes]:
    """Yield the lines of a local file that start at `offsets`."""
    with open(path, "rb") as file:
        for offset in offsets:
            file.seek(offset)
            yield file.readline()


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Write each line as it comes, after a local file's last complete one."""
    with open(path, "ab") as file:
        file.truncate(sum(map(len, complete_lines(path))))
        for line in lines:
            file.write(line)
            file.flush()
        os.fsync(file.fileno())
