"""Finding the final answer in a solution's text."""

import re

# "####" is GSM8K's mark on the last line, and a heading anywhere else.
_STATED = re.compile(
    r"(?:^A:|####(?=.*\s*\Z)|\b[Aa]nswer is:?+|\bAnswer:)\**+[ \t]*+(\S.*)$", re.MULTILINE
)
_BRACE = re.compile(r"\\.|[{}]")


def final_answer(solution: str, pattern: str | None = None) -> str | None:
    """The last \\boxed{…}, or else what is stated to be the answer. A stray number is none."""
    if pattern:
        matches = list(re.finditer(pattern, solution))
        return matches[-1][matches[-1].lastindex or 0] if matches else None
    if (boxed := last_boxed(solution)) is not None:
        return boxed
    stated = _STATED.findall(solution)
    return stated[-1].strip().rstrip(".").strip("* ") if stated else None


def last_boxed(text: str) -> str | None:
    openings = list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))
    depth = 1
    for brace in _BRACE.finditer(text, openings[-1].end()) if openings else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[openings[-1].end() : brace.start()].strip() or None
    return None
