"""`gprm eval`: scoring a judge, or a file of predictions, on a benchmark and writing a report."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import tee
from typing import Any, NamedTuple

from gprm_jax.errors import InputError
from gprm_jax.evaluate import scoring
from gprm_jax.evaluate.benchmarks import open_benchmark
from gprm_jax.evaluate.benchmarks.benchmark import Case
from gprm_jax.evaluate.benchmarks.prmbench import PrmBench, official_row
from gprm_jax.evaluate.comparison import comparison_page, disagreements
from gprm_jax.evaluate.pages import html_report
from gprm_jax.evaluate.predictions import Prediction, read_predictions
from gprm_jax.evaluate.sampling import balanced_sample
from gprm_jax.generate.generator import Cost
from gprm_jax.generate.tasks import finished_tasks
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.judge.health import Health
from gprm_jax.judge.judgment import Judgment
from gprm_jax.read.files.row import Row
from gprm_jax.read.files.sources import Source
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.files import (
    Path,
    entries,
    is_remote,
    read_versioned,
    write_text,
    write_versioned,
)
from gprm_jax.storage.result_file import (
    Identity,
    Result,
    ResultFile,
    default_output,
    json_line,
    require_output_folder,
)

log = logging.getLogger(__name__)

_MARKER = "gprm_eval.json"
_JUDGMENTS = "judgments.jsonl"
_COSTS = "costs.json"
_WHOLE = 0.99  # a few of PRMBench's ids repeat, so the whole set has slightly fewer cases


class _Scored(NamedTuple):
    """One judge's result on the benchmark, and the predictions that it was computed from."""

    result: dict[str, Any]
    predictions: scoring.Predictions


