"""Random access to single labelled steps, with each trace stored once."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from gprm_jax.data.datasets import Dataset, Record, labelled_steps, write_dataset
from gprm_jax.judge.trace import Trace, trained_steps
from gprm_jax.storage.files import Path, read_versioned, write_versioned

_INDEX_FILE = "labelled_steps.json"


def write_steps(folder: Path, traces: Iterable[Trace]) -> int:
    """Store the traces that have a label, and return the number of labelled steps."""
    counts = []

    def records() -> Iterator[Record]:
        for trace in traces:
            if count := len(trained_steps(trace)):
                counts.append(count)
                yield Record(trace)

    write_dataset(folder, records())
    write_versioned(folder / _INDEX_FILE, {"per_trace": counts})
    return sum(counts)


class LabelledSteps(Sequence[Record]):
    def __init__(self, folder: Path) -> None:
        self.traces = Dataset(folder)
        self._starts = [0, *accumulate(read_versioned(folder / _INDEX_FILE)["per_trace"])]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        number = bisect_right(self._starts, place) - 1
        return list(labelled_steps([self.traces[number].trace]))[place - self._starts[number]]
