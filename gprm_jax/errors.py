"""Failures that a user can act on. The command line prints them without a traceback."""


class GprmError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(GprmError, ValueError):
    """A file, recipe or argument cannot be used as given."""

    exit_status = 2


class Unavailable(GprmError):
    """Something that the work needs is away for the moment."""

    exit_status = 75  # EX_TEMPFAIL: the same command may succeed later


class Preempted(GprmError):
    """SIGTERM arrived and the work was saved."""

    exit_status = 143

    def __init__(self) -> None:
        super().__init__("Stopped on SIGTERM with the work saved. The same command resumes.")


def is_outage(error: Exception) -> bool:
    """Whether a bucket's client failed for a reason that may pass."""
    status = str(getattr(error, "code", ""))
    is_unreachable = isinstance(error, TimeoutError) or type(error).__module__.startswith("aiohttp")
    return is_unreachable or status in ("408", "429") or status.startswith("5")
