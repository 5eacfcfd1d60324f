"""Parsing the steps of a GSM8K solution into calculations whose numbers can be changed.

A step is accepted only if it holds one exact calculation, so that a changed number can be carried
through the later steps without adding a second error.
"""

import ast
import operator
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from gprm_jax.read.tally import Dropped

NUMBER = re.compile(r"(?<![\d.])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+")

_LINE = re.compile(
    r"(?P<before>[^<>]*)<<(?P<formula>[-+*/()\d. ]{3,80})=(?P<result>[\d.]+)>>(?P<after>[^<>]*)"
)
_OPERATIONS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_WORDS = {ast.Add: "plus", ast.Sub: "minus", ast.Mult: "times", ast.Div: "over"}
_SIGNS = str.maketrans("x×÷–−", "**/--", "$ ")


@dataclass(frozen=True)
class Calculation:
    """A step with one calculation, whose text is `{lead}{formula} = {unit}{result}{tail}`."""

    lead: str
    formula: str
    unit: str
    result: Fraction
    tail: str

    def __str__(self) -> str:
        return f"{self.lead}{self.formula} = {self.unit}{spell(self.result)}{self.tail}"


class Operation(NamedTuple):
    """One operation of a formula, such as 3, "times", 4, 12."""

    left: Fraction
    word: str
    right: Fraction
    result: Fraction

    def __str__(self) -> str:
        left, right, result = (spell(n, decimals=4) for n in (self.left, self.right, self.result))
        return f"{left} {self.word} {right} is {result}"


def numbers_in(text: str) -> list[Fraction]:
    """Return the numbers written in `text`, in order and without their signs."""
    return [_read(number) for number in NUMBER.findall(text)]


def spell(value: Fraction, decimals: int = 2) -> str:
    """Return a number as text: an integer in full, and any other to at most `decimals` places."""
    return str(value) if value.denominator == 1 else f"{float(value):.{decimals}f}".rstrip("0")


def substitute(text: str, changes: dict[Fraction, Fraction]) -> str:
    """Return `text` with each number that is a key of `changes` replaced by its value."""

    def new(match: re.Match[str]) -> str:
        return spell(changes[old]) if (old := _read(match[0])) in changes else match[0]

    return NUMBER.sub(new, text)


def evaluate(formula: str) -> Fraction | None:
    """Return the exact value of a formula, or None if it has none.

    A formula may hold only numbers, the four arithmetic operations and brackets.
    """
    try:
        return _value(ast.parse(formula, mode="eval").body, [])
    except (SyntaxError, ValueError, KeyError, AttributeError, ZeroDivisionError):
        return None


def operations_in(formula: str) -> list[Operation]:
    """Return the operations of a formula that has a value, in the order in which they are done."""
    done: list[Operation] = []
    _value(ast.parse(formula, mode="eval").body, done)
    return done


def parse(line: str) -> Calculation:
    """Parse a GSM8K step that has one `<<formula=result>>` annotation, or raise Dropped."""
    match = _LINE.fullmatch(line)
    if not match:
        raise Dropped("a step has no single calculation")
    formula, result = match["formula"].replace(" ", ""), evaluate(match["formula"].strip())
    shown = NUMBER.match(match["after"])
    if result is None or result != evaluate(match["result"]) or result != _read(spell(result)):
        raise Dropped("a calculation is rounded or cannot be parsed")
    # The text before "=" must end in the annotation's formula, ignoring spaces and dollar signs.
    said, equals, unit = match["before"].rpartition("=")
    starts = (i for i in range(len(said)) if said[i:].translate(_SIGNS) == formula)
    start = next((i for i in starts if said[i] != " "), None)
    if start is None or not (equals and shown) or unit.strip("$ ") or _read(shown[0]) != result:
        raise Dropped("a step's text and its annotation differ")
    lead, tail = said[:start], match["after"][shown.end() :]
    if "=" in lead + tail or re.search(r"[-+*/\d.]\s*$", lead.removesuffix(". ")):
        raise Dropped("a step's text and its annotation differ")
    return Calculation(lead, formula, unit.strip(), result, tail)


def _value(node: Any, done: list[Operation]) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        return Fraction(str(node.value))
    kind, left, right = type(node.op), _value(node.left, done), _value(node.right, done)
    done.append(Operation(left, _WORDS[kind], right, _OPERATIONS[kind](left, right)))
    return done[-1].result


def _read(number: str) -> Fraction:
    return Fraction(number.replace(",", ""))
