"""Reading Math-Shepherd's layout, in which the labels stand inside the text.

`input` is the problem and its solution, with a tag after each step. `label` is the same text with
+ or - in place of each tag, or else a list of the labels.
"""

import re

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import read_labels
from gprm_jax.read.files.columns import Fields, NamedRow

_TAG = re.compile(r"(?<!\S)ки(?!\S)")
_FIRST_STEP = re.compile(r"\bStep 1:")


def is_math_shepherd(row: NamedRow) -> bool:
    """Return whether a row has this layout, and the user has named no other column for it."""
    text = row.get("input")
    if not (isinstance(text, str) and "label" in row and text.rstrip().endswith("ки")):
        return False
    named = row.columns.reached_by(row.columns.paths.keys() & {"problem", "steps", "labels"})
    return bool(_TAG.search(text)) and named <= {"input", "label"}


def math_shepherd_fields(row: Fields) -> Fields:
    """Return the `problem`, `steps` and `labels` of a row, without the tags."""
    *pieces, _ = _TAG.split(row["input"])
    if not (mark := _FIRST_STEP.search(pieces[0])):
        raise InputError("no 'Step 1:' shows where the problem ends in this Math-Shepherd row.")
    problem, first = pieces[0][: mark.start()], pieces[0][mark.start() :]
    label = row["label"]
    return {
        "problem": problem.strip(),
        "steps": [step.strip() for step in (first, *pieces[1:])],
        "labels": _signs(pieces, label) if isinstance(label, str) else read_labels(label),
    }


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
