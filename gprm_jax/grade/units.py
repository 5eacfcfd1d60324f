"""Telling the unit at the end of an answer from variables, and from words that change its value."""

import re

from gprm_jax.grade.notation import TEXT_COMMAND, without_fonts

SCALE = (
    r"(?:tens|dozens?|gross|hundreds?|thousands?|lakhs?|crores?|[a-z]+illions?|bn|half|halves"
    r"|thirds?|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?)\b"
)
# With any of these words, a phrase means something other than the number in it.
CHANGES_THE_VALUE = (
    r"(?:no|not|never|or|except|than|least|most|all(?= \w)|any|negative|plus|minus|over|root"
    r"|times(?= \w\b| \d)|squared|cubed|factorial|sqrt|pi|sin|cos|tan|log|ln|inf(?:ty|init\w+)?"
    rf"|{SCALE}|an? quarter|below zero|base|in binary|the power|wrong|incorrect|maybe)\b"
)
NUMBER_WORD = r"(?:two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|twenty)\b"
# After a number, this makes it a part of another, as in "2 out of three".
SECOND_NUMBER = rf"(?<!the )(?:{NUMBER_WORD}(?!-)|point one\b)"

# Each entry has the spellings of one unit. Any other word is a unit of its own.
_SPELLINGS = """
    mm millimeter, cm centimeter, m meter, km kilometer, in inch inches, ft foot feet, yd yard,
    mi mile, mg milligram, g gram, kg kilogram, lb pound £, oz ounce, ton, ml mL milliliter,
    L l liter, gal gallon, ms millisecond, s sec second, min minute, h hr hour, day, week, month,
    yr year, deg degree, rad radian, C celsius, F fahrenheit, K kelvin, N newton, J joule, W watt,
    V volt, A amp ampere, ohm Omega, Hz hertz, mol mole, % percent pct, $ dollar usd, ¢ cent,
    € euro, ¥ yen, am AM morning, pm PM afternoon evening night, mph, north, south, east, west,
    January, February, March, April, May, June, July, August, September, October, November, December
"""
_UNITS = {name: each.split()[0] for each in _SPELLINGS.split(",") for name in each.split()}
_MEASURES = "|".join(re.escape(name) for name in _UNITS if name not in ("in", "A", "$"))
_MEASURE = rf"(?:(?:square|sq|cubic) )?(?:{_MEASURES}|[a-z]*(?:met|lit)re|[ap]\.m)s?(?:\^?[23²³])?"
# This matches the known units that follow a number in a sentence.
MEASURE = re.compile(rf"(?:(?: per |[ /]){_MEASURE}(?![\w']))+")
# These words end the name of what is counted, as in "12 pens in all".
_AFTER_THE_NOUN = re.compile(
    r"\b(?:an?|the|of|in|on|at|to|for|from|by|with|and|but|if|that|as|after|before|is|are|was"
    r"|were|ha[sd]|have|will|each|every|left|remain\w*|now|total|altogether|overall|long|wide|tall"
    r"|high|deep|old|away)\b|[^A-Za-z ]|$"
)

