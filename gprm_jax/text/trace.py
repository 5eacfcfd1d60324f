"""`Trace`, the input of judging and of training, and the validation of its fields."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from gprm_jax.errors import InputError
from gprm_jax.text.splitting import Splitting, Step, cut, groups, listed_steps, merged

MOST_STEPS = 2000
NOTES = ("source", "error_kind", "labelled_by", "analysed_by")
INDICES = ("targets", "wrong_verdicts", "rewritten_from")  # the fields that point at steps

_NOT_STEPS = "'steps' must be a list of texts, or one text, and not be empty."
_SAY_WHERE = "Give the steps as a list, or choose them with --separator or --thoughts drop."
_ONLY_A_THOUGHT = "The solution is only a thought, so --thoughts drop leaves it no steps."


@dataclass(frozen=True, init=False)
class Trace:
    """A problem and the steps of one solution, with labels and analyses if it is for training."""

    problem: str
    steps: tuple[str, ...]
    id: str
    labels: tuple[bool | None, ...]
    analyses: tuple[str | None, ...]
    targets: tuple[int, ...] | None  # the steps to train on; by default all with a label
    source: str | None
    error_kind: str | None
    labelled_by: str | None
    analysed_by: str | None
    # The steps whose verdict, in the prompts for training, is the opposite of their label.
    wrong_verdicts: tuple[int, ...] | None
    rewritten_from: int | None  # the first step that a teacher wrote in place of the source's
    final_answer_correct: bool | None  # whether the solution ends at the gold answer, if known
    # Each step's (start, end) in the solution's text, or None if the steps were given as a list.
    spans: tuple[tuple[int, int], ...] | None = field(init=False, compare=False, repr=False)

    def __init__(
        self,
        problem: str,
        steps: Sequence[str] | str,
        *,
        id: str = "",
        labels: Sequence[bool | None] | None = None,
        analyses: Sequence[str | None] | None = None,
        targets: Sequence[int] | None = None,
        source: str | None = None,
        error_kind: str | None = None,
        labelled_by: str | None = None,
        analysed_by: str | None = None,
        wrong_verdicts: Sequence[int] | None = None,
        rewritten_from: int | None = None,
        final_answer_correct: bool | None = None,
        splitting: Splitting | None = None,
    ) -> None:
        problem, splitting = checked_problem(problem), splitting or Splitting()
        counts = [len(each) for each in (labels, analyses) if isinstance(each, list | tuple)]
        given = _given_steps(steps, splitting, labelled=counts[0] if counts else None)
        kept = [n for n, step in enumerate(given) if step]
        if not kept:
            was_dropped = splitting.thoughts == "drop" and any(map(str.strip, steps))
            raise InputError(_ONLY_A_THOUGHT if was_dropped else _NOT_STEPS)
        notes = dict(zip(NOTES, (source, error_kind, labelled_by, analysed_by), strict=True))
        for name, value in [("id", id), *notes.items()]:
            if not (is_text(value) or (value is None and name != "id")):
                raise InputError(f"'{name}' must be text.")
        if not isinstance(final_answer_correct, bool | None):
            raise InputError("'final_answer_correct' must be true or false.")
        known = _per_step("labels", labels, len(given), bool, "true, false")
        written = _per_step("analyses", analyses, len(given), str, "text")
        targets = _labelled_steps("targets", targets, known)
        wrong_verdicts = _labelled_steps("wrong_verdicts", wrong_verdicts, known) or None
        is_a_step = type(rewritten_from) is int and 0 <= rewritten_from < len(given)
        if not (rewritten_from is None or is_a_step):
            raise InputError("'rewritten_from' must be the 0-based index of a step.")
        runs, final = _merged(list(filter(None, given)), splitting)
        if len(final) < len(given):
            if any(written) or {targets, wrong_verdicts, rewritten_from} != {None}:
                raise InputError(
                    "'analyses' and 'targets' are about single steps, so those steps cannot be "
                    "merged by --max-steps or left out by --thoughts drop."
                )
            known = tuple(_joint_label([known[n] for n in kept[run]]) for run in runs)
            written = (None,) * len(final)
        vars(self).update(
            problem=problem,
            steps=tuple(step.text for step in final),
            id=id,
            labels=known,
            analyses=written,
            targets=targets,
            wrong_verdicts=wrong_verdicts,
            rewritten_from=rewritten_from,
            final_answer_correct=final_answer_correct,
            spans=tuple(step.span for step in final) if isinstance(steps, str) else None,
            **notes,
        )

    @property
    def first_error(self) -> int | None:
        """The 0-based index of the first step labelled wrong, or None if there is none."""
        return self.labels.index(False) if False in self.labels else None

    @property
    def outcome(self) -> bool | None:
        """Whether the final answer is right: as stated, or else as the steps' labels suggest."""
        if self.final_answer_correct is not None:
            return self.final_answer_correct
        return False if False in self.labels else all(self.labels) or None

    @property
    def history(self) -> tuple[bool | None, ...]:
        """The verdicts that a prompt for training shows: the labels, but for `wrong_verdicts`."""
        flipped = self.wrong_verdicts or ()
        return tuple(not each if n in flipped else each for n, each in enumerate(self.labels))

    def to_dict(self) -> dict[str, Any]:
        """Return the trace as a row of a trace file, without fields that are None or all None."""
        row = {"id": self.id} | vars(self) | {"spans": None}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in row.items()
            if value is not None and value != (None,) * len(self.steps)
        }

    @classmethod
    def from_dict(cls, row: Mapping[str, Any], splitting: Splitting | None = None) -> Self:
        """Build a trace from a row of a trace file, ignoring unknown fields."""
        for name in ("problem", "steps"):
            if name not in row:
                raise InputError(f"'{name}' is missing; the fields are {list(row)}.")
        optional = {name: row.get(name) for name in ("labels", "analyses", *INDICES, *NOTES)}
        if isinstance(outcome := row.get("final_answer_correct"), bool):
            optional["final_answer_correct"] = outcome
        name = "" if row.get("id") is None else str(row["id"])
        return cls(row["problem"], row["steps"], id=name, splitting=splitting, **optional)


