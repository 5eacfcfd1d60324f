"""The layouts of public data sets: the whole signature of each, and how its rows are read."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import Fields
from gprm_jax.read.files.sources import Source
from gprm_jax.read.labels import read_labels
from gprm_jax.read.layouts.ambiguity import has_gsm8k_result
from gprm_jax.read.layouts.head import Head
from gprm_jax.read.layouts.layout import Layout, Prompt
from gprm_jax.read.layouts.traces import OUTCOME, TraceLayout
from gprm_jax.read.problems import Sampled, Solution
from gprm_jax.read.tally import Dropped
from gprm_jax.text.splitting import Splitting
from gprm_jax.text.trace import Trace

_PRMBENCH = ("classification", "idx", "modified_question", "modified_process", "error_steps")
_PRM800K: Fields = {"source": "PRM800K", "labelled_by": "PRM800K's human labellers"}
_ANNOTATION = re.compile(r"<<[^<>]*>>")  # a calculation in GSM8K, such as <<48/2=24>>
_SHEPHERD_TAG = re.compile(r"(?<!\S)ки(?!\S)")
_FIRST_STEP = re.compile(r"\bStep 1:")


def trace_layout(head: Head, source: Source) -> Layout:
    """Return the layout of the public data set whose signature a file has, or else the usual."""
    columns = source.columns
    named = columns.reached_by(columns.paths.keys() - {"id", "gold", "group"})
    if not named and _has_key(head, "question", "problem") and _has_key(head, "label", "steps"):
        return _OwnRows(head, source, "PRM800K")
    if not named and set(_PRMBENCH) <= set(head.names) and not head.values("steps"):
        return _OwnRows(head, source, "PRMBench")
    is_tagged = head.most("input", lambda text: str(text).split()[-1:] == ["ки"])
    if named <= {"input", "label"} and "label" in head.names and is_tagged:
        return _OwnRows(head, source, "Math-Shepherd")
    layout = TraceLayout(head, source)
    if columns.first_error:
        return layout
    if _is_processbench(layout):
        layout.labels, layout.first_step, layout.is_labelled = "label", 0, True
        layout.assumed = {
            "source": "ProcessBench",
            "labelled_by": "ProcessBench's human annotators",
        }
        layout.name = "ProcessBench"
    elif layout.solutions == ("answer",) and _is_gsm8k(head):
        layout = _Gsm8k(head, source)
        layout.assume_right("GSM8K", {"question", "answer"}, "GSM8K's writers")
    elif layout.solutions == ("generated_solution",):
        signature = {"problem", "generated_solution", "expected_answer", "problem_source"}
        layout.assume_right("OpenMathInstruct-2", signature, "assumed from the right final answer")
    return layout


def _has_key(head: Head, name: str, key: str) -> bool:
    return head.most(name, lambda value: isinstance(value, dict) and key in value)


def _is_processbench(layout: TraceLayout) -> bool:
    """Return whether `label` is ProcessBench's first wrong step.

    Without the column `generator`, labels of only 0 and 1 could as well rate whole solutions.
    """
    head, columns = layout.head, layout.columns
    return (
        {"problem", "steps", "label", OUTCOME} <= set(head.names)
        and layout.solutions == (columns.steps or "steps",) == ("steps",)
        and not (columns.labels or layout.is_labelled)
        and ("generator" in head.names or head.any("label", lambda v: str(v) not in ("0", "1")))
        and head.most("label", lambda label: re.fullmatch(r"-1|\d+", str(label)))
    )


def _is_gsm8k(head: Head) -> bool:
    """Return whether every answer to a `question` ends in a line with the result."""
    return "question" in head.names and all(map(has_gsm8k_result, head.values("answer")))


class _Gsm8k(TraceLayout):
    name = "GSM8K"

    def _solution(self, row: Fields, value: Any, prompt: Prompt, labels: Any = None) -> Solution:
        steps = [_ANNOTATION.sub("", step) for step in gsm8k_steps(value)]
        return Solution(prompt.text, steps, labels, self.splitting, value)


class _OwnRows(Layout):
    """A data set whose rows are unlike all others, so that a function of its own reads them."""

    ids = ("id",)

    def __init__(self, head: Head, source: Source, name: str) -> None:
        super().__init__(head, source)
        self.name, (self._reads, self._traces) = name, _OWN_ROWS[name]

    def used(self) -> list[str]:
        return [*self.ids, *self.gold, *self._reads]

    def _prompt(self, row: Fields, column: str | None = None) -> Prompt:
        return Prompt()

    def _sampled(self, row: Fields, prompt: Prompt, name: str) -> Sequence[Sampled]:
        return list(map(Sampled.of, self._traces(row, name, self.splitting)))


def gsm8k_steps(answer: Any) -> list[str]:
    """Split a GSM8K answer into one step a line, keeping its calculator annotations."""
    if not has_gsm8k_result(answer):
        raise InputError("a solution of GSM8K must end in a line with #### and a number.")
    work, _, result = answer.rpartition("####")
    lines = [line.strip() for line in work.splitlines() if line.strip()]
    return [*lines, f"The answer is {result.strip()}."]


def prmbench_trace(row: Fields, splitting: Splitting | None = None) -> Trace:
    """Return the trace of a PRMBench row.

    The row's `error_steps` counts from 1, and may name steps past the end, which are ignored.
    """
    for field in _PRMBENCH:
        if field not in row:
            raise InputError(f"'{field}' is missing from a PRMBench row.")
    wrong = row["error_steps"]
    if not isinstance(wrong, list) or any(type(number) is not int for number in wrong):
        raise InputError("'error_steps' must be a list of step numbers.")
    steps = Trace(row["modified_question"], row["modified_process"]).steps
    return Trace(
        row["modified_question"],
        steps,
        id=f"{row['classification']}_{row['idx']}",
        labels=[number not in wrong for number in range(1, len(steps) + 1)],
        source="PRMBench",
        error_kind=row["classification"],
        labelled_by="PRMBench's authors, with model-injected errors",
        splitting=splitting,
    )


def _math_shepherd_trace(row: Fields, name: str, splitting: Splitting) -> Trace:
    """Return the trace of a Math-Shepherd row.

    `input` is the problem and its solution, with a tag after each step. `label` is the same text
    with + or - in place of each tag, or else a list of the labels.
    """
    *pieces, rest = _SHEPHERD_TAG.split(str(row.get("input")))
    if rest.strip() or not (pieces and (mark := _FIRST_STEP.search(pieces[0]))):
        raise InputError("Math-Shepherd's 'input' needs a 'Step 1:', and a ки after each step.")
    problem, first, label = pieces[0][: mark.start()], pieces[0][mark.start() :], row.get("label")
    return Trace(
        problem.strip(),
        [step.strip() for step in (first, *pieces[1:])],
        id=name,
        labels=_signs(pieces, label) if isinstance(label, str) else read_labels(label),
        splitting=splitting,
    )


def _signs(pieces: list[str], labelled: str) -> list[bool]:
    """Return the sign that follows each of `pieces` in `labelled`, whose white space may differ.

    The texts are aligned, because a step has plus and minus signs of its own.
    """
    rest, signs = "".join(labelled.split()), []
    for piece in pieces:
        text = "".join(piece.split())
        if not rest.startswith((f"{text}+", f"{text}-")):
            raise InputError("'label' must be the text of 'input', with + or - for each ки.")
        signs.append(rest[len(text)] == "+")
        rest = rest[len(text) + 1 :]
    return signs


def prm800k_traces(row: Fields, name: str) -> list[Trace]:
    """Return the traces in a PRM800K row, or raise Dropped if the row is unfit for training."""
    try:
        return _prm800k_traces(row, name)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(f"not a whole PRM800K row ({error!r}).") from None


def _prm800k_traces(row: Fields, name: str) -> list[Trace]:
    question, label = row["question"], row["label"]
    if row.get("is_quality_control_question"):
        raise Dropped("a quality-control question")
    if row.get("is_initial_screening_question"):
        raise Dropped("a screening question")
    if label["finish_reason"] == "bad_problem":
        raise Dropped("marked as a bad problem")
    read = _phase_two if question.get("pre_generated_steps") else _phase_one
    traces = [t for t in read(question, label, name) if set(t.labels) != {None}]
    if not traces:
        raise Dropped("no step is rated")
    return traces


def _label(completion: Fields) -> bool | None:
    """Return the label of a rated step, or None if it is unrated or flagged as unsure.

    A rating of 0 (correct, but no progress) counts as right.
    """
    rating = completion["rating"]
    return None if rating is None or completion.get("flagged") else rating >= 0


def _phase_one(question: Fields, label: Fields, name: str) -> list[Trace]:
    """Return a trace for each rated step of the chosen path, and for each wrong alternative.

    Each trace ends at the step it trains on. Wrong alternatives have no later steps, so if the
    chosen steps kept theirs, having later steps would reveal that a step is right.
    """
    traces: list[Trace] = []
    path: list[tuple[str, bool | None]] = []
    for index, step in enumerate(label["steps"]):
        options, chosen = step["completions"] or [], step["chosen_completion"]
        taken = None if chosen is None else (options[chosen]["text"], _label(options[chosen]))
        if not taken and (written := step["human_completion"]):
            taken = written["text"], None if written.get("flagged") else True
        wrong = [(option["text"], False) for option in options if _label(option) is False]
        for number, last in enumerate(dict.fromkeys(filter(None, [taken, *wrong]))):
            steps, labels = zip(*path, last, strict=True)
            if last[1] is not None:
                known: Fields = {"id": f"{name}-{index}-{number}", "targets": [index]}
                traces.append(Trace(question["problem"], steps, labels=labels, **known, **_PRM800K))
        if not taken:
            break
        path.append(taken)
    return traces


def _phase_two(question: Fields, label: Fields, name: str) -> list[Trace]:
    """Return the pre-generated solution as one trace, labelled up to its first error.

    Ratings are matched to steps by text, since a wrong step usually has no `chosen_completion`.
    """
    steps = question["pre_generated_steps"]
    labels: list[bool | None] = []
    for text, step in zip(steps, label["steps"], strict=False):
        options = step["completions"] or [{"text": text, "rating": None}]
        own = next((option for option in options if option["text"] == text), options[0])
        if own["rating"] is None:
            break
        labels.append(_label(own))
        if own["rating"] < 0:
            break
    if label["finish_reason"] == "found_error" and False not in labels:
        raise Dropped("its wrong step is flagged or unrated")
    if label["finish_reason"] == "give_up" and False not in labels:
        steps = steps[: len(labels)]
    labels += [None] * (len(steps) - len(labels))
    return [Trace(question["problem"], steps, id=name, labels=labels, **_PRM800K)] if steps else []


# The columns that each of these data sets is read from, and the function that reads a row.
_OWN_ROWS: dict[str, tuple[Sequence[str], Callable[[Fields, str, Splitting], list[Trace]]]] = {
    "PRM800K": (("question", "label"), lambda row, name, _: prm800k_traces(row, name)),
    "PRMBench": (_PRMBENCH, lambda row, _, splitting: [prmbench_trace(row, splitting)]),
    "Math-Shepherd": (("input", "label"), lambda *row: [_math_shepherd_trace(*row)]),
}
