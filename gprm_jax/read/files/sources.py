"""The source of a command's rows, which says what was read and notices if a file changes."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import Columns, Fields
from gprm_jax.read.files.formats import file_rows
from gprm_jax.read.files.paths import folded
from gprm_jax.read.files.places import Place
from gprm_jax.read.files.row import Row
from gprm_jax.storage.files import Path, PathLike, file_digest, is_remote

log = logging.getLogger(__name__)

_MOST_LISTED = 20


class Source:
    """The rows of one or more places (files, folders, globs or data sets), read in order.

    A command reads its source once to fingerprint it, and again to work on it. If a file changes
    during or between these passes, reading raises InputError.
    """

    def __init__(self, name: PathLike | Sequence[PathLike], columns: Columns | None = None) -> None:
        names = [name] if isinstance(name, str | os.PathLike) else name
        self._places = list(map(Place, dict.fromkeys(names)))
        self.name = ", ".join(place.name for place in self._places)
        self.paths = [place.path for place in self._places]
        self.path, self.columns = self.paths[0], columns or Columns()
        self.notes: Counter[str] = Counter()  # what the latest pass cut or did not understand
        self._versions: dict[str, tuple[int, ...]] = {}
        self._columns_said: set[tuple[str, ...]] = set()
        self._notes_said: set[str] = set()

    @property
    def short_name(self) -> str:
        """The hub ids or base names, for shared records that should not reveal local paths."""
        return ", ".join(place.short_name for place in self._places)

    def refuse_as_output(self, out: Path) -> None:
        """Raise InputError if writing `out` would overwrite this source or add a file to it."""
        for place in self._places:
            place.refuse_as_output(out)

    def rows(self) -> Iterator[Row]:
        """Yield every row of the source, and raise InputError if there is none."""
        return chain.from_iterable(rows for _, rows in self.parts())

    def parts(self) -> Iterator[tuple[Path, Iterator[Row]]]:
        """Yield each file or data set that has rows, with them; raise InputError if none has."""
        is_empty, seen = True, set[Path]()
        for place in self._places:
            for path, rows in self._parts_of(place, seen):
                if first := next(rows, None):
                    is_empty = False
                    yield path, chain([first], rows)
        if is_empty:
            raise InputError(f"{self.name} holds no rows.")

    def files(self) -> Iterator[Path]:
        """Yield the source's data files, downloading each hub file only when it is reached."""
        seen = set[Path]()
        return (file for place in self._places for _, file in self._files(place, seen))

    def fingerprint(self) -> str:
        """Return a hash that identifies the source's content and the user's choices for reading it.

        A hub dataset is identified by its revision and file names, and a TFDS one by sampled bytes.
        """
        parts, seen = list[bytes](), set[Path]()
        for place in self._places:
            digests = (file_digest(file).encode() for _, file in self._files(place, seen))
            parts += place.identity() or digests
        parts += [f"{key}={choice}".encode() for key, choice in self.columns.choices().items()]
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def say_columns(self, used: Iterable[str], row: Fields, layout: str = "") -> None:
        """Say which of a row's columns are `used` and which are ignored, unless that was said."""
        if (key := (*(used := list(dict.fromkeys(used))), layout)) in self._columns_said:
            return
        self._columns_said.add(key)
        given, beside = self.columns.given, self.columns.beside_the_solution(row)
        spelling = {folded(name): name for name in row}
        spelling |= {folded(path.rpartition(".")[2]): path for path in beside}
        used = [name for name in used if name in given or folded(name) in spelling]
        shown = [f"{given[n]} as {n}" if n in given else spelling[folded(n)] for n in used]
        reached = self.columns.reached_by([*used, *shown])
        ignored = [name for name in (*row, *beside) if folded(name) not in reached]
        if len(ignored) > _MOST_LISTED:
            ignored[_MOST_LISTED:] = [f"and {len(ignored) - _MOST_LISTED} more"]
        remark = f" This is the layout of {layout}." if layout else ""
        log.info(
            f"Reading {self.short_name}. Columns used: {', '.join(shown) or 'none'}. "
            f"Ignored: {', '.join(ignored) or 'none'}.{remark}"
        )

    def say_notes(self) -> None:
        """Warn once of each thing that reading has cut or not understood, with its count."""
        for note, count in self.notes.most_common(_MOST_LISTED):
            if note not in self._notes_said:
                self._notes_said.add(note)
                log.warning(f"{self.short_name}: {count:,} × {note}.")

    def _files(self, place: Place, seen: set[Path]) -> Iterator[tuple[str, Path]]:
        """Yield the files that no earlier place had, checking each before and after its use."""
        for name, file in place.files():
            if file not in seen:
                seen.add(file)
                self._require_unchanged(file)
                yield name, file
                self._require_unchanged(file)

    def _parts_of(self, place: Place, seen: set[Path]) -> Iterator[tuple[Path, Iterator[Row]]]:
        if place.is_tfds:
            yield place.path, place.tfds_rows()
            return
        for name, file in self._files(place, seen):
            is_one_of_several = len(self._places) > 1 and file == place.path
            yield file, self._file_rows(file, place.name if is_one_of_several else name)

    def _file_rows(self, file: Path, name: str) -> Iterator[Row]:
        is_local = not is_remote(file)  # in a bucket, each check is a request
        for row in file_rows(file, self.columns, name):
            if is_local:
                self._require_unchanged(file)
            yield row

    def _require_unchanged(self, file: Path) -> None:
        version = _version_of(file)
        if self._versions.setdefault(os.fspath(file), version) != version:
            raise InputError(
                f"{file} changed while it was being read. Run the command again once the file is "
                "complete, or on a copy of it."
            )


def _version_of(file: Path) -> tuple[int, ...]:
    """Return a file's size and the time of its last change, or nothing if it has gone."""
    try:
        if is_remote(file):
            return (remote := file.stat()).length, remote.mtime
        return (local := os.stat(file)).st_size, local.st_mtime_ns
    except FileNotFoundError:
        return ()
