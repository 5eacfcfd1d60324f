"""Hard mining: keep the labelled steps on which the model's sampled verdicts disagree."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any

import grain
from pydantic import Field, PositiveInt

from gprm_jax import hosts
from gprm_jax.data.datasets import Record, write_dataset
from gprm_jax.data.rollouts import Group, sample_groups
from gprm_jax.generate.engine import Engine
from gprm_jax.generate.generator import derive_seed
from gprm_jax.judge.protocol import Protocol
from gprm_jax.settings import Settings
from gprm_jax.storage.chunks import run_in_chunks
from gprm_jax.storage.files import Path

OUTCOMES = ("kept", "always_right", "always_wrong", "no_verdict", "too_long")


class MiningSettings(Settings):
    samples: int = Field(default=8, ge=2)
    candidates: PositiveInt | None = None  # how many labelled steps to try; all by default
    keep: PositiveInt | None = None  # at most this many hard steps go on to GRPO
    chunk_size: PositiveInt = 1024


def mine(
    engine: Engine,
    protocol: Protocol,
    steps: Sequence[Record],
    settings: MiningSettings,
    seed: int,
    out: Path,
) -> dict[str, Any]:
    """Write the hard ones of `steps` to `out/data`, and count what became of each."""
    count = min(settings.candidates or len(steps), len(steps))
    order = grain.MapDataset.range(len(steps)).shuffle(derive_seed(seed, "mining") % 2**32)

    def try_chunk(places: Sequence[int]) -> list[str]:
        engine.clear()
        indices = [order[place] for place in places]
        seeds = [derive_seed(seed, "mining", index) for index in indices]
        records = [steps[index] for index in indices]
        return list(
            map(_outcome, sample_groups(engine, protocol, records, seeds, settings.samples))
        )

    outcomes = run_in_chunks("Mining", out, count, settings.chunk_size, try_chunk)
    kept = (steps[order[place]] for place, outcome in enumerate(outcomes) if outcome == "kept")
    hosts.on_leader(lambda: write_dataset(out / "data", islice(kept, settings.keep)))
    counts = Counter(outcomes)
    return {"candidates": count} | {outcome: counts[outcome] for outcome in OUTCOMES}


def _outcome(group: Group | None) -> str:
    if group is None:
        return "too_long"
    if group.disagrees:
        return "kept"
    if group.label in group.verdicts:
        return "always_right"
    return "always_wrong" if (not group.label) in group.verdicts else "no_verdict"
