"""`JudgeChoice`, the one way to open a judge, which checks it before any weights are loaded."""

from collections.abc import Mapping
from typing import Any

from gprm_jax.generate.engine.sizes import Purpose
from gprm_jax.generate.generator import Cost, Generator
from gprm_jax.generate.load import LocalModel, Model, SizesRecord, engine_settings, find_model
from gprm_jax.judge.judging import Judging
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.judge.protocol.templates import read_changes
from gprm_jax.judge.remote import RemoteJudging
from gprm_jax.judge.scalar import ScalarJudging
from gprm_jax.judge.stepwise import Stepwise
from gprm_jax.judge.whole_solution import Critic, OnePass
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.storage.files import Path, PathLike
from gprm_jax.storage.outputs import lines_file, meta_file
from gprm_jax.text.trace import Trace

# A model that writes no text decides how it judges. For one that does, the protocol decides.
_BY_OUTPUT: dict[str, type[Judging]] = {"scores": ScalarJudging, "judgments": RemoteJudging}
_BY_PROTOCOL: dict[str, type[Judging]] = {
    "stepwise": Stepwise,
    "one-pass": OnePass,
    "critic": Critic,
}

# Where a job records its engine's sizes: beside a file of results, or in a record of its own.
SizesPlace = Path | SizesRecord | None


class JudgeChoice:
    """A judge's model, protocol and seed, with no weights loaded yet."""

    def __init__(
        self,
        model: PathLike | Model,
        protocol: PathLike | Mapping[str, Any] | Protocol | None = None,
        samples: int | None = None,
        max_new_tokens: int | None = None,
        seed: int = 0,
        dtype: str = "auto",
        cache_tokens: int | None = None,
    ) -> None:
        """Take what `Judge.from_pretrained` does, or a `Model` and a `Protocol` as they are."""
        changes = {} if isinstance(protocol, Protocol) else read_changes(protocol)
        given = {"samples": samples, "max_new_tokens": max_new_tokens}
        changes |= {key: value for key, value in given.items() if value is not None}
        if not isinstance(model, Model):
            model = find_model(model, dtype, engine_settings(cache_tokens))
        if not isinstance(protocol, Protocol):
            reader = _BY_OUTPUT.get(model.output, Judging)
            protocol = reader.protocol_for(model, changes, warn_if_unsaved=protocol is None)
            model.widen_context(protocol.least_context)
        self.model, self.protocol, self.seed = model, protocol, seed
        self.judging_class = _BY_OUTPUT.get(model.output) or _BY_PROTOCOL[protocol.kind]

    def origin(self, results: SizesPlace = None) -> dict[str, Any]:
        """Return all that judgments depend on besides the traces.

        The context decides which prompts are shortened. It varies with free memory, so a job that
        has `results` keeps the context that is recorded with them.
        """
        # This raises if the model does not fit, before its fingerprint downloads the weights.
        context = self.model.context_tokens(_record(results))
        return {
            "model": self.model,
            "protocol": self.protocol.model_dump(),
            "seed": self.seed,
            "dtype": self.model.dtype,
            "context_tokens": context,
        }

    def judging(self, purpose: Purpose, results: SizesPlace = None) -> Judging:
        """Open the model and return the judge, recording the engine's sizes with the `results`."""
        generator = self.model.open(purpose, _record(results))
        return self.judging_class(generator, self.protocol, self.seed)

    def first_prompt(self, trace: Trace) -> str:
        """Return the prompt for the first step of `trace`, in the chat template if known."""
        return self.judging_class.first_prompt(self.model, self.protocol, trace)

    def estimate(self, trace: Trace, analysis_tokens: int) -> Cost:
        """Return roughly what judging `trace` takes, if an analysis has `analysis_tokens`."""
        return self.judging_class.estimate(self.model, self.protocol, trace, analysis_tokens)


def judging_for(generator: Generator, protocol: Protocol, seed: int = 0) -> Judging:
    """Return the judge on a generator of text that is already open, such as a learner's."""
    return _BY_PROTOCOL[protocol.kind](generator, protocol, seed)


def protocol_for(
    model: StoredModel | None,
    changes: Mapping[str, Any],
    warn_if_unsaved: bool = True,
    is_taught: bool = False,
) -> Protocol:
    """Return the protocol with which to train `model`, or with None a model made from scratch.

    `is_taught` says that SFT teaches the protocol, so that the model need not know it.
    """
    if not model:
        return Protocol().changed(changes)
    return Judging.protocol_for(LocalModel(model), changes, warn_if_unsaved, is_taught)


def _record(results: SizesPlace) -> SizesRecord | None:
    if results is None or isinstance(results, SizesRecord):
        return results
    return SizesRecord(meta_file(lines_file(results)), "judge")
