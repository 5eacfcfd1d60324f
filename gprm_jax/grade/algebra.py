"""Reading and comparing expressions with SymPy and math-verify, with no time limit.

Run as a program, this is `Grader`'s worker. It answers each JSON line on standard input,
`[seconds, answer]` or `[seconds, gold, answer]`, with its `reply`.
"""

import json
import logging
import re
import signal
import sys
from fractions import Fraction
from functools import lru_cache
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy

from gprm_jax.grade.equivalence import Equivalence
from gprm_jax.grade.notation import VARIABLE, spelling, without_fonts
from gprm_jax.seeds import derive_seed

_DIGITS = 60
_MOST_TERMS = 10_000
_TOKEN = re.compile(
    # What may be a function's value, such as f(2), is a variable of its own, and so is dy/dx.
    rf"(?P<variable>[fghuyA-Z]'*\((?:[a-z]|\d+)\)|\\frac\{{d ?\w\}}\{{d ?[txy]\}}|{VARIABLE})"
    r"|\\(?:gcd|lcm)[^)]*|\\[A-Za-z]+(?:\^\{-1\})?"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE]-?\d+|[eE]\+\d+$)?)"
)
_CONSTANTS = {"e": sympy.E, "i": sympy.I}
_DOTTED = re.compile(r"(.+?) ?(\+|\\times|\\cdot|\*) ?\.\.\. ?\2 ?(.+)")


class SympyAlgebra:
    """The `Algebra` of a worker."""

    def is_equal(self, first: str, second: str) -> bool:
        """Return whether two expressions are equal for all values of their variables."""
        one, other = _parse(first), _parse(second)
        if one is None or other is None or one == other:
            return one is not None and one == other
        if 0 in (one, other):  # nothing is close to it in proportion
            return bool((one - other).equals(0))
        # math-verify rounds, so it is asked only to prove what holds at one point.
        here, there = _at(one, 0), _at(other, 0)
        if (one.is_Rational and other.is_Rational) or here is None or there is None:
            return False
        if abs(here - there) > abs(here) / 10 ** (_DIGITS - 10):
            return False
        is_constant = not (one.free_symbols or other.free_symbols)
        return is_constant or bool(math_verify.verify(one, other, timeout_seconds=None))

    def factor(self, first: str, second: str) -> float:
        """Return the real constant by which two expressions with variables differ, or else 0."""
        one, other = _parse(first), _parse(second)
        if one is None or other is None or not one.free_symbols:
            return 0
        ratio = sympy.simplify(one / other)
        return float(ratio) if ratio.is_number and ratio.is_real else 0

    def value(self, text: str, point: int = 0) -> Fraction | complex | None:
        """Return an expression's value, with an arbitrary number for each variable."""
        if (expression := _parse(text)) is None or (value := _at(expression, point)) is None:
            return None
        if expression.is_Rational:
            return Fraction(expression.p, expression.q)
        number = complex(value) if abs(value) > 1e-100 else 0j  # a sum that cancels leaves noise
        return Fraction(number.real) if not number.imag and number.real.is_integer() else number


def reply(*texts: str) -> list[str] | bool:
    """Return the keys of one answer, or whether two answers are equal."""
    rules = Equivalence(SympyAlgebra())
    try:
        return rules.keys(*texts) if len(texts) == 1 else rules.is_same(*texts)
    except Exception:  # SymPy raises many types of error for what it cannot work out
        return [] if len(texts) == 1 else False


@lru_cache(maxsize=4096)
def _parse(text: str) -> Any:
    """Return the SymPy expression that a LaTeX text stands for, or None.

    The parser has its own ideas of many letters and numbers: it drops primes, takes γ for a
    function, and adds the numbers in 6(5). So it is shown a placeholder for each.
    """
    if dotted := _DOTTED.fullmatch(text):
        return _series(*dotted.groups())
    meanings: dict[Any, Any] = {}

    def placeholder(token: re.Match[str]) -> str:
        if name := token["variable"] and spelling(token["variable"]):
            meaning = _CONSTANTS.get(name, sympy.Symbol(name, real=True))
        elif token["number"]:
            meaning = sympy.Rational(token["number"])
        else:
            return token[0]
        meanings[sympy.Symbol(key := f"v{len(meanings)}")] = meaning
        return rf"\variable{{{key}}}"

    try:
        expression = latex2sympy(
            _TOKEN.sub(placeholder, without_fonts(text)),
            convert_degrees=True,
            normalization_config=None,
            conversion_config=ConversionConfig(),
        )
        expression = expression.xreplace(meanings).doit()
    except Exception:  # the parser raises nothing more particular
        return None
    is_defined = isinstance(expression, sympy.Expr) and not expression.has(sympy.nan, sympy.zoo)
    return expression if is_defined else None


def _series(start: str, operator: str, last: str) -> Any:
    """Return the value of a sum or product such as 1^2 + 2^2 + ... + 8^2, or None if in doubt.

    From term to term, each number in it must grow by a fixed step, or else by a fixed factor.
    """
    terms = [re.split(r"(\d+)", each.strip()) for each in [*start.split(operator), last]]
    if len(terms) < 3 or any(term[::2] != terms[0][::2] for term in terms):
        return None
    *shown, final = ([int(number) for number in term[1::2]] for term in terms)
    for grows_by_factor in (False, True):
        rows = shown[:2]
        while rows[-1] != final and len(rows) < (100 if grows_by_factor else _MOST_TERMS):
            pairs = zip(*rows[-2:], strict=True)
            rows.append([b * b // max(a, 1) if grows_by_factor else 2 * b - a for a, b in pairs])
        if rows[-1] == final and rows[: len(shown)] == shown:
            # One term is parsed with a variable for each number, since parsing is slow.
            names = [f"n_{{{place}}}" for place in range(len(final))]
            term = _parse("".join(map("{}{}".format, terms[0][::2], [*names, ""])))
            symbols = [sympy.Symbol(spelling(name), real=True) for name in names]
            values = (term.subs(zip(symbols, row, strict=True)) for row in rows)
            return term and (sympy.Add if operator == "+" else sympy.Mul)(*values)
    return None


def _at(expression: Any, point: int) -> Any:
    """Return an expression's finite value at a point, where each variable is fixed by its name."""
    values = {
        symbol: sympy.Float(1 + derive_seed(str(symbol), point) / 2**63, 2 * _DIGITS)
        for symbol in expression.free_symbols
    }
    value = expression.xreplace(values).evalf(_DIGITS)
    return value if value.is_number and value.is_finite else None


if __name__ == "__main__":
    logging.disable()  # math-verify warns that its time limit is off, but `Grader` has its own
    for line in sys.stdin:
        seconds, *texts = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds + 1)  # this ends it if its parent is gone
        print(json.dumps(reply(*texts)), flush=True)
        signal.setitimer(signal.ITIMER_REAL, 0)
