"""The stages of a run that sample a model to choose training data: DPO's pairs, and mining."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from gprm_jax import hosts
from gprm_jax.data.mining.mining import MiningSettings, hard_steps, preference_pairs
from gprm_jax.data.stats import Funnel
from gprm_jax.generate.engine.engine import Engine
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.run.folder import RESULTS, Summary
from gprm_jax.read.datasets import Record, labelled_steps, write_dataset
from gprm_jax.recipe import Recipe
from gprm_jax.storage.files import Path
from gprm_jax.storage.results import Results


@dataclass(frozen=True)
class Sampling:
    """The sampling stages of a run. Each writes to a folder `out`, and returns its summary."""

    recipe: Recipe
    protocol: Protocol
    load: Callable[[StoredModel], Engine]
    steps: Sequence[Record]
    validation: Sequence[Record]

    def pairs(self, model: StoredModel, out: Path) -> Summary:
        """Write DPO's pairs of `model`'s answers, to train on and to validate on."""
        settings, seed, limit = self.recipe.pairs, self.recipe.seed, self.recipe.row_limit("dpo")
        sample = partial(preference_pairs, self.load(model), self.protocol, limit=limit)
        labelled = labelled_steps(record.trace for record in self.validation)
        held_out = list(islice(labelled, settings.validation))
        first, second = Funnel("Pairs", "steps"), Funnel("Validation pairs", "steps")
        results = partial(self._results, model, settings)
        pairs = sample(self.steps, settings, seed, results(out), first)
        checks = sample(held_out, settings, seed, results(out / "held_out"), second)
        funnels = [_store(out / "data", pairs, first), _store(out / "validation", checks, second)]
        return {"funnels": funnels}

    def mining(self, model: StoredModel, out: Path) -> Summary:
        """Write the steps on which `model` gives both verdicts, for GRPO to train on."""
        settings, seed, limit = self.recipe.mining, self.recipe.seed, self.recipe.row_limit("grpo")
        assert settings
        engine, results = self.load(model), self._results(model, settings, out)
        funnel = Funnel("Mining", "steps")
        hard = hard_steps(engine, self.protocol, self.steps, settings, seed, results, funnel, limit)
        return {"funnels": [_store(out / "data", hard, funnel)]}

    def _results(self, model: StoredModel, settings: MiningSettings, out: Path) -> Results:
        origin = {
            "model": model,
            "protocol": self.protocol.model_dump(mode="json"),
            "dtype": self.recipe.dtype,  # as written, since a run may resume on other devices
            "seed": self.recipe.seed,
            "samples": settings.samples,
        }
        return Results(out / RESULTS, origin)


def skipped(sampling: Summary, usual_reason: str) -> Summary:
    """Return the summary of a training stage that is skipped because sampling left it no data."""
    dropped = sampling["funnels"][0]["dropped"]
    too_long = next((reason for reason in dropped if reason.startswith("too long for")), None)
    return {"skipped": f"the steps worth training on are {too_long}" if too_long else usual_reason}


def _store(folder: Path, records: Iterable[Record], funnel: Funnel) -> Summary:
    def write() -> Summary:
        write_dataset(folder, records)
        return funnel.summary()

    return hosts.on_leader(write)
