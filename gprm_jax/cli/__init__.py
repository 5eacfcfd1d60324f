"""The `gprm` command. Each command imports what it needs, so that `--help` is quick."""

import json
import logging
import re
import sys

from gprm_jax.cli import conversion, data, evaluation, judging, search, training
from gprm_jax.cli.interrupts import end_on_ctrl_c
from gprm_jax.cli.options import group
from gprm_jax.console import say
from gprm_jax.errors import GprmError, Unavailable, is_outage

app = group("Train and run GPRM, a generative process reward model.")
for commands in (training, judging, evaluation, search, conversion):
    app.add_typer(commands.app)
app.add_typer(data.app, name="data")

_LOST_HOST = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|Gloo|[Bb]arrier")


def main() -> None:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and TFDS chatter
    end_on_ctrl_c()
    try:
        app(prog_name="gprm")
    except GprmError as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        library, first_line = type(error).__module__, str(error).partition("\n")[0]
        if isinstance(error, OSError) or library.startswith(("gcsfs", "aiohttp", "google.auth")):
            status = Unavailable.exit_status if is_outage(error) else 1
            _fail(f"A file could not be read or written: {error}", status)
        elif "RESOURCE_EXHAUSTED" in first_line:
            _fail(f"The device ran out of memory. {first_line}", 1)
        elif (
            library.startswith("jax")
            and "--distributed" in sys.argv
            and _LOST_HOST.search(first_line)
        ):
            _fail(
                f"Another host was lost ({first_line}). The same command resumes.",
                Unavailable.exit_status,
            )
        raise


def _fail(message: str, status: int) -> None:
    say(f"Error: {message}", style="red")
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    if "--distributed" in sys.argv:
        from gprm_jax import hosts

        hosts.leave_after_failure(status)
    sys.exit(status)
