"""Local copies of files in a bucket, whose objects cannot be appended to."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gprm_jax.storage.files import Path, copy_file, entries, is_remote
from gprm_jax.storage.lock import exclusive, exclusive_file
from gprm_jax.storage.outputs import meta_file, replaced_file, work_folder
from gprm_jax.storage.scratch import draft_folder, scratch_folder

UPLOAD_SECONDS = 60.0
_WORK_PER_UPLOAD = 20  # a large file is uploaded less often, to spend at most 5% of the time on it


@contextmanager
def mirrored(lines: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Lock a results file, and yield a local path for it and a function to call after each result.

    A file in a bucket is downloaded first, with those beside it. They are uploaded again from time
    to time, and when the work ends or fails. A local file is used as it is.
    """
    if not is_remote(lines):
        with exclusive_file(lines):
            yield lines, lambda: None
        return
    lock = lines.parent / f".{lines.name}.lock"
    with exclusive(lock), draft_folder(scratch_folder(), "results") as name:
        folder, due = Path(name), time.monotonic()
        local = folder / lines.name
        for original in _files_of(lines):
            copy = folder / os.path.relpath(str(original), str(lines.parent))
            copy.parent.mkdir(exist_ok=True)
            copy_file(original, copy)
        uploaded = {copy: _version(copy) for copy in _files_of(local)}

        def upload() -> None:
            for copy in _files_of(local):
                if (version := _version(copy)) != uploaded.get(copy):
                    copy_file(copy, lines.parent / os.path.relpath(copy, folder))
                    uploaded[copy] = version

        def upload_if_due() -> None:
            nonlocal due
            if (start := time.monotonic()) >= due:
                upload()
                end = time.monotonic()
                due = end + max(UPLOAD_SECONDS, _WORK_PER_UPLOAD * (end - start))

        try:
            yield local, upload_if_due
        finally:
            upload()


def _files_of(lines: Path) -> list[Path]:
    """Return a results file and those beside it, in an order that is safe to upload them in."""
    beside = [*entries(work_folder(lines)), meta_file(lines), replaced_file(lines)]
    return [file for file in [*beside, lines] if file.exists() and not file.is_dir()]


def _version(file: Path) -> tuple[int, int]:
    return (stat := os.stat(file)).st_size, stat.st_mtime_ns
