"""The job of `gprm data mine`, which finds the hard steps in labelled traces (GPRM's Stage II)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gprm_jax import hosts
from gprm_jax.data.mining import hard_cases
from gprm_jax.data.mining.mining import hard_steps
from gprm_jax.data.teacher.estimate import FUTURE_TOKENS, Estimate
from gprm_jax.errors import InputError
from gprm_jax.generate.endpoint.client import Address
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.generate.load import SizesRecord, open_engine, open_model, resolved_dtype
from gprm_jax.generate.tasks import run_tasks
from gprm_jax.judge.choice import judging_for, protocol_for
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.data.jobs import DataJob, Report
from gprm_jax.read.datasets import Record, labelled_steps
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.chunks import run_in_chunks
from gprm_jax.storage.files import Path, move
from gprm_jax.storage.fingerprint import formerly
from gprm_jax.storage.results import Results


def mine(job: DataJob, model_name: str | None) -> Report:
    """Choose labelled steps, have the teacher continue them, and write those that prove hard.

    A step is hard if the model's sampled verdicts on it disagree. Without a teacher, the steps keep
    their own later steps. Without a model, they are neither ranked nor sampled.
    """
    recipe, rows = job.recipe, job.funnel("Reading")
    model = open_model(model_name) if model_name else None
    if isinstance(model, Address):
        raise InputError("Mining samples the model that GRPO will train, so it must be local.")
    if model:
        job.protocol = protocol_for(model, recipe.protocol)
    choosing, wanted = job.funnel("Choosing cases", "steps"), recipe.cases.count
    ranks = model and not job.dry_run
    pool = wanted * (recipe.cases.pool if ranks else 1)
    cases = hard_cases.latest_cases(rows.keeping(job.read(rows)), pool, recipe.seed, choosing)
    if model and ranks and len(cases) > wanted:
        cases = hard_cases.least_confident(cases, _confidences(job, model, cases), wanted, choosing)
    for case in cases:
        choosing.keep(case.trace, case.step)
    if job.dry_run:
        estimate = Estimate()
        for case in cases if job.teacher_model else ():
            prompt = job.teacher().future_prompt(case.trace, case.step or 0)
            estimate.add(prompt, recipe.cases.futures * FUTURE_TOKENS)
        return {"estimate": estimate.summary()}
    if job.teacher_model:
        cases = _with_futures(job, cases)
    if model and cases:
        settings, funnel = recipe.mining_settings(), job.funnel("Mining", "steps")
        folder = _chunks_for(job, model, cases, settings.model_dump())
        engine, limit = _engine(job, model), recipe.row_limit("grpo")
        saved = Results(folder / "results.jsonl", {"model": model})
        hard = hard_steps(engine, job.protocol, cases, settings, recipe.seed, saved, funnel, limit)
        cases = list(hard)
    return job.write(replace(c.trace, id=c.name, targets=(c.step or 0,)) for c in cases)


def _with_futures(job: DataJob, cases: Sequence[Record]) -> list[Record]:
    funnel, teacher = job.funnel("Completing futures", "futures"), job.teacher()
    count = job.recipe.cases.futures
    tasks = (hard_cases.with_futures(teacher, case, count, funnel) for case in cases)
    completed = (trace for traces in job.ask(funnel, tasks) for trace in traces)
    return list(labelled_steps(funnel.keeping(completed)))


def _confidences(
    job: DataJob, model: StoredModel, cases: Sequence[Record]
) -> Iterator[float | None]:
    engine = _engine(job, model)
    judging = judging_for(engine, job.protocol, job.recipe.seed)

    def rate(places: Sequence[int]) -> list[float | None]:
        engine.clear()
        return list(run_tasks(engine, (hard_cases.confidence(judging, cases[p]) for p in places)))

    size = job.recipe.mining_settings().chunk_size
    return run_in_chunks("Ranking", _chunks_for(job, model, cases, size), len(cases), size, rate)()


def _engine(job: DataJob, model: StoredModel) -> Engine:
    recipe, record = job.recipe, SizesRecord(job.output.work / "engines.json", "mining")
    return open_engine(model, recipe.dtype, recipe.engine, "file", record)


def _chunks_for(job: DataJob, model: StoredModel, cases: Sequence[Record], settings: Any) -> Path:
    """Return a folder for saved chunks, named by a hash of the model, settings and cases.

    A rerun with other inputs therefore never reuses the wrong chunks.
    """
    work = [derive_seed(case.trace.hashed_part(), case.step) for case in cases]
    dtype = resolved_dtype(model, job.recipe.dtype)
    made_with = [model.fingerprint(), job.protocol.model_dump(), dtype, settings]
    folder = job.output.work / f"{derive_seed(job.recipe.seed, made_with, work):016x}"
    former = job.output.work / f"{derive_seed(job.recipe.seed, formerly(made_with), work):016x}"

    def take_over_former_chunks() -> None:
        if not folder.exists():
            move(former, folder)

    hosts.on_leader(take_over_former_chunks)
    return folder
