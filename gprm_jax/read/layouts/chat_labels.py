"""Reading the labels of a chat's steps, from its row or from the assistant's own ratings."""

import re
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.labels import read_labels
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


def turn_labels(given: Any, turns: tuple[Turn, ...]) -> Any:
    """Return a label for each turn if `given` is keyed by message, and otherwise `given` itself.

    AgentProcessBench keys its labels by the index of the assistant's message. There 0 means
    neutral, which leaves the step unlabelled.
    """
    if not isinstance(given, dict):
        return given
    places = {str(index): place for place, turn in enumerate(turns) for index in turn.indices}
    labels: list[bool | None] = [None] * len(turns)
    for index, value in given.items():
        if value is None:
            continue
        if str(index) not in places:
            raise InputError(
                f"the labels have the key {index!r}, but their keys must be the 0-based indices "
                f"of the assistant's messages, which are {', '.join(list(places)[:20])}."
            )
        place = places[str(index)]
        # A turn of several messages is wrong if any of them is.
        if labels[place] is not False:
            [label] = read_labels([value], zero_is_neutral=lambda: True)
            labels[place] = labels[place] if label is None else label
    return labels
