"""Turning a request's body into work that is within the server's limits, in a worker process."""

import json
import pickle
from collections import Counter
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from gprm_jax.console import printable
from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.generator import TooLong
from gprm_jax.judge.completions import Attempt, RewardSettings, gold_of
from gprm_jax.judge.judging import Judging
from gprm_jax.serve import schemas
from gprm_jax.serve.variants import Variants
from gprm_jax.serve.workers import SIZES
from gprm_jax.settings import Settings
from gprm_jax.text.chat_markup import lacks_ending, response_in
from gprm_jax.text.splitting import Splitting, cut
from gprm_jax.text.trace import MOST_STEPS, Trace, is_text

Schema = TypeVar("Schema", bound=BaseModel)

NOT_AN_OBJECT = "The body must be a JSON object, sent with Content-Type: application/json."
_QUICK_CHARACTERS = SIZES[0]  # so few are tokenised without holding up the other callers


class Limits(Settings):
    """The most that the server takes from its callers."""

    max_body_bytes: PositiveInt
    max_steps: int = Field(ge=1, le=MOST_STEPS)
    max_queue: PositiveInt  # solutions, running and waiting together


class Busy(GprmError):
    """The refusal of a request for which the queue has no room at the moment."""


class NotJson(InputError):
    """The refusal of a body that cannot be parsed."""


class _Sample(NamedTuple):
    """A completion to reward, with the names that the request gave to its parts."""

    prompt: Any
    response: Any
    label: Any
    cut_off: bool
    fields: tuple[str, str, str] = ("prompt", "response", "label")


class Batch(NamedTuple):
    """The samples of one request, of which equal ones are judged once."""

    distinct: list[Attempt]
    order: list[int]  # for each of the request's samples, its index in `distinct`
    notes: list[str]  # what was not understood in its chats


