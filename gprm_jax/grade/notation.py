"""Rewriting an answer as the LaTeX that math-verify reads rightly."""

import re
import unicodedata
from collections.abc import Callable

TEXT_COMMAND = r"\\(?:text(?:rm|bf|it|normal)?|mathrm|mbox)\s*+"

_NAMES = (
    "pi|alpha|beta|gamma|delta|theta|lambda|sigma|phi|omega"
    "|sqrt|arcsin|arccos|arctan|sin|cos|tan|cot|csc|ln|log|exp"
)
_SYMBOLS = str.maketrans(
    {"°": r"^\circ ", "²": "^2", "³": "^3", "π": r"\pi ", "√": r"\sqrt ", "∞": r"\infty ", "−": "-"}
)


def _fraction(character: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", character[0]).split("⁄")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


# Each pattern is replaced in turn.
_REWRITES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"(?<!\\)(?:\\?\$|\\[()\[\]])|[£€¥]|\\(?:left|right)\b|\\!": "",  # delimiters and currencies
    r"(?<!\\)\\[,;: ]|\\q?quad\b|~(?!=)": " ",
    r"\s+": " ",
    r"\\[dt]frac": r"\\frac",
    r"[¼-¾⅐-⅞]": _fraction,
    rf"^ ?{TEXT_COMMAND}\{{ ?(\d[^{{}}]*)\}} ?$": r"\1",  # a number that is set as text
    # Upright e and i are constants, and bold letters are vectors. Neither is a unit.
    r"\\mathrm\{ ?([ei]) ?\}|\\mathbf\{ ?([^{}]*?) ?\}": r" \1\2",
    r"(?<=[\w)])\*\*(?=[\w(-])": "^",
    r"\*\*": "",  # the stars that are no power are bold type
    r"(?<![\\A-Za-z])(?:Pi|PI)\b": "pi",
    rf"(?<![\\A-Za-z])({_NAMES})(?![A-Za-z])": r"\\\1",
    r"\\sqrt ?(?:\(((?:[^()]|\([^()]*\))*)\)|(?<= )(\d+))": r"\\sqrt{\1\2}",  # sqrt(12) and √12
    r"(?<=\d) (?=\d{3}(?![\d/]))": "",  # a space between thousands
    r"(?<=\d) (\d+)/(\d+)": r"\\frac{\1}{\2}",  # a mixed number
    r"^ ?0+(?=\d+ ?$)": "",  # AIME's leading zeros
}


def latex(answer: str) -> str:
    """Return `answer` without delimiters, and with plain spellings such as "6pi" in LaTeX."""
    answer = answer.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES.items():
        answer = re.sub(pattern, replacement, answer)
    return answer.strip()


def without_fonts(text: str) -> str:
    """Return the LaTeX `text` with each \\text{…} and its like replaced by its content."""
    return re.sub(rf"{TEXT_COMMAND}\{{([^{{}}]*)\}}", r"\1", text)


def spelling(answer: str) -> str:
    """Return `answer` without the spaces, braces and fonts that have no bearing on its meaning."""
    text = re.sub(r"([_^])\{(\w)\}", r"\1\2", without_fonts(latex(answer)))
    text = re.sub(r"(?<!\d) | (?!\d)", "", text).removesuffix(".")
    return text.casefold() if text.isalpha() else text
