"""Temporary folders that are cleaned up even when the job that made them was killed.

A folder's owner holds a lock on it, which ends with the process. Whoever makes the next folder with
the same prefix first removes all such folders that are not locked.
"""

import atexit
import fcntl
import os
import pathlib
import pickle
import re
import shutil
import socket
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Generic, TypeVar

T = TypeVar("T")


@cache
def scratch_folder() -> str:
    """Return a local folder that lasts as long as the process, for copies of a bucket's files."""
    held = ExitStack()
    atexit.register(held.close)
    # Machines may share a TMPDIR, and cannot always see each other's locks.
    prefix = f"gprm-{socket.gethostname()}"
    return held.enter_context(draft_folder(tempfile.gettempdir(), prefix, mode=0o700))


@contextmanager
def draft_folder(parent: str, prefix: str, mode: int = 0o777) -> Iterator[str]:
    """Yield a new folder in `parent`, and remove it afterwards unless it has been moved."""
    os.makedirs(parent, exist_ok=True)
    for name in os.listdir(parent):
        if re.fullmatch(rf"{re.escape(prefix)}\.[0-9a-f]{{8}}\.partial", name):
            _remove_if_abandoned(os.path.join(parent, name))
    stem = os.path.join(parent, f"{prefix}.{uuid.uuid4().hex[:8]}")
    os.mkdir(stem, mode)
    descriptor = os.open(stem, os.O_RDONLY)
    try:
        with suppress(OSError):  # where there are no locks, nothing counts as abandoned either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.rename(stem, f"{stem}.partial")  # other jobs see this name only once it is locked
        yield f"{stem}.partial"
    finally:
        shutil.rmtree(f"{stem}.partial", ignore_errors=True)
        os.close(descriptor)


def _remove_if_abandoned(folder: str) -> None:
    with suppress(OSError), ExitStack() as opened:  # the folder is in use, or another user's
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        opened.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)


class Spool(Generic[T]):
    """Items that are read once into a temporary file, and can then be iterated many times."""

    def __init__(self, items: Iterable[T]) -> None:
        descriptor, self._path = tempfile.mkstemp(dir=scratch_folder())
        weakref.finalize(self, pathlib.Path(self._path).unlink, missing_ok=True)
        self._count = 0
        with open(descriptor, "wb") as file:
            for item in items:
                pickle.dump(item, file)
                self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        with open(self._path, "rb") as file:
            yield from (pickle.load(file) for _ in range(self._count))
