"""Finding training problems that also appear in an evaluation set."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from gprm_jax.data.stats import Dropped
from gprm_jax.errors import InputError
from gprm_jax.read.files.columns import USUAL_NAMES, Fields
from gprm_jax.read.files.sources import Source
from gprm_jax.read.layouts.detection import traces_in
from gprm_jax.read.readers import Layout
from gprm_jax.text.trace import Trace

GRAM = 8  # words in an n-gram
SHARED = 0.5  # two problems overlap if they share this fraction of the shorter one's n-grams

_PROBLEM_FIELDS = (*USUAL_NAMES["problem"], "original_question", "modified_question")
_TYPESETTING = re.compile(r"\\(left|right|displaystyle|text|mathrm|mathbf)\b|\\[dt](?=frac)")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u9fff]|\d+|[^\W\d_\u3040-\u9fff]+|[+=<>^*/]")


def normalise(problem: str) -> tuple[str, ...]:
    """Return a problem's words, numbers and operators, ignoring case, punctuation and markup."""
    text = unicodedata.normalize("NFKC", _TYPESETTING.sub(" ", problem)).casefold()
    return tuple(_WORD.findall(text)) or (problem,)


class Overlap:
    """An index of the problems in evaluation sets, which finds exact and near copies of them."""

    def __init__(self, evaluation_sets: Iterable[str]) -> None:
        self._set_of: dict[tuple[str, ...], str] = {}
        for source in map(Source, evaluation_sets):
            for problem in _problems(source):
                self._set_of.setdefault(normalise(problem), source.short_name)
        self._sizes: list[tuple[int, str]] = []
        self._holders: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for words, name in self._set_of.items():
            for gram in (grams := _grams(words)):
                self._holders[gram].append(len(self._sizes))
            self._sizes.append((len(grams), name))
        # The cache pays because the solutions of one problem are usually in consecutive rows.
        self.find = lru_cache(maxsize=1024)(self._find)

    def without(self, layout: Layout = traces_in) -> Layout:
        """Wrap `layout` so that it drops the rows whose problem is in an evaluation set."""

        def checked(row: Fields, name: str) -> list[Trace]:
            traces = layout(row, name)
            if self._set_of and (found := self.find(traces[0].problem)):
                raise Dropped(f"overlaps {found}")
            return traces

        return checked

    def _find(self, problem: str) -> str | None:
        """Return the name of an evaluation set with this problem or a near copy, or else None."""
        if (words := normalise(problem)) in self._set_of:
            return self._set_of[words]
        grams = _grams(words)
        shared = Counter(holder for gram in grams for holder in self._holders.get(gram, ()))
        for holder, count in sorted(shared.items()):
            size, name = self._sizes[holder]
            if count >= SHARED * min(size, len(grams)):
                return name
        return None


def _grams(words: tuple[str, ...]) -> set[tuple[str, ...]]:
    return {words[start : start + GRAM] for start in range(len(words) - GRAM + 1)}


def _problems(source: Source) -> Iterator[str]:
    for row in source.rows():
        fields = source.columns.renamed(row.value) if isinstance(row.value, dict) else {}
        found = [name for name in _PROBLEM_FIELDS if isinstance(fields.get(name), str)]
        if not found:  # skipping the row could let its problem leak into training
            raise InputError(f"{row.place}: no text under any of {', '.join(_PROBLEM_FIELDS)}.")
        source.say_columns(found, fields)
        yield from (fields[name] for name in found)
