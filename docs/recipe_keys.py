"""Write recipe-keys.md from the settings classes: python docs/recipe_keys.py

A key is described by the comment beside its field, or else by the comment above it. A class whose
fields have no comments is described as a whole, by the comment of the key that holds it.
"""

import ast
import inspect
import typing
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.recipe import STAGES, Recipe
from gprm_jax.settings import Settings
from gprm_jax.train.settings import TrainSettings

PAGE = Path(__file__).with_name("recipe-keys.md")

INTRODUCTION = """\
# Recipe keys

<!-- Written by recipe_keys.py, from the comments in the settings classes. -->

A [recipe](training.md) holds every setting of a run. `extends: NAME` builds on another, and
`key=value` arguments override both. An unknown key is an error, and a stage that is `null` is
skipped. Paths are relative to the working directory. An empty default below means that the key is
unset.

## Top level
"""
_LONGEST_DEFAULT = 16  # characters; a longer default is described by its comment


def comments(settings: type[Settings]) -> dict[str, str]:
    """Return the comment of each field of `settings`, and then of those that it inherits."""
    found = {}
    for base in settings.__mro__[: settings.__mro__.index(Settings)]:
        source = inspect.getsource(base)
        lines = [line.strip() for line in source.splitlines()]
        for field in ast.parse(source).body[0].body:
            if isinstance(field, ast.AnnAssign) and field.target.id in settings.model_fields:
                before = reversed(lines[: field.lineno - 1])
                above = [line[2:] for line in takewhile(lambda line: line[:1] == "#", before)]
                beside = lines[field.end_lineno - 1].partition("  # ")[2]
                found.setdefault(field.target.id, beside or " ".join(reversed(above)))
    return found


def section_in(annotation: Any) -> type[Settings] | None:
    """Return the settings class that a field holds, also in a list or beside None."""
    if parts := typing.get_args(annotation):
        return next(filter(None, map(section_in, parts)), None)
    return annotation if inspect.isclass(annotation) and issubclass(annotation, Settings) else None


def default_of(field: FieldInfo) -> str:
    """Return a field's default as a recipe would spell it, or nothing if it is unset."""
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:g}"
    return f"`{value}`" if isinstance(value, str) and 0 < len(value) <= _LONGEST_DEFAULT else ""


def description(settings: type[Settings], key: str) -> str:
    """Return a key's comment as a sentence, followed by the keys that it holds, if it lists any."""
    text = comments(settings)[key]
    if not text:
        raise ValueError(f"The field {settings.__name__}.{key} needs a comment.")
    text = f"{text[0].upper()}{text[1:].removesuffix('.')}."
    section = section_in(settings.model_fields[key].annotation)
    if section and not has_own_table(section):
        defaults = {name: default_of(field) for name, field in section.model_fields.items()}
        keys = [
            f"`{name}`" if default in ("", "required") else f"`{name}` ({default})"
            for name, default in defaults.items()
        ]
        text += f" Keys: {', '.join(keys)}."
    return text


def has_own_table(section: type[Settings] | None) -> bool:
    """Return whether a class describes its fields one by one."""
    return section is not None and any(comments(section).values())


def rows(settings: type[Settings], keys: Iterable[str], prefix: str = "") -> Iterator[str]:
    """Yield a table row for each of `keys`, and for the keys below it."""
    for key in keys:
        field = settings.model_fields[key]
        section = section_in(field.annotation)
        if not has_own_table(section) or comments(settings)[key]:
            yield f"| `{prefix}{key}` | {default_of(field)} | {description(settings, key)} |"
        if has_own_table(section):
            yield from rows(section, section.model_fields, f"{prefix}{key}.")


def table(table_rows: Iterable[str]) -> str:
    """Return a Markdown table of `table_rows`."""
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *table_rows]) + "\n"


def page() -> str:
    """Return the text of the page."""
    sections = {key: section_in(field.annotation) for key, field in Recipe.model_fields.items()}
    large = {"protocol": Protocol} | {key: sections[key] for key in ("data", "teacher", "engine")}
    top_level = [key for key in sections if key not in (*large, *STAGES)]
    parts = [INTRODUCTION, table(rows(Recipe, top_level))]
    for key, section in large.items():
        parts += [f"## `{key}`\n", description(Recipe, key) + "\n"]
        parts.append(table(rows(section, comments(section))))
    shared = list(TrainSettings.model_fields)
    stage_rows = list(rows(TrainSettings, shared))
    for stage in STAGES:
        own = [key for key in sections[stage].model_fields if key not in shared]
        stage_rows += rows(sections[stage], own, f"{stage}.")
    return "\n".join([*parts, "## `sft`, `dpo` and `grpo`\n", table(stage_rows)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
