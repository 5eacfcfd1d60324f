"""Keys made from a parsed answer's numerical value, by which equivalent answers find each other."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import sympy

from gprm_jax.seeds import derive_seed


def value_keys(parsed: Any) -> list[str]:
    """Return the keys of a SymPy object, or as many of them as can be computed."""
    keys = []
    with suppress(Exception):  # SymPy raises many types of error for what it cannot evaluate
        for numbers in _views(parsed):
            keys.append(" ".join(sorted(set(map(_rounded, numbers)))))
    return keys


def _views(parsed: Any) -> Iterator[list[Any]]:
    """Yield the numbers that stand for `parsed` under each way in which it can equal another."""
    if isinstance(parsed, sympy.Rel):
        # This ratio is the same however the relation is rearranged or scaled.
        difference = parsed.lhs - parsed.rhs
        if difference.free_symbols:
            yield [_value(difference, 1) / _value(difference, 2)]
        is_sum = parsed.lhs.is_Add and parsed.lhs.free_symbols
        if parsed.is_Equality and is_sum and not parsed.rhs.free_symbols:
            return  # otherwise all equations that end in "= 0" would share a key
    yield _numbers(parsed)
    if parsed.has(sympy.UnevaluatedExpr):  # a percentage, and 9% equals both 0.09 and 9
        yield [100 * number for number in _numbers(parsed)]
    if isinstance(parsed, sympy.Rel | sympy.And) and not parsed.has(sympy.Eq):
        yield _numbers(parsed.as_set())


def _numbers(parsed: Any) -> list[Any]:
    """Return the value of an expression, or the values of the parts of a set, matrix or chain."""
    if isinstance(parsed, sympy.Eq):
        parts = [parsed.rhs]
    elif isinstance(parsed, sympy.MatrixBase):
        parts = list(parsed)
    elif isinstance(parsed, sympy.Interval):
        parts = [parsed.start, parsed.end]
    elif isinstance(parsed, sympy.Expr):
        return [_value(parsed)]
    else:
        parts = parsed.args
    return [number for part in parts for number in _numbers(part)]


def _value(expression: Any, point: int = 0) -> Any:
    """Evaluate `expression` with an arbitrary number for each variable, fixed by its name."""
    expression = expression.doit()
    values = {
        symbol: sympy.Float(1 + derive_seed(str(symbol), point) / 2**63, 30)
        for symbol in expression.free_symbols
    }
    return expression.xreplace(values).evalf(30)


def _rounded(number: Any) -> str:
    """Return a number to six decimals as math-verify compares it, but a tiny one to four digits."""
    if not (number.is_number and number.is_finite):
        return str(number.evalf(6))
    parts = number.evalf(30, chop=not number.is_real).as_real_imag()
    return "|".join(
        f"{float(part):.3e}" if abs(part) < 0.01 else str(sympy.Float(part.round(6), 30).evalf(14))
        for part in parts
    )
