"""Recognising the results of a search that were stored before each row held a hash of its problem.

The hash of such a search's input covers the steps, gold answers and rewards as they were read at
that time. So the same input can have another hash today.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gprm_jax.pipeline.former_splitting import former_steps
from gprm_jax.read.problems import Problem
from gprm_jax.read.rows import Sampled
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.files import Path, read_versioned, write_versioned
from gprm_jax.storage.result_file import (
    INPUT_HASH,
    changed_settings,
    default_output,
    meta_file,
    read_results,
)


def default_search_output(name: str, problems: Sequence[Problem], origin: dict[str, Any]) -> Path:
    """Return the default file for a search's results, or the one in which it was begun."""
    out = default_output(f"runs/search/{name}-{{}}.jsonl", origin)
    if out.exists():
        return out
    others = sorted(out.parent.glob(f"{name}-{'?' * 8}.jsonl"))
    return next((other for other in others if _is_same_search(other, problems, origin)), out)


def update_input_hash(out: Path, problems: Sequence[Problem], origin: dict[str, Any]) -> None:
    """Record today's hash of the input beside `out`, if that holds results of this very search."""
    if _is_same_search(out, problems, origin):
        stored = read_versioned(meta_file(out))
        if stored["input"] != origin["input"]:
            write_versioned(meta_file(out), stored | {"input": origin["input"]})


def _is_same_search(out: Path, problems: Sequence[Problem], origin: dict[str, Any]) -> bool:
    """Return whether `out` was made with these settings and problems, under either hash."""
    if not (out.exists() and meta_file(out).exists()):
        return False
    stored = read_versioned(meta_file(out))
    changed = changed_settings(stored, origin)
    if changed != ["input"]:
        return not changed
    unhashed = [row for row in read_results(out) if INPUT_HASH not in row]
    golds = {(row["set"], row["id"]): row["gold"] for row in unhashed if "gold" in row}
    former = [replace(p, sampled=tuple(map(_as_formerly_read, p.sampled))) for p in problems]
    # Stored gold answers show how they were read then, but they mislead if ids repeat.
    with_stored_golds = [replace(p, gold=golds.get((p.set, p.id), p.gold)) for p in former]
    hashes = [derive_seed([p.content() for p in each]) for each in (former, with_stored_golds)]
    return bool(unhashed) and stored.get("input") in hashes


def _as_formerly_read(solution: Sampled) -> Sampled:
    """Return a stored solution with the steps and the reward that it once had."""
    score = solution.pred_score
    reward = next(iter(score), None) if isinstance(score, list) else score
    return replace(
        solution,
        steps=former_steps(solution.text) if solution.text else solution.steps,
        reward=None if reward is None else float(reward),
    )
