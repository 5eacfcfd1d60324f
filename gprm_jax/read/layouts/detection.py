"""Deciding, once for a file and from its first rows, which columns hold what."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, NamedTuple

from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import (
    GOLD_NAMES,
    PROBLEM_NAMES,
    SAMPLES_NAMES,
    SOLUTION_NAMES,
    THOUGHT_NAME,
    Columns,
    Fields,
)
from gprm_jax.read.gold import gold_columns
from gprm_jax.read.labels import read_labels
from gprm_jax.read.layouts import ambiguity, published
from gprm_jax.read.layouts.ambiguity import are_whole, awaits_a_reply, parsed, texts_in
from gprm_jax.read.layouts.chats import is_chat, read_chat
from gprm_jax.read.layouts.head import Head
from gprm_jax.read.layouts.prm800k import prm800k_traces
from gprm_jax.text.chat import SYSTEM_COLUMNS, TOOLS_COLUMNS
from gprm_jax.text.splitting import Splitting, cut
from gprm_jax.text.trace import INDICES, NOTES, Trace

WORDINGS = (*PROBLEM_NAMES, "original_question", "modified_question")
OUTCOME = "final_answer_correct"
# The columns that a search takes from beside its samples, each with a value for every sample.
FLAGS, ANSWERS, REWARDS = ("labels", "score"), ("pred",), ("pred_score", "agg_scores")

_IDS = ("id", "idx", "index", "", "Unnamed: 0", "__index_level_0__")  # the last three by pandas
_NOT_SOLUTIONS = {
    *(*WORDINGS, "input", *SYSTEM_COLUMNS, *TOOLS_COLUMNS, THOUGHT_NAME, *GOLD_NAMES),
    *("final_answer", "target", "labels", "label", "step_labels", "analyses", *NOTES, *_IDS),
}


class Wants(NamedTuple):
    """What a command needs from each row. A file is refused only over what is needed."""

    solutions: Literal["traces", "samples", None]  # steps with labels, or whole texts with flags
    gold: bool = False
    problem: Literal["one", "any", "optional"] = "one"  # "any" takes every wording in the row


@dataclass(frozen=True)
class Layout:
    """The columns that a file is read by. Where several are named, a row uses its first filled."""

    problem: tuple[str, ...] = ()  # in a row with none of these, the solution's chat holds it
    solutions: tuple[str, ...] = ()
    form: Literal["one", "list", "objects"] = "one"  # with "objects", each column is a sample
    id: tuple[str, ...] = ("id",)
    labels: str = "labels"
    first_step: int | None = None  # if set, `labels` numbers the first wrong step from this
    gold: tuple[str, ...] = ()
    has_thoughts: bool = False  # whether each reply has its thought in a column beside it
    name: str = ""  # of a public data set
    notes: dict[str, str] = field(default_factory=dict)  # on where its labels come from
    is_all_right: bool = False
    # A data set whose rows are unlike all others has a reader of its own.
    read: Callable[[Fields, str, Splitting], list[Trace]] | None = None
    extras: tuple[str, ...] = ()  # the other columns that are read
    doubt: str = ""  # a warning about the user's flags

    def used(self) -> list[str]:
        """Return the columns that are read, if a row has them."""
        problem = [*self.problem, *(["input"] if "instruction" in self.problem else [])]
        return [*problem, *self.solutions, *self.id, *self.gold, *self.extras]

    def remark(self) -> str:
        """Return a sentence on the public data set that was recognised, if any."""
        labels = ", so every step is labelled right" if self.is_all_right else ""
        return f"This is the layout of {self.name}{labels}." if self.name else ""


def detect(head: Head, columns: Columns, wants: Wants) -> Layout:
    """Return the layout of a file, or raise InputError if it has two readings."""
    if wants.solutions == "traces":
        layout = _with_its_own_reader(head, columns) or _of_traces(head, columns)
    else:
        layout = replace(_of_samples(head, columns, wants), id=("id", "idx"))
    if not layout.read:
        layout = replace(layout, problem=_problem_columns(head, layout, wants))
    if wants.gold:
        layout = replace(layout, gold=_gold_columns(head, columns, layout, wants))
    return layout


def _with_its_own_reader(head: Head, columns: Columns) -> Layout | None:
    named = columns.reached_by(columns.paths.keys() - {"id", "gold", "group"})
    if not named and published.is_prm800k(head):
        return Layout(
            name="PRM800K",
            read=lambda row, name, _: prm800k_traces(row, name),
            extras=("question", "label"),
        )
    if not named and set(published.PRMBENCH) <= set(head.names) and not head.values("steps"):
        return Layout(
            id=(),
            name="PRMBench",
            read=lambda row, _, splitting: [published.prmbench_trace(row, splitting)],
            extras=published.PRMBENCH,
        )
    if named <= {"input", "label"} and published.is_math_shepherd(head):
        return Layout(
            name="Math-Shepherd",
            read=lambda *arguments: [published.math_shepherd_trace(*arguments)],
            extras=("input", "label"),
        )
    return None


def _of_traces(head: Head, columns: Columns) -> Layout:
    """Return the columns of a file's solutions and their step labels."""
    layout = Layout(solutions=_solution_columns(head, columns))
    layout = replace(layout, labels=_labels_column(head, columns, layout.solutions))
    if columns.solutions:
        layout = replace(layout, form="list")
    if columns.first_error:
        layout = replace(layout, labels="first_error", first_step=columns.first_step)
    elif layout.form == "one":
        layout = _if_published(head, columns, layout)
    labels = head.values(layout.labels)
    is_labelled = bool(labels) or layout.first_step is not None
    if not (columns.steps or columns.solutions):
        _refuse_rivals(head, columns, layout, is_labelled)
    extras = []
    if any(head.any(name, is_chat) for name in layout.solutions):
        extras += [*SYSTEM_COLUMNS, *TOOLS_COLUMNS]
    if layout.form == "one":
        extras += [layout.labels, "analyses", OUTCOME, *(INDICES if is_labelled else ())]
    elif layout.labels in columns.given or any(map(is_nested, labels)):
        extras.append(layout.labels)
    layout = replace(layout, extras=(*extras, *NOTES), doubt=_doubt(head, columns, is_labelled))
    return _with_thoughts(columns, layout, is_labelled)


