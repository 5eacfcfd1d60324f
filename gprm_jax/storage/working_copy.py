"""A local copy of a results file in a bucket, whose objects cannot be appended to."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gprm_jax.storage.files import Path, copy_file, is_remote
from gprm_jax.storage.lock import exclusive
from gprm_jax.storage.result_file import meta_file, replaced_file
from gprm_jax.storage.scratch import draft_folder, scratch_folder

UPLOAD_SECONDS = 60.0
_WORK_PER_UPLOAD = 20  # a large file is uploaded less often, to spend at most 5% of the time on it


@contextmanager
def working_copy(results: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a local path for a results file, and a function to call after each result.

    A file in a bucket is downloaded first, with those beside it. It is uploaded again from time to
    time, and when the work ends or fails. A local file is used as it is.
    """
    if not is_remote(results):
        yield results, lambda: None
        return
    lock = results.parent / f".{results.name}.lock"
    with exclusive(lock), draft_folder(scratch_folder(), "results") as folder:
        local, due = Path(folder) / results.name, time.monotonic() + UPLOAD_SECONDS
        # The settings go first, because results without them are refused.
        pairs = [(each(local), each(results)) for each in (meta_file, replaced_file, Path)]
        for copy, original in pairs:
            if original.exists():
                copy_file(original, copy)
        uploaded = {copy: _version(copy) for copy, _ in pairs}

        def upload() -> None:
            for copy, original in pairs:
                if (version := _version(copy)) != uploaded[copy]:
                    copy_file(copy, original)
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


def _version(file: Path) -> tuple[int, int] | None:
    return ((stat := os.stat(file)).st_size, stat.st_mtime_ns) if file.exists() else None
