"""Recognising a row's layout by its fields, and turning it into traces."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import listed, read_indices, read_labels
from gprm_jax.read.files.columns import (
    THOUGHT_COLUMN,
    USUAL_NAMES,
    Columns,
    Fields,
    NamedRow,
    joined,
    usual_name,
)
from gprm_jax.read.layouts.chats import BUDGET, CHAT_COLUMNS, chat_fields, is_chat
from gprm_jax.read.layouts.math_shepherd import is_math_shepherd, math_shepherd_fields
from gprm_jax.read.layouts.prm800k import prm800k_traces
from gprm_jax.text.chat import Conversation, chat_text
from gprm_jax.text.splitting import Splitting, cut
from gprm_jax.text.thoughts import sections
from gprm_jax.text.trace import INDICES, NOTES, Trace

REPLY_COLUMNS = ("response", "completion", "output")  # each holds a model's one reply to a prompt

_ANNOTATION = re.compile(r"<<[^<>]*>>")
_PRMBENCH = ("classification", "idx", "modified_question", "modified_process", "error_steps")
_OUTCOME = "final_answer_correct"


def traces_in(fields: Fields, name: str) -> list[Trace]:
    """Return the traces in a row, whose layout is recognised from its fields.

    A NamedRow is read as its user chose, and is told which columns were used. Raises InputError for
    a faulty row, and Dropped for one that is left out on purpose, such as a screening question.
    """
    row = fields if isinstance(fields, NamedRow) else Columns().renamed(fields)
    splitting = row.columns.splitting
    match fixed_layout(row):
        case "PRM800K":
            row.used += ["question", "label"]
            try:
                return prm800k_traces(row, name)
            except (KeyError, IndexError, TypeError, AttributeError) as error:
                raise InputError(f"not a whole PRM800K row ({error!r}).") from None
        case "PRMBench":
            row.used += _PRMBENCH
            return [prmbench_trace(row, splitting)]
        case "Math-Shepherd":
            row.used += ["input", "label", "id"]
            return [Trace(**math_shepherd_fields(row), id=name, splitting=splitting)]
    match column := solution_column(row):
        case "solutions":
            return _sampled_traces(row, name)
        case "steps" if "label" in row and "final_answer_correct" in row and not row.get("labels"):
            row.used += ["problem", "steps", "label", "id"]
            return [processbench_trace(row, name, splitting)]
        case "generated_solution":
            trace, notes = _own(row, column, name), "assumed from the right final answer"
            return [_right_unless_labelled(trace, row, "OpenMathInstruct-2", notes)]
        case "answer":
            split = row.without("answer")
            split["answer"] = [_ANNOTATION.sub("", step) for step in gsm8k_steps(row["answer"])]
            trace = _own(split, column, name)
            return [_right_unless_labelled(trace, row, "GSM8K", "GSM8K's writers")]
    return [_own(row, column, name)]


def fixed_layout(row: NamedRow) -> Literal["PRM800K", "Math-Shepherd", "PRMBench"] | None:
    """Return the data set whose layout a row has, if that layout has a reader of its own."""
    if row.columns.solutions:
        return None
    if isinstance(row.get("question"), dict) and isinstance(row.get("label"), dict):
        return "PRM800K"
    if is_math_shepherd(row):
        return "Math-Shepherd"
    if "modified_process" in row and row.get("steps") is None:
        return "PRMBench"
    return None


def solution_column(row: NamedRow) -> str:
    """Return the field that holds the solution of a row with no fixed layout.

    Raises InputError if no field clearly does.
    """
    if row.columns.solutions:
        return "solutions"
    if row.get("steps") is not None:
        return "steps"
    usual = [name for name in USUAL_NAMES["steps"] if name in row]
    if row.get("messages"):
        if not (usual or "output" in row) or not _is_the_prompt(row):
            return "messages"
        if not usual:
            return "output"
    if "prompt" in row and isinstance(row.get("completions"), list):
        return "completions"  # TRL's stepwise supervision
    if "generated_solution" in row:
        return "generated_solution"  # OpenMathInstruct-2
    if usual:
        problem_columns(row, usual[0])  # report a fault in the problem first
        return usual_name(row, "steps")
    if is_gsm8k(row):
        return "answer"
    if "instruction" in row and "output" in row:
        return "output"  # Alpaca
    return _chat_column(row) or usual_name(row, "steps")


def problem_columns(row: NamedRow, solution: str) -> list[str]:
    """Return the fields that hold the problem, or none if the solution is a chat that holds it."""
    is_trl = solution == "completions" and isinstance(row[solution], list) and row.get("prompt")
    if is_trl and not row.columns.problem:
        return ["prompt"]
    if row.get("problem"):
        return ["problem"]
    is_filled = any(row.get(name) for name in (*USUAL_NAMES["problem"], "instruction"))
    in_a_chat = solution == "messages" or is_chat(row[solution])
    if in_a_chat and (not is_filled or _opens_with_a_user(row[solution])):
        return []
    if row.keys().isdisjoint(USUAL_NAMES["problem"]):
        if "instruction" in row:
            return ["instruction", "input"]
        if _awaits_a_reply(row.get("messages")):
            return ["messages"]
    return [usual_name(row, "problem")]


def is_gsm8k(row: Fields) -> bool:
    return "question" in row and isinstance(row.get("answer"), str) and "####" in row["answer"]


def gsm8k_steps(answer: str) -> list[str]:
    """Split a GSM8K answer into one step a line, keeping the `<<...>>` calculator annotations."""
    work, _, result = answer.rpartition("####")
    lines = [line.strip() for line in work.splitlines() if line.strip()]
    return [*lines, f"The answer is {result.strip()}."]


def processbench_trace(row: Fields, name: str, splitting: Splitting | None = None) -> Trace:
    """Return the trace of a ProcessBench row.

    The row's `label` is the index of the first wrong step, or -1 if there is none. Steps after the
    first wrong one are left unlabelled.
    """
    count, first = len(Trace.from_dict(row).steps), row.get("label")
    if type(first) is not int or not -1 <= first < count:
        raise InputError(f"'label' is {first!r}, but must be -1 or one of the {count} steps.")
    labels = (
        [True] * count if first < 0 else [*[True] * first, False, *[None] * (count - first - 1)]
    )
    notes = {"source": "ProcessBench", "labelled_by": "ProcessBench's human annotators"}
    return Trace.from_dict(row | notes | {"id": name, "labels": labels}, splitting)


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


def _right_unless_labelled(trace: Trace, row: Fields, source: str, labelled_by: str) -> Trace:
    """Return the trace with every step labelled right, unless its row says something else."""
    if "labels" in row or set(trace.labels) != {None} or row.get("is_correct") is False:
        return trace
    labels = (True,) * len(trace.steps)
    labelled = replace(trace, labels=labels, source=source, labelled_by=labelled_by)
    vars(labelled)["spans"] = trace.spans  # a trace that is built from its steps has none
    return labelled


def read_chat(value: Any) -> Conversation:
    """Return the chat that a column holds, as a list or as text."""
    return Conversation.read(listed(value.strip()) if isinstance(value, str) else value, Counter())


def unsaid_replies(row: NamedRow, names: Iterable[str]) -> list[str]:
    """Return those of `names` that are filled, other than with the chat's last answer."""
    last = "".join(turn.said for turn in read_chat(row["messages"]).turns[-1:])
    return [name for name in names if row.get(name) and str(row[name]).strip() != last]


