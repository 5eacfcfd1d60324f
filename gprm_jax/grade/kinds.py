"""Deciding what kind of thing an answer is, from how it is written."""

import re
from dataclasses import dataclass

from gprm_jax.grade.notation import VARIABLE, spelling, without_fonts
from gprm_jax.grade.units import LONG_WORD, split_unit


@dataclass(frozen=True)
class Words:
    """A text that is no mathematics, such as a name, a date, a code or a numeral with its base."""

    text: str


@dataclass(frozen=True)
class Value:
    """A number or an expression, with any unit. `text` includes the unit, and `amount` does not."""

    text: str
    amount: str
    unit: str = ""


@dataclass(frozen=True)
class Colons:
    """A time of day or a ratio."""

    terms: tuple[str, ...]
    unit: str


@dataclass(frozen=True)
class Choice:
    """An option's letter with what it stands for, as in "(B) 37"."""

    letter: str
    value: "Answer"


@dataclass(frozen=True)
class Solved:
    """A name with its value, as in "x = 8", or with its interval, as in "x > 8"."""

    name: str
    value: "Answer"


@dataclass(frozen=True)
class Relation:
    """Equations or inequalities that are not solved, in which "greater" is turned into "less"."""

    signs: tuple[str, ...]
    sides: tuple[str, ...]


@dataclass(frozen=True)
class Several:
    """A tuple, an interval, a matrix, a set, or a list, which has no `brackets`."""

    brackets: str
    items: tuple["Answer", ...]


Answer = Words | Value | Colons | Choice | Solved | Relation | Several
SET, ABOUT = r"\{\}", r"\approx"

# A second letter would make it several choices.
_CHOICE = re.compile(
    r"\(?([A-J])(?:\)|(?<=[A-E])[.:]) +(?!.*\b(?:[A-E]|or)\b|and |.*\([a-j]\))(.+)"
)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})++(?!\d|,\d| ?(?:[)\]]|\\\}))")
_BRACKET = r"(?P<open>\\begin|\\?\{|[(\[]|\\langle)|(?P<close>\\end|\\?\}|[)\]]|\\rangle)"
_BRACKETED = re.compile(r"(\\?\{|[(\[]|\\langle)(.+?)(\\?\}|[)\]]|\\rangle)")
_MATRIX = re.compile(
    r"(?P<factor>[^&+]*?)[(\[]? ?\\begin\{(?:[pb]?matrix|array\} ?\{\w+)\}"
    r"(?P<rows>(?:(?!\\begin).)+?)(?:\\\\ ?)?\\end\{\w+\} ?[)\]]?"
)
_SIGN = r"[=<>≤≥≠]|\\approx|\\in(?![a-z])"
_LESS = {">": "<", "≥": "≤"}
_NAME = re.compile(
    rf"(?:{VARIABLE}(?:\^\{{-1\}})?|(?:(?:m ?)?\\angle ?|\\Delta ?)?[A-Z]{{1,3}}|\\Delta ?[a-z]"
    r"|\| ?[A-Z]{2} ?\||\\overline ?\{[A-Z]{2}\}"  # a segment's length
    r"|\\frac\{d ?\w\}\{d ?\w\}|(?:[A-Za-z][a-z]{3,}|[Ss]um|[Mm]ax|[Mm]in)(?: [a-z]{2,})*)"
    r"(?: ?\((?:-(?=\d))?[\w, ]+\))?"
)
_NO_MATHS = re.compile(
    r"""^(?! [A-Za-z]$ | [b-df-hj-np-tv-z]{2}$ | [xyz]{3}$ )  # these letters are variables,
        (?:[^\W\d_\u0370-\u03ff]|\ )+$                        # and others may be words
      | ^[A-Za-z]+(?:-[A-Za-z]{3,})+$ | ^[A-Z](?:\ ?-\ ?[A-Z]){2,}$  # x-ray, or a route
      | ^\d+(?:-\d+)+$ | ^\d+/\d+/\d+$ | ^0\d+$ | \.\d+\.\d  # a range, a date or a code
      | (?<![_^])[\d.]\ [\d.]  # numbers side by side
      | (?<![\\A-Za-z]) (?!(?<=[\d.])[eE]\d) [A-Za-z]+\d  # H2O, but not 4.5e33
      | \\(?:int|lim|partial) | \\frac\{d(?:\^.*)?\}\{d  # calculus that is still to be done
      | !! | [\d)]' | \\text | \\mbox | \\begin | [^\0-\x7f\u0370-\u03ff]""",
    re.VERBOSE,
)
_BASE = re.compile(r"\d\)?_|^\d[\dA-Za-z]+_\{?[1-3]\d\}?$")
_WORD = re.compile(rf"(?<![\\A-Za-z])[A-Z]?{LONG_WORD}")
_SUBSCRIPT = re.compile(r"(?<=[A-Za-z])_\{(?:[^{}]|\{[^{}]*\})*\}")
_DOTS = re.compile(r" ?\.\.\. ?")


def parse(text: str) -> Answer:
    """Return what kind of answer a text from `latex` is, with its parts."""
    if choice := _CHOICE.fullmatch(text):
        return Choice(choice[1], parse(choice[2]))
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)
    items, separators = _split(text, r"(?:, ?)?\b(?:and|or)\b|[,;]|\\cup(?![a-z])")
    items = [each for item in items for each in _with_each_sign(item)]
    if len(items) == 1:
        return _one(text)
    parts = tuple(map(_one, items))
    is_in_doubt = "or" in "".join(separators) and any(map(is_label, parts))
    # Joined by "and", two inequalities of one variable are no union.
    bounded = [p.name for p in parts if isinstance(p, Solved) and isinstance(p.value, Several)]
    is_in_doubt |= "and" in "".join(separators) and len(set(bounded)) < len(bounded)
    return Words(text) if is_in_doubt or not all(items) else Several("", parts)


