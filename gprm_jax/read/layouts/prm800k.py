"""Turning raw PRM800K rows, from either collection phase, into traces with human labels."""

from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.tally import Dropped
from gprm_jax.text.trace import Trace

_NOTES: dict[str, Any] = {"source": "PRM800K", "labelled_by": "PRM800K's human labellers"}


def prm800k_traces(row: dict[str, Any], name: str) -> list[Trace]:
    """Return the traces in a PRM800K row, or raise Dropped if the row is unfit for training."""
    try:
        return _traces(row, name)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(f"not a whole PRM800K row ({error!r}).") from None


def _traces(row: dict[str, Any], name: str) -> list[Trace]:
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


def _label(completion: dict[str, Any]) -> bool | None:
    """Return the label of a rated step, or None if it is unrated or flagged as unsure.

    A rating of 0 (correct, but no progress) counts as right.
    """
    rating = completion["rating"]
    return None if rating is None or completion.get("flagged") else rating >= 0


def _phase_one(question: dict[str, Any], label: dict[str, Any], name: str) -> list[Trace]:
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
                known: dict[str, Any] = {"id": f"{name}-{index}-{number}", "targets": [index]}
                traces.append(Trace(question["problem"], steps, labels=labels, **known, **_NOTES))
        if not taken:
            break
        path.append(taken)
    return traces


def _phase_two(question: dict[str, Any], label: dict[str, Any], name: str) -> list[Trace]:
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
    return [Trace(question["problem"], steps, id=name, labels=labels, **_NOTES)] if steps else []
