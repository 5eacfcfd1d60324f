"""Writing a `gprm data` command's output file atomically, and never over other work."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from gprm_jax.errors import InputError
from gprm_jax.read.files.sources import Source
from gprm_jax.storage.files import Path, file_digest, read_versioned, remove, write_versioned
from gprm_jax.storage.lock import exclusive_file
from gprm_jax.storage.result_file import json_line, meta_file, require_output_file
from gprm_jax.text.trace import Trace


class TraceOutput:
    """An output file of traces, which is written as a hidden draft and then moved into place.

    An existing file is replaced only with `overwrite`, or if it is this same command's output.
    """

    def __init__(self, path: Path, command: str, source: Source, overwrite: bool) -> None:
        require_output_file(path)
        source.refuse_as_output(path)
        self.path, self._made_by = path, {"command": command, "input": source.name}
        if command == "synthesize":  # the first release's method gave other rows, at a price
            self._made_by["method"] = "twins"
        self.work = path.parent / f"{path.name}.work"  # cached work that a rerun reuses
        if path.exists() and not (overwrite or self._is_ours()):
            raise InputError(f"{path} already exists. Choose another --out, or pass --overwrite.")
        self._draft = path.parent / f".{path.name}.partial"
        self.rows = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        """Lock the output for the length of the job, and remove any leftover draft at the end.

        Without the lock, two jobs would pay for the same calls and write into one draft.
        """
        with exclusive_file(self.path):
            try:
                yield
            finally:
                remove(self._draft)

    def draft(self, traces: Iterable[Trace]) -> None:
        """Write `traces` to the draft file as JSON Lines."""
        with open(self._draft, "w", encoding="utf-8") as file:
            for trace in traces:
                file.write(json_line(trace.to_dict()))
                self.rows += 1

    def publish(self, report: dict[str, Any]) -> None:
        """Write the metadata file with `report`, then move the draft into place."""
        digests = [file_digest(file) for file in (self._draft, self.path) if file.exists()]
        # The metadata has the digests of both the draft and the file it replaces. If the process
        # is killed between the next two lines, a rerun still recognises the file as its own.
        write_versioned(meta_file(self.path), self._made_by | {"digests": digests} | report)
        os.replace(self._draft, self.path)

    def _is_ours(self) -> bool:
        """Return whether this command wrote the file from the same input, and it is unchanged."""
        meta = read_versioned(meta_file(self.path)) if meta_file(self.path).exists() else {}
        is_same_job = all(meta.get(key) == value for key, value in self._made_by.items())
        return is_same_job and file_digest(self.path) in meta["digests"]
