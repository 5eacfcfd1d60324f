"""The `gprm data` commands, which make training data: from converting to mining."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gprm_jax.cli.options import (
    MODEL_HELP,
    Json,
    Limit,
    Overwrite,
    Shard,
    exit_if_any_failed,
    finish,
    group,
)
from gprm_jax.cli.reading import SOURCE_HELP, Reading, columns_of, with_reading_flags
from gprm_jax.errors import InputError

if TYPE_CHECKING:
    from gprm_jax.pipeline.data.jobs import DataJob

app = group("Convert, grade, synthesise, annotate and mine training data.")

_FILE_HELP = f"Data to read: {SOURCE_HELP}"
File = Annotated[str, typer.Argument(metavar="FILE", help=_FILE_HELP)]
FilesAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="FILE|KEY=VALUE",
        help="More data to read, and recipe settings to override, such as teacher.temperature=0.5.",
    ),
]
Out = Annotated[
    str, typer.Option(metavar="FILE", help="JSON Lines file for the traces, local or gs://.")
]
RecipeName = Annotated[
    str,
    typer.Option(
        help="Recipe (a YAML file or a built-in name) that sets the judge's prompt, the kinds of "
        "error to inject and how much data to make."
    ),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SET",
        help="Drop problems that also appear in this evaluation set: processbench, prmbench, a "
        "file or a hub id. May be repeated.",
    ),
]
_TEACHER_HELP = f"Teacher model that writes the data. {MODEL_HELP}"
TeacherName = Annotated[str | None, typer.Option(help=_TEACHER_HELP)]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Only estimate how many calls and tokens the teacher would need."
    ),
]


@app.command()
@with_reading_flags
def convert(
    reading: Reading,
    file: Annotated[list[str], typer.Argument(metavar="FILE", help=_FILE_HELP)],
    out: Out,
    limit: Limit = None,
    shard: Shard = None,
    exclude: Exclude = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert any supported data set to a file of traces.

    A trace is one JSON line that holds a problem, the steps of one solution, and any labels.
    """
    job = _job("convert", file, reading, out, exclude, limit, shard)
    _run(job, job.convert, overwrite, as_json)


@app.command()
@with_reading_flags
def grade(
    reading: Reading,
    file: Annotated[list[str], typer.Argument(metavar="FILE", help=_FILE_HELP)],
    out: Out,
    gold_column: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Column that holds the gold answer, if not answer, gt or another usual name.",
        ),
    ] = None,
    answer_pattern: Annotated[
        str | None,
        typer.Option(help="Regular expression whose last match is a solution's final answer."),
    ] = None,
    limit: Limit = None,
    shard: Shard = None,
    exclude: Exclude = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Label sampled solutions by their final answers.

    The output is all that a one-pass judge needs for GRPO.
    """
    try:
        re.compile(answer_pattern or "")
    except re.error as error:
        raise InputError(f"--answer-pattern is not a regular expression ({error}).") from None
    job = _job("grade", file, reading, out, exclude, limit, shard, gold=gold_column)
    _run(job, lambda: job.grade(answer_pattern), overwrite, as_json)


@app.command()
@with_reading_flags
def synthesize(
    reading: Reading,
    file: File,
    out: Out,
    more: FilesAndOverrides = None,
    teacher: TeacherName = None,
    rules: Annotated[
        bool,
        typer.Option(
            "--rules",
            help="Inject errors into GSM8K solutions by fixed rules, instead of with --teacher.",
        ),
    ] = False,
    recipe: RecipeName = "maths",
    limit: Limit = None,
    shard: Shard = None,
    exclude: Exclude = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Inject errors into correct solutions (Stage I data).

    A teacher model, or with --rules a fixed set of rules, writes the errors and the analyses that
    SFT trains on.
    """
    if bool(teacher) == rules or (rules and dry_run):
        raise InputError("Give either --teacher, or --rules, which costs nothing.")
    files, keys = _files_and_overrides(file, more)
    job = _job(
        "synthesize", files, reading, out, exclude, limit, shard, recipe, keys, teacher, dry_run
    )
    _run(job, job.inject if rules else job.synthesize, overwrite, as_json)


