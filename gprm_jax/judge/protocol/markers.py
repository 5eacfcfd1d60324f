"""Finding verdicts in a model's text, and escaping verdicts and control tokens in a user's text."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from gprm_jax.text.thoughts import END_THINK, THINK, ends_in_thought

# This matches control tokens of any model, so that a text is escaped alike for every tokenizer.
_CONTROL_TOKENS = rf"<\|\w+\|>|{THINK}|{END_THINK}"
_ONE_PASS_HEADING = r"(?i:step (?P<number>[0-9]{1,4})|final answer)\b[-*:.\s]{1,8}"


class Verdict(NamedTuple):
    """A verdict found in a text, with the character span of its marker."""

    correct: bool
    start: int
    end: int


class Wording(NamedTuple):
    """How verdicts are written: a heading, and the markers for a correct and an incorrect step."""

    heading: str
    correct: str
    incorrect: str


def find_verdict(text: str, wording: Wording, in_thought: bool = False) -> Verdict | None:
    """Return the last verdict in `text` outside `<think>` blocks, or None if there is none.

    `in_thought` says that the prompt has already opened such a block.
    """
    verdict = None
    thought_start_seen = False
    for match in _scanner(wording).finditer(text):
        if match[0] == THINK:
            in_thought = thought_start_seen = True
        elif match[0] == END_THINK:
            verdict = verdict if thought_start_seen else None
            in_thought = False
        elif not in_thought:
            side = "incorrect" if match["correct"] is None else "correct"
            verdict = Verdict(side == "correct", *match.span(side))
    return verdict


def heading_of(place: int | None) -> str:
    """Return what stands before a one-pass verdict on a step's index, or on None: the answer."""
    return "Final answer:" if place is None else f"Step {place + 1}:"


def after_thought(text: str, in_thought: bool) -> int:
    """Return the index in `text` at which its last thought is over, or else its length."""
    if ends_in_thought(THINK + text if in_thought else text):
        return len(text)
    return text.rfind(END_THINK) + len(END_THINK) if END_THINK in text else 0


def find_verdicts(
    text: str, wording: Wording, in_thought: bool = False
) -> dict[int | None, Verdict]:
    """Return a one-pass answer's last verdict on each step's index, and on None: the answer."""
    found: dict[int | None, Verdict] = {}
    for match in _verdict_lines(wording).finditer(text, after_thought(text, in_thought)):
        side = "incorrect" if match["correct"] is None else "correct"
        place = int(match["number"]) - 1 if match["number"] else None
        found[place] = Verdict(side == "correct", *match.span(side))
    return found


def before_heading(text: str) -> str:
    """Return the text before a one-pass verdict, less that verdict's heading."""
    return re.sub(rf"{_ONE_PASS_HEADING}\Z", "", text).rstrip("#*- \t\r\n").lstrip("*. \t\r\n")


def find_first_error(text: str, in_thought: bool = False) -> int | None:
    """Return the whole number in a critic's last box, or None if that holds none."""
    _, box, rest = text[after_thought(text, in_thought) :].rpartition("\\boxed{")
    number = re.match(r"\s*([-−]?[0-9]{1,9})\s*\}", rest) if box else None
    return int(number[1].replace("−", "-")) if number else None


def make_inert(text: str, wording: Wording, added_tokens: tuple[str, ...]) -> str:
    """Escape the verdict markers and control tokens in `text`, so that they read as plain text.

    A dot is put after the first character of each: `[·CORRECT]`, `<·|im_end|>`.
    """
    return _marker_starts(wording, added_tokens).sub(lambda start: start[0] + "·", text)


def without_tokens(text: str, added_tokens: tuple[str, ...]) -> str:
    """Escape only a tokenizer's own control tokens in `text`, as `make_inert` does."""
    for token in added_tokens:
        if len(token.strip()) > 1:
            text = text.replace(token, f"{token[0]}·{token[1:]}")
    return text


def _spellings(wording: Wording, side: str) -> str:
    """Return the regular expression for the "correct" or the "incorrect" marker.

    A marker in brackets counts anywhere. A plain word such as Yes counts only after the heading, if
    the protocol has one.
    """
    verdict = getattr(wording, side)
    if verdict[0] + verdict[-1] == "[]":
        return rf"(?P<{side}>\[\*{{0,2}}{re.escape(verdict[1:-1])}\*{{0,2}}\])"
    before = rf"{re.escape(wording.heading)}[\s*]{{0,8}}" if wording.heading else r"(?<!\w)"
    return rf"{before}(?P<{side}>{re.escape(verdict)})(?!\w)"


def _either_verdict(wording: Wording) -> str:
    return f"{_spellings(wording, 'incorrect')}|{_spellings(wording, 'correct')}"


@cache
def _scanner(wording: Wording) -> re.Pattern[str]:
    return re.compile(f"{THINK}|{END_THINK}|{_either_verdict(wording)}")


@cache
def _verdict_lines(wording: Wording) -> re.Pattern[str]:
    """Return the pattern of a line that starts with a heading and has a verdict after it."""
    is_bracketed = wording.correct[0] + wording.incorrect[0] == "[["
    remark = r"[^\n]*?" if is_bracketed else ""  # a plain word must follow at once
    either = _either_verdict(wording._replace(heading=""))
    return re.compile(
        rf"(?m)(?:^|(?<={END_THINK}))[-#*> \t]*{_ONE_PASS_HEADING}{remark}(?:{either})"
    )


@cache
def _marker_starts(wording: Wording, added_tokens: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches the first character of each marker and control token."""
    tokens = [token for token in added_tokens if len(token.strip()) > 1]
    marker = "|".join([_CONTROL_TOKENS, _either_verdict(wording), *map(re.escape, tokens)])
    # `re` skips other text many times faster if a pattern opens with a character class.
    initials = "".join(sorted({text[:1] for text in ("<", *wording, *tokens)}))
    return re.compile(f"[{re.escape(initials)}](?<=(?={marker}).)")
