"""Rewriting the many ways to write one answer as one LaTeX text."""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

TEXT_COMMAND = r"\\(?:text(?:rm|bf|it|tt|normal)?|mathrm|mbox)\s*+"
GREEK = (
    r"(?i:alpha|beta|gamma|delta|(?:var)?(?:epsilon|theta|phi|rho)|zeta|eta|iota|kappa|lambda"
    r"|mu|nu|xi|sigma|tau|chi|psi|omega|ell|hbar)"
)
# A variable is one letter with any accent, subscript and primes.
VARIABLE = (
    rf"(?:\\(?:hat|bar|d?dot|vec|tilde) ?\{{\\?\w+\}}|\\{GREEK}(?![A-Za-z])|[A-Za-z])"
    r"(?:_(?:\{(?:[^{}]|\{[^{}]*\})*\}|\\[A-Za-z]+|\d+|\w))?'*"
)

_NAMES = (
    "pi|alpha|beta|gamma|delta|theta|lambda|sigma|phi|omega"
    "|sqrt|arcsin|arccos|arctan|sin|cos|tan|cot|csc|ln|log|exp"
)
_SYMBOLS = str.maketrans(
    {"°": r"^\circ ", "π": r"\pi ", "√": r"\sqrt ", "∞": r"\infty ", "∪": r"\cup ", "∈": r"\in "}
    | {"×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "≈": r"\approx "}
    | {"θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "λ": r"\lambda ", "ω": r"\omega "}
    | {"²": "^2", "³": "^3", "−": "-", "–": "-", "…": "...", "，": ", ", "：": ":", "’": "'"}
)
_ONLY_WORDS = r"^(?=.*\w\w,? .*\w\w)((?:(?:[a-z]{2,}+|[ai])(?:,? |$))+)$"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"


def _fraction(value: Fraction) -> str:
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _vulgar(character: re.Match[str]) -> str:
    return _fraction(Fraction(unicodedata.normalize("NFKC", character[0]).replace("⁄", "/")))


def _mixed(number: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, filter(None, number.groups()))
    is_proper = numerator < denominator
    return _fraction(whole + Fraction(numerator, denominator)) if is_proper else number[0]


def _repeating(decimal: re.Match[str]) -> str:
    fixed, period = decimal[1], re.sub(r"\D", "", decimal[2])
    place = 10 ** len(fixed.partition(".")[2])
    return _fraction(Fraction(f"0{fixed}") + Fraction(int(period), int("9" * len(period)) * place))


# Each pattern is replaced in turn.
_REWRITES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"^\$(?=[\d.][^$]*$)": r"\\$",  # a dollar sign that nothing closes is a currency
    r"\{,\}|,\\! ?": "",  # these commas can only stand between thousands
    r"(?<!\\)(?:\$|\\[()\[\]])|\\(?:left|right)\b\.?|\\!|\\displaystyle|\\[bB]igg?[lr]?\b": "",
    r"(?<=\d) ?\\q?quad ?(?=\d)": ", ",
    r"(?<!\\)\\[,;: ]|\\q?quad\b|~(?!=)": " ",
    r"\s+": " ",
    r"\\leq?(?:slant)?(?![a-z])|<=|⩽": "≤",
    r"\\geq?(?:slant)?(?![a-z])|>=|⩾": "≥",
    r"\\neq?(?![a-z])": "≠",
    r"\\[lc]?dots[bc]?(?![a-z])": "...",
    r"\\?%": "%",
    r"\^ ?\{ ?\\circ ?\}|\\degree\b": r"^\\circ",
    r"\^ ?\{ ?\\prime ?\}": "'",
    r"\\varnothing|∅": r"\\emptyset",
    r"(?:\\mathbb ?\{R\}|ℝ) ?$": r"(-\\infty, \\infty)",
    r"\b(units?|[ckm]?m|[a-z]*met(?:er|re)s?|inch(?:es)?|feet|ft) squared\b": r"\1^2",
    r"\\[dtc]frac": r"\\frac",
    r"\\[dt]binom": r"\\binom",
    r"[¼-¾⅐-⅞]": _vulgar,
    rf"^ ?{TEXT_COMMAND}\{{([^{{}}]*)\}} ?$": r"\1",  # a whole answer that is set as text
    rf"{TEXT_COMMAND}\{{( ?(?:, ?)?(?:and|or) ?|, ?| ?\(?[A-J][).] ?)\}}": r" \1 ",
    # Upright e and i are constants, and bold letters are vectors. Neither is a unit.
    r"\\(?:mathrm|text)\{ ?([ei]) ?\}|\\mathbf\{ ?([^{}]*?) ?\}": r" \1\2",
    r"(?<=[\w)])\*\*(?=[\w(-])": "^",
    r"\*\*": "",  # the stars that are no power are bold type
    r"(?<![\\A-Za-z])(?:Pi|PI)\b": "pi",
    # Among nothing but words, as in "cot log sin", these names are words too.
    rf"{_ONLY_WORDS}|(?<![\\A-Za-z])({_NAMES})(?![A-Za-z])": lambda name: name[1] or "\\" + name[2],
    r"\\sqrt ?(?:\(((?:[^()]|\([^()]*\))*)\)|(?<= )(\d+)|(\w))": r"\\sqrt{\1\2\3}",  # √12
    r"(\\frac|\\sqrt\[\d\]) ?(\\[a-z]+|\w)": r"\1{\2}",  # arguments without braces
    rf"(\\frac ?{_GROUP}) ?(\\[a-z]+|\w)": r"\1{\2}",
    r"\^ ?(-\d+)": r"^{\1}",
    r"(?<![\d.])[1-9]\d{0,2}(?: \d{3}(?![\d/]))+": lambda number: number[0].replace(" ", ""),
    r"(?<![\w.^])(\d+)(?: (\d+)/([1-9]\d*)| ?\\frac\{(\d+)\}\{([1-9]\d*)\})(?![\d.^])": _mixed,
    r"(?<!\d)(\d*\.\d*?)(\\(?:overline|bar) ?\{\d+\}|\\dot\{\d\}(?:\d*\\dot\{\d\})?)": _repeating,
    r"(?<!\d)(\d*\.\d*?)(\d{1,6}?)(?:\2){2,}\.\.\.": _repeating,
    r"(?<=\d)(?:_\{?10\}?|st|nd|rd|th|\^\{?(?:\\text\{)?(?:st|nd|rd|th)\}*) ?$": "",
    r"^ ?(?=\d{2,3} ?$)0+(?=\d)": "",  # AIME's leading zeros
    r"""^ ?(["'`])([^"'`]+)\1 ?$""": r"\2",
    r" +": " ",
    r"(?<!\.)\. ?$": "",
}


def latex(answer: str) -> str:
    """Return `answer` without delimiters, and with plain spellings such as "6pi" in LaTeX."""
    answer = answer.strip().translate(_SYMBOLS)
    for pattern, replacement in _REWRITES.items():
        answer = re.sub(pattern, replacement, answer)
    return answer.strip()


def without_fonts(text: str) -> str:
    """Return the LaTeX `text` with each \\text{…} and its like replaced by its content."""
    return re.sub(rf"{TEXT_COMMAND}\{{([^{{}}]*)\}}", r"\1", text)


def spelling(text: str) -> str:
    """Return the LaTeX `text` without the spaces, braces and fonts that do not bear on it."""
    text = re.sub(r"([_^])\{(\w|\d+)\}", r"\1 \2 ", without_fonts(text))
    text = re.sub(r"(?<=(?<![A-Za-z\\])[A-Za-z]) (?=[A-Za-z](?![A-Za-z]))", "", text)
    return " ".join(re.findall(r"\\?[A-Za-z]+|[\d.]+|\S", text))
