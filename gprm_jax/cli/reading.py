"""The flags that say how a user's rows are read, declared once for every command."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from gprm_jax.read.files.columns import Columns

Command = Callable[..., None]
Reading = dict[str, Any]  # the flags that were given, by their keys in `ReadingSettings`

SOURCE_HELP = (
    "JSON, JSON Lines, CSV, TSV or Parquet files, folders or globs of them, TFDS datasets, "
    "Hugging Face hub ids, or - for standard input."
)


def _path(help: str) -> Any:
    return Annotated[str | None, typer.Option(metavar="PATH", help=help)]


_FLAGS = {
    "problem_column": Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Column that holds the problem, if not problem, question or prompt. Repeat it to "
            "join several. A PATH is a column's name, or a JMESPath such as doc.turns[0].text.",
        ),
    ],
    "steps_column": _path(
        "Column that holds one solution, as text, a list of steps or a chat, if not "
        "steps, solution, response or another usual name."
    ),
    "solutions_column": _path("Column that lists several whole solutions to the row's problem."),
    "labels_column": _path(
        "Column that says which steps are right, or in a search which solutions, if not labels."
    ),
    "first_error_column": _path(
        "Column that numbers the first wrong step, in place of labels. Null, -1 and N/A "
        "mean that no step is wrong. Needs --first-step."
    ),
    "first_step": Annotated[
        int | None,
        typer.Option(
            min=0,
            max=1,
            metavar="0|1",
            help="The number that --first-error-column gives to a solution's first step.",
        ),
    ],
    "id_column": _path("Column that identifies each row, if not id."),
    "rows": _path("Where the rows are, in a file that is one JSON object."),
    "group_by": Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="For samples that have a row each: rows that agree in this column are solutions "
            "of one problem.",
        ),
    ],
    "thoughts": Annotated[
        Literal["split", "drop"] | None,
        typer.Option(
            help="Whether a thought, such as text in <think> tags, is split into steps by "
            "paragraph (the default) or left out."
        ),
    ],
    "separator": Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Split a solution into steps at this literal text, and nowhere else. In bash, a "
            "line end is $'\\n'.",
        ),
    ],
    "max_steps": Annotated[
        int | None,
        typer.Option(
            min=1, help="Merge neighbouring steps, to leave a solution at most this many."
        ),
    ],
    "max_characters": Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Shorten an agent's log to this many characters, by cutting its longest results. "
            "What the agent wrote is never cut. By default 80,000.",
        ),
    ],
}


def with_reading_flags(command: Command) -> Command:
    """Replace a command's parameter `reading` with the flags above, and pass it those given.

    If the command has a parameter of its own with a flag's name, it does not get that flag.
    """
    own = inspect.signature(command).parameters
    flags = {name: option for name, option in _FLAGS.items() if name not in own}

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in flags}
        reading = {name: value for name, value in values.items() if value is not None}
        command(**arguments, reading=reading)

    # Typer builds a command from its signature and its annotations.
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [each.replace(kind=kind) for each in own.values() if each.name != "reading"]
    for name, option in flags.items():
        parameters.append(inspect.Parameter(name, kind, default=None, annotation=option))
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags


def columns_of(reading: Reading) -> "Columns":
    """Check the flags that were given, and return them in the form that a `Source` takes."""
    from gprm_jax.read.settings import ReadingSettings

    return ReadingSettings.parse(reading, "").columns()


def flag_name(key: str) -> str:
    """Return the spelling of a key of `Reading` on the command line."""
    return "--" + key.replace("_", "-")
