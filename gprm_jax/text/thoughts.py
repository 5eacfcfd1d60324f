"""Finding a reasoning model's thoughts in its text, by the tags around them."""

import re
from bisect import bisect_right
from itertools import zip_longest
from typing import NamedTuple

from gprm_jax.text.markdown import fences

THINK, END_THINK = "<think>", "</think>"

_TAG = re.compile(
    r"</?(?:seed:)?think>|</?thinking>|</?thought>|\[/?THINK\]|◁/?think▷"
    r"|<\|(?:begin|end)_of_thought\|>"
    # gpt-oss has no closing tag: its thought lasts until it opens another channel.
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>(?:analysis|final)<\|message\|>"
    r"|<\|end\|>(?=<\|start\|>assistant[^<]{0,99}<\|channel\|>commentary)"
)
_CLOSING = re.compile(r"/|end_of|final|<\|end\|>$")
# Each of these is matched against a tag with the two characters on either side of it.
_QUOTED = re.compile(r"[\s(\[{=,]([`'\"]).*\1\W")
_IN_A_SENTENCE = re.compile(r"[a-z] .* [a-z]")


class Section(NamedTuple):
    """A stretch of a text that lies wholly inside or wholly outside a thought."""

    start: int
    end: int
    is_thought: bool


def without_thought(text: str) -> str:
    """Return what lies outside `<think>`, even if the thought lacks its opening or closing tag."""
    outside = (text[start:end] for start, end, is_thought in sections(text) if not is_thought)
    return "\n".join(filter(None, outside))


def sections(text: str) -> list[Section]:
    """Return the stretches between the tags of thoughts. A tag in fenced code is ordinary text."""
    tags = _tags(text)
    code_edges = [edge for span in fences(text) for edge in span] if tags else []
    found: list[Section] = []
    start, in_thought = 0, False
    for tag in tags:
        # A fence that a thought leaves open must not hide the end of that thought.
        if not in_thought and bisect_right(code_edges, tag.start()) % 2:
            continue
        closes = bool(_CLOSING.search(tag[0]))
        # A chat template may have opened the first thought, in the prompt.
        found.append(Section(start, tag.start(), in_thought or (closes and not found)))
        start, in_thought = tag.end(), not closes
    return [*found, Section(start, len(text), in_thought)]


def _tags(text: str) -> list[re.Match[str]]:
    """Return the tags of thoughts, other than those that the writer only mentions.

    A tag is a mention if it is in quotes. One within a sentence is a mention if the same tag
    follows it, or if every tag is within a sentence.
    """
    tags = [tag for tag in _TAG.finditer(text) if not _stands(_QUOTED, tag)]
    if all(_stands(_IN_A_SENTENCE, tag) for tag in tags):
        return []
    return [
        tag
        for tag, following in zip_longest(tags, tags[1:])
        if not (following and following[0] == tag[0] and _stands(_IN_A_SENTENCE, tag))
    ]


def _stands(surroundings: re.Pattern[str], tag: re.Match[str]) -> bool:
    """Return whether a pattern matches a tag and its surroundings, padded at the text's ends."""
    before = tag.string[max(tag.start() - 2, 0) : tag.start()].rjust(2)
    after = tag.string[tag.end() : tag.end() + 2].ljust(2)
    return bool(surroundings.fullmatch(before + tag[0] + after))


def ends_in_thought(text: str) -> bool:
    """Return whether `text` ends inside an unclosed `<think>` block."""
    return text.rfind(THINK) > text.rfind(END_THINK)