def _opens_with_a_user(chat: Any) -> bool:
    return any(passage.kind == "user" for passage in read_chat(chat).opening)


def _awaits_a_reply(value: Any) -> bool:
    """Return whether `value` is a chat in which the user spoke last, or the assistant never."""
    return is_chat(value) and ((chat := read_chat(value)).ends_with_the_user or not chat.turns)


def _is_the_prompt(row: NamedRow) -> bool:
    """Return whether a row's `messages` are only the prompt for a solution in another column."""
    if not _awaits_a_reply(row["messages"]):
        return False
    if not read_chat(row["messages"]).turns:
        return True
    has_a_problem = not row.keys().isdisjoint((*USUAL_NAMES["problem"], "instruction"))
    return not has_a_problem and bool(unsaid_replies(row, REPLY_COLUMNS))


def _chat_column(row: Fields) -> str | None:
    """Return the column, of any name, that holds a chat in which the assistant speaks."""
    others = (name for name in row if name not in (*USUAL_NAMES["problem"], *CHAT_COLUMNS))
    chats = [name for name in others if is_chat(row[name]) and read_chat(row[name]).turns]
    if rivals := [name for name in chats if row[name] != row[chats[0]]]:
        raise InputError(
            f"both {chats[0]!r} and {rivals[0]!r} hold a chat. Choose with --steps-column."
        )
    return chats[0] if chats else None