def _solution_columns(head: Head, columns: Columns) -> tuple[str, ...]:
    """Return the column of each row's one solution: as named, by its usual name, or any chat."""
    if columns.steps or columns.solutions:
        return ("steps" if columns.steps else "solutions",)
    names = [name for name in SOLUTION_NAMES if name != "messages" or not _is_the_prompt(head)]
    names += [name for name in _free(head, columns) if head.any(name, _has_an_assistant)]
    if not head.filled(names) and head.most("answer", lambda v: ambiguity.is_worked(str(v))):
        return ("answer",)
    return head.first_of(dict.fromkeys(names))


def _is_the_prompt(head: Head) -> bool:
    """Return whether a file's `messages` are only the prompts of solutions in another column."""
    chats, replies = head.values("messages"), head.filled(set(SOLUTION_NAMES) - {"messages"})
    if not (chats and replies and all(map(awaits_a_reply, chats))):
        return False
    if not any(map(_has_an_assistant, chats)):
        return True
    if head.filled([*PROBLEM_NAMES, "solution"]):
        return False
    return any(
        texts_in(row.get(name)) not in ([], texts_in(row.get("messages"))[-1:])
        for row in head.rows.values()
        for name in replies
    )


def _has_an_assistant(value: Any) -> bool:
    return is_chat(value) and bool(read_chat(value).turns)


def _free(head: Head, columns: Columns) -> list[str]:
    """Return the columns that have no other part to play, by their names or by the user's flags."""
    taken = _NOT_SOLUTIONS | columns.reached_by(columns.paths) | columns.paths.keys()
    return [name for name in head.names if name not in taken]