def is_label(answer: Answer) -> bool:
    """Return whether `answer` is words or a lone letter, whose place in a list may matter."""
    return isinstance(answer, Words) or (isinstance(answer, Value) and answer.text.isalpha())


def _one(text: str) -> Answer:
    """Return the kind of a text that is no bare list."""
    sides, signs = _split(text, _SIGN)
    if signs:
        return _relation(sides, signs) or Words(text)
    if several := _bracketed(text):
        return several
    amount, unit = split_unit(text)
    terms, colons = _split(amount, ":")
    if colons:
        are_values = all(term.isdecimal() or _is_maths(term) for term in terms)
        return Colons(tuple(terms), unit) if are_values else Words(text)
    return Value(text, amount, unit) if _is_maths(amount) else Words(text)


def _is_maths(text: str) -> bool:
    bare = _SUBSCRIPT.sub("_n", _DOTS.sub("~", text))
    return bool(text) and not (_NO_MATHS.search(bare) or _WORD.search(bare) or _BASE.search(text))


def _with_each_sign(text: str) -> list[str]:
    if text.count(r"\pm") != 1:
        return [text]
    return [re.sub(r"\\pm ?", sign, text) for sign in "+-"]


def _bracketed(text: str) -> Answer | None:
    if matrix := _MATRIX.fullmatch(text):
        factor = matrix["factor"].strip()
        times = "-({})" if factor == "-" else "{1}({0})" if factor else "{}"
        rows = [
            tuple(_one(times.format(entry.strip(), f"({factor})")) for entry in row.split("&"))
            for row in matrix["rows"].split("\\\\")
        ]
        return Several("()", tuple(row[0] if len(row) == 1 else Several("&", row) for row in rows))
    if not (match := _BRACKETED.fullmatch(text)) or not (items := _split(match[2], ",")[0])[0]:
        return None
    brackets = {"{}": SET, r"\langle\rangle": "()"}.get(match[1] + match[3], match[1] + match[3])
    if brackets == SET:
        items = [each for item in items for each in _with_each_sign(item)]
    if len(items) == 1:
        return _one(items[0]) if brackets == SET else None
    return Several(brackets, tuple(map(_one, items)))


def _relation(sides: list[str], signs: list[str]) -> Answer | None:
    if signs == [ABOUT] and not sides[0]:
        return _one(sides[1])
    if not all(sides):
        return None
    if set(signs) <= _LESS.keys():
        sides, signs = sides[::-1], [_LESS[sign] for sign in signs[::-1]]
    if signs == ["="] and _is_name(sides[1], sides[:1]) and not _is_name(sides[0], []):
        sides = sides[::-1]
    if set(signs) <= {"=", ABOUT, r"\in"}:
        name, *forms = sides
        value = Relation(tuple(signs[1:]), tuple(forms)) if forms[1:] else _one(forms[0])
        if _is_name(name, forms):
            return Solved(spelling(name), value)
        names = _bracketed(name)
        if isinstance(names, Several) and isinstance(value, Several):  # as in (x, y) = (1, 2)
            letters = [each.text for each in names.items if isinstance(each, Value)]
            if len(letters) == len(value.items) and all(_is_name(n, forms) for n in letters):
                return Several("()", tuple(map(Solved, map(spelling, letters), value.items)))
    elif set(signs) <= set(_LESS.values()) and (interval := _interval(sides, signs)):
        return interval
    return Relation(tuple(signs), tuple(sides))


def _interval(sides: list[str], signs: list[str]) -> Solved | None:
    """Return the interval in which ascending inequalities put their one name, if they do."""
    if len(sides) == 2 and _is_name(sides[0], []):
        sides, signs = [r"-\infty", *sides], ["<", *signs]
    elif len(sides) == 2:
        sides, signs = [*sides, r"\infty"], [*signs, "<"]
    ends = sides[::2]
    if len(sides) != 3 or not _is_name(sides[1], ends) or any(_is_name(e, []) for e in ends):
        return None
    brackets = "(["[signs[0] == "≤"] + ")]"[signs[1] == "≤"]
    return Solved(spelling(sides[1]), Several(brackets, tuple(map(_one, ends))))


def _is_name(text: str, values: list[str]) -> bool:
    """Return whether `text` names something, and is not itself among the variables of `values`."""
    amounts = " ".join(split_unit(value)[0] for value in values)
    used = re.findall(rf"{VARIABLE}|\\[A-Za-z]+", re.sub(r"[A-Za-z]{4,}", "", amounts))
    is_used = spelling(text) in map(spelling, used)
    return bool(_NAME.fullmatch(without_fonts(text).strip())) and not is_used


def _split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Return the parts of `text` and the separators, of those that stand outside all brackets.

    A text whose brackets do not close in order is one empty part.
    """
    parts, separators, start, depth = [], [], 0, 0
    for token in re.finditer(f"{_BRACKET}|{separator}", text):
        depth += bool(token["open"]) - bool(token["close"])
        if depth < 0:
            break
        if not (depth or token["close"]):
            parts.append(text[start : token.start()].strip())
            separators.append(token[0])
            start = token.end()
    return ([""], []) if depth else ([*parts, text[start:].strip()], separators)
