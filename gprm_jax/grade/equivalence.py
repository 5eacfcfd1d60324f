"""Deciding whether an answer equals the gold answer, by the rule for the gold's kind.

Only expressions need algebra. That is passed in, so that all else is decided without SymPy.
"""

import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any, Protocol

from gprm_jax.grade.kinds import (
    ABOUT,
    SET,
    Answer,
    Choice,
    Colons,
    Relation,
    Several,
    Solved,
    Value,
    Words,
    is_label,
    parse,
)
from gprm_jax.grade.notation import latex, spelling

_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(-?) ?(?:\\frac\{(-?\d+)\}\{([1-9]\d*)\}|(\d+) ?/ ?([1-9]\d*))")
_NUMERAL = rf"(?:[-+] ?)?(?:{_NUMBER.pattern}(?: ?/ ?\d+)?|\\frac\{{-?\d+\}}\{{-?\d+\}})"
# These are the ways to write a number with nothing left to work out, and products such as 6(5).
_WORKED_OUT = re.compile(
    rf"(?:{_NUMERAL}|-)?(?:\({_NUMERAL}\))*"
    rf"|(?:{_NUMERAL} ?(?:\\times|\\cdot|\*) ?|-)?10 ?\^ ?(?:\d+|[{{(] ?[-+]?\d+ ?[}})])"
)
_TIME = re.compile(r"\d+(?::[0-5]\d)+(?:\.\d+)?")
_LETTER = re.compile(r"\(? ?([A-Ja-j]) ?\)?")
# A decimal this long stands for the exact value that rounds to it.
_ROUNDED = re.compile(r"-?(?=[0.]*[1-9](?:\.?\d){4})\d*\.\d{6,}")


class Algebra(Protocol):
    """What is asked about expressions in LaTeX. One that cannot be read equals nothing."""

    def is_equal(self, first: str, second: str, /) -> bool:
        """Return whether two expressions are equal for all values of their variables."""

    def factor(self, first: str, second: str, /) -> float:
        """Return the real constant by which two expressions with variables differ, or else 0."""

    def value(self, text: str, point: int = 0, /) -> Fraction | complex | None:
        """Return an expression's value, with an arbitrary number for each variable."""


