"""The training loop: batches, steps, validation, checkpoints and resuming."""

import math
import time
import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, Protocol

import grain

from gprm_jax import hosts, preemption
from gprm_jax.console import progress, say, warn
from gprm_jax.data.datasets import Record
from gprm_jax.errors import GprmError, InputError, Preempted
from gprm_jax.generate.generator import derive_seed
from gprm_jax.model.loading import CHECKPOINTS
from gprm_jax.storage import checkpoints
from gprm_jax.storage.files import Path
from gprm_jax.train.learner import Learner, Metrics
from gprm_jax.train.metrics import MetricsLog


class Objective(Protocol):
    learner: Learner

    def prepare(self, records: Sequence[Record]) -> Any:
        """Work on this host's records that needs no weights. It runs ahead, in a thread."""

    def step(self, prepared: Any, step: int) -> Metrics:
        """Update the learner, and return metrics for the whole global batch."""


def train(
    title: str,
    objective: Objective,
    records: Sequence[Record],
    validate: Callable[[], Metrics],
    seed: int,
    folder: Path,
) -> dict[str, Any]:
    """Train up to the last step, from the newest sound checkpoint in `folder` if there is one."""
    learner, settings = objective.learner, objective.learner.settings
    done = _resume(learner, folder / CHECKPOINTS)
    writer = checkpoints.CheckpointWriter(folder / CHECKPOINTS, settings.keep_checkpoints)
    batches = _batches(objective, records, derive_seed(seed, title), done + 1)
    with (
        MetricsLog(folder, done) as log,
        progress(title, settings.steps, done) as show,
        closing(batches),
    ):
        log.callback(writer.wait)
        warned = False
        for step in range(done + 1, settings.steps + 1):
            started = time.perf_counter()
            digest, prepared = next(batches)
            metrics = objective.step(prepared, step)
            seconds = time.perf_counter() - started
            _require_finite(metrics, step, writer)
            if metrics["too_long"] and not warned:
                warn(f"Examples longer than {learner.max_length} tokens are left out and counted.")
                warned = True
            is_last = step == settings.steps
            if is_last or step % settings.validate_every == 0:
                metrics |= {f"validation/{name}": value for name, value in validate().items()}
            batch = f"{sum(hosts.gather(digest)) % 2**32:08x}"
            speed = {"seconds": seconds, "tokens_per_second": metrics["tokens"] / seconds}
            log.add({"step": step, **metrics, **speed, "batch": batch})
            show(
                step, " ".join(f"{k} {metrics[k]:.4f}" for k in ("loss", "reward") if k in metrics)
            )
            if not any(row["examples"] for row in log.rows) and (is_last or step == 10):
                raise InputError(
                    f"{title}: every example so far is longer than {learner.max_length} tokens. "
                    "Raise row_length, or lower protocol.max_new_tokens."
                )
            stopping = preemption.requested()
            if is_last or stopping or step % settings.checkpoint_every == 0:
                log.flush()
                writer.save(step, learner.state())
            if stopping:
                raise Preempted
    return _summary(title, log.rows)


def batch_records(records: Sequence[Record], seed: int, size: int, step: int) -> Sequence[Record]:
    """This host's share of a step's global batch, which depends on seed and step alone."""
    endless = grain.MapDataset.source(records).shuffle(seed % 2**32).repeat()
    return [endless[place] for place in hosts.own_share(range((step - 1) * size, step * size))]


def _batches(
    objective: Objective, records: Sequence[Record], seed: int, first: int
) -> Generator[Any]:
    settings = objective.learner.settings

    def load(step: int) -> tuple[int, Any]:
        share = batch_records(records, seed, settings.batch_size, step)
        return sum(zlib.crc32(r.name.encode()) for r in share), objective.prepare(share)

    steps = grain.MapDataset.range(first, settings.steps + 1).map(load)
    ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=2)
    with closing(iter(steps.to_iter_dataset(ahead))) as iterator:
        yield from iterator


def _resume(learner: Learner, folder: Path) -> int:
    steps = hosts.on_leader(lambda: checkpoints.committed_steps(folder))
    if not steps:
        return 0
    layout = learner.release_state()
    for step in reversed(steps):
        try:
            learner.set_state(checkpoints.restore(folder / str(step), layout))
        except checkpoints.DamagedCheckpoint as error:
            warn(f"{error} Trying the one before.")
        else:
            say(f"Resuming after step {step}.")
            return step
    raise GprmError(f"Every checkpoint in {folder} is damaged. Remove it to start the stage again.")


def _require_finite(metrics: Metrics, step: int, writer: checkpoints.CheckpointWriter) -> None:
    for name in ("loss", "grad_norm", "weight_norm"):
        if not math.isfinite(metrics.get(name, 0)):
            writer.wait()
            saved = checkpoints.committed_steps(writer.folder)
            kept = f"The last good checkpoint is {writer.folder}/{saved[-1]}" if saved else ""
            raise GprmError(
                f"Training diverged: the {name} is not finite at step {step}. "
                f"{kept or 'No checkpoint was saved yet'}. Try a lower learning_rate."
            )


def _summary(title: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    totals = ("examples", "too_long", "tokens", "unshared_tokens", "seconds")
    summary = {name: sum(row[name] for row in rows) for name in totals}
    if summary["too_long"]:
        warn(f"{title} left out {summary['too_long']} examples that were too long for a row.")
    return summary | {"steps": len(rows), "last_step": rows[-1] if rows else None}