def _refuse_rivals(head: Head, columns: Columns, layout: Layout, is_labelled: bool) -> None:
    """Raise InputError if another column could be the solution, or a list could hold several."""
    others = [name for name in _free(head, columns) if name not in layout.solutions]
    if _is_the_prompt(head):
        others = [name for name in others if name != "messages"]
    if head.any("answer", published.has_gsm8k_result):  # this is a reference
        others = [name for name in others if name != "answer"]
    for name in layout.solutions:
        if name != "steps":  # that name says what the column holds, as --steps-column does
            head.check(ambiguity.refuse_two_solutions, name, others)
            # Only step labels, or the name `solution`, show that a list's texts are steps.
            if not (is_labelled or name == "solution") or are_whole(head.values(name), is_labelled):
                head.check(ambiguity.refuse_a_list, name)
        elif all(str(value).isdecimal() for value in head.values(name)):
            for usual in head.filled(n for n in SOLUTION_NAMES if n in others):
                raise InputError(
                    f"'steps' is a number. If {usual!r} is the solution, give --steps-column."
                )


def _doubt(head: Head, columns: Columns, is_labelled: bool) -> str:
    """Return a warning if the user's flag seems to take whole solutions for steps."""
    if columns.steps and are_whole(head.values("steps"), is_labelled):
        return "lists read as steps that may be whole solutions (see --solutions-column)"
    lists = map(parsed, filter(_is_a_list, head.values("solutions")))
    if columns.solutions and are_whole(chain.from_iterable(lists), is_labelled):
        return "inner lists read as steps that may be whole solutions (add [] to the path)"
    return ""


def _labels_column(head: Head, columns: Columns, solutions: tuple[str, ...]) -> str:
    """Return the column of the step labels.

    A `label` may describe the whole solution, or something else, so it is used only if it lists a
    label for each step.
    """
    if names := head.filled(["labels", "step_labels"]):
        return "labels" if columns.labels else names[0]
    rows = () if columns.labels or columns.solutions else head.rows.values()
    for label, solution in ((r.get("label"), r.get(name)) for r in rows for name in solutions):
        with suppress(InputError):
            if isinstance(label, list) or _labels_each_step(label, solution, columns.splitting):
                return "label"
    return "labels"


def _labels_each_step(label: Any, solution: Any, splitting: Splitting) -> bool:
    labels = read_labels(label) if isinstance(label, str) else None
    if not (isinstance(labels, list) and (len(labels) > 1 or label.startswith("["))):
        return False
    if isinstance(solution := parsed(solution), str):
        return any(len(cut(solution, splitting, bare)) == len(labels) for bare in (False, True))
    return isinstance(solution, list) and (is_chat(solution) or len(solution) == len(labels))


def is_nested(labels: Any) -> bool:
    """Return whether `labels` has a list for each solution, as opposed to a flag for each."""
    labels = parsed(labels)
    return isinstance(labels, list) and all(isinstance(each, list | None) for each in labels)


def _if_published(head: Head, columns: Columns, layout: Layout) -> Layout:
    """Return `layout` with what is known of the public data set whose signature it has, if any."""
    if layout.solutions == ("steps",) and published.is_processbench(head):
        if columns.steps not in (None, "steps") or columns.labels or head.values(layout.labels):
            return layout
        notes = {"source": "ProcessBench", "labelled_by": "ProcessBench's human annotators"}
        return replace(layout, labels="label", first_step=0, name="ProcessBench", notes=notes)
    if layout.solutions == ("answer",) and published.is_gsm8k(head):
        layout = replace(layout, name="GSM8K")
        name, signature, labelled_by = "GSM8K", published.GSM8K, "GSM8K's writers"
    elif layout.solutions == ("generated_solution",):
        name, signature = "OpenMathInstruct-2", published.OPENMATHINSTRUCT
        labelled_by = "assumed from the right final answer"
    else:
        return layout
    # Any further column could say that the solutions are a model's attempts.
    if (
        "labels" in head.names
        or set(head.filled(head.names)) - {*_IDS, *columns.paths} != signature
    ):
        return layout
    notes = {"source": name, "labelled_by": labelled_by}
    return replace(layout, name=name, notes=notes, is_all_right=True)