def is_scorable(trace: Trace) -> bool:
    """Return whether the labels settle which step is the first wrong one, or that none is."""
    return None not in trace.labels[: trace.first_error]


def checked_problem(problem: Any) -> str:
    """Return `problem`, or raise `InputError` if it is blank or not text."""
    if not is_text(problem) or not problem.strip():
        raise InputError("'problem' must be text that is not empty.")
    return problem


def checked_steps(solution: Any, splitting: Splitting | None = None) -> tuple[str, ...]:
    """Return the validated steps of a solution, given as a list or as one text to split.

    An empty solution has no steps, which is not an error here.
    """
    splitting = splitting or Splitting()
    _, steps = _merged(list(filter(None, _given_steps(solution, splitting))), splitting)
    return tuple(step.text for step in steps)


def step_counts(solution: Any, splitting: Splitting) -> set[int]:
    """Return the numbers of steps that someone who labelled a list or a text may have counted."""
    if isinstance(solution, str):
        return set(map(len, _readings(solution, splitting)))
    return {len(solution)} if isinstance(solution, list | tuple) else set()


def _readings(text: str, splitting: Splitting) -> tuple[list[Step], list[Step]]:
    """Return a text's steps, and its steps if headings, lead-ins and tags are ordinary text."""
    steps = cut(text, splitting)
    is_chosen = splitting.separator or splitting.thoughts == "drop"
    return steps, steps if is_chosen else cut(text, splitting, bare=True)


