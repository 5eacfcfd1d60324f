"""Telling the unit at the end of an answer from variables, and from words that change its value."""

import re

from gprm_jax.grade.notation import TEXT_COMMAND, spelling

# With any of these words, a phrase means something other than the number in it.
CHANGES_THE_VALUE = (
    r"(?:no|not|never|or|except|than|least|most|all(?= \w)|any|negative|plus|minus|over|root"
    r"|times(?= \w\b| \d)|squared|cubed|factorial|sqrt|pi|sin|cos|tan|log|ln|inf(?:ty|init\w+)?"
    r"|hundreds?|thousands?|[a-z]+illions?|half|halves|thirds?|an? quarter"
    r"|(?:four|fif|six|seven|eigh|nin|ten)ths?)\b"
)

_NO_UNIT = rf"(?:{CHANGES_THE_VALUE}|(?:and|to|percent of)\b)"
_POWER = r"(?: ?\^ ?(?:-?\d|\{ ?-?\d ?\}))?"
_SET_AS_TEXT = rf"(?:\\mu ?)?{TEXT_COMMAND}\{{(?! ?{_NO_UNIT})(?:[^{{}}\d]|\^\d)*\}}{_POWER}"
_ABBREVIATION = r"(?:[ckm]m|kg|m[lL]|ft|lbs?|oz|mph|hrs?|min|sec|sq|deg|m/s|km/h|[ap]\.m\.?)"
_SHORT_WORD = r"(?:in|amp|day|gal|m[ae]n|mol|ohm|pct|rad|ton|way|yen)"
# Letters are a product of variables if they have no vowel, are all usual variables, or are fewer
# than four with no word after them.
_LONG_WORD = r"(?=[a-z]*[aeiou])(?![a-du-z]+\b)(?:[a-z]{4,}|[a-z]{3}(?= [a-z]{2}))"
_WORD = rf"(?<= )(?:{_SHORT_WORD}|{_LONG_WORD}|[A-Z][a-z]{{2,}})"
_FURTHER_WORD = rf"[ /](?!{_NO_UNIT})[A-Za-z]+{_POWER}"
_UNIT = re.compile(
    rf"(?<=[^\s=,_^({{+-]) ?(?:{_SET_AS_TEXT}(?: |/|\\cdot)*+)++$"
    rf"|(?<=[\d}}]) ?(?!{_NO_UNIT})(?:{_ABBREVIATION}|{_WORD}){_POWER}(?:{_FURTHER_WORD})*$"
    r"|(?<=\d) ?(?![万亿千百])[\u4e00-\u9fff]{1,4}$"  # a Chinese measure word, but no numeral
    r"|(?<=\\circ) ?[CF]$"
)
_SYMBOL = r"(?:[mgshlLNJWVK]|m[gis]|cc|yds?|k[JNW]|k?Hz|k?Pa|\\Omega)"
_NUMBER_AND_SYMBOL = re.compile(rf"(-?[\d.,]+) {_SYMBOL}{_POWER}")
# Other units have several spellings, such as "feet" and "ft", so they cannot be told apart.
_DISTINCT_UNITS = {"mm", "cm", "m", "km", "in", "ft", "mg", "g", "kg", "ml", "l", "am", "pm"}


def without_unit(text: str) -> str:
    """Return the LaTeX `text` without a closing unit. A lone letter is a variable, and stays."""
    return _UNIT.sub("", text)


def number_before_symbol(text: str) -> str | None:
    """Return the number in a text such as "5 m", where a space sets off a unit's symbol."""
    match = _NUMBER_AND_SYMBOL.fullmatch(text)
    return match[1] if match else None


def have_different_units(first: str, second: str) -> bool:
    """Return whether two LaTeX texts end in units that surely differ, such as cm and kg."""
    units = {_unit(first), _unit(second)}
    are_symbols = all(map(number_before_symbol, (first, second)))
    return len(units) == 2 and (are_symbols or units <= _DISTINCT_UNITS)


def _unit(text: str) -> str:
    value = number_before_symbol(text) or without_unit(text)
    return re.sub(r"[ .]", "", spelling(text.removeprefix(value))).lower()