@dataclass(frozen=True)
class Equivalence:
    """The rules of equality. Where they leave doubt, two answers are not equal."""

    algebra: Algebra

    def is_same(self, gold: str, answer: str) -> bool:
        """Return whether `answer` equals `gold`. There is no time limit."""
        gold, answer = latex(gold), latex(answer)
        if not (gold and answer) or spelling(gold) == spelling(answer):
            return bool(gold and answer)
        wanted, given = parse(gold), parse(answer)
        letter = _LETTER.fullmatch(gold)
        if letter and (letter[1] in "ABCDE" or "(" in gold or isinstance(given, Choice)):
            chosen = _LETTER.fullmatch(given.letter if isinstance(given, Choice) else answer)
            return bool(chosen and chosen[1].upper() == letter[1].upper())
        is_prose = isinstance(wanted, Words) or isinstance(given, Words)
        return (is_prose and _words(gold) == _words(answer)) or self._same(wanted, given)

    def keys(self, answer: str) -> list[str]:
        """Return texts of which equal answers share at least one, and others seldom any."""
        text = latex(answer)
        letter = _LETTER.fullmatch(text)
        return [letter[1].upper() if letter else _words(text), *self._keys(parse(text))]

    def _same(self, gold: Answer, answer: Answer) -> bool:
        match gold, answer:
            case Choice(), Choice():
                return gold.letter == answer.letter and self._same(gold.value, answer.value)
            case Choice(), Value() if answer.text.strip("()") == gold.letter:
                return True
            case Solved(), Solved():
                return _is_one_name(gold.name, answer.name) and self._same(gold.value, answer.value)
            case Several(), Several():
                return self._same_items(gold, answer)
            case _, Several("", forms):  # one value in several forms, as in "1/2, or 0.5"
                are_forms = len(set(forms)) == len(forms) and not _names(forms)
                return are_forms and all(self._same(gold, form) for form in forms)
            case Value(), Solved(name, Value("0")) if re.search(r"\( [a-z] \)|frac", name):
                return False  # f(x) = 0 is how a problem is set
            case Relation(), Relation() if self._same_relation(gold, answer):
                return True
            case Relation(), Solved(name, Value(text)):
                if self._same_relation(gold, Relation(("=",), (name, text))):
                    return True
        match gold, answer:
            case Choice() | Solved(), _:
                return self._same(gold.value, answer)
            case _, Choice() | Solved():
                return self._same(gold, answer.value)
            case Relation(), _:
                return any(self._same(form, answer) for form in self._true_sides(gold))
            case _, Relation():
                return any(self._same(gold, form) for form in self._true_sides(answer))
            case Value(), Value():
                return not _is_left_undone(gold, answer) and self._same_value(gold, answer)
            case Words(), Words():
                return _words(gold.text) == _words(answer.text)
            case (Words(word), Value(text)) | (Value(text), Words(word)):
                # Beside what is surely mathematics, a few letters are a product.
                is_product = re.fullmatch(r"(?:[A-Za-z] ?){2,3}", word)
                return bool(is_product) and self._equal(word, text)
            case (Colons(), _) | (_, Colons()):
                return self._same_colons(gold, answer)
        return False

    def _same_value(self, gold: Value, answer: Value) -> bool:
        """Compare two values. A unit may be left out, but is never converted."""
        if gold.unit and answer.unit:
            return gold.unit == answer.unit and self._equal(gold.amount, answer.amount)
        if self._equal(gold.amount, answer.amount):
            # A bare gold may count per cent, as GSM8K's do, but one below 1 is a share.
            size: Any = abs(self._value(gold.amount) or 0) if answer.unit == "%" else 0
            return not 0 < size < 1
        stated, bare = (gold, answer) if gold.unit else (answer, gold)
        if stated.unit == "%":
            share = _number(stated.amount)
            return self._equal(
                f"({stated.amount})/100" if share is None else str(share / 100), bare.text
            )
        # What looks like a unit may be a product of variables.
        is_product = stated.unit and re.search("[A-Za-z]", bare.text)
        return bool(is_product) and self._equal(stated.text, bare.text)

    def _equal(self, first: str, second: str) -> bool:
        if spelling(first) == spelling(second):
            return True
        for decimal, exact in ((first, second), (second, first)):
            if _ROUNDED.fullmatch(decimal) and not _NUMBER.fullmatch(exact):
                return self._rounds_to(exact, decimal)
        numbers = _number(first), _number(second)
        return self.algebra.is_equal(first, second) if None in numbers else len(set(numbers)) == 1

    def _rounds_to(self, exact: str, decimal: str) -> bool:
        value, rounded = self._value(exact), _number(decimal)
        if value is None or rounded is None or value != self._value(exact, 1):
            return False
        half = Fraction(1, 2 * 10 ** len(decimal.partition(".")[2]))
        gap: Any = abs(value - rounded)
        return gap <= max(half, abs(rounded) / 10**15)  # a float has 15 digits

    def _value(self, text: str, point: int = 0) -> Fraction | complex | None:
        number = _number(text)
        return self.algebra.value(text, point) if number is None else number

    def _same_items(self, gold: Several, answer: Several) -> bool:
        """Compare item by item, in order unless that surely has no meaning. Repeats count."""
        if len(gold.items) != len(answer.items):
            return False
        brackets = {gold.brackets, answer.brackets}
        wanted, given = _names(gold.items), _names(answer.items)
        if wanted and given and brackets <= {"", "()"}:
            return self._can_pair(gold.items, answer.items)
        if given != sorted(given) and all(len(name) == 1 for name in given):
            return False  # nothing says which of the gold's values is whose
        if brackets <= {"", SET} and not (wanted or given):
            if gold.brackets or not any(map(is_label, gold.items)):
                return self._can_pair(gold.items, answer.items)
        elif len(brackets) > 1:
            # Two numbers in brackets may be an interval.
            is_tuple = brackets == {"", "()"} and (gold.brackets or wanted)
            if not (is_tuple or (len(gold.items) > 2 and brackets in ({"", "()"}, {"", "[]"}))):
                return False
        return all(map(self._same, gold.items, answer.items))

    def _can_pair(self, wanted: tuple[Answer, ...], given: tuple[Answer, ...]) -> bool:
        left = list(given)
        for item in wanted:
            if not (found := next((each for each in left if self._same(item, each)), None)):
                return False
            left.remove(found)
        return True

    def _same_colons(self, gold: Answer, answer: Answer) -> bool:
        """Compare times part by part, and ratios by proportion. What could be a time is one."""
        (wanted, unit), (given, other_unit) = _terms(gold), _terms(answer)
        if len(wanted) != len(given) or (unit and other_unit and unit != other_unit):
            return False
        if _TIME.fullmatch(":".join(wanted)) and isinstance(gold, Colons):
            is_time = isinstance(answer, Colons) and _TIME.fullmatch(":".join(given))
            return bool(is_time) and all(map(self._equal, wanted, given))
        if isinstance(gold, Value) and _TIME.fullmatch(":".join(given)):
            return False
        if not all(map(self._value, wanted + given)):  # 0:0 is in proportion to everything
            return all(map(self._equal, wanted, given))
        pairs = zip(wanted[1:], given[1:], strict=True)
        return all(self._equal(f"({a})({given[0]})", f"({b})({wanted[0]})") for a, b in pairs)

    def _same_relation(self, gold: Relation, answer: Relation) -> bool:
        """Return whether two relations have equal sides, or one is the other rearranged."""
        if gold.signs != answer.signs:
            return False
        parts = list(map(parse, gold.sides + answer.sides))
        if all(map(self._same, parts, parts[len(gold.sides) :])):
            return True
        if len(parts) != 4 or not all(isinstance(each, Value) and not each.unit for each in parts):
            return False
        factor = self.algebra.factor(*("({})-({})".format(*each.sides) for each in (gold, answer)))
        return {"=": factor != 0, "≠": abs(factor) == 1}.get(gold.signs[0], factor > 0)

    def _true_sides(self, relation: Relation) -> list[Value]:
        """Return the sides of a chain of equations if every link holds, and otherwise none."""
        sides = [side for side in map(parse, relation.sides) if isinstance(side, Value)]
        if len(sides) < len(relation.sides) or not set(relation.signs) <= {"=", ABOUT}:
            return []
        for sign, (left, right) in zip(relation.signs, pairwise(sides), strict=True):
            is_close = sign == ABOUT and self._rounds_to(left.amount, right.amount)
            if not (is_close or self._same_value(left, right)):
                return []
        # A side without a unit has that of the others.
        return [side for side in sides if side.unit] or sides

    def _keys(self, answer: Answer) -> list[str]:
        match answer:
            case Words(text):
                return [_words(text)]
            case Value(_, amount, unit):
                value = self._value(amount)
                shares = [value / 100] if value and unit == "%" else []
                return [amount.lstrip("+")] if value is None else [*map(_key, [value, *shares])]
            case Colons(terms):
                return self._keys(Value("", "({})/({})".format(*terms)))
            case Choice(letter, stated):
                return [*self._keys(stated), letter]
            case Solved(name, Value(text) as stated) if re.search("[A-Za-z]", text):
                return self._keys(stated) + self._keys(Relation(("=",), (name, text)))
            case Solved(_, stated):
                return self._keys(stated)
            case Relation(_, sides):
                # This ratio is the same however the relation is rearranged or scaled.
                first, second = (self._value("({})-({})".format(*sides), n) for n in (1, 2))
                if first and second and first != second:
                    return [f"relation {_key(first / second)}"]
                return [key for side in sides for key in self._keys(parse(side))]
            case Several(_, items):
                return [" ".join(sorted({self._keys(item)[0] for item in items}))]


