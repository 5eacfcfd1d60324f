"""Raw PRM800K rows of both phases, as traces with their human labels."""

from typing import Any

from gprm_jax.data.funnel import Dropped
from gprm_jax.judge.trace import Trace

_NOTES: dict[str, Any] = {"source": "PRM800K", "labelled_by": "PRM800K's human labellers"}


def prm800k_traces(row: dict[str, Any], name: str) -> list[Trace]:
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
    """A step that is right but makes no progress, rated 0, is good. A flag means unsure."""
    rating = completion["rating"]
    return None if rating is None or completion.get("flagged") else rating >= 0


def _phase_one(question: dict[str, Any], label: dict[str, Any], name: str) -> list[Trace]:
    """The path that the labeller chose, and a trace that ends in each wrong alternative."""
    problem, traces = question["problem"], []
    steps: list[str] = []
    labels: list[bool | None] = []
    for index, step in enumerate(label["steps"]):
        options, chosen = step["completions"] or [], step["chosen_completion"]
        wrong = (o["text"] for n, o in enumerate(options) if n != chosen and _label(o) is False)
        traces += [
            Trace(
                problem,
                [*steps, text],
                id=f"{name}-{index}-{number}",
                labels=[*labels, False],
                targets=[index],
                **_NOTES,
            )
            for number, text in enumerate(dict.fromkeys(wrong))
        ]
        if chosen is not None:
            steps.append(options[chosen]["text"])
            labels.append(_label(options[chosen]))
        elif written := step["human_completion"]:
            steps.append(written["text"])
            labels.append(None if written.get("flagged") else True)
        else:
            break
    return [Trace(problem, steps, id=name, labels=labels, **_NOTES), *traces] if steps else traces


def _phase_two(question: dict[str, Any], label: dict[str, Any], name: str) -> list[Trace]:
    """The whole solution, labelled up to its first error, where nothing is usually chosen."""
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
