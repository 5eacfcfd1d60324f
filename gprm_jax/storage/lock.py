"""Locks that keep two jobs from writing to one place: a file lock on disk, a lease in a bucket."""

import fcntl
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import NoReturn

import fsspec

from gprm_jax import watchdog
from gprm_jax.errors import GprmError, InputError, Unavailable, is_outage
from gprm_jax.storage.files import Path, is_remote, remove

log = logging.getLogger(__name__)

RENEW_SECONDS = 10.0
LEASE_SECONDS = 90.0

_RELEASED = b"released"


def exclusive(folder: Path) -> AbstractContextManager[None]:
    """Lock `folder`, or raise InputError if a live job holds it. Only the leader enters this."""
    return _lease(folder) if is_remote(folder) else _file_lock(folder / ".lock", folder)


@contextmanager
def exclusive_file(out: Path) -> Iterator[None]:
    """Lock a local file, or raise InputError if another job holds it. Leave no lock file."""
    lock = out.parent / f".{out.name}.lock"
    with _file_lock(lock, out):
        try:
            yield
        finally:
            remove(lock)


def _in_use(path: Path) -> InputError:
    return InputError(f"Another job is using {path}. Stop it first, or choose another --out.")


@contextmanager
def _file_lock(lock: Path, guarded: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(lock, "a"))
        except OSError as error:
            raise InputError(f"{guarded} cannot be written to: {error}.") from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(guarded) from None
        except OSError:  # some network file systems have no locks
            log.warning(f"{guarded} does not support locks. Make sure that no other job uses it.")
        if not os.fstat(file.fileno()).st_nlink:  # the last holder has just removed the file
            raise _in_use(guarded)
        yield


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """Hold a lease on a folder in a bucket, and renew it from a background thread."""
    lease = _Lease(folder)
    try:
        lease.take()
    except GprmError:
        raise
    except Exception as error:  # gcsfs passes on the errors of its HTTP and auth libraries
        if is_outage(error):
            reason = f"{type(error).__name__}: {error}"  # its repr would show the access token
            raise Unavailable(f"{folder} could not be reached ({reason}).") from None
        reason = "no such bucket" if isinstance(error, FileNotFoundError) else str(error)
        raise InputError(
            f"{folder} cannot be written to ({' '.join(reason.split())}). "
            "Check the bucket's name and this machine's credentials."
        ) from None
    done = threading.Event()
    renewer = threading.Thread(target=lease.renew_until, args=(done,), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        done.set()
        renewer.join()
        lease.release()


class _Lease:
    """A lock on a folder in a bucket, which expires unless its holder keeps rewriting a file.

    The job that created the highest-numbered file in `.lease/` is the holder. These files are never
    deleted, so no number is taken twice.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bucket = fsspec.filesystem("gcs")
        self._number = 0
        self._expiry = 0.0

    def take(self) -> None:
        """Wait for any previous holder to go, and then create the next numbered file."""
        with suppress(FileNotFoundError):
            names = (path.rpartition("/")[2] for path in self._bucket.ls(f"{self._folder}/.lease"))
            self._number = max((int(name) for name in names if name.isdigit()), default=0)
        if self._number:
            self._wait_for_release(self._path(self._number))
        self._number += 1
        self._expiry = time.monotonic() + LEASE_SECONDS
        path, token = self._path(self._number), uuid.uuid4().hex.encode()
        try:
            self._bucket.pipe_file(path, token, mode="create")
        except FileExistsError:
            if self._bucket.cat_file(path) != token:  # a retry can find its own earlier write
                raise _in_use(self._folder) from None

    def renew_until(self, done: threading.Event) -> None:
        """Renew the lease until `done` is set, and end the job if the lease is lost."""
        while not done.wait(RENEW_SECONDS):
            started = time.monotonic()
            with suppress(Exception):  # whatever failed is tried again while the lease lasts
                if self._superseded():
                    self._end_process(GprmError("another job has taken it over"))
                token = uuid.uuid4().hex.encode()
                self._bucket.pipe_file(self._path(self._number), token, timeout=self._timeout())
                self._expiry = started + LEASE_SECONDS
            if time.monotonic() > self._expiry:
                reason = f"its lease could not be renewed for {LEASE_SECONDS:g} s"
                self._end_process(Unavailable(reason))

    def release(self) -> None:
        """Mark the lease as released, so that the next job need not wait for it to expire."""
        with suppress(Exception):  # at worst, the next job waits for the lease to expire
            self._bucket.pipe_file(self._path(self._number), _RELEASED, timeout=RENEW_SECONDS)

    def _wait_for_release(self, path: str) -> None:
        """Wait until the lease at `path` is released or expires. Raise if it is renewed."""
        first = now = self._bucket.cat_file(path)
        seconds = LEASE_SECONDS + 2 * RENEW_SECONDS
        deadline = time.monotonic() + seconds
        if first != _RELEASED:
            log.info(f"Waiting up to {seconds:g} s to see whether a job still uses {self._folder}.")
        while now != _RELEASED and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            watchdog.beat()
            now = self._bucket.cat_file(path)
            if now not in (first, _RELEASED):
                raise _in_use(self._folder)

    def _superseded(self) -> bool:
        return self._bucket.exists(self._path(self._number + 1), timeout=self._timeout())

    def _timeout(self) -> float:
        """Return the timeout in seconds for one request: the time that the lease has left.

        There is a minimum, so that a process that was paused past the expiry still gets one try.
        """
        return max(self._expiry - time.monotonic(), RENEW_SECONDS / 2)

    def _path(self, number: int) -> str:
        return f"{self._folder}/.lease/{number}"

    def _end_process(self, reason: GprmError) -> NoReturn:
        try:
            log.error(f"Error: This job stops writing to {self._folder}, because {reason}.")
        finally:
            watchdog.end_job(reason)  # an exception would let saves under way go on