class Reader:
    """The reader of each route's body. It pickles, and has no weights."""

    def __init__(self, judging: Judging, reward: RewardSettings, limits: Limits) -> None:
        self._reward, self._limits = reward, limits
        # A judge needs only these of its generator to refuse a solution that does not fit.
        names = "tokenizer", "max_length", "config", "spare_rows"
        sizes = SimpleNamespace(**{name: getattr(judging.generator, name, None) for name in names})
        self._pickled_judge = pickle.dumps((type(judging), sizes, judging.protocol))

    def judge(self, body: bytes) -> tuple[schemas.JudgeRequest, Trace]:
        """Read a solution to judge."""
        asked = _parsed(schemas.JudgeRequest, body)
        return asked, self._trace(asked, asked.id)

    def step(self, body: bytes) -> tuple[schemas.StepRequest, Trace]:
        """Read a step to judge."""
        trace = self._trace(asked := _parsed(schemas.StepRequest, body))
        if len(asked.verdicts) >= len(trace.steps):
            raise InputError("'verdicts' must have fewer entries than there are steps.")
        return asked, trace

    def choose(self, body: bytes) -> tuple[schemas.ChooseRequest, Trace]:
        """Read a question about a step."""
        trace = self._trace(asked := _parsed(schemas.ChooseRequest, body))
        if asked.step >= len(trace.steps):
            raise InputError("'step' must be the index of a step, from 0.")
        for name in ("analysis", "text", "heading", "options"):
            given = getattr(asked, name)
            _require_text(name, text := given if isinstance(given, str) else "".join(given))
            sizes: Any = len(text) > _QUICK_CHARACTERS and self._variants.judging.generator
            if sizes and sizes.tokenizer and len(sizes.tokenizer.encode(text)) > sizes.max_length:
                raise TooLong(f"'{name}' is longer than the judge's context.")
        return asked, trace

    def reward(self, body: bytes) -> Batch:
        """Read slime's one sample."""
        asked, notes = _parsed(schemas.RewardRequest, body), Counter[str]()
        sample = _Sample(asked.prompt, asked.response, asked.label, asked.finish_reason == "length")
        return Batch([self._attempt(sample, notes)], [0], list(notes))

    def reward_openrlhf(self, body: bytes, room: int) -> Batch:
        """Read OpenRLHF's samples, if they fit the `room` that is left in the queue."""
        asked, notes = _parsed(schemas.OpenRlhfRequest, body), Counter[str]()
        count, most = len(asked.query), self._limits.max_queue
        if count > most:
            raise TooLong(f"'query' has {count:,} entries, and the queue holds {most:,}.")
        if count > room:
            raise Busy(f"The queue of {most:,} solutions is full.")
        labels = [None] * count if asked.labels is None else asked.labels
        if not count == len(asked.prompts) == len(labels):
            raise InputError("'query', 'prompts' and 'labels' must have equally many entries.")
        places, order = dict[Attempt, int](), []
        for n, (query, prompt) in enumerate(zip(asked.query, asked.prompts, strict=True)):
            if (response := response_in(query, prompt)) is None:
                raise InputError(f"'query[{n}]' must be 'prompts[{n}]' followed by its response.")
            names = f"prompts[{n}]", f"query[{n}]", f"labels[{n}]"
            sample = _Sample(prompt, response, labels[n], lacks_ending(prompt, response), names)
            order.append(places.setdefault(self._attempt(sample, notes), len(places)))
        return Batch(list(places), order, list(notes))

    def _trace(self, asked: schemas.Solution, name: str = "") -> Trace:
        _require_text("domain", asked.domain or "")
        steps, most = asked.steps, self._limits.max_steps
        count = len(cut(steps, Splitting()) if isinstance(steps, str) else steps)
        if count > most:
            error = TooLong(f"'steps' has {count:,} steps, and this server takes {most:,}.")
            error.fitting_steps = most
            raise error
        if _is_long(trace := Trace(asked.problem, steps, id=name)):
            judging = self._variants.judge_of(asked, trace)
            next(judging.solution(trace))  # a judge raises `TooLong` before its first request
        return trace

    def _attempt(self, sample: _Sample, notes: Counter[str]) -> Attempt:
        """Read a sample, keeping only the steps that are within the limits. The others score 0."""
        (prompt, response, label), settings = sample.fields, self._reward
        given: dict[str, Any] = {"cut_off": sample.cut_off, "most_steps": self._limits.max_steps}
        given["gold"] = gold_of(sample.label, f"'{label}'", settings)
        try:
            attempt = Attempt.read(sample.prompt, sample.response, settings, notes, **given)
        except InputError as error:
            raise InputError(f"'{prompt}' and '{response}' cannot be read: {error}") from None
        steps = [step.text for step in attempt.steps]
        try:
            if steps and _is_long(trace := Trace(attempt.problem, steps)):
                next(self._variants.judging.solution(trace))
        except TooLong as error:
            return replace(attempt, steps=attempt.steps[: error.fitting_steps])
        return attempt

    @cached_property
    def _variants(self) -> Variants:
        """Judges that measure prompts and cannot answer them. Their tokenizer is slow to load."""
        kind, sizes, protocol = pickle.loads(self._pickled_judge)
        return Variants(kind(sizes, protocol))


def _is_long(trace: Trace) -> bool:
    return len(trace.problem) + sum(map(len, trace.steps)) > _QUICK_CHARACTERS


def _parsed(schema: type[Schema], body: bytes) -> Schema:
    """Return a body as its schema, or name its faults without quoting it, since it may be huge."""
    try:
        given = json.loads(body or b"null")
    except (ValueError, RecursionError) as error:
        raise NotJson(f"The body is not JSON: {getattr(error, 'msg', error)}.") from None
    if not isinstance(given, dict):
        raise InputError(NOT_AN_OBJECT)
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)
    # A field that may have several types has a fault for each, and the last is the most exact.
    by_field = {}
    for fault in faults:
        field, *within = fault["loc"] or ["body"]
        index = f" at index {within[-1]}" if within and isinstance(within[-1], int) else ""
        by_field[str(field)[:60]] = fault["msg"] + index
    named = (f"'{field}': {fault}" for field, fault in list(by_field.items())[:8])
    raise InputError(printable(f"{'; '.join(named)}."))


def _require_text(name: str, value: str) -> None:
    if not is_text(value):
        raise InputError(f"'{name}' is not valid Unicode text.")