def _with_thoughts(columns: Columns, layout: Layout, is_labelled: bool = False) -> Layout:
    """Have a reply read after the thought that an API returned beside it, unless it has labels."""
    names = {columns.given.get(name, name).rpartition(".")[2] for name in layout.solutions}
    if is_labelled or names.isdisjoint(("response", "completion", "output", "content")):
        return layout
    return replace(layout, has_thoughts=True, extras=(*layout.extras, THOUGHT_NAME))


def _of_samples(head: Head, columns: Columns, wants: Wants) -> Layout:
    """Return the columns of a file's whole solutions, or else of the chat that has the problem."""
    chats = [name for name in ("steps", "messages", "conversations") if head.any(name, is_chat)]
    if not wants.solutions:
        return Layout(solutions=() if head.filled(WORDINGS) else tuple(chats))
    # A first error is counted among the steps of a row's one solution.
    if columns.steps or columns.solutions or columns.first_error:
        layout = _of_traces(head, columns)
    elif objects := [name for name in head.names if head.any(name, _is_a_flagged_solution)]:
        return Layout(solutions=tuple(objects), form="objects")
    else:
        replies = (name for name in chats if head.any(name, _has_an_assistant))
        layout = Layout(solutions=head.first_of([*SAMPLES_NAMES, *replies]), form="list")
        for name in layout.solutions:
            # TRL's layout has the steps of one solution in `completions`, beside their `labels`.
            if name == "steps" or (name == "completions" and head.values("labels")):
                head.check(ambiguity.refuse_a_list, name)
            if name in ambiguity.REPLIES:
                others = set(SAMPLES_NAMES) & set(ambiguity.REPLIES)
                head.check(ambiguity.refuse_two_solutions, name, sorted(others))
    beside = [
        name
        for name in (*FLAGS, *ANSWERS, *REWARDS)
        if name in columns.given or head.any(name, _is_a_list)
    ]
    return _with_thoughts(
        columns, Layout(solutions=layout.solutions, form=layout.form, extras=tuple(beside))
    )


def _is_a_flagged_solution(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() >= {"solution", "is_correct"}


def _is_a_list(value: Any) -> bool:
    return isinstance(parsed(value), list)


def _problem_columns(head: Head, layout: Layout, wants: Wants) -> tuple[str, ...]:
    """Return the columns of the problem, or none if the chat that is the solution holds it."""
    if wants.problem == "any":
        return tuple(head.filled(WORDINGS))
    names = head.first_of(PROBLEM_NAMES)
    if not names:
        is_the_prompt = "messages" not in layout.solutions and head.any("messages", is_chat)
        return ("messages",) if is_the_prompt else ()
    if names[0] == "problem":
        return names
    solutions = [value for name in layout.solutions for value in head.values(name)]
    if wants.solutions == "traces" and solutions and all(map(_opens_with_a_user, solutions)):
        return ()
    head.check(ambiguity.refuse_two_problems)
    return names


def _opens_with_a_user(value: Any) -> bool:
    return is_chat(value) and any(passage.kind == "user" for passage in read_chat(value).opening)


def _gold_columns(head: Head, columns: Columns, layout: Layout, wants: Wants) -> tuple[str, ...]:
    """Return the columns of the gold answer, among those that are not read as anything else."""
    if columns.gold:
        return ("gold",)
    taken = {*layout.used(), *WORDINGS, *_IDS, *columns.paths}
    taken |= columns.reached_by(["steps", "solutions"])
    solutions = {}
    for place, row in head.rows.items() if wants.solutions else ():
        value = parsed(next(filter(None, map(row.get, layout.solutions)), None))
        if layout.form == "one" or isinstance(value, str) or is_chat(value):
            solutions[place] = "\n\n".join(texts_in(value))
    names = gold_columns(head, [name for name in head.names if name not in taken], solutions)
    if head.rows and not names and wants.solutions == "traces":
        raise InputError(
            f"{next(iter(head.rows))}: the gold answer is missing; the columns are "
            f"{head.names[:20]}. Name its column with --gold-column."
        )
    return names
