"""The SHA-256 of files of weights, cached so that a large model is read for it only once.

The names of the hub's cached blobs are not taken for their hashes, since saving a model into a copy
of a snapshot writes through the links, and changes a blob under its old name.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from gprm_jax.storage.files import Path, file_digest, file_version, require_file, write_text

_SMALLEST_CACHED = 64 << 20  # bytes; a smaller file is hashed in a fraction of a second


def cached_digests(files: Sequence[Path], local_folder: Callable[[], Path]) -> list[str]:
    """Return the SHA-256 of each local or gs:// file.

    Files that are new or have changed are read from `local_folder()`, which has them or copies.
    """
    entries = list(map(_cache_entry, files))
    if all(known := list(map(_cached, entries))):
        return known
    folder = local_folder()

    def digest(file: Path, entry: Path | None) -> str:
        if found := _cached(entry):
            return found
        found = file_digest(folder / file.name)
        if entry and entry == _cache_entry(file):  # or the file changed while it was read
            with suppress(OSError):  # without a writable home folder, there is no cache
                write_text(entry, found)
        return found

    with ThreadPoolExecutor() as pool:
        return list(pool.map(digest, files, entries))


def _cached(entry: Path | None) -> str:
    """Return the digest in `entry`, or "" if there is none or another host is still writing it."""
    with suppress(OSError):
        if entry and len(digest := entry.read_text()) == 64:
            return digest
    return ""


def _cache_entry(file: Path) -> Path | None:
    """Return the place for the digest of this version of a file, or None if none is kept."""
    require_file(file)
    if file.stat().length < _SMALLEST_CACHED or not (version := file_version(file)):
        return None
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return caches / "gprm-jax" / "digests" / hashlib.sha256(version.encode()).hexdigest()
