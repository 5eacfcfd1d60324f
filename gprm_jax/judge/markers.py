"""Finding verdicts in a model's text, and disarming them in a user's."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"

# Any model's control tokens, so that a text is treated alike whichever tokenizer reads it.
_CONTROL_TOKENS = rf"<\|\w+\|>|{THINK}|{END_THINK}"


class Verdict(NamedTuple):
    correct: bool
    start: int
    end: int


def find_verdict(text: str, correct: str, incorrect: str, in_thought: bool) -> Verdict | None:
    """The last verdict outside `<think>`. `in_thought` says that the prompt has opened one."""
    verdict = None
    thought_start_seen = False
    for match in _scanner(correct, incorrect).finditer(text):
        if match[0] == THINK:
            in_thought = thought_start_seen = True
        elif match[0] == END_THINK:
            verdict = verdict if thought_start_seen else None
            in_thought = False
        elif not in_thought:
            verdict = Verdict(match["correct"] is not None, *match.span())
    return verdict


def ends_in_thought(text: str) -> bool:
    return text.rfind(THINK) > text.rfind(END_THINK)


def make_inert(text: str, verdicts: tuple[str, ...], added_tokens: tuple[str, ...]) -> str:
    """Put a dot after the first character of each marker: `[·CORRECT]`, `<·|im_end|>`."""
    return _marker_starts(verdicts, added_tokens).sub(r"\g<0>·", text)


def _spellings(verdict: str) -> str:
    """A verdict as it is, or with bold type just inside its brackets."""
    if verdict[0] + verdict[-1] == "[]":
        return rf"\[\*{{0,2}}{re.escape(verdict[1:-1])}\*{{0,2}}\]"
    return rf"(?<!\w){re.escape(verdict)}(?!\w)"


@cache
def _scanner(correct: str, incorrect: str) -> re.Pattern[str]:
    return re.compile(
        f"{THINK}|{END_THINK}|{_spellings(incorrect)}|(?P<correct>{_spellings(correct)})"
    )


@cache
def _marker_starts(verdicts: Sequence[str], added_tokens: Sequence[str]) -> re.Pattern[str]:
    tokens = [re.escape(token) for token in added_tokens if len(token.strip()) > 1]
    return re.compile(f"(?={'|'.join([_CONTROL_TOKENS, *map(_spellings, verdicts), *tokens])}).")
