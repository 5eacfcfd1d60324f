"""The ways in which a call to a server fails, and the policy by which it is retried."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from gprm_jax.settings import Settings

T = TypeVar("T")

_LONGEST_BACKOFF, _LONGEST_RETRY_AFTER = 60, 120


class CallFailed(Exception):
    """The failure of one call. `wait` is the least seconds before a retry, or None for no retry."""

    def __init__(self, kind: str, detail: str = "", wait: float | None = 0) -> None:
        super().__init__(f"{kind} ({detail})" if detail else kind)
        self.kind, self.wait = kind, wait


class Refused(CallFailed):
    """A refusal of a request, which an unsupported field may have caused."""


class QueueFull(CallFailed):
    """A working server's request to come back later."""


class RetryPolicy(Settings):
    """How long a call may take, and how often and when it is made again."""

    timeout: PositiveFloat = 600  # seconds without a byte
    retries: NonNegativeInt = 5
    backoff: NonNegativeFloat = 1  # seconds before the first retry, doubled for each later one

    def run(self, call: Callable[[], T], is_wanted: Callable[[], bool]) -> T:
        """Return the result of `call`, or raise its last `CallFailed`.

        A full queue is waited out until the timeout, and costs no retry.
        """
        retries, deadline = 0, time.monotonic() + self.timeout
        while True:
            try:
                return call()
            except CallFailed as failed:
                is_free = isinstance(failed, QueueFull) and time.monotonic() < deadline
                if failed.wait is None or (retries == self.retries and not is_free):
                    raise
                backoff = min(self.backoff * 2**retries, _LONGEST_BACKOFF) * random.uniform(0.5, 1)
                time.sleep(max(backoff, min(failed.wait, _LONGEST_RETRY_AFTER)))
                retries += not is_free
                if not is_wanted():
                    raise