def _given_steps(
    solution: Any, splitting: Splitting, labelled: int | None = None
) -> Sequence[Step | None]:
    """Return the steps that a solution's labels refer to, with None for any that is dropped.

    Whoever labelled a text may have counted its headings and lead-ins as steps. So the number of
    labels, `labelled`, chooses between the two readings, and must fit exactly one.
    """
    if not isinstance(solution, str):
        if not isinstance(solution, Sequence) or not all(map(is_text, solution)):
            raise InputError(_NOT_STEPS)
        return listed_steps(solution, splitting)
    if not is_text(solution):
        raise InputError(_NOT_STEPS)
    if labelled is None:
        return cut(solution, splitting)
    steps, bare = _readings(solution, splitting)
    if not steps:
        return steps
    if len(steps) != labelled == len(bare):
        return bare
    if len(steps) != labelled:
        raise InputError(
            f"'labels' and 'analyses' must be lists with one entry for each of the {len(steps)} "
            f"steps in the text, not {labelled}. {_SAY_WHERE}"
        )
    if len(bare) == labelled and not all(map(_is_same_step, steps, bare)):
        raise InputError(f"The text has two readings with {labelled} labelled steps. {_SAY_WHERE}")
    return steps


def _is_same_step(one: Step, other: Step) -> bool:
    """Return whether two steps are the same, apart from text at the edges of one of them."""
    return one.text in other.text or other.text in one.text


def _merged(steps: Sequence[Step], splitting: Splitting) -> tuple[list[slice], list[Step]]:
    """Return the runs of `steps` that are merged to meet `max_steps`, and the merged steps."""
    runs = groups(steps, splitting.max_steps)
    if len(runs) > MOST_STEPS:
        raise InputError(
            f"A solution may have {MOST_STEPS:,} steps, not {len(runs):,}. "
            "--max-steps merges neighbours."
        )
    return runs, [merged(steps[run]) for run in runs]


def _joint_label(labels: Sequence[bool | None]) -> bool | None:
    """Return the label of a merged step: wrong if any part is, and right if every part is."""
    if False in labels:
        return False
    return None if None in labels else True


def _labelled_steps(name: str, steps: Any, labels: Sequence[bool | None]) -> tuple[int, ...] | None:
    """Validate a field that is None or lists indices of labelled steps, and return it sorted."""
    if steps is None:
        return None
    labelled = {step for step, label in enumerate(labels) if label is not None}
    is_list = isinstance(steps, list | tuple)
    if not (is_list and all(type(step) is int and step in labelled for step in steps)):
        raise InputError(f"'{name}' must list the 0-based indices of labelled steps.")
    return tuple(sorted(set(steps)))


def trained_steps(trace: Trace) -> Sequence[int]:
    """Return the indices of the steps to train on: `targets`, or else all labelled steps."""
    if trace.targets is not None:
        return trace.targets
    return [step for step, label in enumerate(trace.labels) if label is not None]


def error_kinds(trace: Trace) -> list[str]:
    """Return the kinds in `error_kind`, which is a list only if several steps are wrong."""
    if not trace.error_kind:
        return []
    if trace.labels.count(False) > 1:
        return [kind.strip() for kind in trace.error_kind.split(",")]
    return [trace.error_kind]


def is_text(value: Any) -> bool:
    """Return whether `value` is a string that can be encoded as UTF-8."""
    # JSON can spell half a surrogate pair, which no tokenizer or UTF-8 file accepts.
    return isinstance(value, str) and (value.isascii() or not re.search(r"[\ud800-\udfff]", value))


def _per_step(name: str, values: Any, steps: int, kind: type, described: str) -> tuple[Any, ...]:
    """Validate a field that has one value or None for each step, and return it as a tuple."""
    values = [None] * steps if values is None else values
    if not isinstance(values, list | tuple) or len(values) != steps:
        raise InputError(f"'{name}' must be a list with one entry for each of the {steps} steps.")
    is_valid = is_text if kind is str else lambda value: isinstance(value, kind)
    if not all(value is None or is_valid(value) for value in values):
        raise InputError(f"Each of '{name}' must be {described} or null.")
    return tuple(values)
