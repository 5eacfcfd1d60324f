"""Logging of a run to Weights & Biases (W&B), which is an optional extra."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from gprm_jax.errors import InputError, Unavailable, http_status, summarise
from gprm_jax.settings import Settings
from gprm_jax.storage.files import Path, is_remote, read_versioned, write_versioned
from gprm_jax.train.metrics import LogEntry

_RUN_ID = "wandb.json"


class WandbSettings(Settings):
    """The `wandb` section of a recipe. Environment variables such as WANDB_MODE also apply."""

    project: str  # the Weights & Biases project to log to
    entity: str | None = None  # its team or user
    name: str | None = None  # the run's name there; by default, that of the run folder


def require_wandb() -> None:
    """Raise `InputError` unless the wandb package is installed."""
    if not find_spec("wandb"):
        raise InputError("The recipe's wandb section needs the wandb extra: pip install wandb.")


class WandbTracker:
    """A tracker that sends each stage's metrics and analyses to one W&B run, by stage name."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._stages: set[str] = set()

    def __call__(self, stage: str, row: LogEntry, analyses: Sequence[LogEntry]) -> None:
        import wandb

        # Each stage gets its own x-axis. W&B's built-in step can only increase, whereas a resumed
        # job repeats training steps.
        if stage not in self._stages:
            self._stages.add(stage)
            self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        values = {name: value for name, value in row.items() if not isinstance(value, str)}
        if analyses:
            rows = [list(analysis.values()) for analysis in analyses]
            values["analyses"] = wandb.Table(columns=list(analyses[0]), data=rows)
        self._run.log({f"{stage}/{name}": value for name, value in values.items()})

    def summarise(self, report: dict[str, Any]) -> None:
        """Put a run's final scores into the W&B run's summary."""
        self._run.summary.update({f"final/{k}": v for k, v in report.get("final", {}).items()})


@contextmanager
def wandb_tracker(
    settings: WandbSettings, folder: Path, recipe: dict[str, Any]
) -> Iterator[WandbTracker]:
    """Start or resume a run folder's W&B run, and yield its tracker. Only the leader calls this."""
    import wandb

    if not (folder / _RUN_ID).exists():
        write_versioned(folder / _RUN_ID, {"id": uuid.uuid4().hex[:12]})
    try:
        run = wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or folder.name,
            id=read_versioned(folder / _RUN_ID)["id"],
            resume="allow",
            dir=None if is_remote(folder) else str(folder),
            reinit="create_new",  # a notebook may have a run of its own open
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        is_refusal = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
        kind = InputError if is_refusal or http_status(error) in (401, 403, 404) else Unavailable
        raise kind(
            f"Weights & Biases could not start ({summarise(error)}). Check WANDB_API_KEY and the "
            "recipe's wandb section, or set WANDB_MODE=offline."
        ) from None
    with run:
        run.config.update(recipe, allow_val_change=True)
        yield WandbTracker(run)
