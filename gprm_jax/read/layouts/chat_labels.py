"""Reading the labels of a chat's steps, from its row or from the assistant's own ratings."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.cells import read_labels
from gprm_jax.text.chat import Conversation, Turn

_FIRST_STEP = re.compile(r"(?<!\S)Step 1:")


def rated_fields(chat: Conversation, problem: str | None) -> dict[str, Any] | None:
    """Return the fields of RLHFlow's layout, in which the assistant rates each step + or -.

    The steps are the user's turns, and the first also holds the problem. None means that the chat
    has another layout, even if its single answer happens to be a sign.
    """
    if not all(turn.said in ("+", "-") for turn in chat.turns):
        return None
    first = "\n".join(passage.text for passage in chat.opening if passage.kind == "user")
    if problem and first == problem.strip() and len(chat.turns) == 1:
        return None
    if problem:
        first = first.removeprefix(problem.strip()).strip()
    elif mark := _FIRST_STEP.search(first):
        problem, first = first[: mark.start()].strip(), first[mark.start() :]
    later = ("\n".join(p.text for p in t.passages if p.kind == "user") for t in chat.turns)
    *steps, unrated = first, *later
    if not (problem and all(steps)):
        raise InputError(
            "the assistant only says + or -, as in RLHFlow's layout, where the user's turns are "
            "the steps. Nothing shows where the problem ends and the first step begins: start that "
            "step with 'Step 1:', or name a column that holds the problem with --problem-column."
        )
    labels: list[bool | None] = [turn.said == "+" for turn in chat.turns]
    if unrated:
        steps, labels = [*steps, unrated], [*labels, None]
    return {"problem": problem, "steps": steps, "labels": labels}


def turn_labels(row: Mapping[str, Any], turns: tuple[Turn, ...]) -> Any:
    """Return the labels in `step_labels`, or in `labels` if they are keyed by message, or None.

    AgentProcessBench keys its labels by the index of the assistant's message. There 0 means
    neutral, which leaves the step unlabelled.
    """
    name = "step_labels" if row.get("labels") is None else "labels"
    given = row.get(name)
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except ValueError:
            raise InputError(f"{name!r} is not valid JSON.") from None
    elif isinstance(given, list) and given and all(isinstance(pair, tuple) for pair in given):
        given = dict(given)  # a map in a Parquet file
    if not isinstance(given, dict):
        return (read_labels(given) or None) if name == "step_labels" else None
    places = {str(index): place for place, turn in enumerate(turns) for index in turn.indices}
    labels: list[bool | None] = [None] * len(turns)
    for index, value in given.items():
        if value is None:
            continue
        if str(index) not in places:
            raise InputError(
                f"{name!r} has the key {index!r}, but its keys must be the 0-based indices of the "
                f"assistant's messages, which are {', '.join(list(places)[:20])}."
            )
        place = places[str(index)]
        # A turn of several messages is wrong if any of them is.
        if str(value) not in ("0", "0.0") and labels[place] is not False:
            [labels[place]] = read_labels([value])
    return labels


def has_one_label(row: Mapping[str, Any]) -> bool:
    """Return whether a row labels exactly one step. A bare `label` may describe something else."""
    labels = row.get("labels", row.get("label"))
    if "labels" in row or isinstance(labels, list) or str(labels).startswith("["):
        with suppress(InputError):
            return isinstance(labels := read_labels(labels), list) and len(labels) == 1
    return False
