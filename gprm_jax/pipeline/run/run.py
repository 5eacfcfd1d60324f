"""The driver that runs a recipe's stages in order, from the data to the evaluation."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from gprm_jax import hosts, preemption
from gprm_jax.data.preparation import prepare
from gprm_jax.data.stats import show_funnel
from gprm_jax.errors import GprmError, InputError
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.generate.load import LocalModel
from gprm_jax.judge.choice import protocol_for
from gprm_jax.judge.saved import FittedThreshold, fitted_threshold, save_threshold
from gprm_jax.model.io.folders import BEST, RUN_MARKER
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.model.sharding import compute_dtype, training_mesh
from gprm_jax.pipeline.export import add_scores_to_card, export_run
from gprm_jax.pipeline.run.changes import record_recipe, record_weights
from gprm_jax.pipeline.run.evaluation import (
    RunJudge,
    evaluate_run,
    held_out_solutions,
    warn_if_lopsided,
)
from gprm_jax.pipeline.run.folder import REPORT, RunFolder, Summary
from gprm_jax.pipeline.run.sampling import Sampling, skipped
from gprm_jax.pipeline.run.stages import FINAL
from gprm_jax.pipeline.run.threshold import (
    fit_threshold,
    scores_at_both_thresholds,
    without_fitted_threshold,
)
from gprm_jax.pipeline.run.training import Training, start_from_scratch
from gprm_jax.pipeline.run.validation import validation_solutions
from gprm_jax.read.datasets import Dataset, LabelledSteps, Record
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import read_traces
from gprm_jax.recipe import STAGES, Recipe, Stage
from gprm_jax.seeds import derive_seed
from gprm_jax.storage import migrate
from gprm_jax.storage.checkpoints import DamagedCheckpoint
from gprm_jax.storage.files import Path, write_versioned
from gprm_jax.storage.lock import exclusive
from gprm_jax.storage.outputs import require_output_folder
from gprm_jax.train.judge_task import FROM_PYTHON, RewardFunction
from gprm_jax.train.metrics import Tracker
from gprm_jax.train.weights_and_biases import WandbTracker, require_wandb, wandb_tracker

log = logging.getLogger(__name__)


def run_stages(
    recipe: Recipe,
    out: Path,
    only: Stage | None = None,
    profile: bool = False,
    trackers: Sequence[Tracker] = (),
    reward: RewardFunction | None = None,
) -> Summary:
    """Run or resume a recipe's stages in the folder `out`, and return the report.

    With `only`, this runs one training stage and the stages that prepare its data.
    """
    recipe.require_trainable()
    hosts.on_leader(partial(require_output_folder, out))
    folder = RunFolder(out)
    hosts.on_leader(folder.require_ours)
    if only and getattr(recipe, only) is None:
        raise InputError(f"The recipe has no {only} stage.")
    named = recipe.grpo.reward if recipe.grpo and only in (None, "grpo") else ""
    if named.startswith(FROM_PYTHON) and not reward:
        raise InputError(
            f"grpo.reward is {named}, a function that only run_recipe can be given. "
            "Call that with reward= again."
        )
    for earlier in STAGES[: STAGES.index(only)] if only else ():
        if not hosts.on_leader(partial(folder.is_finished, earlier)):
            if hosts.on_leader(partial(folder.has_work, earlier)):
                raise InputError(
                    f"{earlier.upper()} in {out} is unfinished. Resume it with `gprm {earlier}`."
                )
            recipe = recipe.model_copy(update={earlier: None})
    # Making the `Run` may download a model, so it happens before SIGTERM is deferred.
    run = Run(recipe, folder, profile, trackers, reward)
    with preemption.deferring_sigterm(), ExitStack() as held:
        hosts.on_leader(lambda: held.enter_context(exclusive(out)))
        remade: set[Path] = set()
        while True:
            try:
                return run.execute(only)
            except DamagedCheckpoint as error:
                if error.checkpoint in remade:
                    raise GprmError(
                        f"{error} It was made again, and still does not read back. Check the "
                        f"storage with `gprm doctor --out {out}`."
                    ) from None
                # If this is a finished stage's last checkpoint, that stage resumes from an earlier
                # one and writes it again.
                if not hosts.on_leader(partial(folder.reopen, error.checkpoint)):
                    raise
                remade.add(error.checkpoint)
                log.warning(f"{error} Its stage is resumed.")


class Run:
    """One run of a recipe in a run folder.

    The constructor checks all that it can about the recipe, before anything is written.
    """

    def __init__(
        self,
        recipe: Recipe,
        folder: RunFolder,
        profile: bool = False,
        trackers: Sequence[Tracker] = (),
        reward: RewardFunction | None = None,
    ) -> None:
        self.recipe, self.folder, self.path, self.profile = recipe, folder, folder.path, profile
        self.trackers, self.reward = trackers, reward
        if recipe.wandb:
            hosts.on_leader(require_wandb)
        if recipe.exports_best and not recipe.validation.solutions:
            raise InputError("export.checkpoint=best needs validation.solutions above 0.")
        sources = {f"data.{key}": source for key, source in recipe.data.sources().items()}
        others = recipe.evaluation.others if recipe.evaluation else {}
        self.others = {key: Source(name, recipe.data.columns()) for key, name in others.items()}
        sources |= {f"evaluation.others.{key}": source for key, source in self.others.items()}
        # A set on the hub is left out, as any commit to it would keep the run from resuming.
        excluded = {f"data.exclude.{name}": Source(name) for name in recipe.data.exclude}
        sources |= {key: source for key, source in excluded.items() if source.path.exists()}
        self.named: dict[str, Source | StoredModel] = dict(sources)  # by recipe key
        self.fingerprints = hosts.on_leader(
            lambda: {key: source.fingerprint() for key, source in sources.items()}
        )
        self.given = StoredModel(recipe.model) if recipe.model else None
        self.config = recipe.architecture(self.given)
        self.protocol = protocol_for(self.given, recipe.protocol, is_taught=bool(recipe.sft))
        recipe.require_suited_to(self.protocol)
        if self.given and not recipe.sets_threshold:
            self.protocol = without_fitted_threshold(self.protocol, self.given)
        if self.protocol.thinking and recipe.sft:
            raise InputError(
                "protocol.thinking needs sft=null: analyses hold no thoughts to learn."
            )
        self.mesh = training_mesh(recipe.mesh, self.config)
        self.dtype = compute_dtype(recipe.dtype, self.mesh)
        if self.given:
            self.protocol.check_supported(self.given.tokenizer)
            self.named["model"], self.fingerprints["model"] = self.given, self.given.fingerprint()

    def execute(self, only: Stage | None) -> Summary:
        """Run the stages that are not yet finished, and return the run's report."""
        training = self.begin()
        report: Summary = {"data": self.folder.summary("data")}
        if self.recipe.sft and only in (None, "sft"):
            _show_funnels(report["data"])
        else:
            show_funnel(report["data"]["funnels"][-1])  # the first is for SFT
        self._check_before_training()
        with ExitStack() as opened:
            wandb = self._open_wandb(opened)
            training = replace(training, trackers=[*self.trackers, *filter(None, [wandb])])
            models = self._train(training, only, report)
            *_, last = models.values()
            report["outputs"] = {"run": str(self.path), "model": str(last.checkpoint)}
            if not only:
                self._export_and_evaluate(models, report)
            if wandb:
                wandb.summarise(report)
        return report

    def _check_before_training(self) -> None:
        """Raise or warn about problems before training starts, while the data can still change."""
        recipe = self.recipe
        if recipe.evaluation:
            held_out_solutions(recipe.evaluation, self.dataset)
            for source in self.others.values():
                next(read_traces(source), None)  # raises if the set lacks a column
        if recipe.exports_best:
            traces = validation_solutions(self.dataset("validation"), recipe.validation.solutions)
            remedy = "Give data.validation, or raise data.validation_share or validation.solutions"
            if not traces:
                raise InputError(f"export.checkpoint=best needs labelled solutions. {remedy}.")
            warn_if_lopsided("The set that chooses the best checkpoint", traces, remedy)

    def _open_wandb(self, opened: ExitStack) -> WandbTracker | None:
        """Start W&B on the leader, if the recipe asks for it. A failure stops all hosts."""
        settings, started = self.recipe.wandb, []
        if settings:
            tracker = wandb_tracker(settings, self.path, self.recipe.model_dump(mode="json"))
            hosts.on_leader(lambda: started.append(opened.enter_context(tracker)))
        return started[0] if started else None

    def _train(
        self, training: Training, only: Stage | None, report: Summary
    ) -> dict[str, StoredModel]:
        """Run the training stages, adding their summaries to `report`.

        Returns the models by name: the starting model as "untrained", then each stage's result.
        """
        recipe, once = self.recipe, self.folder.once
        model, models = training.base, {"untrained": training.base}
        data_for = partial(self.folder.training_data, recipe=recipe)
        sampling = Sampling(recipe, self.protocol, self._engine, self.steps(), training.validation)
        if recipe.sft:
            report["sft"] = once("sft", partial(training.sft, data_for("sft")))
            model = models["sft"] = self._trained("sft")
        if recipe.dpo and only != "sft":
            report["pairs"] = _show_funnels(once("pairs", partial(sampling.pairs, model)))
            pairs, held_out = data_for("dpo"), Dataset(self.path / "pairs" / "validation")
            if len(pairs):
                report["dpo"] = once("dpo", partial(training.dpo, model, pairs, held_out))
                model = models["dpo"] = self._trained("dpo")
            else:
                report["dpo"] = skipped(report["pairs"], "there are no pairs for both verdicts")
                log.info(f"DPO is skipped: {report['dpo']['skipped']}.")
        if recipe.grpo and only in (None, "grpo"):
            if recipe.mining:
                report["mining"] = _show_funnels(once("mining", partial(sampling.mining, model)))
            if len(steps := data_for("grpo")):
                report["grpo"] = once("grpo", partial(training.grpo, model, steps))
                model = models["grpo"] = self._trained("grpo")
            else:
                report["grpo"] = skipped(report["mining"], "on no step were both verdicts sampled")
                log.info(f"GRPO is skipped: {report['grpo']['skipped']}.")
        if model is training.base:
            raise GprmError("No stage had anything to train on. The funnel above says why.")
        return models

    def _trained(self, stage: Stage) -> StoredModel:
        """Return a finished stage's model, whose weights are an input of the later stages."""
        model = self.folder.trained(stage)
        self._record_weights(stage, model)
        return model

    def _record_weights(self, name: str, model: StoredModel) -> None:
        weights = model.weights_fingerprint
        hosts.on_leader(lambda: record_weights(self.folder, self.recipe, name, weights))

    def _export_and_evaluate(self, models: dict[str, StoredModel], report: Summary) -> None:
        """Fit and export the last or the best of `models`, score them all, and write the report."""
        recipe, outputs = self.recipe, report.pop("outputs")
        *_, model = models.values()
        if recipe.exports_best:
            best = self.folder.best([stage for stage in STAGES if stage in models])
            if best.weights_fingerprint != model.weights_fingerprint:
                model, models = best, models | {BEST: best}
        self._record_weights(FINAL, model)
        threshold = self._settle_threshold(model)
        if recipe.export:
            outputs |= export_run(self.folder, model, self.mesh, recipe.export.dtype)
        if recipe.evaluation:
            report |= self.folder.once("evaluation", partial(self._evaluate, models))
            hosts.on_leader(lambda: add_scores_to_card(self.path / "hf", model))
        report["threshold"] = threshold | scores_at_both_thresholds(report)
        report["outputs"] = outputs | {"report": str(self.path / REPORT)}
        hosts.on_leader(lambda: write_versioned(self.path / REPORT, report))

    def _settle_threshold(self, model: StoredModel) -> Summary:
        """Fit the threshold of `model` and save it with the weights, and return the summary."""
        held_out = map(self.dataset, ("validation", "test"))
        fit = partial(fit_threshold, self.recipe, self._judge(model), *held_out)
        summary = self.folder.once("threshold", fit)
        fitted = FittedThreshold(summary["value"], summary["unfitted"])
        hosts.on_leader(lambda: save_threshold(model, fitted if summary["fitted"] else None))
        return summary

    def _evaluate(self, models: dict[str, StoredModel], out: Path) -> Summary:
        assert self.recipe.evaluation
        judges = {name: self._judge(model) for name, model in models.items()}
        settings = self.recipe.evaluation
        *_, exported = models.values()
        fitted = fitted_threshold(exported)
        threshold = fitted.value if fitted else None
        scores = evaluate_run(judges, settings, self.dataset, self.others, threshold, out)
        checkpoints = {
            name: "/".join(model.checkpoint.parts[-3:])  # relative, as the run folder may move
            for name, model in models.items()
            if name != "untrained" and model.checkpoint
        }
        return scores and scores | {"checkpoints": checkpoints}

    def _judge(self, model: StoredModel) -> RunJudge:
        local = LocalModel(model, self.dtype, self.recipe.engine, self.mesh)
        return RunJudge(local, self.protocol, self.folder.sizes_record("file"))

    def begin(self) -> Training:
        """Record the recipe, prepare the data and the starting model, and return a `Training`."""
        recipe = self.recipe
        hosts.on_leader(lambda: migrate.upgrade_run(self.path, self.named, recipe.sets_threshold))
        hosts.on_leader(
            lambda: record_recipe(self.folder, recipe, self.protocol, self.fingerprints)
        )
        if not all(hosts.gather((self.path / RUN_MARKER).exists())):
            raise InputError(f"Not every host can see {self.path}. Use a gs:// path for --out.")
        self.folder.once("data", lambda out: preemption.on_leader(partial(self._prepare, out)))
        if not self.given:
            start = partial(start_from_scratch, recipe, self.protocol, self.steps(), self.mesh)
            self.folder.once("base", start)
        base, validation = self.given or StoredModel(self.path / "base"), self.dataset("validation")
        return Training(
            recipe,
            self.folder,
            self.protocol,
            self.mesh,
            self.dtype,
            base,
            validation,
            self.profile,
            reward=self.reward,
        )

    def _prepare(self, out: Path, check: Callable[[], None]) -> Summary:
        """Write the data sets, and warn if they replace others that SFT has begun on."""
        before = None
        if self.folder.has_work("sft"):
            with suppress(InputError):  # it may be made again because it is damaged
                before = _digest(self.dataset("sft"))
        summary = prepare(
            self.recipe.data, self.recipe.seed, out, check, self.recipe.label(self.protocol)
        )
        if before is not None and before != _digest(self.dataset("sft")):
            log.warning(
                "The data for SFT was prepared again, and differs from what SFT has trained on, "
                "because this version reads or makes it differently. Later steps use the new data."
            )
        return summary

    def dataset(self, name: str) -> Dataset:
        """Open a prepared dataset of the run, such as "validation" or "test"."""
        return Dataset(self.path / "data" / name)

    def steps(self) -> LabelledSteps:
        """Open the labelled steps from which DPO's pairs and GRPO's prompts are drawn."""
        return LabelledSteps(self.path / "data" / "steps")

    def _engine(self, model: StoredModel) -> Engine:
        """Load `model` into an engine sized for throughput, for sampling."""
        record = self.folder.sizes_record("file")
        local = LocalModel(model, self.dtype, self.recipe.engine, self.mesh)
        return local.open_engine("file", record)


def _digest(records: Iterable[Record]) -> int:
    return derive_seed([derive_seed(record.trace.to_dict()) for record in records])


def _show_funnels(summary: Summary) -> Summary:
    """Log a stage's funnels (counts of rows in, dropped and out), and return `summary`.

    A funnel with the same counts as the first is not logged again, as when SFT and the later
    stages read the same data.
    """
    first, *others = summary["funnels"]
    for funnel in [first, *(f for f in others if f | {"stage": first["stage"]} != first)]:
        show_funnel(funnel)
    return summary
