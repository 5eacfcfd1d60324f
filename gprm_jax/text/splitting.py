"""Splitting a solution into steps: its thoughts, a user's separator and the merging of steps."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from pydantic import Field, PositiveInt

from gprm_jax.settings import Settings
from gprm_jax.text.boundaries import paragraph_starts, step_starts
from gprm_jax.text.markdown import Span, trimmed
from gprm_jax.text.thoughts import Section, sections, without_thought


class Splitting(Settings):
    """How the text of a solution is split into steps."""

    thoughts: Literal["split", "drop"] = "split"  # `split` a thought by paragraph, or `drop` it
    separator: str | None = Field(default=None, min_length=1)  # literal text that ends a step
    max_steps: PositiveInt | None = None  # neighbouring steps are merged to leave at most this many


class Step(NamedTuple):
    """A step, with its span in the text that it was cut from, if there was one."""

    text: str
    span: Span | None = None
    gap: str | None = "\n\n"  # the text before it in a merged step; None across a thought's edge


def split_steps(solution: str, splitting: Splitting | None = None) -> list[str]:
    """Split a solution at "Step 1:" or numbering, or else at blank lines, or else at line ends.

    A thought is split by paragraph. Code, tables and display maths are never split.
    """
    splitting = splitting or Splitting()
    steps = cut(solution, splitting)
    return [merged(steps[group]).text for group in groups(steps, splitting.max_steps)]


def cut(solution: str, splitting: Splitting, bare: bool = False) -> list[Step]:
    """Return the steps of a text, before any are merged. Their line ends are LF.

    With `bare`, a thought's tags are ordinary text, and a heading or a lead-in can be a step.
    """
    text = solution.replace("\r\n", "\n")
    # These are the offsets in `text` of the line ends that are one character longer in `solution`.
    shortened = [end.start() - n for n, end in enumerate(re.finditer("\r\n", solution))]
    steps = []
    for section in [Section(0, len(text), is_thought=False)] if bare else sections(text):
        if section.is_thought and splitting.thoughts == "drop":
            continue
        previous_end: int | None = None
        for start, end in _pieces(text, section, splitting.separator, bare):
            start, end = span = trimmed(text, start, end)
            if start < end:
                if shortened:
                    span = start + bisect_left(shortened, start), end + bisect_left(shortened, end)
                gap = None if previous_end is None else text[previous_end:start]
                steps.append(Step(text[start:end], span, gap))
                previous_end = end
    return steps


def listed_steps(texts: Sequence[str], splitting: Splitting) -> list[Step | None]:
    """Return the steps of a solution given as a list, with None for each that is dropped whole."""
    if splitting.thoughts == "split":
        return [Step(text) for text in texts]
    steps: list[Step | None] = []
    in_thought = False
    for text in texts:
        whole = f"<think>\n{text}" if in_thought else text
        in_thought = sections(whole)[-1].is_thought
        rest = without_thought(whole)
        if rest == text:
            steps.append(Step(text))
        else:
            steps.append(Step(rest.strip()) if rest.strip() else None)
    return steps


def groups(steps: Sequence[Step], max_steps: int | None) -> list[slice]:
    """Divide `steps` into at most `max_steps` runs of neighbours, of about equal number.

    No run crosses the edge of a thought, if `max_steps` allows that.
    """
    if max_steps is None or len(steps) <= max_steps:
        return [slice(n, n + 1) for n in range(len(steps))]
    edges = {n for n, step in enumerate(steps) if n and step.gap is None}
    if len(edges) >= max_steps:
        edges = set()
    others = [n for n in range(1, len(steps)) if n not in edges]
    runs = max_steps - len(edges)
    starts = sorted([0, *edges, *(others[n * len(others) // runs] for n in range(1, runs))])
    return [slice(a, b) for a, b in pairwise([*starts, len(steps)])]


def merged(steps: Sequence[Step]) -> Step:
    """Return neighbouring steps as one."""
    first, last = steps[0], steps[-1]
    rest = (("\n\n" if step.gap is None else step.gap) + step.text for step in steps[1:])
    span = (first.span[0], last.span[1]) if first.span and last.span else None
    return Step(first.text + "".join(rest), span)


def _pieces(text: str, section: Section, separator: str | None, bare: bool) -> list[Span]:
    """Return the spans of the steps in one section of `text`, with the white space around them."""
    offset, part = section.start, text[section.start : section.end]
    separator = (separator or "").replace("\r\n", "\n")
    if separator and (separator in part or not section.is_thought):
        spans = []
        for piece in part.split(separator):
            spans.append((offset, offset + len(piece)))
            offset += len(piece) + len(separator)
        return spans
    offset, part = trimmed(text, section.start, section.end)[0], part.strip()
    starts = paragraph_starts(part) if section.is_thought else step_starts(part, bare)
    return [(offset + start, offset + end) for start, end in pairwise([*starts, len(part)])]
