"""Terminal output: results go to standard output, messages and progress bars to standard error."""

import logging
import re

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from gprm_jax.progress import Count

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Return `text` with control characters escaped, so that it cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str, style: str | None = None) -> None:
    """Print a message on standard error, with control characters escaped."""
    Console(stderr=True).print(
        printable(message), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
    )


def output(width: int | None = None) -> Console:
    """Return a console for standard output that never interprets text as Rich markup."""
    return Console(markup=False, highlight=False, emoji=False, width=width)


def score_table(title: str, headings: list[str], first: str = "") -> Table:
    """Return an empty table: a column of names headed `first`, then right-aligned columns."""
    columns = (Column(heading, justify="right") for heading in headings)
    return Table(
        first,
        *columns,
        title=title,
        title_justify="left",
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
    )


def print_whole(table: Table, style: str | None = None) -> None:
    """Print a table at its natural width, since fitting the terminal would cut its headings."""
    output(width=1000).print(table, style=style)


def show_messages() -> None:
    """Print the library's log on standard error, unless the program handles that log itself."""
    log = logging.getLogger("gprm_jax")
    if not log.handlers:
        log.addHandler(_Printer())
        log.setLevel(logging.DEBUG)
        log.propagate = False  # libraries such as absl give the root logger a handler too


class _Printer(logging.Handler):
    """A handler that prints messages, and draws progress as bars in a terminal or a notebook."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, Progress] = {}

    def emit(self, record: logging.LogRecord) -> None:
        count = getattr(record, "count", None)
        if count and self._draw(count):
            return
        if record.levelno >= logging.ERROR:
            say(record.getMessage(), style="red")
        elif record.levelno >= logging.WARNING:
            say(f"Warning: {record.getMessage()}", style="yellow")
        elif record.levelno >= logging.INFO:
            say(record.getMessage())

    def _draw(self, count: Count) -> bool:
        """Update the bar of `count`, and return whether bars are shown here."""
        if count.title not in self._bars:
            self._bars[count.title] = _bar(count)
        bar = self._bars[count.title]
        bar.update(bar.task_ids[0], completed=count.done, note=count.note)
        if count.has_ended:
            self._bars.pop(count.title).stop()
        return not bar.disable


def _bar(count: Count) -> Progress:
    console = Console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        refresh_per_second=2,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    bar.add_task(count.title, total=count.total, completed=count.done, note="")
    bar.start()
    return bar