def _number(text: str) -> Fraction | None:
    if fraction := _FRACTION.fullmatch(text):
        value = Fraction(int(fraction[2] or fraction[4]), int(fraction[3] or fraction[5]))
        return -value if fraction[1] else value
    return Fraction(text) if _NUMBER.fullmatch(text) else None


def _is_left_undone(gold: Value, answer: Value) -> bool:
    """Return whether `gold` is a plain number and `answer` a calculation, like the problem's."""
    if (number := _number(gold.amount)) is None or _ROUNDED.fullmatch(gold.amount):
        return False
    if gold.unit and set(gold.unit) <= set(re.sub(r"\\[a-z]+", "", answer.amount)):
        return False  # what looks like a unit is a product of variables
    is_whole = number.denominator == 1 and _NUMBER.fullmatch(gold.amount)
    is_division = is_whole and re.fullmatch(r"[^()]*(?:/|frac)[^()]*", answer.amount.strip("-()"))
    return bool(is_division) or not _WORKED_OUT.fullmatch(answer.amount)


def _key(value: Fraction | complex) -> str:
    """Return a whole number's digits, and those of any other that survive its being rounded."""
    if isinstance(value, Fraction) and (value.denominator == 1 or abs(value) > 1e300):
        return hex(int(value))  # Python refuses to write very long numbers in decimal
    return f"{complex(value) + 0j:.4e}"  # the sum turns -0 into 0


def _words(text: str) -> str:
    """Return words without commas and capitals. A symbol, such as M or Co, keeps its case."""
    text = re.sub(r"(?<=[A-Za-z]) ?, ?(?=[A-Za-z])", " ", text)
    word = r"(?<![\\\w])(?=\w{4}|(?=\w*[aeiouAEIOU])\w{3}|N[oO])(?:[A-Z][a-z]+|[A-Z]+)\b"
    return re.sub(word, lambda each: each[0].lower(), spelling(text))


def _terms(answer: Answer) -> tuple[tuple[str, ...], str]:
    """Return the terms and the unit of a time or a ratio, which may be written as a fraction."""
    if isinstance(answer, Value) and (fraction := _FRACTION.fullmatch(answer.text)):
        return (fraction[1] + (fraction[2] or fraction[4]), fraction[3] or fraction[5]), ""
    return (answer.terms, answer.unit) if isinstance(answer, Colons) else ((), "")


def _names(items: tuple[Answer, ...]) -> list[str]:
    """Return the items' names if they name different things, which x_1 and x_2 need not."""
    names = [item.name for item in items if isinstance(item, Solved)]
    return names if len({name.partition(" _")[0] for name in names}) > 1 else []


def _is_one_name(first: str, second: str) -> bool:
    """Return whether two names are equal, where y is short for y(x)."""
    return first in (second, second.partition(" (")[0]) or second == first.partition(" (")[0]