@app.command()
@with_reading_flags
def annotate(
    reading: Reading,
    file: File,
    out: Out,
    teacher: Annotated[str, typer.Option(help=_TEACHER_HELP)],
    more: FilesAndOverrides = None,
    recipe: RecipeName = "maths",
    limit: Limit = None,
    shard: Shard = None,
    exclude: Exclude = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Have a teacher model explain steps that you have labelled right or wrong.

    SFT trains on analyses: the reasoning that leads to a step's verdict. The teacher writes one for
    each labelled step that has none, without seeing the label, and it is kept only if its verdict
    equals the label. Every row is written, and no label changes.
    """
    files, keys = _files_and_overrides(file, more)
    job = _job(
        "annotate", files, reading, out, exclude, limit, shard, recipe, keys, teacher, dry_run
    )
    _run(job, job.annotate, overwrite, as_json)


@app.command()
@with_reading_flags
def mine(
    reading: Reading,
    file: File,
    out: Out,
    more: FilesAndOverrides = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Model that GRPO will train, usually the SFT model: a hub id, model folder or run "
            "folder. The steps that it finds hard are kept."
        ),
    ] = None,
    teacher: TeacherName = None,
    recipe: RecipeName = "maths",
    limit: Limit = None,
    shard: Shard = None,
    exclude: Exclude = None,
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Choose the labelled steps that GRPO will train on (Stage II data).

    It takes cases.count steps, half right and half wrong, that lie late in their solutions. With
    --teacher, the steps after each chosen one are written anew, in several versions. With --model,
    that model judges each step several times, and only the hard steps are kept: those that get both
    verdicts. Give either or both.
    """
    if not (model or teacher):
        raise InputError("Give --model, --teacher, or both.")
    from gprm_jax.pipeline.data import mining as mining_job

    files, keys = _files_and_overrides(file, more)
    job = _job("mine", files, reading, out, exclude, limit, shard, recipe, keys, teacher, dry_run)
    _run(job, lambda: mining_job.mine(job, model), overwrite, as_json)


def _files_and_overrides(first: str, more: list[str] | None) -> tuple[list[str], list[str]]:
    """Divide a command's positional arguments into files and KEY=VALUE overrides.

    A path such as `split=test/0.parquet` is a file if it exists and begins with no recipe key.
    """
    from gprm_jax.recipe import Recipe

    files, overrides = [first], []
    for argument in more or ():
        key = re.match(r"(\w+)[^/=]*=", argument)
        if key and (key[1] in Recipe.model_fields or not os.path.exists(argument)):
            overrides.append(argument)
        else:
            files.append(argument)
    return files, overrides


def _job(
    command: str,
    files: Sequence[str],
    reading: Reading,
    out: str,
    exclude: list[str] | None,
    limit: int | None,
    shard: str | None,
    recipe_name: str = "maths",
    overrides: Sequence[str] = (),
    teacher: str | None = None,
    dry_run: bool = False,
    gold: str | None = None,
) -> "DataJob":
    """Build a data command's job. A reading flag takes the place of the recipe's `data` key."""
    from gprm_jax.pipeline.data.jobs import DataJob
    from gprm_jax.read.files.sources import Source
    from gprm_jax.read.settings import ReadingSettings
    from gprm_jax.recipe import load_recipe
    from gprm_jax.storage import outputs
    from gprm_jax.storage.files import as_path

    recipe = load_recipe(recipe_name, overrides)
    in_recipe = recipe.data.model_dump(include=set(ReadingSettings.model_fields))
    source = Source(files, replace(columns_of(in_recipe | reading), gold=gold))
    data = recipe.data.model_copy(update={"exclude": [*recipe.data.exclude, *(exclude or ())]})
    recipe = recipe.model_copy(update={"data": data})
    part = outputs.Shard.parse(shard)
    return DataJob(command, source, as_path(out), recipe, limit, part, teacher, dry_run)


def _run(
    job: "DataJob", work: Callable[[], dict[str, Any]], overwrite: bool, as_json: bool
) -> None:
    with job.results.held(overwrite):
        result = work()
    job.source.say_notes()  # a job that has enough data stops before the end of its source
    if "estimate" in result:
        return finish(result, as_json, _show_estimate)
    finish(result, as_json)
    exit_if_any_failed(
        result,
        "rows could not be read, or their calls failed. The rest are written, and the same "
        "command tries only the failed calls again.",
    )


def _show_estimate(result: dict[str, Any]) -> None:
    print(
        "About {calls:,} calls, {prompt_tokens:,} prompt tokens and {completion_tokens:,} "
        "completion tokens.\n{assumptions}".format(**result["estimate"])
    )
