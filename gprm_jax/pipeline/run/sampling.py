"""The stages of a run that sample a model to choose training data: DPO's pairs, and mining."""

import logging
from collections.abc import Iterable
from functools import cache
from itertools import islice

from gprm_jax import hosts
from gprm_jax.data.mining.mining import Miner, MiningSettings, RowLimit
from gprm_jax.data.stats import Funnel
from gprm_jax.judge.choice import JudgeChoice
from gprm_jax.model.io.stored import StoredModel
from gprm_jax.pipeline.run.folder import RESULTS, Summary
from gprm_jax.pipeline.run.setup import RunSetup
from gprm_jax.read.datasets import Record, labelled_steps, write_dataset
from gprm_jax.storage.files import Path
from gprm_jax.storage.results import Origin, Results

log = logging.getLogger(__name__)


def sample_pairs(setup: RunSetup, model: StoredModel, out: Path) -> Summary:
    """Write DPO's pairs of `model`'s answers to `out`, to train on and to validate on."""
    settings = setup.recipe.pairs
    miner, origin = _miner(setup, model, settings, setup.recipe.row_limit("dpo"))
    labelled = labelled_steps(record.trace for record in setup.dataset("validation"))
    held_out = list(islice(labelled, settings.validation))
    first, second = Funnel("Pairs", "steps"), Funnel("Validation pairs", "steps")
    pairs = miner.preference_pairs(setup.steps(), Results(out / RESULTS, origin), first)
    checks = miner.preference_pairs(held_out, Results(out / "held_out" / RESULTS, origin), second)
    funnels = [_store(out / "data", pairs, first), _store(out / "validation", checks, second)]
    return {"funnels": funnels}


def mine(setup: RunSetup, model: StoredModel, out: Path) -> Summary:
    """Write the steps on which `model` gives both verdicts to `out`, for GRPO to train on."""
    recipe, funnel = setup.recipe, Funnel("Mining", "steps")
    miner, origin = _miner(setup, model, recipe.mining_settings(), recipe.row_limit("grpo"))
    hard = miner.hard_steps(setup.steps(), Results(out / RESULTS, origin), funnel)
    return {"funnels": [_store(out / "data", hard, funnel)]}


def skipped(stage: str, sampling: Summary, reason: str) -> Summary:
    """Log and return the summary of a training stage that sampling has left no data.

    `reason` is given unless steps were dropped for their length.
    """
    dropped = sampling["funnels"][0]["dropped"]
    if too_long := next((why for why in dropped if why.startswith("too long for")), None):
        reason = f"the steps worth training on are {too_long}"
    log.info(f"{stage} is skipped: {reason}.")
    return {"skipped": reason}


def _miner(
    setup: RunSetup, model: StoredModel, settings: MiningSettings, limit: RowLimit | None
) -> tuple[Miner, Origin]:
    """Return the miner that samples `model`, and the origin of its samples."""
    local, sizes, seed = setup.local(model), setup.folder.sizes_record("file"), setup.recipe.seed
    origin = JudgeChoice(local, setup.protocol, seed=seed).origin(sizes)
    engine = cache(lambda: local.open_engine("file", sizes))
    miner = Miner(engine, model.tokenizer, setup.protocol, settings, seed, limit)
    return miner, origin | {"samples": settings.samples}


def _store(folder: Path, records: Iterable[Record], funnel: Funnel) -> Summary:
    def write() -> Summary:
        write_dataset(folder, records)
        return funnel.summary()

    return hosts.on_leader(write)
