"""Choosing the model and protocol to judge with, and checking them before weights are loaded."""

import logging
from collections.abc import Mapping
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.generate.endpoint.client import Address
from gprm_jax.generate.endpoint.served import Served
from gprm_jax.generate.engine.sizes import Chips, Purpose, choose_sizes
from gprm_jax.generate.generator import CHARACTERS_PER_TOKEN, Cost, Generator
from gprm_jax.generate.load import (
    Model,
    SizesRecord,
    added_tokens,
    engine_settings,
    open_model,
    resolved_dtype,
    start,
)
from gprm_jax.generate.scalar import ScalarScorer
from gprm_jax.judge.judging import Judging
from gprm_jax.judge.protocol.protocol import OPTIONAL_KEYS, Protocol
from gprm_jax.judge.protocol.templates import read_changes
from gprm_jax.judge.remote import RemoteJudging
from gprm_jax.judge.scalar import ScalarJudging, scalar_input
from gprm_jax.judge.stepwise import Stepwise
from gprm_jax.judge.whole_solution import Critic, OnePass
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.storage.files import Path, PathLike
from gprm_jax.storage.result_file import meta_file
from gprm_jax.text.trace import Trace

log = logging.getLogger(__name__)


class JudgeChoice:
    """A judge's model, protocol and settings, validated but with no weights loaded yet."""

    def __init__(
        self,
        model: PathLike,
        protocol: PathLike | Mapping[str, Any] | None = None,
        samples: int | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        dtype: str = "auto",
        cache_tokens: int | None = None,
    ) -> None:
        self.seed, self.dtype, self.engine = seed, dtype, engine_settings(cache_tokens)
        changes = read_changes(protocol) | _given(samples=samples, max_new_tokens=max_new_tokens)
        self.model = open_model(model)
        self._served = self.model.served_judge if isinstance(self.model, Address) else None
        if not self._served:
            self.protocol = protocol_for(self.model, changes, warn_if_unsaved=protocol is None)
            longest = 2 * self.protocol.max_new_tokens  # leaves as much again for the prompt
            is_short = self.engine.cache_tokens == "auto" and longest > self.engine.context_tokens
            if is_short and not self.protocol.is_stepwise:
                self.engine = engine_settings(longest)
            return
        served = Protocol.parse(self._served["protocol"], str(model))
        self.protocol = served.changed(changes)
        if self.protocol.changed({"domain": served.domain}) != served:
            raise InputError(
                f"{model} judges with its own protocol, samples and max_new_tokens. To change "
                "them, give them to `gprm serve`."
            )

    @property
    def scalar_prm(self) -> StoredModel | None:
        """The model if it scores steps with a scalar head, and otherwise None."""
        model = self.model
        return model if isinstance(model, StoredModel) and model.config.scalar_head else None

    def start(self, purpose: Purpose, results: Path | None = None) -> Generator:
        """Load the model as a generator, recording the engine's sizes beside the `results` file."""
        if self._served and isinstance(self.model, Address):
            return Served(self.model)
        if scalar := self.scalar_prm:
            return ScalarScorer(scalar, resolved_dtype(scalar, self.dtype), self.context_tokens())
        record = SizesRecord(meta_file(results), "judge") if results else None
        return start(self.model, self.dtype, self.engine, purpose, record)

    def judging(self, purpose: Purpose, results: Path | None = None) -> Judging:
        """Load the model as `start` does, and return the judge."""
        return judging_for(self.start(purpose, results), self.protocol, self.seed)

    def context_tokens(self) -> int:
        """Return the longest sequence that the KV cache allows, or raise if it cannot fit."""
        if not isinstance(self.model, StoredModel):
            return self._served["context_tokens"] if self._served else self.engine.context_tokens
        if self.scalar_prm:
            return min(self.model.config.context_length, self.engine.context_tokens)
        case = self.engine, self.model.config, resolved_dtype(self.model, self.dtype), Chips.here()
        return choose_sizes(*case, "file", warn=lambda _: None).context_tokens  # `start` warns

    def origin(self) -> dict[str, Any]:
        """Return what judgments depend on besides the traces: model, protocol, seed and dtype."""
        # Fail early if the model does not fit, because its fingerprint downloads the weights.
        self.context_tokens()
        protocol = self.protocol.model_dump()
        made_with = {"model": self.model.fingerprint(), "protocol": protocol}
        # Keys inside a stored setting that it lacks are ignored, so these stand on their own too.
        made_with |= {key: protocol[key] for key in OPTIONAL_KEYS if key in protocol}
        return made_with | {"seed": self.seed, "dtype": resolved_dtype(self.model, self.dtype)}

    def first_prompt(self, trace: Trace) -> str:
        """Return the prompt for the first step of `trace`, in the chat template if known."""
        if scalar := self.scalar_prm:
            return scalar.tokenizer.decode(scalar_input(scalar.config, scalar.tokenizer, trace)[0])
        messages = self.protocol.messages(trace, 0, [], added_tokens(self.model))
        if not isinstance(self.model, StoredModel):
            return "\n\n".join(message.content for message in messages)
        tokenizer = self.model.tokenizer
        return tokenizer.decode(tokenizer.prompt_ids(messages, self.protocol.thinking))

    def estimate(self, trace: Trace, analysis_tokens: int) -> Cost:
        """Return roughly what judging every step of `trace` takes, without loading weights.

        A step's analysis is assumed to have `analysis_tokens`, or else as many as are allowed. Only
        the middle step's prompt is measured, and stands for all steps.
        """
        protocol, model, steps = self.protocol, self.model, len(trace.steps)
        if scalar := self.scalar_prm:
            return Cost(1, len(scalar_input(scalar.config, scalar.tokenizer, trace)[0]), 0)
        chat = protocol.messages(trace, steps // 2, [True] * steps, added_tokens(model))
        if isinstance(model, StoredModel):
            prompt = len(model.tokenizer.prompt_ids(chat, protocol.thinking))
        else:
            prompt = round(sum(len(message.content) for message in chat) / CHARACTERS_PER_TOKEN)
        prompts = steps if protocol.is_stepwise else 1
        answer = min(analysis_tokens * steps // prompts, protocol.max_new_tokens)
        # With a local model, a further call scores each verdict.
        verdicts = {"stepwise": steps, "one-pass": steps + 1, "critic": 0}[protocol.kind]
        scored = (
            protocol.samples * verdicts if isinstance(model, StoredModel) or self._served else 0
        )
        read = prompts * prompt + scored * (prompt + answer)
        return Cost(prompts + scored, read, prompts * protocol.samples * answer)


def judging_for(generator: Generator, protocol: Protocol, seed: int = 0) -> Judging:
    """Return the kind of judge that suits a generator and a protocol."""
    if isinstance(generator, Served):
        return RemoteJudging(generator, protocol, seed)
    if isinstance(generator, ScalarScorer):
        return ScalarJudging(generator, protocol, seed)
    kinds: dict[str, type[Judging]] = {"stepwise": Stepwise, "one-pass": OnePass, "critic": Critic}
    return kinds[protocol.kind](generator, protocol, seed)


def protocol_for(
    model: Model | None, changes: Mapping[str, Any], warn_if_unsaved: bool = True
) -> Protocol:
    """Return the model's saved protocol, or else the default one, with `changes` applied."""
    saved = Protocol.saved_with(model) if isinstance(model, StoredModel) else None
    protocol = (saved or Protocol()).changed(changes)
    if isinstance(model, StoredModel) and model.config.scalar_head:
        if unused := sorted(changes.keys() - {"threshold"}):
            raise InputError(
                f"{model.short_name} has a scalar head, so it takes a threshold but no {unused[0]}."
            )
        return protocol
    is_new_one_pass = protocol.kind == "one-pass" and not (saved and saved.kind == "one-pass")
    if model and is_new_one_pass and "thinking" not in changes:
        can_think = not isinstance(model, StoredModel) or model.tokenizer.can_think
        protocol = protocol.changed({"thinking": can_think})
    if model and warn_if_unsaved and saved is None and not changes.keys() & {"template", "kind"}:
        log.warning(
            f"{model.short_name} has no saved judging protocol, so the default prompt is used. "
            "Its wording may differ from what the model was trained on."
        )
    return protocol


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
