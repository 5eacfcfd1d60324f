"""Finding the final answer in a solution's text."""

import re
from collections.abc import Iterator
from itertools import islice

from gprm_jax.grade.boxes import Box, last_box
from gprm_jax.grade.commitment import as_meant, gives_up, with_surroundings
from gprm_jax.grade.notation import without_fonts
from gprm_jax.grade.units import (
    CHANGES_THE_VALUE,
    NUMBER_WORD,
    SECOND_NUMBER,
    known_units,
    noun_phrase,
    split_unit,
)
from gprm_jax.text.thoughts import without_thought

_LONGEST_STATEMENT = 1000  # characters
_LONGEST_GOLD = 20_000  # characters; of a longer one, only the end is read
_MOST_STATEMENTS = 10  # a model that is stuck may write "Answer:" thousands of times

_ANNOUNCEMENT = re.compile(
    r"""(?: (?-i:^A:)
        # GSM8K's mark differs from a Markdown heading by a bare number, or a value at the end.
        | \#\#\#\# (?= \ *+[-$]?\d[\d,./]*+(?<!\.)\ *+\r?$
            | \ *+ (?!\d+[.)]\ ) (?: [-$\\(\[*]*+(?:\d|(?<=[$\\])) .{0,500}+ | \(?[a-z]\)?
                                   | [a-z]\ ?[-+=^].{0,500}+ | yes | no | true | false ) \s*+\Z )
        | (?<!\bif\ the\ ) (?<!\bif\ the\ final\ ) (?<!\bwhat\ the\ ) (?<!\bwhat\ the\ final\ )
          \b(?:final\ )?answers?
          (?:\ to\ (?:the|this|your)\ (?:question|problem))? \**+
          \ (?:is|are|(?:would|should|must|will)\ be)\b \**+ :?+
        | (?: (?-i:\bAnswer|\bANSWER) | \bfinal\ answer | \b(?:so|thus|hence),?\ the\ answer )
          s? \**+ \ ? (?: [:：=] | [-–—](?=\ ) )
        | ^[\#*_>\ -]*+ (?:final\ )?answers? [*_\ ]*+ (?:[:：]|\r?$)  # a heading or a label
        | <(?:final_)?answer> | "(?:final_)?answer": | <\|begin_of_box\|>
        | 答案(?:[是为][:：]?|[:：])
        )
        (?: [*_]++(?=\s) | \ ?\} )?  # the end of the announcement's bold type
        \s*+
        (?: (?<=\n) (?: [-*>]\ | 1\.\ (?=\w) | ```\w*\n ) )?  # a bullet, a quotation or a fence
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_TAG = re.compile(r"<(/?)(?:final_)?answer>", re.IGNORECASE)
_FILLER = re.compile(
    r"(?:[,\s✅]|(?:therefore|thus|then|indeed|simply|just|exactly|approximately|about|option"
    r"|actually|really|instead)\b(?! [a-z]{2}))*+"  # before another word, it may be in a list
)
_FIRM = re.compile(r"final|<|answers?\W*[:：]", re.IGNORECASE)
_LABEL = re.compile(r"<|answers?\W*[:：]", re.IGNORECASE)
# These words follow "the answer is" where a solution checks an answer instead of giving one.
_REMARK = re.compile(
    r"(?:(?:in)?correct|wrong|verified|confirmed|consistent|reasonable|unique|possible"
    r"|not(?= \W*\d)|(?:rounded|expressed|given|written|accurate)(?= (?:to|in|as) ))\b"
)
_MARKED = re.compile(
    r"""\*\*(?=\S)(.+?)\*\* | __(.+?)__ | `([^`\n]+)` | "([^"\n]+)"
      | \$\$(.+?)\$\$ | \\\((.+?)\\\) | \\\[(.+?)\\\]
      | (?<!\\)\$([^$\n]+)(?<!\\)\$(?!\d)  # a dollar sign before a digit starts a second price""",
    re.DOTALL | re.VERBOSE,
)
_MASK = "\0"
_SENTENCE_END = re.compile(
    r"""(?<!\.[a-z]) (?<!\.) \.\**(?:\s|$) | [。\n]  # the last dot of "p.m." ends nothing
      | (?<=[a-z\0]) !(?:\s|$)  # after a digit it is a factorial
      | </\w*answer> | <\| | ,\ ?\0++:  # a closing tag, a special token or JSON's next key""",
    re.VERBOSE,
)
_REASON = re.compile(
    r"(?:[,;:]|(?<![a-z])) (?:as|since|which|so|when|where|after|i\.e\.)[ ,]|[,;:]? because[ ,]"
    r"|(?<=\d) \([a-z]{2,} |，|, and [a-z]{2,} "
)
_STARTS_WITH_VALUE = re.compile(r"[-$\\]*[\d\0]")
_NEXT_CLAUSE = re.compile(r"(?:[,;]| [-–—]) (?!or |and )(?:a )?[A-Za-z]{3,}\b")
# A number with all that is written on to it, as in "2π" or "5!", and any lone letter after it.
_NUMBER = re.compile(r"(?<![^\s\0])[^\s\0\d]*+\d[^\s\0]*+(?: [b-zB-HJ-Z](?![^\s,]))?")
_NUMBER_ENDING = re.compile(r"(?:(?<=\d)(?:st|nd|rd|th)|-[a-z-]{3,})?[,;:]?$")  # 5th, 5-sided
# These are Greek letters, fractions and mathematical signs other than ≈.
_SIGN = r"[<>±×÷¼-¾\u0370-\u03ff\u2150-\u215e\u2200-\u2247\u2249-\u22ff]"
_SIGN_AT_A_MARK = re.compile(rf"{_SIGN}=? ?\0|(?<!\w)-\0|\0 ?{_SIGN}|\0[a-z²³]\b|\0\^|\0,? \d")
_WORD = re.compile(r"(?<![\\\w])[A-Za-z]{2,}\b")
_OPERATOR = re.compile(rf"[\\^=+]|{_SIGN}|(?<!\S)[-–*/](?!\S)")
_QUALIFIER = re.compile(rf"\b(?:{CHANGES_THE_VALUE}|(?:twice|double|triple)\b)|n't", re.IGNORECASE)
# After these words a number is a bound, a part of another value, or a reference.
_GOVERNED = re.compile(
    r"""\b(?: (?<!total\ )of | (?<!equal\ )(?<!comes\ )(?<!amounts\ )to | by | from | above | below
            | under | beyond | within | between | near | step | line | case | part | equation | page
        ) (?:\ the)? (?:\ number)? \ $""",
    re.IGNORECASE | re.VERBOSE,
)
_STARTS_AS_PROSE = re.compile(
    r"[*_$]*+(?:[<>≤≥]|(?!no (?:real )?solution)(?:an? )?[A-Za-z]{2,}[ ,](?!=))"
)
_OPTION = re.compile(r"\(?[A-E]\)?|\([A-Ja-j]\)")
_VALUE = re.compile(
    rf"""[\d\\^=+] | {_SIGN} | ^\(?[A-Za-z](?:[).,]|$)  # maths, a variable or a choice
      | ^(?i:yes|no|none|true|false|zero|impossible|undefined|infinit\w+)\b
      | ^(?i:one|{NUMBER_WORD})$""",
    re.VERBOSE,
)


def final_answer(solution: str, pattern: str | None = None) -> str | None:
    """Return the last answer that a solution boxes or states outside its thought, or None.

    A stated answer follows words such as "the answer is"; a bare number does not count. With
    `pattern`, the answer is instead its last match, or that match's last group.
    """
    # A pattern that names the thought's tags needs them in the text.
    names_tags = re.search("think|thought", pattern or "", re.IGNORECASE)
    text = solution if names_tags else without_thought(solution)
    if pattern:
        matches = list(re.finditer(pattern, text))
        return matches[-1][matches[-1].lastindex or 0] if matches else None
    if ends_inside_answer(text):
        return None
    box = last_box(text)
    if stated := _stated(text, box):
        return as_meant(*stated)
    before, after = text[: box.start][-5:], text[box.end : box.end + _LONGEST_STATEMENT]
    if not (answer := as_meant(box.content, after)) or answer != box.content:
        return answer
    return with_surroundings(before, answer, after)


def reference_answer(solution: str) -> str | None:
    """Return the answer of a reference solution, which is trusted to be whole and to be meant."""
    text = re.sub(r"####(?=.{0,500}+\s*+\Z)", "Answer:", without_thought(solution))
    stated = _stated(text, box := last_box(text))
    return stated[0] if stated else box.content or None


def ends_inside_answer(text: str) -> bool:
    """Return whether `text` ends inside a box or an answer tag that is not closed."""
    box, tags = last_box(text), _TAG.findall(text)
    return bool(box.end and not box.content) or tags[-1:] == [""]


def gold_answer(gold: str) -> str:
    """Return the answer that a gold declares, as a solution would, or else the gold itself."""
    ending = gold[-_LONGEST_GOLD:]
    # A gold such as "A: 3, B: 4" is no worked solution.
    if not re.search(r"(?i:answer)|\\f?box|</think>|答案|####|\nA:", ending):
        return gold
    return reference_answer(ending) or without_thought(ending).strip() or gold


def _stated(text: str, box: Box) -> tuple[str, str] | None:
    """Return the stated answer that counts instead of `box`, if any, with the text after it.

    A remark, such as "the answer is divisible by 3", displaces no other answer.
    """
    boxed = without_fonts(box.content[:_LONGEST_STATEMENT]).strip()
    weak = []
    for announcement, statement in islice(_statements(text, box.end), _MOST_STATEMENTS):
        clause, rest = _first_clause(statement)
        if not (answer := _without_prose(clause)):
            continue
        is_tag, is_firm = announcement.startswith("<"), _FIRM.search(announcement)
        if _REMARK.match(statement) and not is_tag:
            if answer.isalpha() and _LABEL.search(announcement) and not boxed:
                weak.append((answer, rest))
        elif is_tag or gives_up(clause) or (is_firm and not boxed):
            return (clause if gives_up(clause) else answer), rest
        elif _VALUE.search(answer) and not _STARTS_AS_PROSE.match(clause if boxed else answer):
            # An option's letter and its value are one answer.
            if not boxed or bool(_OPTION.fullmatch(boxed)) == bool(_OPTION.fullmatch(answer)):
                return answer, rest
        elif not boxed or (clause.count(" ") <= boxed.count(" ") and not _VALUE.search(boxed)):
            weak.append((answer, rest))
    return weak[0] if weak else None


def _statements(text: str, start: int) -> Iterator[tuple[str, str]]:
    """Yield each announcement of an answer after `start` with the text after it, last first."""
    for announcement in reversed(list(_ANNOUNCEMENT.finditer(text, start))):
        statement = text[announcement.end() : announcement.end() + _LONGEST_STATEMENT]
        if announcement[0].startswith("<") and (closing := re.search(r"</\w*answer>", statement)):
            statement = " ".join(statement[: closing.start()].split())  # all its lines count
        yield announcement[0], _FILLER.sub("", statement, count=1)


def _first_clause(statement: str, lead_ins: int = 2) -> tuple[str, str]:
    """Split `statement` at the end of its first sentence, or at a comment on the answer."""
    masked = _REASON.split(_SENTENCE_END.split(_masked(statement))[0])[0]
    if _STARTS_WITH_VALUE.match(masked):
        masked = _NEXT_CLAUSE.split(masked)[0]
    clause, rest = statement[: len(masked)], statement[len(masked) :]
    if clause.rstrip("* \r").endswith(":"):  # it leads up to the answer on the next line
        return _first_clause(rest.lstrip(), lead_ins - 1) if lead_ins else ("", "")
    if clause.count("}") > clause.count("{"):  # the answer is the last field of a JSON object
        return clause.rstrip("} "), rest
    return clause, rest


def _without_prose(clause: str) -> str:
    """Return the one marked text or the one number in `clause` with its unit, or else all."""
    masked = _masked(clause)
    marked = [match[match.lastindex or 0] for match in _MARKED.finditer(clause)]
    numbers, is_prose = _NUMBER.findall(masked), len(_WORD.findall(masked)) > 1
    has_sign_outside = masked.strip(f"{_MASK}* ") in ("%", "\\%", "-")
    has_operator = _OPERATOR.search(_NUMBER.sub("", masked))
    if not (_QUALIFIER.search(masked) or _SIGN_AT_A_MARK.search(masked) or has_sign_outside):
        if len(marked) == 1 and (not numbers or (is_prose and masked.startswith(_MASK))):
            lead, rest = masked.partition(_MASK)[0], masked.rpartition(_MASK)[2]
            clause = _quantity(lead, marked[0], rest) or clause
        elif len(numbers) == 1 and is_prose and not (marked or has_operator):
            lead, number, rest = masked.partition(numbers[0])
            rest = "" if number[-1] in ",;:" else rest
            clause = _quantity(lead, _NUMBER_ENDING.sub("", number), rest) or clause
    # Stars at the ends are what is left of bold type, except in a power such as z^*.
    return re.sub(r"^\*+|(?<!\^)\*+$", "", clause.strip().rstrip(".")).strip()


def _quantity(lead: str, value: str, rest: str) -> str | None:
    """Return `value` with the words that say what it counts, or None if the words change it."""
    if not re.search(r"\d", value):
        return value
    if _GOVERNED.search(lead) or re.search(rf"\b{SECOND_NUMBER}", rest):
        return None
    noun = noun_phrase(rest)
    # Letters that are not surely a unit would be read as variables.
    is_unit = value[-1].isdigit() and split_unit(f"1{noun}")[1]
    return value + (noun if is_unit else known_units(noun)) + known_units(rest[len(noun) :])


def _masked(text: str) -> str:
    """Return `text` with its maths, bold type and quotations hidden, so that none is cut."""
    return _MARKED.sub(lambda match: _MASK * len(match[0]), text)
