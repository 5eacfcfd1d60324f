"""The server's judge as a request asks for it: with its domain, its seed and its context."""

from functools import lru_cache
from typing import Any

from gprm_jax.errors import GprmError
from gprm_jax.judge.judging import Judging
from gprm_jax.serve.schemas import Solution
from gprm_jax.text.trace import Trace


class ShortContext(GprmError):
    """The refusal of a solution that another server of this judge may have the context for."""


class Variants:
    """The judges that share one generator.

    A host's context depends on its free memory, and decides which prompts are shortened. Our client
    therefore names the context that its job began with, and every host judges as in that one.
    """

    def __init__(self, judging: Judging) -> None:
        self.judging = judging
        self._variant = lru_cache(maxsize=16)(self._make)

    def judge_of(self, asked: Solution, trace: Trace) -> Judging:
        """Return the judge that `asked` describes, or raise if this host would judge otherwise."""
        own, wanted = getattr(self.judging.generator, "max_length", None), asked.context_tokens
        if not (own and wanted) or wanted == own:
            return self._variant(asked.domain, asked.seed, None)
        judging = self._variant(asked.domain, asked.seed, min(own, wanted))
        if own < wanted and not judging.has_room(trace, 0):
            raise ShortContext(
                f"The solution does not fit this server's context of {own:,} tokens, and the job "
                f"began with {wanted:,}. Give every server the same --cache-tokens"
            )
        return judging

    def _make(self, domain: str | None, seed: int, context: int | None) -> Judging:
        judging = self.judging.varied(domain, seed)
        if not context:
            return judging
        shortened: Any = _WithContext(judging.generator, context)
        return type(judging)(shortened, judging.protocol, seed)


class _WithContext:
    """A view of a generator, with another `max_length`."""

    def __init__(self, generator: object, max_length: int) -> None:
        self._generator, self.max_length = generator, max_length

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)
