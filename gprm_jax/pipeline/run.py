"""The stages of a recipe: data, SFT, mining, GRPO, export and evaluation."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Literal

from gprm_jax import hosts, preemption
from gprm_jax.console import say
from gprm_jax.data.datasets import Dataset, Record, labelled_steps
from gprm_jax.data.mining import mine
from gprm_jax.data.preparation import prepare
from gprm_jax.errors import InputError
from gprm_jax.evaluate.held_out import compare, judge_held_out, scorable_traces
from gprm_jax.generate.engine import Engine
from gprm_jax.generate.generator import derive_seed
from gprm_jax.judge.judge import protocol_for
from gprm_jax.model.conversion import save_weights, start_model_folder
from gprm_jax.model.decoding_copy import decoding_copy
from gprm_jax.model.loading import StoredModel
from gprm_jax.model.sharding import compute_dtype, training_mesh
from gprm_jax.model.weights import random_weights, weight_specs
from gprm_jax.pipeline.export import export_judge
from gprm_jax.pipeline.run_folder import RunFolder, Summary
from gprm_jax.recipe import Recipe
from gprm_jax.storage.files import Path, file_digest, write_versioned
from gprm_jax.train.grpo import Grpo, GrpoLoss
from gprm_jax.train.learner import Learner
from gprm_jax.train.loop import train
from gprm_jax.train.programs import Programs, TokenLoss
from gprm_jax.train.settings import TrainSettings
from gprm_jax.train.sft import Sft, sft_loss

Stage = Literal["sft", "grpo"]

_TOKENIZER_SAMPLE = 2000


def run_recipe(recipe: Recipe, out: Path, only: Stage | None = None) -> Summary:
    """Run or resume every stage, or `only` one with the data that it needs."""
    folder = RunFolder(out)
    hosts.on_leader(folder.require_ours)
    if only and getattr(recipe, only) is None:
        raise InputError(f"The recipe has no {only} stage.")
    if only == "grpo" and not hosts.on_leader(lambda: folder.is_finished("sft")):
        if hosts.on_leader(lambda: folder.has_work("sft")):
            raise InputError(f"SFT in {out} is unfinished. Resume it with `gprm sft` first.")
        recipe = recipe.model_copy(update={"sft": None})
    run = Run(recipe, folder)
    with preemption.deferring_sigterm():
        return run.execute(only)


class Run:
    """Checks all that it can when it is made, before anything is written."""

    def __init__(self, recipe: Recipe, folder: RunFolder) -> None:
        self.recipe, self.folder, self.path = recipe, folder, folder.path
        self.fingerprints = hosts.on_leader(
            lambda: {f"data.{key}": file_digest(path) for key, path in recipe.data.files().items()}
        )
        self.given = StoredModel(recipe.model) if recipe.model else None
        if self.given:
            self.config = self.given.config
            self.fingerprints["model"] = self.given.fingerprint()
        elif recipe.from_scratch:
            self.config = recipe.from_scratch.config()
        self.protocol = protocol_for(self.given, recipe.protocol, warn_if_unsaved=not recipe.sft)
        if self.protocol.thinking and recipe.sft:
            raise InputError(
                "protocol.thinking needs sft=null: analyses hold no thoughts to imitate."
            )
        self.mesh = training_mesh(recipe.mesh, self.config)
        self.dtype = compute_dtype(recipe.dtype, self.mesh)

    def execute(self, only: Stage | None) -> Summary:
        recipe, once = self.recipe, self.folder.once
        models = {"untrained": self.begin()}
        model = models["untrained"]
        report: Summary = {"data": once("data", self._prepare_data)}
        if recipe.sft:
            report["sft"] = once("sft", partial(self._sft, model))
            model = models["sft"] = StoredModel(self.path / "sft")
        if recipe.grpo and only != "sft":
            steps = self.dataset("steps")
            if recipe.mining:
                report["mining"] = once("mining", partial(self._mine, model))
                steps = Dataset(self.path / "mining" / "data")
                say(f"Mining kept {len(steps)} of {report['mining']['candidates']} steps.")
            if len(steps):
                report["grpo"] = once("grpo", partial(self._grpo, model, steps))
                model = models["grpo"] = StoredModel(self.path / "grpo")
            else:
                report["grpo"] = {"skipped": "the sampled verdicts disagree on no step"}
                say(f"GRPO is skipped: {report['grpo']['skipped']}.")
        outputs = {"run": str(self.path), "model": str(model.checkpoint or model.name)}
        if only:
            return report | {"outputs": outputs}
        if recipe.export:
            if not hosts.on_leader(lambda: self.folder.has_work("hf")):
                export_judge(
                    model, self.path / "hf", self.mesh, recipe.export.dtype, overwrite=True
                )
            outputs["model"] = str(self.path / "hf")
        if recipe.evaluation:
            report |= once("evaluation", partial(self._evaluate, models))
        report["outputs"] = outputs | {"report": str(self.path / "report.json")}
        hosts.on_leader(lambda: write_versioned(self.path / "report.json", report))
        return report

    def begin(self) -> StoredModel:
        """Record the recipe, prepare the data, and return the starting model."""
        resolved = self.recipe.model_copy(update={"protocol": self.protocol.model_dump()})
        hosts.on_leader(lambda: self.folder.begin(resolved, self.fingerprints))
        self.folder.once("data", self._prepare_data)
        if not self.given:
            self.folder.once("base", self._start_from_scratch)
        model = self.given or StoredModel(self.path / "base")
        self.protocol.check_supported(model.tokenizer)
        return model

    def dataset(self, name: str) -> Dataset:
        return Dataset(self.path / "data" / name)

    def engine(self, model: StoredModel) -> Engine:
        weights = model.read_weights(self.mesh, self.dtype)
        decoder = decoding_copy(self.config, weights, self.mesh, self.dtype)
        return Engine(decoder, model.tokenizer, self.recipe.engine)

    def grpo_objective(self, start: StoredModel) -> Grpo:
        settings, tokenizer = self.recipe.grpo, start.tokenizer
        assert settings
        loss = GrpoLoss(settings.clip, settings.kl_weight)
        # The sampler never draws an id beyond the tokenizer's, so the policy excludes them too.
        learner = self._learner(start, settings, loss, tokenizer.size)
        reference = start.read_weights(self.mesh, self.dtype) if settings.kl_weight else None
        engine, seed = self.recipe.engine, self.recipe.seed
        return Grpo(learner, self.protocol, tokenizer, settings, engine, reference, seed)

    def _prepare_data(self, out: Path) -> Summary:
        return hosts.on_leader(lambda: prepare(self.recipe.data, self.recipe.seed, out))

    def _start_from_scratch(self, out: Path) -> Summary:
        scratch, protocol = self.recipe.from_scratch, self.protocol
        assert scratch
        texts = []
        for trace, _ in self.dataset("train")[:_TOKENIZER_SAMPLE]:
            for step, (label, analysis) in enumerate(
                zip(trace.labels, trace.analyses, strict=True)
            ):
                texts += [m.content for m in protocol.messages(trace, step, trace.labels, ())]
                texts += ["user", "assistant", protocol.answer(analysis or "", bool(label), ())]
        hosts.on_leader(lambda: start_model_folder(out, scratch.assets(texts), {}))
        seed = derive_seed(self.recipe.seed, "weights") % 2**31
        weights = random_weights(weight_specs(self.config), self.mesh, seed)
        save_weights(out, weights)
        return {"parameters": sum(weight.size for weight in weights.values())}

    def _sft(self, start: StoredModel, out: Path) -> Summary:
        settings, records = self.recipe.sft, self.dataset("sft")
        assert settings
        if not len(records):
            raise InputError(
                "SFT needs steps that have both a label and an analysis. Set sft=null."
            )
        self._start_stage("SFT", start, out)
        learner = self._learner(start, settings, sft_loss, self.config.vocab_size)
        objective = Sft(learner, self.protocol, start.tokenizer)
        held_out = hosts.own_share(self.dataset("validation")[: settings.validation_size])
        validate = partial(objective.validate, held_out)
        return train("SFT", objective, records, validate, self.recipe.seed, out)

    def _mine(self, model: StoredModel, out: Path) -> Summary:
        assert self.recipe.mining
        steps, seed = self.dataset("steps"), self.recipe.seed
        return mine(self.engine(model), self.protocol, steps, self.recipe.mining, seed, out)

    def _grpo(self, start: StoredModel, steps: Sequence[Record], out: Path) -> Summary:
        self._start_stage("GRPO", start, out)
        objective = self.grpo_objective(start)
        validation = labelled_steps(record.trace for record in self.dataset("validation"))
        held_out = hosts.own_share(list(islice(validation, objective.settings.validation_size)))
        validate = partial(objective.validate, held_out)
        return train("GRPO", objective, steps, validate, self.recipe.seed, out)

    def _evaluate(self, models: dict[str, StoredModel], out: Path) -> Summary:
        settings = self.recipe.evaluation
        assert settings
        split = "test" if len(self.dataset("test")) else "validation"
        traces = scorable_traces(self.dataset(split), settings.limit)
        if not traces:
            say("Evaluation is skipped: no held-out solution is labelled up to its first error.")
            return {}
        judgments = {
            name: judge_held_out(self.engine(model), self.protocol, traces, settings, out / name)
            for name, model in models.items()
            if name != "untrained" or settings.untrained or len(models) == 1
        }
        return {"evaluated_on": split, **compare(traces, judgments)}

    def _learner(
        self, start: StoredModel, settings: TrainSettings, loss: TokenLoss, vocab_size: int
    ) -> Learner:
        programs = Programs(self.config, self.mesh, self.dtype, loss, vocab_size, settings.remat)
        return Learner(programs, settings, start.read_weights(self.mesh, "float32"), {})

    def _start_stage(self, title: str, start: StoredModel, out: Path) -> None:
        """Make a training stage's folder a model folder, so that each checkpoint can be loaded."""
        recipe = self.recipe
        assets = start.assets() | self.protocol.files()
        assets.pop("README.md", None)
        declared = start.hf_config.get("dtype") or start.hf_config.get("torch_dtype")
        notes = {
            "export_dtype": "bfloat16" if declared == "bfloat16" else "float32",
            "started_from": recipe.model,
            "stages": ["SFT", title] if recipe.sft and title != "SFT" else [title],
            "data": f"`{Path(recipe.data.train).name}`"
            if recipe.data.train
            else "generated arithmetic word problems. It knows no other task",
        }
        hosts.on_leader(lambda: start_model_folder(out, assets, notes))
