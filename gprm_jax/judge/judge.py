"""Judging solutions step by step."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from gprm_jax.console import warn
from gprm_jax.errors import InputError
from gprm_jax.generate.engine import Engine, EngineSettings
from gprm_jax.generate.generator import Generator, Request, derive_seed
from gprm_jax.generate.tasks import Task, run_tasks
from gprm_jax.judge import scoring
from gprm_jax.judge.health import Health
from gprm_jax.judge.protocol import Protocol, read_changes
from gprm_jax.judge.trace import Judgment, StepJudgment, Trace
from gprm_jax.model.loading import StoredModel
from gprm_jax.model.tokenizer import Message
from gprm_jax.storage.files import PathLike


class Judge:
    """Reads a solution and says, step by step and with reasons, where it goes wrong.

    Make one with `from_pretrained`.
    """

    def __init__(self, generator: Generator, protocol: Protocol, seed: int = 0) -> None:
        protocol.check_supported(generator.tokenizer)
        self._generator, self._protocol, self._seed = generator, protocol, seed
        reserved = protocol.max_new_tokens + scoring.tokens_to_score(protocol, generator.tokenizer)
        self._prompt_room = generator.max_length - reserved
        if self._prompt_room <= 0:
            raise InputError(
                f"max_new_tokens={protocol.max_new_tokens} leaves no room for a prompt in the "
                f"{generator.max_length} tokens that the model's context and the cache allow."
            )

    @classmethod
    def from_pretrained(
        cls,
        model: PathLike,
        *,
        protocol: PathLike | Mapping[str, Any] | None = None,
        samples: int | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        dtype: str = "auto",
        cache_tokens: int | None = None,
    ) -> Self:
        """Load a hub id, a Hugging Face folder, an Orbax folder or a run folder.

        `protocol` changes the protocol saved with the model. It is "paper", "trace-first", a
        mapping or YAML file of protocol keys, or a `.jinja` template.
        """
        sizes = engine_sizes(cache_tokens)
        stored = StoredModel(model)
        chosen = protocol_for(stored, protocol_changes(protocol, samples, max_new_tokens))
        return cls(Engine.load(stored, dtype, sizes), chosen, seed)

    def __call__(self, problem: str, steps: Sequence[str] | str) -> Judgment:
        """Judge one solution, given as a list of steps or as one text."""
        [judgment] = self.batch([Trace(problem, steps)])
        if judgment.error:
            raise InputError(judgment.error)
        return judgment

    def batch(self, traces: Iterable[Trace | Mapping[str, Any]]) -> Iterator[Judgment]:
        """Stream judgments in input order. One that fails has `error` set, and the rest go on."""
        health = Health()
        for judgment in self._stream(traces):
            health.add(judgment)
            yield judgment
        health.report()

    def _stream(
        self, traces: Iterable[Trace | Mapping[str, Any]], stop_at_error: bool = False
    ) -> Iterator[Judgment]:
        return run_tasks(self._generator, (self._judge(trace, stop_at_error) for trace in traces))

    def _judge(self, given: Trace | Mapping[str, Any], stop_at_error: bool) -> Task[Judgment]:
        if not isinstance(given, Trace | Mapping):
            raise InputError(f"Expected a Trace or a mapping, got {type(given).__name__}.")
        name = given.id if isinstance(given, Trace) else str(given.get("id", ""))
        steps: list[StepJudgment] = []
        try:
            trace = given if isinstance(given, Trace) else Trace.from_dict(given)
            # The last step's prompt cannot be shortened: fail before paying for the others.
            self._fit(trace, len(trace.steps) - 1, [True] * len(trace.steps))
            for _ in trace.steps:
                steps.append((yield from self._judge_step(trace, [s.correct for s in steps])))
                if stop_at_error and not steps[-1].correct:
                    break
        except InputError as error:
            return Judgment(id=name, error=str(error))
        return Judgment(id=name, steps=tuple(steps))

    def _judge_step(self, trace: Trace, verdicts: list[bool]) -> Task[StepJudgment]:
        protocol, step = self._protocol, len(verdicts)
        messages, future_dropped = self._fit(trace, step, verdicts)
        temperature = protocol.temperature
        request = Request(
            messages,
            n=protocol.samples,
            seed=derive_seed(self._seed, trace.problem, trace.steps, step),
            max_new_tokens=protocol.max_new_tokens,
            temperature=float(protocol.samples > 1) if temperature is None else temperature,
            thinking=protocol.thinking,
        )
        [answers] = yield [request]
        tokenizer = self._generator.tokenizer
        to_score = [scoring.scoring_request(protocol, tokenizer, request, a) for a in answers]
        scored = yield [request for request, _ in to_score]
        odds = [scoring.log_odds(pair) for pair in scored]
        p_correct, log_odds = scoring.average(odds)
        correct = p_correct >= protocol.threshold
        most_in_favour = odds.index(max(odds) if correct else min(odds))
        return StepJudgment(
            correct=correct,
            p_correct=p_correct,
            analysis=answers[most_in_favour].text,
            forced=any(forced for _, forced in to_score),
            log_odds=log_odds,
            cut_off=any(answer.finish_reason == "length" for answer in answers),
            future_dropped=future_dropped,
        )

    def _fit(
        self, trace: Trace, step: int, verdicts: list[bool]
    ) -> tuple[tuple[Message, ...], int]:
        """The prompt, less as few of the solution's last steps as the context demands."""
        protocol, tokenizer = self._protocol, self._generator.tokenizer

        def without(dropped: int) -> tuple[Message, ...]:
            return protocol.messages(trace, step, verdicts, tokenizer.added_tokens, dropped)

        def length(messages: tuple[Message, ...]) -> int:
            return len(tokenizer.prompt_ids(messages, protocol.thinking))

        if length(whole := without(0)) <= self._prompt_room:
            return whole, 0
        later = len(trace.steps) - step - 1
        dropped = bisect_left(
            range(later + 1), True, key=lambda count: length(without(count)) <= self._prompt_room
        )
        if dropped > later:
            raise InputError(
                f"Too long: the prompt for step {step + 1} has {length(without(later))} tokens "
                f"without any later step, and only {self._prompt_room} fit beside "
                f"max_new_tokens={protocol.max_new_tokens} in the model's context and the cache."
            )
        return without(dropped), dropped


def protocol_changes(
    choice: PathLike | Mapping[str, Any] | None, samples: int | None, max_new_tokens: int | None
) -> dict[str, Any]:
    return read_changes(choice) | _given(samples=samples, max_new_tokens=max_new_tokens)


def protocol_for(
    model: StoredModel | None, changes: Mapping[str, Any], warn_if_unsaved: bool = True
) -> Protocol:
    """The model's saved protocol, or else the default, with the caller's changes."""
    saved = Protocol.saved_with(model) if model else None
    protocol = (saved or Protocol()).changed(changes)
    if model and warn_if_unsaved and saved is None and "template" not in changes:
        warn(
            f"{model.name} has no saved judging protocol, so the default prompt is used. "
            "Its wording may differ from what the model was trained on."
        )
    return protocol


def engine_sizes(cache_tokens: int | None) -> EngineSettings:
    return EngineSettings.parse(_given(cache_tokens=cache_tokens), "")


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
