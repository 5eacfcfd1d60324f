"""The structure of a Markdown text with LaTeX in it: its code, its maths and each line's role."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from markdown_it import MarkdownIt

MASK = "\0"
BLANK_LINE = re.compile(r"\n[ \t]*+\n")

Span = tuple[int, int]
# An "inner" line continues a list item, a table, indented code or an underlined heading.
Role = Literal["text", "blank", "rule", "heading", "inner"]

# Models often put a fence at the end of a line of text, where Markdown does not allow one.
_LATE_FENCE = re.compile(r"(?m)^([^`\n]*)[^`\n](?=`{3,}+\w*+[ \t]*+$)")
# This matches a line that opens or closes a block of code, and captures its indent, marks and rest.
_FENCE = re.compile(r"(?m)^([ \t]*+)(`{3,}+(?!.*`)|~{3,}+)(.*)")
_LANGUAGE = re.compile(r"\w+\s*")
# This matches the break before a paragraph that does not start as a line of code would.
_END_OF_CODE = re.compile(r"\n[ \t]*+\n(?![\sa-z_@})\]/<]|#[^#])")
# This matches a line in which "#" means "the number of", or that holds a calculation.
_NO_HEADING = re.compile(r"^\s*+# (?:of |[^:=]*+=)|\d ?[-+*/×÷−] ?\d++[^=]{0,40}= ?-?\d")
_MATHS_MARK = re.compile(r"`[^`\n]++`|\\\\|\$\$|\\[\[\]]|\\(?:begin|end)(\{[\w*]+\})")
_COMMAND = re.compile(r"\\[a-zA-Z]++(?:\{[^{}]*+\})?")
# This matches three words in a row, or a line that has a word and nothing of a formula.
_PROSE = re.compile(r"(?m)\b(?:[^\W\d_]{2,}+,? ){2}[^\W\d_]{2}|^(?!.*[=&\\^+]).*[^\W\d_]{3}")
# This matches a whole formula on a line, but not the words between two, as in "$$ and so $$".
_FORMULA = re.compile(r"(?m)\$\$(?:[^\s$,.][^$\n]*+| [^$\n=]*+=[^$\n]*+)(?<!\w\w )\$\$[ .,]*+$")
# This matches a row of a table, and captures its first two cells.
_TWO_CELLS = re.compile(r"(?m)^([ \t]*+\|?+[^|\n]*+\|[^|\n]*+\|?).*")
_HEADING = re.compile(r"#{1,6}(?:[ \t]|$)")
# This matches a line that only the parser can place: one that is indented, a rule, an underline,
# the line under a table's header, or a list's item that opens another list.
_MARKUP = re.compile(
    r"(?m)^(?:[ \t]++[^\n]|[-=*_|:][-=*_|: \t]*+$|(?:(?:[-+*]|\d++[.)])(?:[ \t]++|$)){2})"
)
# This matches the end of a blank line, after which the parser has no need of any earlier line.
_FRESH_START = re.compile(r"(?<=\n)\n(?=[^ \t\n|][^\n|]*+(?!\|))")
# This matches lines of prose, of which the parser needs only the first two and the last two.
_PLAIN_RUN = re.compile(r"(?m)^(?:(?:[^-+*=_#|:\d\s]|\d++(?![.)]\s))[^\n|]*+\n){5,}+")


class Line(NamedTuple):
    """A line of a text, with its offset. Code, display maths and tables are masked in `text`."""

    start: int
    text: str
    role: Role


def read_lines(text: str) -> list[Line]:
    """Return the lines of `text`, in which a fenced or maths block counts as part of one line."""
    text = _masked(text, fences(text))
    text = _masked(text, _display_maths(text)).replace("\r", " ")
    lines = text.split("\n")
    roles: list[Role] = ["text" if line.strip() else "blank" for line in lines]
    if numbers := _worth_parsing(text):
        parsed = _parsed([lines[n] for n in numbers], [roles[n] for n in numbers])
        for n, (line, role) in zip(numbers, parsed, strict=True):
            lines[n], roles[n] = line, role
    for n, line in enumerate(lines if "#" in text else ()):
        if _HEADING.match(line) and not _NO_HEADING.search(line):
            roles[n] = "heading"
    return list(map(Line, _line_starts(lines), lines, roles))


def _worth_parsing(text: str) -> list[int]:
    """Return the numbers of the lines on which any line's role depends. The parser is slow."""
    numbers: list[int] = []
    first = 0
    for part in _FRESH_START.split(text) if _MARKUP.search(text) else ():
        end = first + part.count("\n") + 1
        if _MARKUP.search(part):
            done = 0
            for run in _PLAIN_RUN.finditer(part):
                top = first + part.count("\n", done, run.start())
                numbers += range(first, top + 2)
                first, done = top + run[0].count("\n"), run.end()
                numbers += range(first - 2, first)
            numbers += range(first, end)
        first = end
    return numbers


