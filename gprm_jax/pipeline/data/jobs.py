"""The jobs of `gprm data convert`, `grade`, `synthesize` and `annotate`, which write traces."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

from gprm_jax.data.overlap import Overlap
from gprm_jax.data.stats import Dropped, Funnel, show_funnel
from gprm_jax.data.teacher import annotation, synthesis
from gprm_jax.data.teacher.estimate import Estimate
from gprm_jax.data.teacher.teacher import CALL_FAILED, Teacher
from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.generator import Usage
from gprm_jax.generate.load import Model, SizesRecord, added_tokens, open_model, start
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.grade.answers import final_answer
from gprm_jax.grade.grader import Grader
from gprm_jax.judge.choice import protocol_for
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.data.output import TraceOutput
from gprm_jax.progress import progress
from gprm_jax.read.files.columns import Fields, NamedRow
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.detection import traces_in
from gprm_jax.read.readers import UNREADABLE, BadRow, Layout, read_rows
from gprm_jax.read.rows import gold_text
from gprm_jax.recipe import Recipe
from gprm_jax.storage.files import as_path
from gprm_jax.text.trace import Trace

log = logging.getLogger(__name__)

T = TypeVar("T")
Report = dict[str, Any]

_BAD_ROWS_SHOWN = 20
_CALLS_IN_VAIN = 500


class DataJob:
    """One run of a `gprm data` command, from a source of rows to a file of traces.

    Each command's method returns its report. In a dry run, a command that uses the teacher returns
    an estimate of its calls and tokens instead.
    """

    def __init__(
        self,
        source: Source,
        output: TraceOutput,
        recipe: Recipe,
        limit: int | None = None,
        teacher: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self.source, self.output, self.recipe, self.limit = source, output, recipe, limit
        self.dry_run, self.funnels, self.usage = dry_run, list[Funnel](), Usage()
        self.overlap = Overlap(recipe.data.exclude)
        self.teacher_model: Model | None = open_model(teacher) if teacher else None
        # If the recipe's model is a folder, it may have a saved protocol, which training will use.
        is_at_hand = recipe.model and as_path(recipe.model).exists()
        student = StoredModel(recipe.model) if recipe.model and is_at_hand else None
        self.protocol = protocol_for(student, recipe.protocol, warn_if_unsaved=False)

    def convert(self) -> Report:
        """Write the source's rows as traces, whatever their layout."""
        funnel = self.funnel("Converting")
        return self.write(funnel.keeping(self.read(funnel)))

    def grade(self, pattern: str | None) -> Report:
        """Write the source's solutions with whether each one's final answer equals the gold."""
        funnel, verdicts = self.funnel("Grading"), Counter[bool]()

        def graded(row: Fields, name: str) -> list[Trace]:
            assert isinstance(row, NamedRow)
            if not (gold := gold_text(row["gold"])):
                raise Dropped("it has no gold answer")
            traces = []
            for trace in traces_in(row, name):
                answer = final_answer("\n\n".join(trace.steps), pattern)
                if (is_right := grader.is_same(gold, answer) if answer else None) is None:
                    row.notes["solutions left out, with no final answer that can be graded"] += 1
                else:
                    verdicts[is_right] += 1
                    traces.append(replace(trace, final_answer_correct=is_right))
            row.used.append("gold")
            if not traces:
                raise Dropped("no final answer can be graded")
            return traces

        with Grader() as grader:
            report = self.write(funnel.keeping(self.read(funnel, graded)))
        log.info(f"Final answers: {verdicts[True]:,} right, {verdicts[False]:,} wrong.")
        return report

    def inject(self) -> Report:
        """Write GSM8K solutions with errors injected by rule, for `synthesize --rules`."""
        if self.source.columns.choices().keys() - {"problem", "steps", "id"}:
            raise InputError(
                "--rules makes its own steps and labels. Of the flags for reading, it takes only "
                "--problem-column, --steps-column and --id-column."
            )
        funnel = self.funnel("Injecting errors by rule")
        traces = self.read(funnel, self.recipe.data.injecting(self.recipe.seed))
        by_problem = (list(group) for _, group in groupby(traces, lambda trace: trace.problem))
        return self.write(self._enough(by_problem, funnel))

    def synthesize(self) -> Report:
        """Have the teacher inject errors into correct solutions and analyse the steps."""
        if not self.recipe.teacher.error_kinds:
            raise InputError("The recipe has no teacher.error_kinds. See the recipe `maths`.")
        funnel, teacher = self.funnel("Synthesis"), self.teacher()
        solutions = self.read(funnel)
        if self.dry_run:
            estimate, wanted, planned = Estimate(), self.recipe.data.sft_samples, 0
            for solution in solutions:
                with suppress(Dropped):
                    synthesis.estimate_synthesis(teacher, self.recipe.data, solution, estimate)
                    planned += synthesis.SAMPLES_PER_SOLUTION
                if wanted and planned >= wanted:
                    break
            return {"estimate": estimate.summary()}

        def attempt(solution: Trace) -> Task[list[Trace]]:
            try:
                return (yield from synthesis.synthesize(teacher, self.recipe.data, solution))
            except Dropped as reason:
                funnel.dropped[str(reason)] += 1
                return []

        return self.write(self._enough(self.ask(funnel, map(attempt, solutions)), funnel))

    def annotate(self) -> Report:
        """Have the teacher write analyses for the labelled steps that lack one."""
        rows, steps = self.funnel("Reading"), self.funnel("Annotation", "steps")
        traces, teacher = rows.keeping(self.read(rows)), self.teacher()
        chooser = annotation.StepChooser(teacher)
        if self.dry_run:
            estimate = Estimate()
            for trace in traces:
                for step in chooser.choose(trace):
                    estimate.add(teacher.analysis_prompt(trace, step))
            return {"estimate": estimate.summary()}
        tasks = (annotation.annotate(teacher, t, chooser.choose(t), steps) for t in traces)
        return self.write(self.ask(steps, tasks))

    def teacher(self) -> Teacher:
        """Return the `Teacher` that builds the prompts and checks the replies for this job."""
        model = self.teacher_model
        assert model
        # Finding an endpoint's model name may need a request, which a dry run must not send.
        name = "teacher" if self.dry_run else model.short_name
        protocol = self.protocol.for_a_teacher()
        return Teacher(name, self.recipe.teacher, protocol, added_tokens(model), self.recipe.seed)

    def ask(self, funnel: Funnel, tasks: Iterable[Task[T]]) -> Iterator[T]:
        """Run `tasks` on the teacher model and yield their results, caching replies for reruns.

        Raises GprmError if hundreds of calls have been made and `funnel` has kept nothing.
        """
        assert self.teacher_model
        replies, recipe = self.output.work / "replies.sqlite", self.recipe
        record = SizesRecord(self.output.work / "engines.json", "teacher")
        generator = start(self.teacher_model, recipe.dtype, recipe.engine, "file", record, replies)
        self.usage = generator.usage
        with progress(funnel.stage, None) as show, closing(run_tasks(generator, tasks)) as results:
            for done, result in enumerate(results, start=1):
                yield result
                show(done, f"{funnel.rows_out} kept, {generator.usage.calls} calls")
                usage = generator.usage
                if not funnel.rows_out and usage.calls + usage.failures.total() > _CALLS_IN_VAIN:
                    raise GprmError(f"{_CALLS_IN_VAIN} calls produced nothing: {funnel.losses()}.")

    def read(self, funnel: Funnel, layout: Layout = traces_in) -> Iterator[Trace]:
        """Yield the source's traces, skipping unreadable rows and those in an evaluation set.

        The first few unreadable rows are reported in warnings.
        """
        for row in read_rows(self.source, funnel, self.overlap.without(layout), self.limit):
            if not isinstance(row, BadRow):
                yield row
            elif funnel.dropped[UNREADABLE] <= _BAD_ROWS_SHOWN:
                log.warning(row.error)

    def _enough(self, groups: Iterable[list[Trace]], funnel: Funnel) -> Iterator[Trace]:
        """Yield each group's traces until both labels have half of `data.sft_samples` steps."""
        wanted = self.recipe.data.sft_samples
        for used, traces in enumerate(filter(None, groups), start=1):
            yield from funnel.keeping(traces)
            if wanted and min(funnel.labels.values()) >= wanted / 2:
                unused = funnel.rows_in - funnel.dropped.total() - used
                funnel.dropped["data.sft_samples was reached"] += unused
                return

    def funnel(self, stage: str, unit: str = "rows") -> Funnel:
        """Create and return a funnel that the job's report will include."""
        self.funnels.append(Funnel(stage, unit))
        return self.funnels[-1]

    def write(self, traces: Iterable[Trace]) -> Report:
        """Write `traces` to the output, print the funnels, and return the report.

        If any funnel kept nothing, raises an error and leaves the output file as it was.
        """
        try:
            self.output.draft(traces)
        finally:
            for funnel in self.funnels:
                show_funnel(funnel.summary())
            if self.teacher_model:
                log.info(f"Teacher: {self.usage}.")
        if empty := next((funnel for funnel in self.funnels if not funnel.rows_out), None):
            kind = InputError if set(empty.dropped) == {UNREADABLE} else GprmError
            raise kind(f"Nothing was produced. {empty.stage}: {empty.losses()}.")
        reasons = [pair for funnel in self.funnels for pair in funnel.dropped.items()]
        report = {
            "rows_in": self.funnels[0].rows_in,
            "rows_out": self.output.rows,
            "failed": sum(n for why, n in reasons if why.startswith((UNREADABLE, CALL_FAILED))),
            "funnels": [funnel.summary() for funnel in self.funnels],
        } | ({"teacher": self.usage.summary()} if self.teacher_model else {})
        self.output.publish(report)
        return {"out": str(self.output.path), **report}
