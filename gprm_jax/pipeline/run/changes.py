"""The record of a run's recipe, and the rules for resuming a run with a changed recipe."""

import logging
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import yaml

from gprm_jax.errors import InputError
from gprm_jax.judge.protocol.protocol import Protocol
from gprm_jax.model.io.folders import BEST, CHECKPOINTS, RUN_MARKER, STAGE_SUMMARY
from gprm_jax.pipeline.run.folder import EXPORTED, RunFolder, require_best
from gprm_jax.recipe import STAGES, Recipe, Stage
from gprm_jax.storage.checkpoints import committed_steps
from gprm_jax.storage.files import (
    FORMAT_VERSION,
    entries,
    move,
    read_versioned,
    remove,
    write_text,
    write_versioned,
)
from gprm_jax.storage.fingerprint import matches
from gprm_jax.train.optimizer import schedule

log = logging.getLogger(__name__)

SUPERSEDED = "superseded"  # the folder for finished work that a change of recipe has outdated
_LIBRARIES = ("gprm-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "transformers")

# The stages in order, each with the recipe keys that it is the first to depend on.
_KEYS = {
    "data": ("seed", "data"),
    "base": ("model", "from_scratch", "lora", "dtype", "protocol"),
    "sft": ("sft",),
    "pairs": ("pairs",),
    "dpo": ("dpo",),
    "mining": ("mining",),
    "grpo": ("grpo",),
    "threshold": ("threshold_fit",),
    "hf": ("export",),
    "evaluation": ("evaluation",),
}
# Endings of the keys that affect how training is run or monitored, but not what is learnt.
_FREE_TO_CHANGE = (
    "rows_per_device",
    "remat",
    ".attention",
    "validate_every",
    "validation_size",
    "checkpoint_every",
    "keep_checkpoints",
)


def record_recipe(
    folder: RunFolder, recipe: Recipe, protocol: Protocol, fingerprints: dict[str, str]
) -> None:
    """Write the recipe into the run folder, and clear away any work that its changes outdate.

    `protocol` is the recipe's protocol in full. `fingerprints` are digests of the model and data,
    by recipe key. A change that contradicts the saved work raises `InputError`.
    """
    now = recipe.model_dump(mode="json") | {"protocol": protocol.model_dump(mode="json")}
    if (folder.path / RUN_MARKER).exists():
        stored = read_versioned(folder.path / RUN_MARKER)
        before = Recipe.parse(stored["recipe"], str(folder.path))
        changes = dict(_differences(before.model_dump(mode="json"), now))
        for key, digest in fingerprints.items():
            if not matches(stored["fingerprints"].get(key, digest), digest):
                changes[key] = f"the contents of {key} changed"
            elif key in stored["fingerprints"] and key.startswith("data."):
                changes.pop(key, None)  # the same file, which may have moved
        _accept(folder, changes, before, recipe)
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    record = {"recipe": now, "fingerprints": fingerprints, "versions": versions}
    write_versioned(folder.path / RUN_MARKER, record)
    readable = {"format_version": FORMAT_VERSION, **now}
    if not recipe.sets_threshold:  # or a run of this file would take it as set, and fit none
        readable["protocol"] = protocol.model_dump(mode="json", exclude={"threshold"})
    write_text(folder.path / "recipe.yaml", yaml.safe_dump(readable, sort_keys=False))


def _accept(folder: RunFolder, changes: dict[str, str], before: Recipe, now: Recipe) -> None:
    """Refuse changes that contradict saved work, and clear away what the others outdate."""
    stages = list(_KEYS)
    resized, changes = _resized_stage(folder, changes, before, now)
    # The stages from this index on are about to be set aside, so their keys are free to change.
    outdated = stages.index(resized) + 1 if resized else len(stages)
    fitting = stages.index("threshold")
    is_fit_overruled = now.sets_threshold and folder.has_work("threshold")
    if is_fit_overruled or before.threshold_fit != now.threshold_fit:
        outdated = min(outdated, fitting)
    if "export.checkpoint" in changes:
        outdated = min(outdated, fitting)
        if now.exports_best and not resized and (folder.path / "report.json").exists():
            require_best(any(committed_steps(folder.path / stage / BEST) for stage in STAGES))
    # A threshold is soon fitted again, so it alone stands in the way of no change.
    costly = (i for i in range(outdated) if i != fitting and folder.has_work(stages[i]))
    saved = max(costly, default=-1) + 1
    stage_of = {key: i for i, stage in enumerate(stages) for key in _KEYS[stage]}
    affected = {
        key: stage_of[section]
        for key in changes
        if (section := key.split(".")[0]) in stage_of and not key.endswith(_FREE_TO_CHANGE)
    }
    # `data.stage2` feeds DPO and GRPO. Before them, only a tokenizer trained from scratch reads it.
    is_new_stage2 = "data.stage2" in affected and not folder.is_finished("base")
    if is_new_stage2:
        affected["data.stage2"] = stages.index("pairs")
    if refused := [changes[key] for key, stage in affected.items() if stage < saved]:
        raise InputError(
            f"{folder.path} holds work from another recipe: {'; '.join(refused)}. "
            f"Undo that to resume, as the recipe {folder.path}/recipe.yaml does, or choose another "
            "--out."
        )
    if resized:
        log.info(_describe_schedule(folder, resized, before, now))
    _set_aside(folder, stages[outdated:])
    if resized:  # reopened last, so that a crash cannot leave outdated later stages in place
        remove(folder.path / resized / STAGE_SUMMARY)
    for sampling, training in [("pairs", "dpo"), ("mining", "grpo")]:
        # The sampling stage runs again to select records, but its saved samples are still valid.
        if {training, f"{training}.row_length"} & changes.keys():
            remove(folder.path / sampling / STAGE_SUMMARY)
    if is_new_stage2:
        remove(folder.path / "data" / STAGE_SUMMARY)
    redone = stages[min(affected.values(), default=len(stages)) :]
    if "threshold" in redone:  # these would say that the model to come has its threshold already
        remove(folder.path / EXPORTED)
        remove(folder.path / "report.json")
    for stage in reversed(redone):
        remove(folder.path / stage / STAGE_SUMMARY)
        remove(folder.path / stage)


def _resized_stage(
    folder: RunFolder, changes: dict[str, str], before: Recipe, now: Recipe
) -> tuple[Stage | None, dict[str, str]]:
    """Return the first started stage whose length changes, if any, and the other changes."""
    for stage, new in now.stages().items():
        keys = {f"{stage}.steps", f"{stage}.epochs"} & changes.keys()
        if not (keys and folder.has_work(stage)):
            continue
        old, records = before.stages()[stage], len(folder.training_data(stage, before))
        done = committed_steps(folder.path / stage / CHECKPOINTS)[-1]
        if new.steps_for(records) < done:
            hint = f" ({stage.upper()} has already done {done} steps)"
            return None, changes | {key: changes[key] + hint for key in keys}
        changes = {key: change for key, change in changes.items() if key not in keys}
        if new.steps_for(records) != old.steps_for(records):
            return stage, changes
        reason = ", since epochs counts only where steps is null" if new.steps else ""
        log.warning(f"{stage.upper()} still has {new.steps_for(records)} steps{reason}.")
    return None, changes


def _describe_schedule(folder: RunFolder, stage: Stage, before: Recipe, now: Recipe) -> str:
    records = len(folder.training_data(stage, before))
    old, new = (recipe.stages()[stage] for recipe in (before, now))
    old_steps, steps = old.steps_for(records), new.steps_for(records)
    done, rate_at = committed_steps(folder.path / stage / CHECKPOINTS)[-1], schedule(new, steps)
    if done == steps:
        return f"{stage.upper()} ends at step {done}, which it has reached."
    return (
        f"{stage.upper()} goes on to {steps} steps, not {old_steps}. Its schedule is fitted "
        f"to that length, with no second warm-up: the learning rate was "
        f"{schedule(old, old_steps)(done):.2g} at step {done}, is {rate_at(done + 1):.2g} at "
        f"step {done + 1}, and ends at {rate_at(steps):.2g}."
    )


def _set_aside(folder: RunFolder, stages: Sequence[str]) -> None:
    """Move the work of `stages` into a new numbered folder, from the last to the first."""
    # EXPORTED moves last: without it, an export that is still in place would be written over.
    names = [EXPORTED, *stages, "adapter", "report.json"] if stages else []
    if present := [name for name in reversed(names) if (folder.path / name).exists()]:
        numbers = (e.name for e in entries(folder.path / SUPERSEDED) if e.name.isdigit())
        target = folder.path / SUPERSEDED / str(max(map(int, numbers), default=0) + 1)
        for name in present:
            move(folder.path / name, target / name)
        log.info(f"Work that this change outdates is done again. The old is kept in {target}.")


def _differences(before: Any, now: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted key and a description of each value that differs between two recipes."""
    if isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from _differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif before != now:
        short = len(f"{before}{now}") < 160
        yield key, f"{key} was {before} and is now {now}" if short else f"{key} changed"
