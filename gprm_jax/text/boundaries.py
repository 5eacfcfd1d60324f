"""Finding where steps start in a text, from its numbering, its paragraphs or its lines."""

import re
from bisect import bisect_right
from itertools import pairwise

from gprm_jax.text.markdown import BLANK_LINE, MASK, Line, is_lead_in, is_title, read_lines

_LINE_END = re.compile(r"\n")

_NUMERALS = "一二三四五六七八九"
_NUMBER = rf"(\d{{1,4}}|[{_NUMERALS}]?十[{_NUMERALS}]?|[{_NUMERALS}])"
# This matches "Step 2", "Step #2", "步骤二" or "第二步", and captures the number.
_STEP = rf"(?:step|步骤|步驟|第(?= ?\w{{1,4}} ?步)) ?#?{_NUMBER}(?:\ufe0f?\u20e3)?(?: ?步)?"
# A step's heading ends in punctuation or at the line's end, unlike "Step 2 is wrong" or "Step 2.1".
_STEP_HEADING = rf"{_STEP}[*_]*+ ?(?:[.)、–—-](?!\d)|[:：\]】]|(?<=步)，|$)"
# What may stand before "Step 2" on its line: emphasis, "#" and emoji, or also a list's marker.
_DECORATION = r"(?:[ \t#*_\[]|\d\ufe0f?\u20e3|[^\w\x00-\x7f“‘（•])*+"
_LIST_MARKER = rf"{_DECORATION}(?:[-+>•]|\d{{1,4}}[.)])?{_DECORATION}"
_STEP_ON_A_LINE = re.compile(rf"(?im)^{_DECORATION}{_STEP_HEADING}")
_STEP_IN_A_LIST = re.compile(rf"(?im)^{_LIST_MARKER}{_STEP_HEADING}")
_STEP_IN_A_HEADING = re.compile(rf"(?im)^#{_DECORATION}{_STEP}(?![.\d])")
_STEP_ANYWHERE = re.compile(
    rf"(?im)(?:^{_LIST_MARKER}|(?<![^\s。])(?:#{{1,6}} )?\*{{0,2}}){_STEP}\*{{0,2}}[:：]"
)
# This matches the plainest of these headings, which anyone who labels a text takes for steps.
_PLAIN_STEP = re.compile(
    r"(?im)^[ \t#*_]*+(?:step|步骤) ?\d++[*_]*+ ?(?:[.)、–—:：-]|$)|(?:step|步骤) ?\d++\*{0,2}[:：]"
)
# This matches "2.", "2)", "(2)" or "二、" at the start of a line.
_NUMBERED = re.compile(rf"(?m)^[*#]*+ ?[(（]?{_NUMBER}(?:[.)][*\s]|[、）])")

# This matches a line that is all bold, perhaps after a list's marker or an emoji.
_BOLD_LINE = re.compile(r"(?:[^\w\s]{1,3} |\d{1,4}[.)] )?(?:\*\*([^*]++)\*\*|__([^_]++)__)")
# This matches a heading with no number, no maths and nothing after a colon.
_EMPTY_HEADING = re.compile(r"#[^\d:：\\$\x00]*+[:：* ]*+")
# This matches a line that is only a tag, such as <answer>, and captures the sign of a closing one.
_LONE_TAG = re.compile(r"\s*<(?:(/|\|end_|[hb]r\b)|\|?[a-z])[\w|/ -]*+>\s*")
# This matches a line of symbols, such as "===", that masks neither maths nor a table.
_ORNAMENT = re.compile(r"[^\w|\x00]+")
# This matches an equation, a result in words, or masked code or maths.
_RESULT = re.compile(r"[=\x00]|\b(?:is|are|equals|makes?|gives?|gets?) \$?-?\d")
_NO_WORDS = f"{MASK} \t\n.,"


def step_starts(text: str, bare: bool = False) -> list[int]:
    """Return the offsets of the steps: at "Step 1:" or numbering, or else paragraphs, or lines.

    With `bare`, only the plainest numbering counts. If there is none, every paragraph or line with
    words is a step, even a heading or a lead-in.
    """
    lines = read_lines(text)
    masked = "\n".join(line.text for line in lines)
    breaks = BLANK_LINE if BLANK_LINE.search(masked) else _LINE_END
    headed, numbered = _headed_starts(masked), list(_NUMBERED.finditer(masked))
    if bare:
        headed = headed if len(_PLAIN_STEP.findall(masked)) > 1 else []
        numbered = [mark for mark in numbered if mark[1].isdecimal()]
    if starts := headed or _numbered_starts(masked, numbered, breaks):
        return _with_their_headings(starts, lines)
    if bare:
        return _bare_starts(masked, breaks)
    starts = _block_starts(lines, by_line=breaks is _LINE_END)
    return starts if len(starts) > 1 else _block_starts(lines, by_line=True)


def paragraph_starts(text: str) -> list[int]:
    """Return the offsets of the paragraphs of `text`, whatever numbering it has."""
    return _block_starts(read_lines(text), by_line=False)


def _headed_starts(text: str) -> list[int]:
    """Return the offsets of the steps headed "Step N", or none if the text has no such headings.

    Any text before step 1 stays with it, so that our step numbers match the writer's.
    """
    marks = list(_STEP_ON_A_LINE.finditer(text))
    # A looser mention may be a plan or a recap, so all of those must count up.
    for pattern in (_STEP_IN_A_HEADING, _STEP_IN_A_LIST, _STEP_ANYWHERE):
        if len(more := list(pattern.finditer(text))) > len(marks) and _counts_up(more):
            marks = more
    if len(marks) < 2:
        return []
    follows_step_one = _number(marks[0]) == 2 and marks[0].start() > 0
    return [0, *(mark.start() for mark in (marks if follows_step_one else marks[1:]))]


