"""Check that GRPO learns, by training an early SFT checkpoint on true and on shuffled rewards.

    python benchmarks/grpo_learns.py runs/quickstart/sft/checkpoints/500

The control shuffles the rewards within each group, so the advantages keep their sizes but are
unrelated to the answers. Both runs are measured by sampled reward on steps of held-out problems.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from gprm_jax.evaluate.scoring import bootstrap_interval
from gprm_jax.pipeline.run.folder import RunFolder
from gprm_jax.pipeline.run.run import Run
from gprm_jax.read.datasets import Record, labelled_steps
from gprm_jax.recipe import load_recipe
from gprm_jax.storage.files import as_path
from gprm_jax.train.grpo import Grpo, RewardedGroup
from gprm_jax.train.loop import Validation, train

OVERRIDES = [
    "sft=null",
    "mining=null",
    "data.arithmetic.train=4000",
    "grpo.steps=100",
    "grpo.learning_rate=2e-4",
]
PROBLEMS = 400


class ShuffledRewards(Grpo):
    """The control objective: GRPO with the rewards shuffled within each group."""

    def roll_out(self, records: Sequence[Record], step: int) -> list[RewardedGroup | None]:
        rng = random.Random(step)
        return [
            group and replace(group, rewards=rng.sample(group.rewards, len(group.rewards)))
            for group in super().roll_out(records, step)
        ]


def reward_by_problem(objective: Grpo, problems: Sequence[Record]) -> np.ndarray:
    """Return each problem's mean unshuffled reward, over answers sampled for its steps."""
    steps = list(labelled_steps(record.trace for record in problems))
    groups = iter(Grpo.roll_out(objective, steps, step=0))
    return np.array(
        [np.mean([g.rewards for g in islice(groups, len(r.trace.steps))]) for r in problems]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    recipe = load_recipe("quickstart", [f"model={parser.parse_args().checkpoint}", *OVERRIDES])
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(recipe, RunFolder(as_path(scratch)))
        training, held_out = run.begin(), run.dataset("test")[:PROBLEMS]
        before = reward_by_problem(training.grpo_objective(training.base), held_out)
        results = {"before": {"reward": before.mean()}}
        for name, kind in [("true_rewards", Grpo), ("shuffled_rewards", ShuffledRewards)]:
            objective = kind(**vars(training.grpo_objective(training.base)))
            train(
                "GRPO", objective, run.steps(), lambda: Validation({}), recipe.seed, run.path / name
            )
            after = reward_by_problem(objective, held_out)
            gain = after - before
            interval = bootstrap_interval(lambda rows, gain=gain: gain[rows].mean(), len(gain))
            results[name] = {"reward": after.mean(), "gain": gain.mean(), "gain_interval": interval}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
