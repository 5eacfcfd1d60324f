"""The stages of a recipe in order: data, SFT, DPO, GRPO, export and evaluation."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Literal, get_args

from gprm_jax import hosts, preemption
from gprm_jax.console import say, warn
from gprm_jax.data.datasets import Dataset, Record, labelled_steps, write_dataset
from gprm_jax.data.funnel import Funnel, show_funnel
from gprm_jax.data.mining import hard_steps, preference_pairs
from gprm_jax.data.preparation import prepare
from gprm_jax.data.readers import read_traces
from gprm_jax.data.sources import Source
from gprm_jax.data.steps import LabelledSteps
from gprm_jax.errors import GprmError, InputError
from gprm_jax.evaluate.first_error import is_scorable
from gprm_jax.evaluate.held_out import compare, judge_held_out, scorable_traces
from gprm_jax.evaluate.sampling import balanced_sample
from gprm_jax.generate.engine import Engine
from gprm_jax.generate.generator import derive_seed
from gprm_jax.judge.choice import protocol_for
from gprm_jax.model.conversion import save_weights, start_model_folder
from gprm_jax.model.loading import RUN_MARKER, StoredModel
from gprm_jax.model.sharding import compute_dtype, training_mesh
from gprm_jax.model.weights import random_weights, weight_specs
from gprm_jax.pipeline.export import export_judge, export_judge_adapter
from gprm_jax.pipeline.run_folder import EXPORTED, RunFolder, Summary
from gprm_jax.pipeline.training import Training
from gprm_jax.recipe import Recipe
from gprm_jax.storage.checkpoints import DamagedCheckpoint
from gprm_jax.storage.files import Path, read_versioned, remove, write_versioned
from gprm_jax.storage.lock import exclusive

Stage = Literal["sft", "dpo", "grpo"]

_STAGES = get_args(Stage)
_TOKENIZER_SAMPLE = 2000


def run_recipe(
    recipe: Recipe, out: Path, only: Stage | None = None, profile: bool = False
) -> Summary:
    """Run or resume every stage, or `only` one with the data that it needs."""
    recipe.require_trainable()
    folder = RunFolder(out)
    hosts.on_leader(folder.require_ours)
    if only and getattr(recipe, only) is None:
        raise InputError(f"The recipe has no {only} stage.")
    for earlier in _STAGES[: _STAGES.index(only)] if only else ():
        if not hosts.on_leader(partial(folder.is_finished, earlier)):
            if hosts.on_leader(partial(folder.has_work, earlier)):
                raise InputError(
                    f"{earlier.upper()} in {out} is unfinished. Resume it with `gprm {earlier}`."
                )
            recipe = recipe.model_copy(update={earlier: None})
    with preemption.deferring_sigterm(), ExitStack() as held:
        run = Run(recipe, folder, profile)
        hosts.on_leader(lambda: held.enter_context(exclusive(out)))
        while True:
            try:
                return run.execute(only)
            except DamagedCheckpoint as error:
                # The last checkpoint of a finished stage: that stage resumes from the one before.
                if not hosts.on_leader(partial(folder.reopen, error.checkpoint)):
                    raise
                warn(f"{error} Its stage is resumed.")


class Run:
    """Checks all that it can when it is made, before anything is written."""

    def __init__(self, recipe: Recipe, folder: RunFolder, profile: bool = False) -> None:
        self.recipe, self.folder, self.path, self.profile = recipe, folder, folder.path, profile
        sources = {f"data.{key}": source for key, source in recipe.data.sources().items()}
        others = recipe.evaluation.others if recipe.evaluation else {}
        sources |= {f"evaluation.others.{key}": Source(name) for key, name in others.items()}
        self.fingerprints = hosts.on_leader(
            lambda: {key: source.fingerprint() for key, source in sources.items()}
        )
        self.given = StoredModel(recipe.model) if recipe.model else None
        self.config = recipe.architecture(self.given)
        self.protocol = protocol_for(self.given, recipe.protocol, warn_if_unsaved=not recipe.sft)
        if self.protocol.thinking and recipe.sft:
            raise InputError(
                "protocol.thinking needs sft=null: analyses hold no thoughts to learn."
            )
        self.mesh = training_mesh(recipe.mesh, self.config)
        self.dtype = compute_dtype(recipe.dtype, self.mesh)
        if self.given:
            self.protocol.check_supported(self.given.tokenizer)
            self.fingerprints["model"] = self.given.fingerprint()

    def execute(self, only: Stage | None) -> Summary:
        recipe, once = self.recipe, self.folder.once
        training = self.begin()
        model, models = training.base, {"untrained": training.base}
        report: Summary = {"data": self.folder.summary("data")}
        _show_funnels(report["data"])
        if recipe.sft:
            report["sft"] = once("sft", partial(training.sft, self.dataset("sft")))
            model = models["sft"] = self.folder.trained("sft")
        if recipe.dpo and only != "sft":
            report["pairs"] = _show_funnels(once("pairs", partial(self._make_pairs, model)))
            pairs, held_out = (
                Dataset(self.path / "pairs" / name) for name in ("data", "validation")
            )
            if len(pairs):
                report["dpo"] = once("dpo", partial(training.dpo, model, pairs, held_out))
                model = models["dpo"] = self.folder.trained("dpo")
            else:
                report["dpo"] = {"skipped": "there are no pairs for both verdicts"}
                say(f"DPO is skipped: {report['dpo']['skipped']}.")
        if recipe.grpo and only in (None, "grpo"):
            if recipe.mining:
                report["mining"] = _show_funnels(once("mining", partial(self._mine, model)))
            steps = Dataset(self.path / "mining" / "data") if recipe.mining else self.steps()
            if len(steps):
                report["grpo"] = once("grpo", partial(training.grpo, model, steps))
                model = models["grpo"] = self.folder.trained("grpo")
            else:
                report["grpo"] = {"skipped": "on no step were both verdicts sampled"}
                say(f"GRPO is skipped: {report['grpo']['skipped']}.")
        if model is training.base:
            raise GprmError("No stage had anything to train on. The funnel above says why.")
        outputs = {"run": str(self.path), "model": str(model.checkpoint or model.name)}
        if only:
            return report | {"outputs": outputs}
        if recipe.export:
            outputs |= self._export(model, recipe.export.dtype)
        if recipe.evaluation:
            report |= once("evaluation", partial(self._evaluate, models))
        report["outputs"] = outputs | {"report": str(self.path / "report.json")}
        hosts.on_leader(lambda: write_versioned(self.path / "report.json", report))
        return report

    def begin(self) -> Training:
        """Record the recipe, and prepare the data and the starting model."""
        recipe = self.recipe
        resolved = recipe.model_copy(update={"protocol": self.protocol.model_dump()})
        hosts.on_leader(lambda: self.folder.begin(resolved, self.fingerprints))
        if not all(hosts.gather((self.path / RUN_MARKER).exists())):
            raise InputError(f"Not every host can see {self.path}. Use a gs:// path for --out.")
        self.folder.once(
            "data", lambda out: hosts.on_leader(lambda: prepare(recipe.data, recipe.seed, out))
        )
        if not self.given:
            self.folder.once("base", self._start_from_scratch)
        base, validation = self.given or StoredModel(self.path / "base"), self.dataset("validation")
        return Training(
            recipe, self.protocol, self.mesh, self.dtype, base, validation, self.profile
        )

    def dataset(self, name: str) -> Dataset:
        return Dataset(self.path / "data" / name)

    def steps(self) -> LabelledSteps:
        return LabelledSteps(self.path / "data" / "steps")

    def engine(self, model: StoredModel) -> Engine:
        return Engine.load(model, self.dtype, self.recipe.engine, self.mesh)

    def _start_from_scratch(self, out: Path) -> Summary:
        scratch, protocol = self.recipe.from_scratch, self.protocol
        assert scratch
        texts = []
        for trace, *_ in self.steps().traces[:_TOKENIZER_SAMPLE]:
            for step, (label, analysis) in enumerate(
                zip(trace.labels, trace.analyses, strict=True)
            ):
                texts += [m.content for m in protocol.messages(trace, step, trace.labels, ())]
                texts += ["user", "assistant", protocol.answer(analysis or "", bool(label), ())]
        hosts.on_leader(lambda: start_model_folder(out, scratch.assets(texts), {}))
        seed = derive_seed(self.recipe.seed, "weights")
        weights = random_weights(weight_specs(self.config), self.mesh, seed)
        save_weights(out, weights)
        return {"parameters": sum(weight.size for weight in weights.values())}

    def _mine(self, model: StoredModel, out: Path) -> Summary:
        assert self.recipe.mining
        settings, seed, funnel = self.recipe.mining, self.recipe.seed, Funnel("Mining", "steps")
        engine = self.engine(model)
        hard = hard_steps(engine, self.protocol, self.steps(), settings, seed, out, funnel)
        return {"funnels": [_store(out / "data", hard, funnel)]}

    def _make_pairs(self, model: StoredModel, out: Path) -> Summary:
        settings, seed = self.recipe.pairs, self.recipe.seed
        sample = partial(preference_pairs, self.engine(model), self.protocol)
        labelled = labelled_steps(record.trace for record in self.dataset("validation"))
        held_out = list(islice(labelled, settings.validation))
        first, second = Funnel("Pairs", "steps"), Funnel("Validation pairs", "steps")
        pairs = sample(self.steps(), settings, seed, out, first)
        checks = sample(held_out, settings, seed, out / "held_out", second)
        return {
            "funnels": [
                _store(out / "data", pairs, first),
                _store(out / "validation", checks, second),
            ]
        }

    def _export(self, model: StoredModel, dtype: str | None) -> dict[str, str]:
        outputs = {"model": self.path / "hf"}
        if model.lora:
            outputs["adapter"] = self.path / "adapter"
        origin, record = {"weights": model.reference()["weights"]}, self.path / EXPORTED
        if not hosts.on_leader(
            lambda: self.folder.has_work("hf") and read_versioned(record) == origin
        ):
            for unfinished in outputs.values():
                hosts.on_leader(partial(remove, unfinished))
            if model.lora:
                export_judge_adapter(model, outputs["adapter"], self.mesh)
            export_judge(model, outputs["model"], self.mesh, dtype)
            hosts.on_leader(lambda: write_versioned(record, origin))
        return {name: str(path) for name, path in outputs.items()}

    def _evaluate(self, models: dict[str, StoredModel], out: Path) -> Summary:
        settings = self.recipe.evaluation
        assert settings
        split = "test" if len(self.dataset("test")) else "validation"
        traces = scorable_traces(self.dataset(split), settings.limit)
        if not traces:
            say("Evaluation is skipped: no held-out solution is labelled up to its first error.")
            return {}
        sets = {"": traces}
        for name, source in settings.others.items():
            scorable = filter(is_scorable, read_traces(Source(source)))
            sets[name] = balanced_sample(list(scorable), settings.limit, seed=0)
            if not sets[name]:
                raise InputError(f"No solution in {source} is labelled up to its first error.")
        everything = [trace for chosen in sets.values() for trace in chosen]
        judged = {
            name: iter(
                judge_held_out(self.engine(model), self.protocol, everything, settings, out / name)
            )
            for name, model in models.items()
            if name != "untrained" or settings.untrained
        }
        reports = {
            name: compare(
                chosen, {m: list(islice(rest, len(chosen))) for m, rest in judged.items()}
            )
            for name, chosen in sets.items()
        }
        return {"evaluated_on": split, **reports.pop(""), "others": reports}


def _store(folder: Path, records: Iterable[Record], funnel: Funnel) -> Summary:
    def write() -> Summary:
        write_dataset(folder, records)
        return funnel.summary()

    return hosts.on_leader(write)


def _show_funnels(summary: Summary) -> Summary:
    """Where both stages read the same data, it is shown once."""
    first, *others = summary["funnels"]
    for funnel in [first, *(f for f in others if f | {"stage": first["stage"]} != first)]:
        show_funnel(funnel)
    return summary
