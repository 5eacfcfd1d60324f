"""The `gprm` command. Each command imports what it needs, so that `--help` is quick."""

import json
import logging
import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from gprm_jax.console import printable, say
from gprm_jax.errors import GprmError, InputError

app = typer.Typer(
    help="Train and run GPRM, a generative process reward model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_LOST_HOST = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|Gloo|[Bb]arrier")
_TRY_AGAIN = 75  # EX_TEMPFAIL

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a built-in such as quickstart.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as sft.steps=100.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a model folder that exists.")]


def _add_training_command(name: str, only: Literal["sft", "grpo"] | None, summary: str) -> None:
    @app.command(name, help=summary)
    def train(
        recipe: RecipeName,
        out: Annotated[str, typer.Option(metavar="DIR", help="The run folder, local or gs://.")],
        overrides: Overrides = None,
        distributed: Annotated[
            bool, typer.Option("--distributed", help="Join the other hosts of the slice.")
        ] = False,
        profile: Annotated[
            bool, typer.Option("--profile", help="Trace the third step of each training stage.")
        ] = False,
        as_json: Json = False,
    ) -> None:
        from gprm_jax import hosts
        from gprm_jax.pipeline.report_view import show_report
        from gprm_jax.pipeline.run import run_recipe
        from gprm_jax.recipe import load_recipe
        from gprm_jax.storage.files import as_path

        chosen = load_recipe(recipe, overrides or ())
        if distributed:
            hosts.join()
        _finish(run_recipe(chosen, as_path(out), only, profile), as_json, show_report)


_add_training_command("run", None, "Run every stage of a recipe. The same command resumes.")
_add_training_command("sft", "sft", "Run a recipe's SFT stage.")
_add_training_command(
    "grpo", "grpo", "Run mining and GRPO, from the folder's SFT model or `model`."
)


@app.command()
def plan(
    recipe: RecipeName,
    tpu: Annotated[str, typer.Option(metavar="SLICE", help="Such as v6e-8.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Compile a recipe for a TPU slice: does it fit, and what will it cost?"""
    from gprm_jax.pipeline.plan import make_plan
    from gprm_jax.pipeline.plan_view import show_plan
    from gprm_jax.recipe import load_recipe
    from gprm_jax.train.slices import Slice, compile_only

    compile_only()
    result = make_plan(load_recipe(recipe, overrides or ()), Slice.named(tpu))
    _finish(result, as_json, show_plan)
    if not result["fits"]:
        say(f"It does not fit: {result['advice']}", style="red")
        raise typer.Exit(1)


@app.command("import")
def import_(
    source: Annotated[str, typer.Argument(metavar="HF", help="A hub id or Hugging Face folder.")],
    target: Annotated[str, typer.Argument(metavar="DIR", help="The Orbax folder to write.")],
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert a Hugging Face model to Orbax."""
    from gprm_jax.model.conversion import import_model
    from gprm_jax.model.loading import StoredModel
    from gprm_jax.model.sharding import storage_mesh
    from gprm_jax.storage.files import as_path

    model = StoredModel(source)
    import_model(model, as_path(target), storage_mesh(model.config), overwrite)
    _finish({"out": str(as_path(target))}, as_json, _show_out)


@app.command()
def export(
    source: Annotated[
        str, typer.Argument(metavar="DIR", help="An Orbax folder, run folder or checkpoint.")
    ],
    target: Annotated[str, typer.Argument(metavar="HF", help="The Hugging Face folder to write.")],
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, typer.Option(help="By default, the original's.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's adapter for PEFT, not merged.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert an Orbax model to Hugging Face's format."""
    from gprm_jax.model.loading import StoredModel
    from gprm_jax.model.sharding import storage_mesh
    from gprm_jax.pipeline.export import export_judge, export_judge_adapter
    from gprm_jax.storage.files import as_path

    model = StoredModel(source)
    if not adapter:
        export_judge(model, as_path(target), storage_mesh(model.config), dtype, overwrite)
    elif dtype == "bfloat16":
        raise InputError("An adapter is written in float32. Leave out --dtype.")
    else:
        export_judge_adapter(model, as_path(target), storage_mesh(model.config), overwrite)
    result = {"out": str(as_path(target)), "from": str(model.checkpoint or model.name)}
    _finish(result, as_json, _show_out)


@app.command()
def judge(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Traces, as JSON or JSON Lines.")],
    model: Annotated[str, typer.Option(help="A hub id, model folder or run folder.")],
    out: Annotated[str | None, typer.Option(help="The JSON Lines file to write or resume.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Judge only the first rows.")] = None,
    protocol: Annotated[
        str | None, typer.Option(help="paper, trace-first, a YAML file or a .jinja template.")
    ] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Analyses for each step.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="For each analysis.")] = None,
    seed: Annotated[int, typer.Option(help="For sampled analyses.")] = 0,
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16"], typer.Option(help="auto is float32 on a CPU.")
    ] = "auto",
    cache_tokens: Annotated[int | None, typer.Option(min=1, help="The KV cache's size.")] = None,
    show_prompt: Annotated[
        bool, typer.Option("--show-prompt", help="Print the first prompt and judge nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Judge each solution in a file, step by step."""
    if not (out or show_prompt):
        raise InputError("Give --out FILE, or --show-prompt.")
    from gprm_jax.judge.judge import engine_sizes, protocol_changes, protocol_for
    from gprm_jax.model.loading import StoredModel
    from gprm_jax.pipeline.judge_file import TraceFile, first_prompt, judge_file
    from gprm_jax.storage.files import as_path

    rows = TraceFile(as_path(file), limit)
    rows.first_trace()  # a useless file is refused before a model is fetched
    changes = protocol_changes(protocol, samples, max_new_tokens)
    stored = StoredModel(model)
    chosen = protocol_for(stored, changes)
    if show_prompt or not out:
        prompt = first_prompt(rows, stored, chosen)
        return _finish({"prompt": prompt}, as_json, lambda _: print(printable(prompt)))
    result = judge_file(rows, as_path(out), stored, chosen, seed, dtype, engine_sizes(cache_tokens))
    _finish(result, as_json, _show_out)
    if result["failed"]:
        say(f"{result['failed']} of {result['traces']} rows could not be judged.", style="red")
        raise typer.Exit(1)


def main() -> None:
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax and TFDS chatter
    try:
        app(prog_name="gprm")
    except GprmError as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        library, first_line = type(error).__module__, str(error).partition("\n")[0]
        if isinstance(error, OSError) or library.startswith(("gcsfs", "google.auth")):
            _fail(f"A file could not be read or written: {error}", 1)
        elif "RESOURCE_EXHAUSTED" in first_line:
            _fail(f"The device ran out of memory. {first_line}", 1)
        elif (
            library.startswith("jax")
            and "--distributed" in sys.argv
            and _LOST_HOST.search(first_line)
        ):
            _fail(f"Another host was lost ({first_line}). The same command resumes.", _TRY_AGAIN)
        raise


def _finish(result: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def _show_out(result: dict[str, Any]) -> None:
    print(f"Wrote {result['out']}")


def _fail(message: str, status: int) -> None:
    say(f"Error: {message}", style="red")
    if "--json" in sys.argv:
        print(json.dumps({"error": message}))
    if "--distributed" in sys.argv:
        from gprm_jax import hosts

        hosts.leave_after_failure(status)
    sys.exit(status)
