"""The `Generator` interface that teachers, policies and judges share, and its data types.

A caller submits a `Request` and gets a ticket, with which it later receives a list of `Completion`
objects. A local engine and a remote endpoint both work this way. Most code does not handle tickets
itself, but is written as tasks: see `gprm_jax.generate.tasks`.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from gprm_jax.errors import InputError
from gprm_jax.model.tokenizer import ChatTokenizer, Message

CHARACTERS_PER_TOKEN = 3.5  # for estimates, where the tokenizer is unknown


@dataclass(frozen=True)
class Request:
    """A request for `n` sampled answers to `messages`, or for the scores of `continuations`."""

    messages: tuple[Message, ...]
    prefix: str = ""  # text that the answer starts with, and that the model continues
    prefix_ids: tuple[int, ...] | None = None  # the token ids of `prefix`, if it was sampled
    continuations: tuple[str, ...] = ()  # texts to score after `prefix`, instead of sampling
    n: int = 1
    seed: int = 0
    stops: tuple[str, ...] = ()  # texts that end an answer
    max_new_tokens: int = 1024
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 turns top-k off
    top_p: float = 1.0
    thinking: bool = False  # whether to use the model's thinking mode, if it has one
    alternatives: bool = False  # whether an endpoint should fill in `Completion.tokens`
    is_urgent: bool = False  # whether it goes before other requests that wait
    call: tuple[str, str] | None = None  # for `gprm serve`, in place of the rest: a route and JSON
    # For a scalar head, in place of the rest: token ids, and the indices at which to score them.
    scored: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    def __post_init__(self) -> None:
        if min(self.n, self.max_new_tokens) < 1:
            raise InputError("n and max_new_tokens must be positive.")
        if not all(self.stops):
            raise InputError("No stop may be empty.")
        if not all(self.continuations):
            raise InputError("No continuation may be empty.")
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError("temperature and top_k must be 0 or more, and top_p within (0, 1].")


class TooLong(InputError):
    """The refusal of a request whose prompt and answer would not fit the model's context."""

    fitting_steps: int | None = None  # how many of a solution's first steps fit, if that is known


class Cost(NamedTuple):
    """The calls to a model and the tokens that some piece of work took."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Token(NamedTuple):
    """A token that an endpoint generated, with the alternatives that it reported."""

    text: str
    alternatives: dict[str, float]  # the likeliest tokens in its place, with log-probabilities


@dataclass(frozen=True)
class Completion:
    """One sampled answer, one scored continuation, or the failure to produce either."""

    text: str  # without the stop token or stop string
    finish_reason: Literal["stop", "length", "failed"]
    ids: tuple[int, ...] = ()  # as sampled, with the stop token
    logprobs: tuple[float, ...] = ()  # at the request's temperature, before top-k and top-p
    tokens: tuple[Token, ...] = ()  # from an endpoint, in place of ids
    failure: str = ""  # the kind of failure, in a few words
    detail: str = ""  # the failure's message for the user
    cost: Cost | None = field(default=None, compare=False)  # of a whole call, on one of its answers

    @property
    def is_refusal(self) -> bool:
        """Whether the request itself was at fault, so that sending it again would not help."""
        return self.failure in ("too long", "refused", "status 400", "status 413", "status 422")


def failure(kind: str, detail: str) -> Completion:
    """Return a completion that records a failure and has no text."""
    return Completion("", "failed", failure=kind, detail=detail)


@dataclass
class Usage:
    """Running totals of a generator's calls, tokens and failures."""

    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reused_replies: int = 0  # completions that came from the reply cache
    failures: Counter[str] = field(default_factory=Counter)  # failed calls, even if retried

    def add(self, cost: Cost) -> None:
        """Count the calls and tokens of `cost`."""
        self.calls += cost.calls
        self.prompt_tokens += cost.prompt_tokens
        self.completion_tokens += cost.completion_tokens

    @property
    def cost(self) -> Cost:
        """The calls and tokens so far."""
        return Cost(self.calls, self.prompt_tokens, self.completion_tokens)

    def __str__(self) -> str:
        failures = "".join(f", {count:,} × {kind}" for kind, count in self.failures.items())
        return (
            f"{self.calls:,} calls, {self.prompt_tokens:,} prompt and {self.completion_tokens:,} "
            f"completion tokens, {self.reused_replies:,} stored replies reused{failures}"
        )

    def summary(self) -> dict[str, Any]:
        """Return the totals as a dictionary that can be written as JSON."""
        return vars(self) | {"failures": dict(self.failures)}


class Generator(Protocol):
    """A source of completions, to which requests are submitted and finish in any order."""

    concurrency: int  # how many requests in flight keep the generator busy
    usage: Usage

    @property
    def tokenizer(self) -> ChatTokenizer | None:
        """The model's tokenizer if this is a `LocalGenerator`, and otherwise None."""

    @property
    def spare_rows(self) -> int:
        """The number of further samples that could join the batch at almost no cost."""

    def submit(self, request: Request) -> int:
        """Queue a request and return its ticket, the id by which to receive or cancel it.

        This raises `TooLong`, or another `InputError`, for a request that can never be served.
        """

    def receive(
        self, tickets: Collection[int], timeout: float | None = None
    ) -> dict[int, list[Completion]]:
        """Wait until at least one of `tickets` has finished, and return all finished replies.

        A reply has one completion for each sample or continuation, even for one that failed. After
        `timeout` seconds there may be no reply.
        """

    def cancel(self, ticket: int) -> None:
        """Drop a request, whether it is waiting, running or finished."""

    def warm_up(self) -> None:
        """Compile whatever a later request would otherwise have to wait for."""


class LocalGenerator(Generator, Protocol):
    """A generator with a known tokenizer, which can measure prompts and score continuations."""

    tokenizer: ChatTokenizer
    max_length: int  # the most tokens that a prompt and its completion may have together