def _sampled_traces(row: NamedRow, name: str) -> list[Trace]:
    """Return a trace for each solution in --solutions-column, with its index added to the id."""
    solutions = listed(row["solutions"])
    if not isinstance(solutions, list) or is_chat(solutions):
        solutions = [solutions]
    labels, traces = _labels_of_each(row, len(solutions)), []
    for index, solution in enumerate(solutions):
        if solution in (None, []) or (isinstance(solution, str) and not solution.strip()):
            row.notes["empty solutions, left out"] += 1
            continue
        one = row.without("labels", "label", "step_labels", "analyses", _OUTCOME, *INDICES)
        one["solutions"] = solution
        if labels:
            one["labels"] = labels[index]
        try:
            traces.append(_own(one, "solutions", f"{name}-{index}"))
        except InputError as error:
            raise InputError(f"solution {index}: {error}") from None
    if not traces:
        raise InputError(f"{row.columns.solutions!r} is empty.")
    return traces


def _labels_of_each(row: NamedRow, count: int) -> list[Any] | None:
    """Return the step labels of each of `count` solutions, if the row has them.

    A right/wrong flag for each whole solution says nothing of its steps.
    """
    labels = listed(row.get("labels"))
    is_nested = isinstance(labels, list) and all(isinstance(each, list | None) for each in labels)
    if is_nested and len(labels) == count:
        return labels
    if row.columns.labels and labels is not None:
        raise InputError(
            f"{row.columns.labels!r} must hold a list of step labels for each of the {count} "
            "solutions."
        )
    return None


def _own(row: NamedRow, column: str, name: str) -> Trace:
    """Return the trace of a row whose solution is a text, a list of steps or a chat in `column`."""
    columns, splitting = problem_columns(row, column), row.columns.splitting
    problem = _problem(row, columns)
    row.used += [*columns, column, "id"]
    if column == "messages" or is_chat(row[column]):
        fields = chat_fields(
            row[column],
            row,
            problem=problem,
            max_characters=row.columns.chat_characters or BUDGET,
            notes=row.notes,
            drop_thoughts=splitting.thoughts == "drop",
        )
        row.used += [each for each in CHAT_COLUMNS if each != "label"]
        if isinstance(fields["steps"], list):  # its thoughts are dealt with, and results may quote
            splitting = splitting.model_copy(update={"thoughts": "split"})
    else:
        fields = {"problem": problem, "steps": _with_its_thought(row, column)}
    separator = (splitting.separator or "").replace("\r\n", "\n")
    if isinstance(text := fields["steps"], str) and separator not in text.replace("\r\n", "\n"):
        row.notes[f"texts in which the separator {separator!r} does not occur"] += 1
    if "labels" not in fields:
        fields["labels"] = _labels(row, fields["steps"])
    fields |= dict.fromkeys(INDICES) if fields["labels"] is None else _indices(row)
    fields["analyses"] = listed(row.get("analyses"))
    row.used += ["analyses", *NOTES, *(INDICES if fields["labels"] else ())]
    # A user's metadata column, such as `source`, may hold any type. Keep it as JSON text instead
    # of refusing the row.
    odd = [note for note in NOTES if not isinstance(row.get(note), str | None)]
    notes = {note: json.dumps(row[note], ensure_ascii=False, default=str) for note in odd}
    fields[_OUTCOME] = _outcome(row)
    return Trace.from_dict(row | fields | notes | {"id": name}, splitting)


