"""Finding a trace's fields among a user's own column names."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed
from gprm_jax.read.files.paths import columns_in, folded, value_at, values_beside
from gprm_jax.text.chat import SYSTEM_COLUMNS, TOOLS_COLUMNS, chat_text
from gprm_jax.text.splitting import Splitting
from gprm_jax.text.trace import INDICES, NOTES

Fields = dict[str, Any]

# The column names under which each field is looked up. The first takes priority over the rest.
USUAL_NAMES = {
    "problem": ("problem", "question", "prompt"),
    "steps": ("steps", "solution", "response", "completions", "completion"),
}
THOUGHT_COLUMN = "reasoning_content"
_OURS = ("id", "labels", "label", "analyses", *INDICES, "messages", *NOTES)
_PUBLISHERS = ("answer", "generated_solution", "instruction", "input", "output", "conversations")
_KNOWN = {*_OURS, *_PUBLISHERS, *USUAL_NAMES["problem"], *USUAL_NAMES["steps"]}
_FIELDS = ("problem", "steps", "labels", "id", "solutions", "gold", "first_error", "group")


@dataclass(frozen=True)
class Columns:
    """How the user wants rows read: where each field is, and how a solution becomes steps.

    Each field is a column's name or a JMESPath, as given with --steps-column and its like.
    """

    problem: str | Sequence[str] | None = None  # several are joined
    steps: str | None = None
    labels: str | None = None
    id: str | None = None
    solutions: str | None = None
    gold: str | None = None
    first_error: str | None = None  # the number of the first wrong step, in place of labels
    first_step: int | None = None  # the number that `first_error` gives to the first step
    group: str | None = None  # rows that agree in this are samples of one problem
    rows: str | None = None  # the path to the rows in a file that is one JSON object
    splitting: Splitting = field(default_factory=Splitting)
    chat_characters: int | None = None  # the length to which a chat is cut, if not the default

    def __post_init__(self) -> None:
        if self.steps and self.solutions:
            raise InputError("Give either --steps-column or --solutions-column.")

    @cached_property
    def paths(self) -> dict[str, tuple[str, ...]]:
        """The names or paths for each field that the user has named."""
        named = {name: value for name in _FIELDS if (value := getattr(self, name))}
        return {name: (v,) if isinstance(v, str) else tuple(v) for name, v in named.items()}

    @cached_property
    def given(self) -> dict[str, str]:
        """The same as `paths`, with one text for each field."""
        return {name: " + ".join(paths) for name, paths in self.paths.items()}

    def choices(self) -> dict[str, Any]:
        """Return every choice that differs from the default."""
        others = {name: getattr(self, name) for name in ("chat_characters", "first_step", "rows")}
        chosen = {name: value for name, value in others.items() if value is not None}
        return self.given | self.splitting.model_dump(exclude_defaults=True) | chosen

    def reached_by(self, names: Iterable[str]) -> set[str]:
        """Return the folded names of the columns that these fields, or columns, are read from."""
        paths = {path for name in names for path in self.paths.get(name, ())}
        tops = (top for path in paths for top in columns_in(path))
        return set(map(folded, [*paths, *tops, *(n for n in names if n not in self.paths)]))

    @cached_property
    def _known(self) -> set[str]:
        return _KNOWN | self.reached_by(self.paths)

    def is_known(self, name: str) -> bool:
        """Return whether a column name is a standard one or one the user gave, ignoring case."""
        return folded(name) in self._known

    def renamed(self, row: Fields) -> "NamedRow":
        """Return `row` with known names in lower case, and the user's columns as trace fields."""
        fields = NamedRow(self, list(row))
        for name, value in row.items():
            key = folded(name) if self.is_known(name) else name
            if key in fields and fields[key] != value:
                raise InputError(f"two columns are named {key!r}, in different letter case.")
            fields[key] = value
        if not (self.steps or self.solutions):
            _refuse_a_count_as_steps(fields)
        for name, paths in self.paths.items():
            values = [value_at(path, row) for path in paths]
            fields[name] = values[0] if len(values) == 1 else joined(values)
            # Otherwise a column with one of the field's usual names would be read in its place.
            if fields[name] is None and name in ("problem", "steps", "solutions"):
                raise InputError(f"{self.given[name]!r} is empty.")
        if self.steps:
            self._add_values_beside(self.steps, row, fields)
        return fields

    def _add_values_beside(self, path: str, row: Fields, fields: "NamedRow") -> None:
        """Treat the values beside a nested solution as columns, to be read or named as ignored."""
        given = [f"{each}." for paths in self.paths.values() for each in paths]
        for name, value in values_beside(path, row).items():
            if not any(each.startswith((f"{name}.", f"{name}[")) for each in given):
                fields.names.append(name)
            key = name.rpartition(".")[2]
            if value and key in (*SYSTEM_COLUMNS, *TOOLS_COLUMNS, THOUGHT_COLUMN):
                fields[key], fields.nested[key] = value, name


class NamedRow(dict[str, Any]):
    """A row's fields, with the user's choices for reading them and a record of what was read."""

    def __init__(self, columns: Columns, names: list[str]) -> None:
        self.columns = columns
        self.names = names  # of the columns, as the file spells them
        self.nested: dict[str, str] = {}  # the paths of fields found beside a nested solution
        self.used: list[str] = []  # the fields that were read, if the row has them
        self.notes: Counter[str] = Counter()  # what was cut or not understood, for the user

    def without(self, *names: str) -> "NamedRow":
        """Return a copy that lacks these fields, and shares this row's record of what was read."""
        row = copy(self)
        for name in names:
            row.pop(name, None)
        return row


def usual_name(row: Fields, field: str) -> str:
    """Return the column that holds the row's "problem" or "steps", among the field's usual names.

    Raises InputError if the field is missing or empty, or if two of its other names disagree.
    """
    if row.get(field) is not None:
        return field
    names = USUAL_NAMES[field]
    for_lists = " (--solutions-column for a list of whole solutions)" if field == "steps" else ""
    filled = [name for name in names if row.get(name) is not None]
    if others := [name for name in filled if row[name] != row[filled[0]]]:
        raise InputError(
            f"both {filled[0]!r} and {others[0]!r} could be the {field}. "
            f"Choose with --{field}-column{for_lists}, or rename one to {field!r}."
        )
    if filled:
        return filled[0]
    if present := [name for name in names if name in row]:
        raise InputError(f"{present[0]!r} is empty.")
    raise InputError(
        f"{field!r} is missing; the columns are {list(row)[:20]}. "
        f"Call one {', '.join(names[:2])} or {names[2]}, or name it with --{field}-column"
        f"{for_lists}."
    )


def joined(values: Iterable[Any]) -> str:
    """Return the parts of a problem as one text, with a blank line between those that are filled.

    A part that is neither text nor a chat, such as a list of options, is written as JSON.
    """

    def text(value: Any) -> str:
        with suppress(InputError):
            value = listed(value)
        if isinstance(value, list) and all(type(m) is dict and "role" in m for m in value):
            return chat_text(value)
        if isinstance(value, str | None):
            return (value or "").strip()
        return json.dumps(value, ensure_ascii=False, default=str)

    return "\n\n".join(filter(None, map(text, values)))


def _refuse_a_count_as_steps(row: Fields) -> None:
    steps, others = row.get("steps"), [name for name in USUAL_NAMES["steps"][1:] if row.get(name)]
    if others and isinstance(steps, str | int) and str(steps).isdecimal():
        raise InputError(
            f"'steps' is a number. If {others[0]!r} is the solution, say so with --steps-column."
        )
