"""`gprm judge`: judging a file of traces and writing a file of judgments."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice, tee
from typing import Any

import jax

from gprm_jax import hosts
from gprm_jax.console import output
from gprm_jax.data.stats import Funnel
from gprm_jax.data.teacher.estimate import ANALYSIS_TOKENS
from gprm_jax.errors import InputError
from gprm_jax.generate.generator import Usage
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.judge.health import Health
from gprm_jax.judge.judgment import Judgment
from gprm_jax.pipeline.judge_output import WHOLE, Item, Output, Shard
from gprm_jax.pipeline.unhashed import trusted_step_counts
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import UNREADABLE, BadRow, read_with_rows
from gprm_jax.storage.files import Path
from gprm_jax.storage.result_file import Identity, Result, ResultFile, read_results
from gprm_jax.storage.working_copy import working_copy
from gprm_jax.text.trace import Trace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TraceFile:
    """The input of `gprm judge`: one shard of the first `limit` rows of a source of traces."""

    source: Source
    limit: int | None
    shard: Shard = WHOLE

    def items(self, funnel: Funnel | None = None) -> Iterator[Item]:
        """Yield each trace, or a BadRow if it is unreadable, with its row. `funnel` counts them."""
        return read_with_rows(self.source, funnel, limit=self.limit, every=self.shard)

    def first_trace(self) -> Trace:
        """Return the first readable trace, or raise InputError if there is none."""
        first_problem = ""
        for row, _ in replace(self, shard=WHOLE).items():
            if isinstance(row, Trace):
                return row
            first_problem = first_problem or row.error
        raise InputError(f"No row can be judged. {first_problem}")


def judge_file(
    file: TraceFile, out: Output, choice: JudgeChoice, stop_at_error: bool = False
) -> dict[str, Any]:
    """Write a judgment of each row to `out`, resuming earlier work, and return a summary."""
    path, health, usage = _judge_shard(file, out, choice, stop_at_error)
    return {"out": str(path), **health.summary(), "usage": usage.cost._asdict()}


def judge_on_all_hosts(
    file: TraceFile, out: Output, choice: JudgeChoice, stop_at_error: bool
) -> dict[str, Any]:
    """Have each host judge the shard with its own number, and return a summary of them all."""
    own = replace(file, shard=Shard(jax.process_index(), jax.process_count()))

    def judge_own() -> list[Any]:
        path, health, usage = _judge_shard(own, out, choice, stop_at_error)
        return [str(path), vars(health), usage.cost._asdict()]

    paths, counts, costs = zip(*hosts.together(judge_own), strict=True)
    count, cost = ({key: sum(h[key] for h in each) for key in each[0]} for each in (counts, costs))
    return {
        "out": paths[own.shard.number],
        "shards": paths,
        **Health(**count).summary(),
        "usage": cost,
    }


def _judge_shard(
    file: TraceFile, out: Output, choice: JudgeChoice, stop_at_error: bool
) -> tuple[Path, Health, Usage]:
    """Judge the rows of `file`, and return the output's path, its counts and the tokens spent."""
    out.require_usable()
    out.warn_of_other_sharding(file.shard)
    (out := out.of(file.shard)).require_usable()
    file.source.refuse_as_output(out.path)
    origin = {"input": file.source.fingerprint(), **choice.origin()}
    origin["stop_at_error"] = stop_at_error or None  # files that do not say have every step
    is_one_solution, usage = len(list(islice(file.items(), 2))) == 1, Usage()
    step_counts = cache(lambda: trusted_step_counts(file.source, file.limit))

    def if_still_valid(place: int, result: Result) -> Result | None:
        return result if len(result.get("steps", ())) == step_counts()[place] else None

    with working_copy(out.results) as (path, upload_if_due):
        results, is_sample = ResultFile(path, origin, out.results), file.limit is not None
        if is_bare := out.leaves_out_scores(path):
            log.info(f"{out.path} was begun without scores. To add them, give --combine.")

        def work(items: Iterable[Item]) -> Iterator[Result]:
            nonlocal usage
            judging = choice.judging("interactive" if is_one_solution else "file", path)
            usage, (in_order, ahead) = judging.generator.usage, tee(items)
            traces = (row for row, _ in ahead if isinstance(row, Trace))
            judgments = judging.stream(traces, stop_at_error)
            for item in in_order:
                row = item[0]
                judgment = next(judgments) if isinstance(row, Trace) else Judgment(**vars(row))
                if judgment.error:
                    log.error(f"Row {judgment.id} was not judged: {judgment.error}")
                result = judgment.to_dict()
                yield result if is_bare else result | out.line_fields(item, result)
                upload_if_due()

        rows = results.fill(
            "Judging", file.items, work, _identity, is_sample=is_sample, revise=if_still_valid
        )
        health = Health.of(map(Judgment.from_dict, rows))
        if not is_bare:
            results.annotate(file.items, out.line_fields)
        if out.is_parquet:
            judged = zip(file.items(), read_results(path), strict=False)
            out.write_table(judged, file.source, file.limit)
    _say_rows_left_out(file)
    health.report()
    log.info(
        f"This run made {usage.calls:,} calls, with {usage.prompt_tokens:,} prompt and "
        f"{usage.completion_tokens:,} completion tokens."
    )
    return out.path, health, usage


def _say_rows_left_out(file: TraceFile) -> None:
    funnel = Funnel("")
    for _ in file.items(funnel):
        pass
    for reason, count in funnel.dropped.items():
        if reason != UNREADABLE:
            log.info(f"{count} rows were left out: {reason}.")


def _identity(item: Item) -> Identity:
    row, _ = item
    return Identity(row.id, [row.problem, row.steps] if isinstance(row, Trace) else None)


def estimate(file: TraceFile, choice: JudgeChoice) -> dict[str, int]:
    """Return the calls and tokens that judging every step would take, without loading weights."""
    counts, likely, most = dict.fromkeys(("traces", "unreadable", "steps"), 0), Usage(), Usage()
    for trace, _ in file.items():
        if isinstance(trace, BadRow):
            counts["unreadable"] += 1
            continue
        counts["traces"] += 1
        counts["steps"] += len(trace.steps)
        likely.add(choice.estimate(trace, ANALYSIS_TOKENS))
        most.add(choice.estimate(trace, choice.protocol.max_new_tokens))
    return counts | likely.cost._asdict() | {"most_completion_tokens": most.completion_tokens}


def show_estimate(result: dict[str, Any]) -> None:
    """Print the result of `estimate`."""
    print(
        "{traces:,} solutions have {steps:,} steps, and {unreadable:,} rows cannot be read.\n"
        "Judging every step takes about {calls:,} calls, {prompt_tokens:,} prompt tokens and "
        "{completion_tokens:,} completion tokens.\n"
        "If every analysis reaches max_new_tokens, the last is {most_completion_tokens:,}.".format(
            **result
        )
    )


def show_judgments(file: TraceFile, out: Output) -> None:
    """Print each judgment in `out` together with the solution that it judges."""
    console = output()
    with working_copy(out.of(file.shard).results) as (path, _):
        for (row, _), result in zip(file.items(), read_results(path), strict=False):
            console.print(Judgment.from_dict(result, row if isinstance(row, Trace) else None), "")
