"""The job of `gprm data mine`, which finds the hard steps in labelled traces (GPRM's Stage II)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gprm_jax.data.mining import hard_cases
from gprm_jax.data.mining.mining import hard_steps
from gprm_jax.data.teacher.estimate import FUTURE_TOKENS, Estimate
from gprm_jax.errors import InputError
from gprm_jax.generate.load import LocalModel, find_writer
from gprm_jax.generate.tasks import run_tasks
from gprm_jax.judge.choice import JudgeChoice, judging_for, protocol_for
from gprm_jax.pipeline.data.jobs import DataJob, Report
from gprm_jax.read.datasets import Record, labelled_steps
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.outputs import work_folder
from gprm_jax.storage.results import Identity, Result, Results, origin_hash
from gprm_jax.text.trace import Trace


def mine(job: DataJob, model_name: str | None) -> Report:
    """Choose labelled steps, have the teacher continue them, and write those that prove hard.

    A step is hard if the model's sampled verdicts on it disagree. Without a teacher, the steps keep
    their own later steps. Without a model, they are neither ranked nor sampled.
    """
    model = find_writer(model_name, job.recipe.dtype, job.recipe.engine) if model_name else None
    if not isinstance(model, LocalModel | None):
        raise InputError("Mining samples the model that GRPO will train, so it must be local.")
    if model:
        job.protocol = protocol_for(model.stored, job.recipe.protocol)
    if not job.dry_run:
        return job.write(_mined(job, model))
    estimate = Estimate()
    for case in _chosen(job, None):
        if job.has_teacher:
            prompt = job.teacher().future_prompt(case.trace, case.step or 0)
            estimate.add(prompt, job.recipe.cases.futures * FUTURE_TOKENS)
    return {"estimate": estimate.summary()}


def _mined(job: DataJob, model: LocalModel | None) -> Iterator[Trace]:
    cases = _chosen(job, model)
    if job.has_teacher:
        cases = _with_futures(job, cases)
    for case in _hard(job, model, cases) if model and cases else cases:
        yield replace(case.trace, id=case.name, targets=(case.step or 0,))


def _chosen(job: DataJob, model: LocalModel | None) -> list[Record]:
    """Return the shard's part of the input's latest steps, less those that `model` is sure of."""
    rows, choosing = job.funnel("Reading"), job.funnel("Choosing cases", "steps")
    wanted, traces = job.recipe.cases.count, rows.keeping(job.read(rows, whole=True))
    size = wanted * (job.recipe.cases.pool if model else 1)
    pool = hard_cases.latest_cases(traces, size, job.recipe.seed, choosing)
    cases = hard_cases.share_of(pool, job.shard, choosing)
    if model and len(pool) > wanted:
        confidences, count = _confidences(job, model, cases), job.portion(wanted) or 0
        cases = hard_cases.least_confident(cases, confidences, count, choosing)
    for case in cases:
        choosing.keep(case.trace, case.step)
    return cases


def _with_futures(job: DataJob, cases: Sequence[Record]) -> list[Record]:
    funnel, teacher = job.funnel("Completing futures", "futures"), job.teacher()
    count = job.recipe.cases.futures
    tasks = (hard_cases.with_futures(teacher, case, count, funnel) for case in cases)
    completed = (trace for traces in job.ask(funnel, tasks) for trace in traces)
    return list(labelled_steps(funnel.keeping(completed)))


def _confidences(job: DataJob, model: LocalModel, cases: Sequence[Record]) -> list[float | None]:
    size = job.recipe.mining_settings().chunk_size
    results = _store("ranking", job, model, cases, size)
    engine = model.open_engine("file", job.sizes_record(model))
    judging = judging_for(engine, job.protocol, job.recipe.seed)

    def rate(chunk: Sequence[Record]) -> list[Result]:
        engine.clear()
        tasks = (hard_cases.confidence(judging, case) for case in chunk)
        return [{"confidence": value} for value in run_tasks(engine, tasks)]

    rated = results.fill_together(cases, rate, _identity, title="Ranking", chunk_size=size)
    return [result["confidence"] for result in rated]


def _hard(job: DataJob, model: LocalModel, cases: Sequence[Record]) -> Iterator[Record]:
    recipe, funnel, whole = job.recipe, job.funnel("Mining", "steps"), job.recipe.mining_settings()
    counts = {"candidates": job.portion(whole.candidates), "keep": job.portion(whole.keep)}
    settings = whole.model_copy(update=counts)
    results = _store("mining", job, model, cases, settings.model_dump(exclude={"keep"}))
    seeds = [derive_seed(recipe.seed, "mining", _identity(case)) for case in cases]
    engine, limit = model.open_engine("file", job.sizes_record(model)), recipe.row_limit("grpo")
    return hard_steps(
        engine, job.protocol, cases, settings, recipe.seed, results, funnel, limit, seeds
    )


def _identity(case: Record) -> Identity:
    return Identity(case.name, case.trace.to_dict())


def _store(
    name: str, job: DataJob, model: LocalModel, cases: Sequence[Record], settings: Any
) -> Results:
    """Return the store of the model's results on `cases`, in the output's work folder.

    It is named after its origin, so that a trial or another model leaves earlier results in place.
    """
    origin = JudgeChoice(model, job.protocol, seed=job.recipe.seed).origin(job.sizes_record(model))
    origin |= {"settings": settings, "cases": derive_seed([_identity(c).hash() for c in cases])}
    return Results(work_folder(job.results.path) / f"{name}-{origin_hash(origin)}.jsonl", origin)
