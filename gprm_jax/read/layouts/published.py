"""The layouts of public data sets: the whole signature of each, and how its rows are read."""

import re
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import Fields
from gprm_jax.read.labels import read_labels
from gprm_jax.read.layouts.head import Head
from gprm_jax.text.splitting import Splitting
from gprm_jax.text.trace import Trace

PRMBENCH = ("classification", "idx", "modified_question", "modified_process", "error_steps")
PROCESSBENCH = ("problem", "steps", "label", "final_answer_correct")
GSM8K = {"question", "answer"}
OPENMATHINSTRUCT = {"problem", "generated_solution", "expected_answer", "problem_source"}
ANNOTATION = re.compile(r"<<[^<>]*>>")  # a calculation in GSM8K, such as <<48/2=24>>

_GSM8K_RESULT = re.compile(r"\n#### *-?[\d,.]+\s*\Z")
_SHEPHERD_TAG = re.compile(r"(?<!\S)ки(?!\S)")
_FIRST_STEP = re.compile(r"\bStep 1:")


def is_prm800k(head: Head) -> bool:
    """Return whether the rows have PRM800K's two objects, with the keys that are read in them."""
    has_problems = head.most("question", lambda v: isinstance(v, dict) and "problem" in v)
    return has_problems and head.most("label", lambda v: isinstance(v, dict) and "steps" in v)


def is_processbench(head: Head) -> bool:
    """Return whether `label` is ProcessBench's first wrong step.

    Without the column `generator`, labels of only 0 and 1 could as well rate whole solutions.
    """
    is_an_index = any(str(label) not in ("0", "1") for label in head.values("label"))
    return (
        set(PROCESSBENCH) <= set(head.names)
        and ("generator" in head.names or is_an_index)
        and head.most("label", lambda label: re.fullmatch(r"-1|\d+", str(label)))
    )


def is_gsm8k(head: Head) -> bool:
    """Return whether the answers have calculator annotations, and end in a line with the result."""
    is_annotated = any(ANNOTATION.search(str(answer)) for answer in head.values("answer"))
    return "question" in head.names and is_annotated and head.most("answer", has_gsm8k_result)


def has_gsm8k_result(answer: Any) -> bool:
    """Return whether `answer` is a text whose last line is `####` and a number."""
    return isinstance(answer, str) and bool(_GSM8K_RESULT.search(answer))


def is_math_shepherd(head: Head) -> bool:
    """Return whether `input` has a tag after each step, and there is a `label` for the tags."""
    return "label" in head.names and head.most("input", lambda v: str(v).split()[-1:] == ["ки"])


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
    for field in PRMBENCH:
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


def math_shepherd_trace(row: Fields, name: str, splitting: Splitting) -> Trace:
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
