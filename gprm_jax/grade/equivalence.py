"""Deciding with math-verify whether two answers are mathematically equivalent.

Run as a program, this is `Grader`'s worker. It answers each JSON line on standard input,
`[seconds, answer]` or `[seconds, gold, answer]`, with its `reply`.
"""

import json
import logging
import re
import signal
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Any

import math_verify
import sympy

from gprm_jax.grade.notation import latex, spelling, without_fonts
from gprm_jax.grade.units import have_different_units, number_before_symbol, without_unit
from gprm_jax.grade.values import value_keys

# math-verify would read 4.5e33 as 4.5 × e × 33.
_E_NOTATION = re.compile(r"(-?\d+(?:\.\d+)?)[eE]\+?(-?\d+)")
# A choice with its value, as in "(B) 37". A second letter would make it several choices.
_CHOICE = re.compile(r"\(?(?P<letter>[A-E])[).] +(?P<value>(?!.*\b[A-E]\b)[\w\\-].*)")
_SURELY_EQUAL, _SURELY_DIFFERENT = 1e-12, 1e-4  # relative differences
# math-verify's own removal of units takes variables too, and reads x + 2t as x + 2.
_KEEPING_UNITS = math_verify.LatexExtractionConfig(
    normalization_config=replace(
        math_verify.LatexExtractionConfig().normalization_config, units=False
    )
)


def is_same(gold: str, answer: str) -> bool:
    """Return whether `answer` is mathematically equivalent to `gold`. There is no time limit."""
    if spelling(gold) == spelling(answer):
        return True
    gold, answer = latex(gold), latex(answer)
    if have_different_units(gold, answer):
        return False
    value = number_before_symbol(gold) or without_unit(gold)
    forms = re.split(r",? +or +", without_fonts(answer))
    if len(forms) > 1 and all(is_same(gold, form) for form in forms):  # as in "1/2, or 0.5"
        return True
    # What looks like a unit may be a product of variables, so the whole texts are compared too.
    pairs = [(value, reading) for reading in _readings(answer)] + [(gold, answer)]
    return any(_is_equivalent(*pair) for pair in dict.fromkeys(pairs))


def keys(answer: str) -> list[str]:
    """Return texts of which equivalent answers share at least one, and others seldom any."""
    found, answer = [], latex(answer)
    for reading in {answer, *_readings(answer)}:
        for parsed in _parse(reading):
            found += [spelling(parsed)] if isinstance(parsed, str) else value_keys(parsed)
    return found


def reply(*texts: str) -> list[str] | bool:
    """Return the keys of one answer, or whether two answers are equivalent."""
    return keys(*texts) if len(texts) == 1 else bool(is_same(*texts))


def _readings(answer: str) -> list[str]:
    """Return the values that a LaTeX answer may stand for, without their units."""
    if choice := _CHOICE.fullmatch(without_fonts(answer)):
        return [choice["letter"], without_unit(choice["value"])]
    number = number_before_symbol(answer)
    return [without_unit(answer), number] if number else [without_unit(answer)]


def _is_equivalent(gold: str, answer: str) -> bool:
    if spelling(gold) == spelling(answer):
        return True
    wanted, given = _parse(gold), _parse(answer)
    if not (wanted and given):
        return False
    numbers = [_number(parsed) for parsed in (wanted, given)]
    # Two equations are not compared as numbers, since one may be the other rearranged.
    if None not in numbers and "%" not in gold + answer and not ("=" in gold and "=" in answer):
        # math-verify rounds to six decimals, which makes all tiny numbers equal.
        gap, size = abs(numbers[0] - numbers[1]), max(map(abs, numbers))
        if gap > _SURELY_DIFFERENT * size:
            return False
        if gap <= _SURELY_EQUAL * size and any(_E_NOTATION.fullmatch(t) for t in (gold, answer)):
            return True
    if numbers[0] is not None and ", " in answer and isinstance(given[0], sympy.FiniteSet):
        # One value may be boxed in two forms, such as 1/2 and 0.5.
        return all(_is_equivalent(gold, form) for form in answer.split(", "))
    return math_verify.verify(wanted, given, timeout_seconds=None)


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    if scientific := _E_NOTATION.fullmatch(text):
        text = rf"{scientific[1]} \times 10^{{{int(scientific[2])}}}"
    # The parser takes E for Euler's number, and then fails on a subscript.
    text = re.sub(r"(?<![A-Za-z\\])[Ee](?=_)", r"\\epsilon", text)
    return math_verify.parse(rf"$\boxed{{{text}}}$", [_KEEPING_UNITS], parsing_timeout=None)


def _number(parsed: list[Any]) -> Any:
    """Return the finite number that a parsed answer (or its right-hand side) equals, or None."""
    try:
        side = parsed[0].rhs if isinstance(parsed[0], sympy.Eq) else parsed[0]
        value = side.doit().evalf(30)
        return value if value.is_number and value.is_finite else None
    except Exception:  # SymPy raises many types of error for what is not a number
        return None


if __name__ == "__main__":
    logging.disable()  # math-verify warns that its time limit is off, but `Grader` has its own
    for line in sys.stdin:
        seconds, *texts = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds + 1)  # this ends it if its parent is gone
        print(json.dumps(reply(*texts)), flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)