def _parsed(lines: list[str], roles: list[Role]) -> Iterator[tuple[str, Role]]:
    """Yield each line, masked if it is in a table, with its role, which so far is text or blank."""
    # The parser pads every row of a table to the header's width, which takes quadratic time.
    for token in _parser().parse(_TWO_CELLS.sub(r"\1", "\n".join(lines))):
        if not token.map:
            continue
        first, end = token.map
        inner: Iterable[int] = ()
        if token.type == "table_open":
            rows = [n for n in range(first, end) if "|" in lines[n]]
            inner = rows[1:]
            for n in rows:
                lines[n] = "|" * len(lines[n])
        elif token.type == "list_item_open" and token.level == 1:
            # Markdown lets an unindented line continue an item, which writers seldom intend.
            margin = _indent(lines[first])
            inner = [n for n in range(first + 1, end) if _indent(lines[n]) > margin]
        elif token.level:
            continue
        elif token.type == "code_block":
            # Without a lead-in, indented lines are more often prose than code.
            if any(map(is_lead_in, lines[max(first - 2, 0) : first])):
                inner = range(first, end)
        elif token.type == "heading_open" and token.markup[0] == "#":
            roles[first] = "text" if _NO_HEADING.search(lines[first]) else "heading"
        elif token.type == "heading_open" and end == first + 2 and is_title(lines[first]):
            roles[first], inner = "heading", [first + 1]
        elif token.type in ("hr", "heading_open"):  # dashes under a statement are meant as a rule
            roles[end - 1] = "rule"
        for n in inner:
            if roles[n] != "blank":
                roles[n] = "inner"
    return zip(lines, roles, strict=True)


def is_lead_in(line: str) -> bool:
    """Return whether `line` ends with a colon, and so announces what follows it."""
    return line.rstrip("*_ \t").endswith((":", "："))


def is_title(words: str) -> bool:
    """Return whether `words` could name a section, being no sentence, equation or result."""
    is_statement = words.rstrip().endswith((".", "!", "。")) or "=" in words.partition(":")[0]
    return any(map(str.isalpha, words)) and not is_statement and "\\boxed" not in words


def trimmed(text: str, start: int, end: int) -> Span:
    """Return a span less the white space at its two ends."""
    rest = text[start:end].lstrip()
    start = end - len(rest)
    return start, start + len(rest.rstrip())


def fences(text: str) -> Iterator[Span]:
    """Yield the span of each fenced block of code that is closed, or else names its language.

    A block that is not closed ends where the prose goes on.
    """
    if "```" not in text and "~~~" not in text:
        return
    text = _LATE_FENCE.sub("\\1\n", text.replace("\r", " "))
    after_block = 0  # the start of the line after the last block
    for fence in _FENCE.finditer(text):
        indent, marks, language = fence.groups()
        if (start := fence.start()) < after_block:
            continue
        above = text[text.rfind("\n", 0, max(start - 1, 0)) + 1 : start]
        if len(indent.expandtabs(4)) > 3 and start > after_block and above.strip(" \t\n"):
            continue  # it continues a paragraph
        later = _FENCE.finditer(text, fence.end())
        ends = (each for each in later if each[2].startswith(marks) and not each[3].strip(" \t"))
        closing = next(ends, None)
        after_block = (closing.end() if closing else len(text)) + 1
        if not (closing or language.strip().isalnum()):
            return
        # Markdown lets a block that was left open run on to the end of the next one.
        inside = _FENCE.finditer(text, fence.end(), after_block)
        reopened = (
            each.start()
            for each in inside
            if (each[1], each[2]) == ("", marks) and _LANGUAGE.fullmatch(each[3])
        )
        for top, below in pairwise([start, *reopened, after_block]):
            top, stop = top + len(indent) * (top == start), below - 1
            is_closed = closing and below == after_block
            prose = None if is_closed else _END_OF_CODE.search(text, top, stop)
            yield top, prose.start() if prose else stop


def _display_maths(text: str) -> Iterator[Span]:
    """Yield the span of each closed block of display maths. Spans may overlap."""
    opened: defaultdict[str, list[int]] = defaultdict(list)
    for mark in _MATHS_MARK.finditer(text):
        # Opening and closing marks share a key: the environment's name, or the opening mark.
        starts = opened[mark[1] or mark[0].replace("]", "[")]
        if mark[0] == "$$":
            if starts and _is_maths(text, start := starts.pop(), mark.start()):
                yield start, mark.end()
            else:
                starts.append(mark.start())
        elif mark[0].startswith(("\\[", "\\begin")):
            starts.append(mark.start())
        elif starts:
            start = starts.pop()
            if mark[0] == "\\]":
                starts.clear()  # these do not nest, so any earlier one was a stray
                if _is_stray_bracket(text, start, mark.start()):
                    continue
            yield start, mark.end()


def _is_maths(text: str, opening: int, closing: int) -> bool:
    """Return whether two `$$` enclose maths, as opposed to the first being a stray one in prose."""
    inside = text[opening + 2 : closing]
    if "\n" not in inside:
        return True
    if inside.endswith("\n") and _FORMULA.match(text, closing):
        return False  # the second opens a formula of its own
    is_set_apart = text[opening - 1 : opening] in "\n" and not BLANK_LINE.search(inside)
    return is_set_apart or not _has_prose(inside)


def _is_stray_bracket(text: str, opening: int, closing: int) -> bool:
    """Return whether a bracket opens no maths, since paragraphs of prose precede its closing."""
    paragraphs = BLANK_LINE.split(text[opening + 2 : closing])
    return any(map(_has_prose, paragraphs[1:-1]))


def _has_prose(text: str) -> bool:
    return bool(_PROSE.search(_COMMAND.sub(r"\\", text)))


@cache
def _parser() -> MarkdownIt:
    rules = ["code", "heading", "hr", "lheading", "list", "table"]
    parser = MarkdownIt("zero").enable(rules).disable(["inline", "text_join"])
    parser.parse("a")  # it compiles its rules on first use, which threads must not do at once
    return parser


def _masked(text: str, spans: Iterable[Span]) -> str:
    """Return `text` with every character in `spans` replaced by `MASK`."""
    parts, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            parts += [text[done:start], MASK * (end - max(start, done))]
            done = end
    return "".join(parts) + text[done:]


def _line_starts(lines: list[str]) -> list[int]:
    return [0, *accumulate(len(line) + 1 for line in lines)]


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))
