"""Telling whether a solution stands by its answer, or gives up, hedges or takes it back."""

import re

from gprm_jax.grade.notation import without_fonts
from gprm_jax.grade.units import SCALE, known_units, noun_phrase, split_unit

_LAYOUT = re.compile(r"(?<!\\)\$|\\[()\[\],;! ]|\\q?quad\b|\*\*|~")
_GIVES_UP = re.compile(
    r"""^(?: [\s?.…_{}-] | \\(?:[lc]?dots|square|Box|[hv]?phantom\{\w*\}|underline) )*+$
      # One word gives up only alone, since it may also be in a list of words.
      | ^\W*+ (?:still\ )? (?: sorry | un(?:known|clear|sure|certain|determined|available) | n/a
          | tbd | todo | idk | (?:(?:insert|your|my|the|final|no)[ _])*+ answer (?:\ here)?
        ) (?: \W*+$ | \ (?:to\ me|at\ this|for\ now|without)\b )
      | \b(?: I(?:\ a|')m\ (?:sorry|afraid|stuck|not) | I\ (?:apologi[sz]e|quit|refuse|failed|need)
          | I\ (?:do|did|can|could|will|wo|ca)\ ?n[o']t | my\ apologies
          | g(?:ive|ave|iving)\ up | no\ (?:idea|clue) | not\ (?:sure|known|clear|available)
          | do\ ?n[o']t\ know | (?:not\ enough|insufficient)\ information
          | (?:can\ ?not|can't|could\ not|(?:unable|impossible|hard|difficult)\ to)\ (?:be\ )?
            (?:determine|solve|answer|compute|calculate|find|found|say|tell)(?:e?d)?
        )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_RETRACTION = re.compile(
    r"""(?:^|[.!?\n]) [ ,]*+ (?:(?:wait|no|but|hmm+|actually|oops|sorry)\b\W*+){0,3}
        (?: (?:that|this|it|(?:the|this|that|my)\ answer) (?:\ is|'s|\ was|\ must\ be)
            (?:\ wrong|\ incorrect|(?:\ not|n't)\ (?:right|correct))
          | no,?\ wait | wait,?\ no | I\ made\ (?:a\ mistake|an\ error) | I\ give\ up )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_ALTERNATIVE = re.compile(
    r"""[\s.,;(]*+
        (?P<words> (?i:(?:or|maybe|perhaps|possibly|alternatively),?\ )++ )
        (?: it\ is\  | it's\  | [a-z]\ ?=\ ? )?
        (?P<value> -?(?:\\[a-z]*\{?)?\d (?:[^\s.,;)]|[.,]\d)*+ | \(?[A-E]\)?(?!\ ?\w) )
        (?![^.,;\n]*=)  # that would be another way to work it out""",
    re.VERBOSE,
)
_FACTOR = re.compile(rf" ?(?:{SCALE}|\\pi\b|π|\\sqrt\{{\w+\}}|\\?%)|\^\{{?\d+\}}?")
_MINUS = re.compile(r"(?:(?<![\w}\n-])[-−]|[=$(\[] ?[-−] )\Z")  # but no bullet or dash


def gives_up(answer: str) -> bool:
    """Return whether `answer` is a refusal, an apology or a placeholder."""
    return bool(_GIVES_UP.search(_plain(answer).replace("’", "'").strip()))


def as_meant(answer: str, after: str) -> str | None:
    """Return `answer` with the alternative that `after` offers, or None if that disowns it."""
    after = _plain(after)
    denial = rf"answer is(?: not|n't) {re.escape(_plain(answer).partition(' ')[0])}(?![.,]?\w)"
    if gives_up(answer) or _RETRACTION.search(after) or re.search(denial, after):
        return None
    if not (other := _ALTERNATIVE.match(after)):
        return answer
    # "Or" alone may join two roots, or two forms of one value.
    return f"{answer} or {other['value']}" if other["words"].lower() == "or " else None


def with_surroundings(before: str, content: str, after: str) -> str:
    """Return a box's content with the sign, factor or unit that was left just outside the box."""
    after = _plain(after)
    if _MINUS.search(before):
        content = f"-({content})" if re.search("[-+]", content) else f"-{content}"
    if factor := _FACTOR.match(after):
        return content if content.endswith(factor[0].strip()) else content + factor[0]
    if ", " in content or not (units := known_units(noun_phrase(after))):
        return content
    quantity = rf"{content}\text{{{units}}}"
    return quantity if split_unit(quantity)[0] == content else content


def _plain(text: str) -> str:
    spaced = _LAYOUT.sub(lambda mark: " " * (mark[0][-1] not in "$()[]*"), without_fonts(text))
    return re.sub(" +", " ", spaced)
