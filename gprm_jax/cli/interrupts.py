"""Making Ctrl-C end a command, also where a library swallows or disguises it."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

EXIT_STATUS = 130

_RESEND_SECONDS = 0.02


@contextmanager
def ending_on_ctrl_c() -> Iterator[None]:
    was_pressed, report = False, sys.unraisablehook

    def interrupt(*_: Any) -> None:
        nonlocal was_pressed
        was_pressed = True
        raise KeyboardInterrupt

    def send_again(lost: Any) -> None:
        """What is raised inside JAX's garbage-collection callback goes nowhere."""
        if lost.exc_type is not KeyboardInterrupt:
            return report(lost)
        timer = threading.Timer(_RESEND_SECONDS, os.kill, (os.getpid(), signal.SIGINT))
        timer.daemon = True
        timer.start()

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job's is off
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = send_again
    try:
        yield
    except (Exception, KeyboardInterrupt):
        if was_pressed:  # a compiled module that is being imported makes an ImportError of it
            sys.exit(EXIT_STATUS)
        raise
