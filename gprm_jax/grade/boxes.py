"""Finding what a solution puts in \\boxed{…}."""

import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"""(?P<box> (?:\\boxed|\\fbox|\\framebox|\bboxed) \s*+ \{ )
      | \\boxed\ (?P<bare> [^\s$\\{}]++ )
      | \\.  # an escaped brace is no brace
      | [{}]""",
    re.VERBOSE,
)
_NESTING = {"{": 1, "}": -1}

_MATHS_LAYOUT = re.compile(r"\\(?:text\b|[()\[\],; ])|[$*{}]|[^\S\n]")
# What stands between two boxes of one list, without its layout: "cm or x=", or a new bullet.
_BETWEEN_LISTED = re.compile(
    r"""(?: (?:[ckm]?[mg]|s|ft|in)?  # a unit
            \n*+ (?: (?:[,;，、和或]|and|or|maybe|perhaps|\\q?quad) \n*+ )++
          | [,;]? \n -  # numbered lines may be steps, so they are no list
        )
        (?: \\?[A-Za-z]{1,7} (?:_\w)? = )?  # the variable's name
      | \n?  # nothing but layout""",
    re.VERBOSE,
)


class Box(NamedTuple):
    """A box's place in a text, and what it holds."""

    start: int
    end: int
    content: str


def last_boxed(text: str) -> str | None:
    """Return the content of the last \\boxed{…}, or None if there is none or it is unclosed."""
    return last_box(text).content or None


def last_box(text: str) -> Box:
    """Return the last box. It is empty if it is unclosed, and is at the start if there is none.

    Boxes that are listed together, as in "\\boxed{1} and \\boxed{2}", are joined by commas.
    """
    listed: list[Box] = []
    for box in _boxes(text):
        if listed:
            between = _MATHS_LAYOUT.sub("", text[listed[-1].end : box.start])
            if not _BETWEEN_LISTED.fullmatch(between):
                listed.clear()
        listed.append(box)
    if not listed:
        return Box(0, 0, "")
    contents = [box.content for box in listed]
    is_one = len(set(contents)) == 1 or not contents[-1]
    return Box(listed[0].start, listed[-1].end, contents[-1] if is_one else ", ".join(contents))


def _boxes(text: str) -> list[Box]:
    """Return the boxes that hold anything, and then an empty one if the text ends inside a box."""
    boxes, opening, depth = [], None, 0
    for token in _TOKEN.finditer(text):
        if token["box"]:
            opening, depth = token, 1
        elif token["bare"]:
            boxes.append(Box(*token.span(), token["bare"].rstrip(".,")))
        elif opening:
            depth += _NESTING.get(token[0], 0)
            if depth == 0:
                content = text[opening.end() : token.start()].strip()
                boxes.append(Box(opening.start(), token.end(), content))
                opening = None
    unclosed = [Box(opening.start(), len(text), "")] if opening else []
    return [box for box in boxes if box.content] + unclosed
