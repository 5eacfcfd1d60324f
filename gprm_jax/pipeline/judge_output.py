"""The output of `gprm judge`: its name and format, and the columns beside each judgment."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

import pyarrow as pa

from gprm_jax.errors import InputError
from gprm_jax.judge.judgment import Judgment, combined
from gprm_jax.read.files.row import Row
from gprm_jax.read.files.sources import Source
from gprm_jax.read.readers import BadRow
from gprm_jax.storage.files import Path, entries
from gprm_jax.storage.parquet import as_json_value, schema_of, stored_types, write_parquet
from gprm_jax.storage.result_file import (
    INPUT_HASH,
    Result,
    meta_file,
    read_results,
    require_json_lines_name,
)
from gprm_jax.text.trace import Trace

log = logging.getLogger(__name__)

Item = tuple[Trace | BadRow, Row]

_STEP = {
    **dict.fromkeys(("correct", "forced", "cut_off", "voted"), pa.bool_()),
    **dict.fromkeys(("p_correct", "log_odds"), pa.float64()),
    **{"analysis": pa.string(), "future_dropped": pa.int64(), "span": pa.list_(pa.int64())},
}
_OWN_COLUMNS = {
    **{"id": pa.string(), "score": pa.float64(), "first_error": pa.int64()},
    **{"steps": pa.list_(pa.struct(_STEP)), "error": pa.string(), INPUT_HASH: pa.string()},
    "answer_verdict": pa.struct({"correct": pa.bool_(), "p_correct": pa.float64()}),
}
_SOLUTION_INDEX = "solution_index"
# Whatever reads judgments would take a column with one of these names for the judge's own.
_RESERVED = {*_OWN_COLUMNS, _SOLUTION_INDEX, "module", "set", "no_verdict"}


class Shard(NamedTuple):
    """One of `total` parts of the input: its rows `number`, `number + total` and so on."""

    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a shard that is written as "0/4"."""
        found = re.fullmatch(r"([0-9]{1,5})/([0-9]{1,5})", text)
        if not found or int(found[1]) >= int(found[2]):
            raise InputError(f"--shard must be like 0/4, 1/4, 2/4 or 3/4, not {text!r}.")
        return cls(int(found[1]), int(found[2]))


WHOLE = Shard(0, 1)


@dataclass(frozen=True)
class Output:
    """Where judgments go, and what stands beside each."""

    path: Path
    combine: str | None = None  # by default the minimum
    keep_columns: bool = False
    has_solution_index: bool = False  # whether an input row holds a list of solutions

    def __post_init__(self) -> None:
        combined([], self.combine or "min")

    def of(self, shard: Shard) -> Self:
        """Return the output of one shard, such as out-00000-of-00004.jsonl for out.jsonl."""
        if shard == WHOLE:
            return self
        name = f"{self.path.stem}-{shard.number:05}-of-{shard.total:05}{self.path.suffix}"
        return replace(self, path=self.path.parent / name)

    @cached_property
    def is_parquet(self) -> bool:
        """Whether the name asks for Parquet, and no earlier job wrote JSON Lines under it."""
        return self.path.suffix.lower() in (".parquet", ".pq") and not meta_file(self.path).exists()

    @property
    def results(self) -> Path:
        """The JSON Lines file that a rerun resumes, which readers of a Parquet folder skip."""
        return self.path.parent / f".{self.path.name}.jsonl" if self.is_parquet else self.path

    def require_usable(self) -> None:
        """Raise InputError if the path cannot be written as its name says, or holds other data."""
        if self.path.name == "-":
            raise InputError("--out must name a file. Only the input can be -.")
        if self.path.is_dir():
            raise InputError(f"--out must be a file, but {self.path} is a folder.")
        if not self.is_parquet:
            require_json_lines_name(self.path, ".jsonl or .parquet")
        elif self.path.exists() and not meta_file(self.results).exists():
            raise InputError(f"{self.path} already exists. Remove it, or choose another --out.")

    def leaves_out_scores(self, stored: Path) -> bool:
        """Return whether `stored` was begun without scores, and nothing asks to change its form."""
        first = next((row for row in read_results(stored) if "error" not in row), None)
        return bool(first and "score" not in first and not (self.combine or self.keep_columns))

    def line_fields(self, item: Item | None, result: Result) -> Result:
        """Return what a line of `results` holds besides its judgment."""
        fields = as_json_value(self._kept(item)) if item and not self.is_parquet else {}
        if "error" not in result:
            fields = {"score": Judgment.from_dict(result).score(self.combine or "min")} | fields
        return fields

    def write_table(
        self, judged: Iterable[tuple[Item, Result]], source: Source, limit: int | None
    ) -> None:
        """Write the Parquet file. Its types come from the whole input, so that all shards agree."""
        own = _OWN_COLUMNS | ({_SOLUTION_INDEX: pa.int64()} if self._keeps_index else {})
        fields = list(pa.schema(own))
        if self.keep_columns:
            known = _renamed(stored_types(source.files()))
            fields += schema_of(lambda: map(_columns_of, islice(source.rows(), limit)), known)
        if limit and self.path.exists():
            log.warning(
                f"{self.path} now holds only the first {limit} rows. Run without --limit for all."
            )
        rows = (result | self._kept(item) for item, result in judged)
        write_parquet(self.path, rows, pa.schema(fields))

    def warn_of_other_sharding(self, shard: Shard) -> None:
        """Warn if the folder has this output in another number of shards, which repeats rows."""
        stem, suffix = map(re.escape, (self.path.stem, self.path.suffix))
        for file in entries(self.path.parent):
            found = re.fullmatch(rf"{stem}(?:-\d{{5}}-of-(\d{{5}}))?{suffix}", file.name)
            if found and int(found[1] or 1) != shard.total:
                return log.warning(
                    f"{file} is of another job. Remove it before you read the whole folder."
                )

    @property
    def _keeps_index(self) -> bool:
        return self.keep_columns and self.has_solution_index

    def _kept(self, item: Item) -> dict[str, Any]:
        trace, row = item
        if self._keeps_index and isinstance(trace, Trace):
            return {_SOLUTION_INDEX: int(trace.id.rpartition("-")[2])} | _columns_of(row)
        return _columns_of(row) if self.keep_columns else {}


def _columns_of(row: Row) -> dict[str, Any]:
    """Return an input row's columns, with "input_" before each name that is reserved."""
    return _renamed(row.value) if isinstance(row.value, dict) else {}


def _renamed(columns: dict[str, Any]) -> dict[str, Any]:
    def free(name: str) -> str:
        taken = name
        while taken in _RESERVED or (taken != name and taken in columns):
            taken = f"input_{taken}"
        return taken

    return {free(name): value for name, value in columns.items()}
