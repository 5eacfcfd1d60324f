"""The data stage: from a recipe's sources to the datasets that the later stages read."""

from collections.abc import Iterable
from typing import Self

from pydantic import Field, model_validator

from gprm_jax.data import arithmetic
from gprm_jax.data.datasets import Dataset, Record, labelled_steps, write_dataset
from gprm_jax.data.readers import read_traces
from gprm_jax.errors import InputError
from gprm_jax.generate.generator import derive_seed
from gprm_jax.judge.trace import Trace
from gprm_jax.settings import Settings
from gprm_jax.storage.files import Path, as_path


class ArithmeticSettings(Settings):
    """Numbers of problems. The limits lie well below the numbers of distinct ones."""

    train: int = Field(ge=1, le=1_000_000)
    validation: int = Field(ge=0, le=100_000)
    test: int = Field(ge=0, le=100_000)
    error_share: float = Field(default=0.8, ge=0, le=1)  # in training; half of the others


class DataSettings(Settings):
    """Files of traces or, without a training file, generated arithmetic."""

    train: str | None = None
    validation: str | None = None
    test: str | None = None
    validation_share: float = Field(default=0.02, ge=0, lt=1)
    arithmetic: ArithmeticSettings | None = None

    @model_validator(mode="after")
    def _needs_a_source(self) -> Self:
        if not (self.train or self.arithmetic):
            raise ValueError("set data.train to a file of labelled traces")
        return self

    def files(self) -> dict[str, Path]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {key: as_path(path) for key, path in named.items() if path}


def prepare(settings: DataSettings, seed: int, out: Path) -> dict[str, int]:
    """Write the datasets below `out` and return their sizes.

    `sft` has the traces with an analysis, and `steps` one record for each labelled step.
    """

    def store(name: str, records: Iterable[Record]) -> None:
        sizes[name] = write_dataset(out / name, records)

    sizes: dict[str, int] = {}
    for split in ("train", "validation", "test"):
        store(split, map(Record, _traces(settings, split, seed)))
    train = Dataset(out / "train")
    store("sft", (record for record in train if steps_to_imitate(record.trace)))
    store("steps", labelled_steps(record.trace for record in train))
    if not sizes["steps"]:
        raise InputError(f"{settings.train} has no labelled step to train on.")
    return sizes


def steps_to_imitate(trace: Trace) -> list[int]:
    known = zip(trace.labels, trace.analyses, strict=True)
    return [step for step, pair in enumerate(known) if None not in pair]


def _traces(settings: DataSettings, split: str, seed: int) -> Iterable[Trace]:
    files = settings.files()
    if "train" in files and "validation" not in files and split != "test":
        # By problem, so that no solution of a validation problem is trained on.
        threshold = settings.validation_share * 2**63
        return (
            trace
            for trace in read_traces(files["train"])
            if (derive_seed(trace.problem) < threshold) == (split == "validation")
        )
    if split in files:
        return read_traces(files[split])
    if "train" in files or not (sizes := settings.arithmetic):
        return ()
    if split == "train":
        return arithmetic.generate(split, sizes.train, seed, sizes.error_share)
    return arithmetic.generate(split, getattr(sizes, split), 0, 0.5)  # the same for every seed
