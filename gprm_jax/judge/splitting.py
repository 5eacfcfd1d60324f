"""Splitting the text of a solution into steps."""

import re
from collections.abc import Iterator

_OPENING = re.compile(r"```|\$\$|(?<!\\)\\\[|\\begin\{[\w*]+\}")
_BREAKS = (re.compile(r"\n[ \t]*\n"), re.compile(r"\n"))


def split_steps(solution: str) -> list[str]:
    """Split at blank lines or, where there are none, at line ends.

    Code and display maths are never split, and stay with the text that leads up to them.
    """
    solution = solution.replace("\r\n", "\n").strip()
    # The same text, with a NUL for every character of a block.
    parts, done = [], 0
    for start, end in _blocks(solution):
        parts += [solution[done:start], "\0" * (end - start)]
        done = end
    masked = "".join(parts) + solution[done:]
    breaks = next((pattern for pattern in _BREAKS if pattern.search(masked)), _BREAKS[0])
    cuts = [0, *(match.start() for match in breaks.finditer(masked))]
    pieces = zip(cuts, [*cuts[1:], None], strict=True)
    starts = [start for start, end in pieces if not start or masked[start:end].strip("\0 \t\n.,")]
    steps = (solution[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True))
    return [step for step in steps if step]


def _blocks(text: str) -> Iterator[tuple[int, int]]:
    place, never_closed = 0, set()
    while opening := _OPENING.search(text, place):
        closing = opening[0].replace("\\[", "\\]").replace("\\begin", "\\end")
        end = -1 if closing in never_closed else text.find(closing, opening.end())
        if end < 0:
            never_closed.add(closing)
            place = opening.end()
        else:
            place = end + len(closing)
            yield opening.start(), place
