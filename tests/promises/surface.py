"""List the public surface of the gprm_jax that Python finds, as one fact on each line.

A release promises the facts whose names its user docs show. They are recorded with:

    PYTHONPATH=RELEASE python tests/promises/surface.py RELEASE > tests/promises/surface_COMMIT.txt
"""

import dataclasses
import inspect
import re
import sys
import typing
from pathlib import Path

import pydantic
import typer

import gprm_jax
from gprm_jax.cli import app
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.recipe import Recipe, built_in_recipes

ONLY_RETURNED = (gprm_jax.Candidate, gprm_jax.Judgment, gprm_jax.Rollout)  # users make none


def facts():
    for name in gprm_jax.__all__:
        yield from python_facts(name, getattr(gprm_jax, name))
    yield from command_facts("gprm", typer.main.get_command(app))
    yield from key_facts("recipe key ", Recipe)
    yield from key_facts("protocol key ", Protocol)
    yield from (f"recipe {name}" for name in built_in_recipes())


def shown_facts(release):
    """Yield the facts that name only what the release's docs show as code, or its recipes."""
    pages = [release / "README.md", *release.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", text))
    code += "".join(recipe.read_text() for recipe in built_in_recipes().values())
    shown = {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code), *gprm_jax.__all__, "__call__"}
    for fact in facts():
        names = re.sub(r" (requires|to|is a) .*| \(.*|^(recipe|protocol)( key)? ", "", fact)
        names = re.sub(r" (takes|defaults|as)( argument \d)?", "", names)
        if shown.issuperset(re.findall(r"[\w-]+", names)):
            yield fact


def python_facts(name, value):
    yield name
    if inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-1])
    elif inspect.isclass(value):
        if not hasattr(value, "from_pretrained") and value not in ONLY_RETURNED:
            yield from signature_facts(name, value)
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{field.name}" for field in fields)
        for member in dir(value):
            if not member.startswith("_") or member == "__call__":
                yield from python_facts(f"{name}.{member}", getattr(value, member))
    elif callable(value):
        yield from signature_facts(name, value)


def signature_facts(name, function):
    given = inspect.signature(function).parameters.values()
    parameters = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires {[p.name for p in parameters if p.default is p.empty]}"
    for place, each in enumerate(parameters):
        if each.default is each.empty:
            yield f"{name} takes {each.name} ({place})"
        else:
            yield f"{name} defaults {each.name} to {each.default!r}"


def command_facts(name, command):
    yield f"{name} requires {[each.name for each in command.params if each.required]}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        spellings = [f"argument {arguments.index(each)}"] if each in arguments else each.opts
        for spelling in [*spellings, *each.secondary_opts]:
            yield f"{name} takes {spelling}"
            yield f"{name} defaults {spelling} to {each.default!r}"
            for choice in choices_in(each.type_descriptor.annotation):
                yield f"{name} takes {choice} as {spelling}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {word}", subcommand)


def choices_in(annotation):
    parts = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return parts
    return [choice for part in parts for choice in choices_in(part)]


def key_facts(prefix, settings):
    for key, field in settings.model_fields.items():
        yield f"{prefix}{key}" + " (required)" * field.is_required()
        for section in sections_in(field.annotation):
            yield from key_facts(f"{prefix}{key}.", section)


def sections_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for part in typing.get_args(annotation):
        yield from sections_in(part)


if __name__ == "__main__":
    print(*dict.fromkeys(shown_facts(Path(sys.argv[1]))), sep="\n")
