"""Finding training problems that also appear in an evaluation set."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache

from gprm_jax.read.files.sources import Source
from gprm_jax.read.problems import Problem, normalise
from gprm_jax.read.readers import View, read_wordings, traces_in
from gprm_jax.read.tally import Dropped
from gprm_jax.text.trace import Trace

GRAM = 8  # words in an n-gram
SHARED = 0.5  # two problems overlap if they share this fraction of the shorter one's n-grams


class Overlap:
    """An index of the problems in evaluation sets, which finds exact and near copies of them."""

    def __init__(self, evaluation_sets: Iterable[str]) -> None:
        self._set_of: dict[tuple[str, ...], str] = {}
        for source in map(Source, evaluation_sets):
            for problem in read_wordings(source):
                self._set_of.setdefault(normalise(problem), source.short_name)
        self._sizes: list[tuple[int, str]] = []
        self._holders: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for words, name in self._set_of.items():
            for gram in (grams := _grams(words)):
                self._holders[gram].append(len(self._sizes))
            self._sizes.append((len(grams), name))
        # The cache pays because the solutions of one problem are usually in consecutive rows.
        self.find = lru_cache(maxsize=1024)(self._find)

    def without(self, view: View = traces_in) -> View:
        """Wrap `view` so that it drops the rows whose problem is in an evaluation set."""

        def checked(problem: Problem) -> list[Trace]:
            if self._set_of and (found := self.find(problem.text)):
                raise Dropped(f"overlaps {found}")
            return view(problem)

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