@dataclass
class Evaluation:
    """The job of one `gprm eval` command. Creating it reads, checks and samples the benchmark."""

    name: str
    source: Source
    limit: int | None
    seed: int
    all_steps: bool
    official: bool
    out: Path | None

    def __post_init__(self) -> None:
        self.benchmark = open_benchmark(self.name)
        everything = self.benchmark.read(self.source)
        self.cases = balanced_sample(everything, self.limit, self.seed, lambda case: case.subset)
        self.originals: list[Case] = []
        if self.official:
            if not isinstance(self.benchmark, PrmBench):
                raise InputError("--official is for prmbench.")
            known = {case.id: case for case in self.benchmark.originals(self.source)}
            names = (case.id.replace("redundency", "correct", 1) for case in self.cases)
            self.originals = [known[name] for name in names if name in known]

    def of_predictions(self, source: Source, threshold: float | None = None) -> dict[str, Any]:
        """Score a file of predictions, write the report, and return the result.

        With a `threshold`, a step counts as right if its score is at least that.
        """
        return self._score_file(source, threshold, self.out).result

    def of_model(self, choice: JudgeChoice) -> dict[str, Any]:
        """Judge the cases (resuming earlier work), write the report, and return the result."""
        return self._score_model(choice, self.out).result

    def compare(
        self, judges: Sequence[tuple[str, JudgeChoice | Source]], threshold: float | None = None
    ) -> dict[str, Any]:
        """Score each named model or file of predictions, and return the results and differences.

        The differences are from the first judge. `threshold` applies to the files.
        """
        results: list[dict[str, Any]] = []
        scored: list[scoring.Predictions] = []
        if self.out:
            self._folder(self.out, None)
        names = _distinct([name for name, _ in judges])
        for number, (name, (_, judge)) in enumerate(zip(names, judges, strict=True), start=1):
            log.info(f"Judge {number} of {len(judges)}: {name}")
            folder = self.out / f"judge-{number}" if self.out else None
            if isinstance(judge, Source):
                result, predictions = self._score_file(judge, threshold, folder)
            else:
                result, predictions = self._score_model(judge, folder)
            gap = None
            if scored:
                gap = scoring.paired_difference(self.benchmark, self.cases, predictions, scored[0])
            results.append(result | {"name": name, "difference": gap})
            scored.append(predictions)
        out = self._folder(self.out, [result["report"] for result in results])
        disputed = disagreements(self.benchmark, self.cases, scored)
        comparison = {
            "benchmark": self.name,
            "title": self.benchmark.title,
            "judges": results,
            "disagreements": len(disputed),
            "failed": sum(result.get("failed", 0) for result in results),
            "report": str(out / "comparison.html"),
        }
        write_versioned(out / "comparison.json", comparison)
        write_text(out / "comparison.html", comparison_page(self.benchmark, comparison, disputed))
        return comparison

    def _score_file(self, source: Source, threshold: float | None, out: Path | None) -> _Scored:
        predictions = read_predictions(source.rows(), threshold, source.say_columns)
        if not predictions.keys() & {case.id for case in self.cases}:
            raise InputError(
                f"No id in {source.name}, such as {next(iter(predictions))!r}, is one of the "
                f"data's, such as {self.cases[0].id!r}."
            )
        for case in self.cases:
            if prediction := predictions.get(case.id):
                _require_same_trace(case, prediction)
                if threshold is not None:
                    _require_a_verdict(case, prediction, threshold)
        origin: list[Any] = [source.fingerprint(), self.source.name]
        if threshold is not None:
            origin.append(threshold)
        report = self._report(source.short_name, predictions, self._folder(out, origin))
        return _Scored(report, predictions)

    def _score_model(self, choice: JudgeChoice, given_out: Path | None) -> _Scored:
        benchmark = self.benchmark
        if benchmark.domain and not choice.protocol.domain:
            also = benchmark.critic_also if choice.protocol.kind == "critic" else ""
            choice.protocol = choice.protocol.changed({"domain": benchmark.domain + also})
        cases = [case for case in self.cases if case.trace]
        if not cases:
            raise InputError(f"{self.source.name} holds labels, but no trajectory to judge.")
        every_step = self.all_steps or benchmark.needs_every_step
        origin = {"data": self._data_digest(), "all_steps": every_step, **choice.origin()}
        origin["cache_tokens"] = choice.context_tokens()  # decides which traces are shortened
        out = self._folder(given_out, origin)
        judging = cache(lambda: choice.judging("file", out / _JUDGMENTS))

        def work(cases: Iterable[Case]) -> Iterator[Result]:
            in_order, ahead = tee(cases)
            tasks = (benchmark.judge(judging(), case, every_step) for case in ahead)
            for case, done in zip(
                in_order, finished_tasks(judging().generator, tasks), strict=True
            ):
                costs[_identity(case).key().hash] = done.usage.cost
                yield done.result()

        def judged(file: str, cases: Sequence[Case]) -> list[Result]:
            if not cases:
                return []
            stored, is_sample = ResultFile(out / file, origin), self.limit is not None
            return list(stored.fill("Judging", lambda: cases, work, _identity, is_sample=is_sample))

        # Speculation makes costs vary between runs, so they are kept apart from the judgments.
        is_resumed = (out / _JUDGMENTS).exists() and (out / _COSTS).exists()
        costs: dict[str | None, Sequence[int]] = (
            read_versioned(out / _COSTS)["cases"] if is_resumed else {}
        )
        try:
            results = judged(_JUDGMENTS, cases) + judged("originals.jsonl", self.originals)
        finally:
            if costs:
                write_versioned(out / _COSTS, {"cases": costs})
        spent = [costs.get(_identity(case).key().hash) for case in cases]
        usage = Cost(*map(sum, zip(*filter(None, spent), strict=True))) if all(spent) else None
        failures = [each for each in results if "error" in each and not each.get("no_verdict")]
        for result in failures[:10]:
            log.error(f"{result['id']} was not judged: {result['error']}")
        Health.of(map(Judgment.from_dict, results)).report()
        predictions = read_predictions(Row(result["id"], result) for result in results)
        report = self._report(choice.model.short_name, predictions, out, not every_step, usage)
        return _Scored(report | {"failed": len(failures)}, predictions)

    def _data_digest(self) -> int:
        """Return a hash of all the data, so that a larger --limit resumes from a smaller one."""
        cases = self.benchmark.read(self.source) if self.limit else self.cases
        contents = ((c.id, c.first_error, c.trace and c.trace.hashed_part()) for c in cases)
        return derive_seed(self.name, sorted(map(derive_seed, contents)))

    def _folder(self, out: Path | None, origin: Any) -> Path:
        """Create and return the output folder, which by default is named by a hash of `origin`."""
        out = out or default_output(f"runs/eval/{self.name}-{{}}", origin, _JUDGMENTS)
        require_output_folder(out)
        if is_remote(out) or (
            out.exists() and not (out / _MARKER).exists() and (not out.is_dir() or entries(out))
        ):
            raise InputError(
                f"--out must be a new or empty local folder, or one of gprm eval: {out}."
            )
        write_versioned(out / _MARKER, {"benchmark": self.name})
        return out

    def _report(
        self,
        name: str,
        predictions: scoring.Predictions,
        out: Path,
        stops_at_error: bool = False,
        usage: Cost | None = None,
    ) -> dict[str, Any]:
        benchmark, cases = self.benchmark, self.cases
        result: dict[str, Any] = {
            "benchmark": self.name,
            "title": benchmark.title,
            "name": name,
            "headline": benchmark.headline,
            **scoring.summarise(benchmark, cases, predictions),
            "stops_at_error": stops_at_error,
            "usage": usage and usage._asdict(),
            "uncovered": benchmark.uncovered,
            "whole_size": benchmark.whole_size,
            "is_subset": len(cases) < _WHOLE * (benchmark.whole_size or 0),
            "report": str(out / "report.html"),
        }
        if warning := benchmark.warning(cases):
            log.warning(warning)
        for warning in result["breakdown"]["warnings"]:
            log.warning(warning)
        if self.all_steps:
            result["calibration"] = scoring.calibration(cases, predictions)
            result["sweep"] = scoring.threshold_sweep(benchmark, cases, predictions)
            if not result["sweep"]:
                log.warning("There is no threshold sweep, because some steps have no probability.")
        if self.official:
            rows = (official_row(c.id, predictions.get(c.id)) for c in [*cases, *self.originals])
            write_text(out / "official.jsonl", "".join(map(json_line, rows)))
            result["official"] = str(out / "official.jsonl")
        write_versioned(out / "result.json", result)
        write_text(out / "report.html", html_report(benchmark, cases, predictions, result))
        return result


def _distinct(names: Sequence[str]) -> list[str]:
    """Return `names`, with its place in the list after each one that is repeated."""
    return [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


def _identity(case: Case) -> Identity:
    assert case.trace
    return Identity(case.id, [case.trace.problem, case.trace.steps])


def _require_same_trace(case: Case, prediction: Prediction) -> None:
    """Raise InputError if a judgment has the case's id but was made of another solution."""
    if case.trace and prediction.input_hash not in (None, _identity(case).key().hash):
        raise InputError(
            f"The judgment of {case.id!r} was made of another problem or other steps than the "
            "data has under that id. Give the rows that were judged, in the same order and with "
            "the same reading flags, or judge the data with --model."
        )


def _require_a_verdict(case: Case, prediction: Prediction, threshold: float) -> None:
    """Raise InputError if a judge stopped at a step that `threshold` would have let it pass."""
    if not (prediction.steps and case.trace):
        return
    if prediction.first_error is None and len(prediction.steps) < len(case.trace.steps):
        raise InputError(
            f"The judgment of {case.id!r} ends at a step that --threshold {threshold:g} calls "
            "right. Judge with --all-steps first."
        )
