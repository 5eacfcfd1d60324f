"""The data stage: from a recipe's sources to the datasets that the later stages read."""

from collections.abc import Iterable, Iterator

from pydantic import Field, PositiveInt

from gprm_jax.data import arithmetic
from gprm_jax.data.datasets import Dataset, Record, write_dataset
from gprm_jax.data.readers import read_traces
from gprm_jax.data.steps import write_steps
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


class DataSettings(Settings):
    """Files of traces or, without a training file, generated arithmetic."""

    train: str | None = None
    grpo: str | None = None  # other traces than `train` for mining and GRPO
    validation: str | None = None
    test: str | None = None
    validation_share: float = Field(default=0.02, ge=0, lt=1)
    sft_samples: PositiveInt | None = None  # at most this many steps, from the top of `train`
    arithmetic: ArithmeticSettings | None = None

    def files(self) -> dict[str, Path]:
        if not (self.train or self.arithmetic):
            raise InputError("Set data.train to a file of labelled traces.")
        named = self.model_dump(include={"train", "grpo", "validation", "test"})
        return {key: as_path(path) for key, path in named.items() if path}

    def describe(self) -> str:
        names = [f"`{as_path(path).name}`" for path in (self.train, self.grpo) if path]
        return " and ".join(names) or "generated arithmetic word problems. It knows no other task"


def prepare(settings: DataSettings, seed: int, out: Path) -> dict[str, int]:
    """Write the datasets below `out` and return their sizes.

    `sft` has the training traces with an analysis, and `steps` those for mining and GRPO.
    """
    sizes = {
        split: write_dataset(out / split, map(Record, _traces(settings, split, seed)))
        for split in ("validation", "test")
    }
    held_out = {record.trace.problem for split in sizes for record in Dataset(out / split)}
    withheld: set[str] = set()

    def for_training(split: str) -> Iterator[Trace]:
        for trace in _traces(settings, split, seed):
            if trace.problem in held_out:
                withheld.add(trace.problem)
            else:
                yield trace

    sizes["sft"] = write_dataset(out / "sft", _up_to(settings.sft_samples, for_training("train")))
    sizes["steps"] = write_steps(out / "steps", for_training("grpo" if settings.grpo else "train"))
    if not sizes["steps"]:
        source = settings.grpo or settings.train
        raise InputError(f"{source} has no labelled step outside the held-out problems.")
    return sizes | {"problems_withheld": len(withheld)}


def steps_to_imitate(trace: Trace) -> list[int]:
    known = zip(trace.labels, trace.analyses, strict=True)
    return [step for step, pair in enumerate(known) if None not in pair]


def _up_to(samples: int | None, traces: Iterable[Trace]) -> Iterator[Record]:
    taken = 0
    for trace in traces:
        if samples and taken >= samples:
            return
        if steps := steps_to_imitate(trace):
            taken += len(steps)
            yield Record(trace)


def _traces(settings: DataSettings, split: str, seed: int) -> Iterable[Trace]:
    files = settings.files()
    if split in files:
        return read_traces(files[split])
    if "train" in files and split == "validation":
        # By problem, so that no solution of a validation problem is trained on.
        threshold = settings.validation_share * 2**63
        return (t for t in read_traces(files["train"]) if derive_seed(t.problem) < threshold)
    if "train" in files or not (sizes := settings.arithmetic):
        return ()
    if split == "train":
        return arithmetic.generate(split, sizes.train, seed)
    return arithmetic.generate(split, getattr(sizes, split), 0)  # the same for every seed
