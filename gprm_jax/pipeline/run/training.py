"""What the training stages of a run share, and what each kind of model must add to them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from gprm_jax import hosts
from gprm_jax.errors import GprmError
from gprm_jax.generate.engine.sizes import Chips, Sizes
from gprm_jax.model.io.export import start_model_folder
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.run.folder import Summary
from gprm_jax.pipeline.run.setup import RunSetup
from gprm_jax.read.datasets import Record
from gprm_jax.recipe import Stage
from gprm_jax.storage.files import Path
from gprm_jax.train.construction import load_learner
from gprm_jax.train.dpo import Dpo
from gprm_jax.train.learner import Learner, Metrics
from gprm_jax.train.live_engine import live_engine_sizes
from gprm_jax.train.loop import Objective, Validation, train
from gprm_jax.train.metrics import Tracker
from gprm_jax.train.sft import Examples, Sft

log = logging.getLogger(__name__)

# Under LoRA, a warning is given if the end-of-turn token's probability at the end of an answer is
# below the first threshold before SFT, or below the second after SFT.
_UNTRAINED_STOP, _LEARNT_STOP = 1e-5, 0.25
_STOP_SAMPLE = 8


@dataclass
class Training(ABC):
    """The stages that depend on the kind of model. Each writes to `out` and returns a summary."""

    setup: RunSetup
    profile: bool = False
    trackers: Sequence[Tracker] = ()
    reward: Callable[..., Any] | None = None  # overrides the reward that the recipe names

    score_name = "F1"  # of the score that validation measures

    @property
    @abstractmethod
    def examples(self) -> Examples:
        """The maker of SFT's examples."""

    @property
    def exports_best(self) -> bool:
        """Whether the run exports the checkpoint that validation found best, not the last."""
        return self.setup.recipe.exports_best

    def inputs(self, only: Stage | None) -> dict[str, str]:
        """Return the fingerprints, by recipe key, of other models that the stages ahead consult."""
        return {}

    @abstractmethod
    def check_held_out(self) -> None:
        """Raise or warn about the prepared data before training, while it can still change."""

    @abstractmethod
    def grpo(self, start: StoredModel, steps: Sequence[Record], out: Path) -> Summary:
        """Run GRPO on the records `steps`, starting from the model `start`."""

    def fit(self, model: StoredModel) -> Summary:
        """Fit the threshold of the model to export, if it has one, and return the summary."""
        return {}

    @abstractmethod
    def evaluate(self, models: Mapping[str, StoredModel], fit: Summary, out: Path) -> Summary:
        """Score `models` on problems that chose neither the checkpoint nor the `fit`."""

    @abstractmethod
    def _validator(
        self, title: str, learner: Learner, sizes: Sizes | None
    ) -> Callable[[], Validation] | None:
        """Return a function that scores the learner's current weights, if they can be scored.

        `sizes` are those of the stage's own engine, if it has one.
        """

    def sft(self, records: Sequence[Record], out: Path) -> Summary:
        """Run SFT on `records`, starting from the base model."""
        start, validation = self.setup.base, self.setup.dataset("sft_validation")
        self._start_folder(start, "SFT", out)
        learner = self._learner("sft", start)
        objective = Sft(learner, self.examples, start.tokenizer)
        held_out = hosts.own_share(validation[: learner.settings.validation_size])
        self._check_stopping(objective, records, _UNTRAINED_STOP, "before")
        summary = self._train("SFT", objective, records, partial(objective.validate, held_out), out)
        self._check_stopping(objective, records, _LEARNT_STOP, "after")
        return summary

    def dpo(
        self, start: StoredModel, pairs: Sequence[Record], held_out: Sequence[Record], out: Path
    ) -> Summary:
        """Run DPO on `pairs`, with `start` as both the starting model and the reference."""
        self._start_folder(start, "DPO", out)
        settings, learner = self.setup.recipe.dpo, self._learner("dpo", start)
        assert settings
        objective = Dpo(learner, self.setup.protocol, start.tokenizer, settings.beta)
        held_out = hosts.own_share(held_out[: settings.validation_size])
        return self._train("DPO", objective, pairs, partial(objective.validate, held_out), out)

    def _train(
        self,
        title: str,
        objective: Objective,
        records: Sequence[Record],
        measure: Callable[[], Metrics],
        out: Path,
        sizes: Sizes | None = None,
        may_keep_start: bool = False,
    ) -> Summary:
        """Run the training loop, validating by the objective's `measure` and the model's score."""
        score = self._validator(title, objective.learner, sizes)

        def validate() -> Validation:
            scored = score() if score else Validation({})
            return scored._replace(metrics=measure() | scored.metrics)

        seed, watching = self.setup.recipe.seed, (self.profile, self.trackers)
        return train(title, objective, records, validate, seed, out, *watching, may_keep_start)

    def _validation_sizes(self, title: str, learner: Learner, samples: int) -> Sizes | None:
        try:
            return self._engine_sizes(f"{title.lower()}_validation", learner, samples)
        except GprmError as error:
            if error.exit_status != GprmError.exit_status:  # the error is not a lack of memory
                raise
            log.warning(
                f"{self.score_name} is not measured during {title}: no engine fits beside the "
                f"training. {error}"
            )
            return None

    def _engine_sizes(self, name: str, learner: Learner, samples: int) -> Sizes:
        model = learner.programs.config, self.setup.mesh, self.setup.dtype
        choose = partial(live_engine_sizes, self.setup.recipe.engine, samples, *model, Chips.here())
        return self.setup.folder.sizes_record(name).settle(choose)

    def _check_stopping(
        self, objective: Sft, records: Sequence[Record], least: float, when: str
    ) -> None:
        """Warn if, under LoRA, the end-of-turn token's probability is below `least`.

        LoRA trains no embeddings, so it cannot teach an end token that the base model never used.
        """
        if not self.setup.recipe.lora:
            return
        chance = objective.stop_probability(hosts.own_share(records[:_STOP_SAMPLE]))
        if chance is not None and chance < least:
            log.warning(
                f"Where an answer should end, the model gives its end token a probability of "
                f"{chance:.1g} {when} SFT. If that token is untrained, as in many base models, "
                "LoRA cannot teach it and answers will not stop. Start from an instruct model, or "
                "set lora=null."
            )

    def _learner(self, stage: Stage, start: StoredModel, reserved: int = 0) -> Learner:
        setup, recipe = self.setup, self.setup.recipe
        settings = recipe.stages()[stage]
        learner = load_learner(
            start, setup.base, recipe.lora, settings, setup.mesh, setup.dtype, recipe.seed, reserved
        )
        if settings.remat and (kept := learner.programs.kept):
            remedy = f"{stage}.remat=all"
            log.info(f"Memory allows keeping {', '.join(kept)}. If it runs out, set {remedy}.")
        return learner

    def _start_folder(self, start: StoredModel, stage: str, out: Path) -> None:
        """Make a stage's folder a model folder, so that each of its checkpoints can be loaded."""
        recipe, base = self.setup.recipe, self.setup.base
        assets = base.assets() | self.setup.trainee.files()
        assets.pop("README.md", None)  # it is about the base
        notes: dict[str, Any] = {
            "started_from": recipe.model and base.short_name,
            "base_model": base.base_model,
            "stages": [*([] if start is base else start.notes["stages"]), stage],
            **self.setup.trainee.notes(),
        }
        if recipe.lora:
            notes |= {"lora": recipe.lora.model_dump(), "base": base.reference()}
        hosts.on_leader(lambda: start_model_folder(out, assets, notes))