_NO_UNIT = re.compile(
    rf"\b(?i:{CHANGES_THE_VALUE}|{SECOND_NUMBER}|(?:and|to|percent of)\b)"
    r"|\b[b-fi-knp-ru-z]\b(?!\.)|\?"
)
_POWER = r"(?: ?\^ ?(?:-?\d|\{ ?-?\d ?\}))?"
_SET_AS_TEXT = rf"(?:\\mu ?)?{TEXT_COMMAND}\{{(?:[^{{}}\d]|\^\d)*\}}{_POWER}"
_ABBREVIATION = r"(?:[ckm]m|kg|m[lL]|ft|lbs?|oz|mph|hrs?|min|sec|sq|deg|m/s|km/h|(?i:[ap]\.m\.?))"
_SHORT_WORD = r"(?:in|amp|day|gal|m[ae]n|mol|ohm|pct|rad|ton|way|yen|[ap]m|[AP]M|USD)"
# Letters are a product of variables if they have no vowel, are all usual variables, or are fewer
# than four with no word after them.
LONG_WORD = r"(?=[a-z]*[aeiou])(?![a-du-z]+\b)(?:[a-z]{4,}|[a-z]{3}(?= [a-z]{2}))"
_WORD = rf"(?<= )(?:{_SHORT_WORD}|{LONG_WORD}|[A-Z][a-z]{{2,}})"
_SYMBOL = r"(?:[mgshlLNJWVK]|m[gis]|cc|yds?|[kmM][JNWV]|[kM]?Hz|k?Pa|\\Omega)"
_FURTHER_WORDS = rf"(?:[ /][A-Za-z]+\.?{_POWER})*"
_UNIT = re.compile(
    rf"(?<=[^\s=,_^({{+-]) ?(?:(?:\^\\circ|%) ?)?(?:{_SET_AS_TEXT}(?: |/|\\cdot)*+)++$"
    rf"|(?:(?<=[\d}}])|(?<=\\pi)) ?(?:{_ABBREVIATION}|{_WORD}){_POWER}{_FURTHER_WORDS}$"
    r"|(?<=\d) ?(?![万亿千百])[\u4e00-\u9fff]{1,4}$"  # a Chinese measure word, but no numeral
    r"| ?(?:\^\\circ ?[CF]?|[%¢€£¥])$"
)
# A lone letter is a variable, unless it is a unit's symbol and a space sets it off from a number.
_NUMBER_AND_SYMBOL = re.compile(rf"-?[\d.,]+(?P<unit> {_SYMBOL}{_POWER}(?:/[a-z]+{_POWER})?)")
_CURRENCY = re.compile(r"(-?) ?\\?([$£€¥]) ?(.+)")


def split_unit(text: str) -> tuple[str, str]:
    """Return the LaTeX `text` without its unit, and that unit in one spelling, or else ""."""
    currency = ""
    if price := _CURRENCY.fullmatch(text):
        text, currency = price[1] + price[3], price[2]
    symbol, closing = _NUMBER_AND_SYMBOL.fullmatch(text), _UNIT.search(text)
    end = symbol.start("unit") if symbol else closing.start() if closing else len(text)
    words = without_fonts(text[end:].replace("}", "} "))
    # The degrees in "sin 30°" belong to the angle.
    is_number = re.search(r"\d|\\pi", text[:end]) and not re.search(r"\\(sin|cos|tan)", text)
    if not is_number or _NO_UNIT.search(words):
        end, words = len(text), ""
    return text[:end].strip(), _spelled(f"{currency} {words}")


def known_units(words: str) -> str:
    """Return the known units, directions and months in `words`, each after its space or slash."""
    return "".join(MEASURE.findall(words))


def noun_phrase(words: str) -> str:
    """Return the start of `words` that names what the number before them counts."""
    known = match[0] if (match := MEASURE.match(words)) else ""
    return (known + _AFTER_THE_NOUN.split(words[len(known) :])[0]).rstrip()


def _spelled(unit: str) -> str:
    unit = re.sub(r"[.{}]|\\cdot", "", unit).replace(r"^\circ", " deg ")
    unit = re.sub(r"\b(?:square|sq) +(\w+)", r"\1^2", re.sub(r"\bcubic +(\w+)", r"\1^3", unit))
    unit = re.sub(r"\bper\b", "/", unit.replace("mph", "mi/h").replace("per cent", "%"))
    names: list[str] = []
    for word in re.findall(r"\w+|[^\s\\]", unit):
        if word.title() in _UNITS and len(word) > 2:
            word = word.title()
        elif word not in _UNITS and (len(word) > 3 or word.lower() in _UNITS.keys() - set("mgshl")):
            word = re.sub(r"(met|lit)re", r"\1er", word.lower())
        name = _UNITS.get(word) or _UNITS.get(stem := re.sub(r"(?<=[a-z]{2})s$", "", word), stem)
        names += [] if names == [name] else [name]  # "$5 dollars" names its unit twice
    return " ".join(names)