def _outcome(row: NamedRow) -> bool | None:
    """Return a row's flag for its final answer, which a table may hold as text or as a number."""
    if row.get(_OUTCOME) is None:
        return None
    try:
        [flag] = read_labels([row[_OUTCOME]])
    except InputError:
        row.notes[f"values of {_OUTCOME!r} that are neither true nor false, ignored"] += 1
        return None
    row.used.append(_OUTCOME)
    return flag


def _indices(row: NamedRow) -> Fields:
    """Return a row's fields that point at steps, which a table holds as text."""
    start = row.get("rewritten_from")
    start = int(start) if isinstance(start, str) and start.isdecimal() else start
    lists = {name: read_indices(row.get(name)) for name in ("targets", "wrong_verdicts")}
    return lists | {"rewritten_from": start}


def _problem(row: NamedRow, columns: list[str]) -> Any:
    """Return the problem that `columns` hold, or None if there are no columns."""
    if len(columns) != 1:
        return joined(map(row.get, columns)) if columns else None
    problem = listed(row[columns[0]])
    is_text = isinstance(problem, str)
    return chat_text(problem, row.notes) if not is_text and is_chat(problem) else problem


def _with_its_thought(row: NamedRow, column: str) -> Any:
    """Return a solution that is no chat, after any thought that an API returned beside it."""
    solution, thought = _steps(listed(row[column])), row.get(THOUGHT_COLUMN)
    if not (isinstance(solution, str) and isinstance(thought, str) and thought.strip()):
        return solution
    name = row.columns.given.get(column, column).rpartition(".")[2]
    is_labelled = _labels(row, solution) is not None  # the labels are for the reply's own steps
    has_a_thought = any(section.is_thought for section in sections(solution))
    if name not in (*REPLY_COLUMNS, "content") or is_labelled or has_a_thought:
        return solution
    row.used.append(THOUGHT_COLUMN)
    return f"<think>\n{thought}\n</think>\n\n{solution}"


def _steps(solution: Any) -> Any:
    """Return a solution that is no chat, after checking that it is not a list of solutions."""
    if isinstance(solution, list) and any(isinstance(each, list | dict) for each in solution):
        raise InputError(
            "'steps' must be a list of texts, or one text. Give the path to the texts with "
            "--steps-column, or with --solutions-column if they are several solutions."
        )
    return solution


def _labels(row: NamedRow, solution: Any) -> object:
    """Return the step labels in a row's `labels` or `label` field, or None if it has none.

    A `label` that is not a list may describe the whole solution, or something else, so it is used
    only if it is a text that lists one label for each step.
    """
    label = row.get("label")
    if "labels" in row or isinstance(label, list):
        row.used.append("labels" if "labels" in row else "label")
        return read_labels(row.get("labels", label))
    if isinstance(label, str):
        with suppress(InputError):
            labels = read_labels(label) or ()
            is_a_list = len(labels) > 1 or label.startswith("[")
            if is_a_list and len(labels) in _step_counts(solution, row.columns.splitting):
                row.used.append("label")
                return labels
    return None


def _step_counts(solution: Any, splitting: Splitting) -> list[int]:
    """Return the numbers of steps that whoever labelled a solution may have seen in it."""
    if isinstance(solution, str):
        return [len(cut(solution, splitting, bare)) for bare in (False, True)]
    return [len(solution)] if isinstance(solution, list) else []
