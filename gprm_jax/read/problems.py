"""`Problem`, which is what every row is read into, and the comparison of problems' texts."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from gprm_jax.text.splitting import Splitting
from gprm_jax.text.trace import Trace

_TYPESETTING = re.compile(r"\\(left|right|displaystyle|text|mathrm|mathbf)\b|\\[dt](?=frac)")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|\d+|[^\W\d_\u3040-\u9fff]+|[+=<>^*/]")


class Solution(NamedTuple):
    """A solution and its problem, before `steps`, a list or a text, is checked and split."""

    problem: str | None
    steps: Any
    labels: Any
    splitting: Splitting
    text: str | None = None  # all that was written, with the tags of its thought


@dataclass(frozen=True)
class Sampled:
    """A solution from the input file, with any right/wrong flag, answer and reward stored there."""

    steps: tuple[str, ...]
    is_right: bool | None = None
    answer: str | None = None
    reward: float | None = None
    text: str | None = None  # the text that was split into the steps, if any
    trace: Trace | None = None  # the steps with their labels, if traces were asked for

    @classmethod
    def of(cls, trace: Trace, text: str | None = None) -> Self:
        """Return the solution that a trace holds."""
        return cls(trace.steps, text=text, trace=trace)

    @property
    def written(self) -> str:
        """The text in which to look for a final answer. Unlike steps, it shows what is thought."""
        return "\n\n".join(self.steps) if self.text is None else self.text


@dataclass(frozen=True)
class Problem:
    """A problem, with the name of its set, its gold answer and its stored solutions."""

    id: str
    set: str
    text: str
    gold: str | None
    sampled: tuple[Sampled, ...]
    splitting: Splitting = field(default_factory=Splitting)  # also for a policy's solutions
    wordings: tuple[str, ...] = ()  # every text of the problem in its row, if they were asked for

    def can_be_graded(self, uses_flags: bool) -> bool:
        """Return whether there is a gold answer or, with `uses_flags`, a flag for each solution."""
        is_flagged = all(solution.is_right is not None for solution in self.sampled)
        return self.gold is not None or (uses_flags and is_flagged)

    def content(self) -> dict[str, Any]:
        """Return the problem as JSON, in the form whose hash is stored with a search's results."""
        sampled = [
            {"steps": s.steps, "is_right": s.is_right, "answer": s.answer, "reward": s.reward}
            for s in self.sampled
        ]
        content = {"id": self.id, "set": self.set, "text": self.text, "gold": self.gold}
        return content | {"sampled": sampled} | self.splitting.model_dump(exclude_defaults=True)


def normalise(problem: str) -> tuple[str, ...]:
    """Return a problem's words, numbers and operators, ignoring case, punctuation and markup."""
    text = unicodedata.normalize("NFKC", _TYPESETTING.sub(" ", problem)).casefold()
    return tuple(_WORD.findall(text)) or (problem,)