def _numbered_starts(text: str, marks: list[re.Match[str]], breaks: re.Pattern[str]) -> list[int]:
    """Return the offsets of a numbered list's items, if the list makes up the whole solution.

    An opening and a conclusion may stand around the list. Otherwise no offsets are returned.
    """
    if not _counts_up(marks):
        return []
    starts = [mark.start() for mark in marks]
    items = (text[a:b].strip() for a, b in pairwise([*starts, len(text)]))
    *sizes, last_size = (len(_bare_starts(item, breaks)) for item in items)
    opening, *rest = breaks.split(text[: starts[0]])
    has_short_opening = not opening or rest == [""]
    has_short_conclusion = last_size <= max(sizes) + 1
    return [0, *starts[1:]] if has_short_opening and has_short_conclusion else []


def _counts_up(marks: list[re.Match[str]]) -> bool:
    """Return whether there are at least two marks, numbered 1, 2, 3 and so on."""
    return len(marks) > 1 and all(_number(mark) == n for n, mark in enumerate(marks, start=1))


def _number(mark: re.Match[str]) -> int:
    """Return a mark's number, which is written in digits or in Chinese numerals."""
    if mark[1].isdecimal():
        return int(mark[1])
    tens, ten, units = mark[1].rpartition("十")
    values = {numeral: value for value, numeral in enumerate(_NUMERALS, start=1)}
    return (10 * values.get(tens, 1) if ten else 0) + values.get(units, 0)


def _with_their_headings(starts: list[int], lines: list[Line]) -> list[int]:
    """Move the start of each step back over any headings that stand directly above it."""
    offsets, moved = [line.start for line in lines], [0]
    for previous, start in pairwise(starts):
        index = bisect_right(offsets, start) - 1
        if offsets[index] == start:
            for above in range(index - 1, -1, -1):
                if offsets[above] <= previous or lines[above].role not in ("heading", "blank"):
                    break
                if lines[above].role == "heading":
                    start = offsets[above]
        moved.append(start)
    return moved


def _bare_starts(text: str, breaks: re.Pattern[str]) -> list[int]:
    """Return the offsets of the pieces between `breaks`, other than those with no words."""
    cuts = [0, *(match.start() for match in breaks.finditer(text)), len(text)]
    return [a for a, b in pairwise(cuts) if not a or text[a:b].strip(_NO_WORDS)]


def _block_starts(lines: list[Line], by_line: bool) -> list[int]:
    """Return the offsets of the paragraphs, or lines, that start a step.

    Rules, code, display maths and closing tags stay with what precedes them. Headings, lead-ins and
    opening tags stay with what follows them.
    """
    starts, is_unfinished = [0], True
    blocks = _blocks(lines, by_line)
    # A last heading heads nothing, so it is a step only if it has a result, as "#### 72" does.
    if blocks and _is_heading(blocks[-1]) and _EMPTY_HEADING.fullmatch(blocks[-1][0].text):
        blocks.pop()
    for block in blocks:
        if len(block) == 1 and _is_prose(block[0]):  # for speed, since most blocks are
            if not is_unfinished:
                starts.append(block[0].start)
            is_unfinished = False
            continue
        if not is_unfinished and any(_can_start_a_step(line.text) for line in block):
            starts.append(block[0].start)
        is_unfinished = (
            _is_heading(block) or _only_leads_in(block) or _is_opening_tag(block[-1].text)
        )
    return starts


def _is_prose(line: Line) -> bool:
    """Return whether a line is plainly no heading, lead-in, tag or ornament."""
    return line.role == "text" and line.text[0].isalnum() and line.text[-1] not in ":：*_ \t"


def _only_leads_in(block: list[Line]) -> bool:
    """Return whether a block announces the next one, and has no result of its own to be judged."""
    return is_lead_in(block[-1].text) and not any(_RESULT.search(line.text) for line in block)


def _can_start_a_step(line: str) -> bool:
    """Return whether a line is more than an ornament, a closing tag, code or display maths."""
    if _LONE_TAG.fullmatch(line):
        return _is_opening_tag(line)
    return bool(line.strip(_NO_WORDS)) and not _ORNAMENT.fullmatch(line)


def _is_opening_tag(line: str) -> bool:
    tag = _LONE_TAG.fullmatch(line)
    return bool(tag and not tag[1])


def _blocks(lines: list[Line], by_line: bool) -> list[list[Line]]:
    """Group the lines into paragraphs, or singly, leaving out blank lines and rules."""
    blocks: list[list[Line]] = []
    after_break = True
    for line in lines:
        if line.role in ("blank", "rule"):
            after_break |= line.role == "blank"
            continue
        opens_section = line.role == "heading" and line is not lines[-1]
        if not blocks or (line.role != "inner" and (after_break or by_line or opens_section)):
            blocks.append([])
        blocks[-1].append(line)
        after_break = False
    return blocks


def _is_heading(block: list[Line]) -> bool:
    """Return whether a block is only a heading, or a title in bold that serves as one."""
    first, *rest = block
    if first.role == "heading":
        return all(line.role == "inner" for line in rest)
    bold = _BOLD_LINE.fullmatch(first.text.strip())
    return bool(bold and not rest and is_title(bold[1] or bold[2]))
