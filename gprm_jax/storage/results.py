"""A JSON Lines file with one result for each item, written as it goes and resumed by a rerun."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from gprm_jax.console import progress, say
from gprm_jax.errors import InputError
from gprm_jax.storage.files import Path, is_remote, read_versioned, write_versioned

T = TypeVar("T")
Result = dict[str, Any]


def json_line(row: Any) -> str:
    return json.dumps(row, ensure_ascii=False) + "\n"


def meta_file(out: Path) -> Path:
    return out.parent / f"{out.name}.meta.json"


def require_output_file(out: Path, *inputs: Path) -> None:
    if is_remote(out) or out.is_dir():
        raise InputError(f"--out must be a file on this machine, not {out}.")
    if out.exists() and any(os.path.exists(p) and os.path.samefile(out, p) for p in inputs):
        raise InputError(f"--out is the input file, {out}. Choose another.")


class ResultFile:
    """`origin` says what the results depend on. A file with another origin is never added to."""

    def __init__(self, path: Path, origin: dict[str, Any]) -> None:
        self.path, self._origin = path, json.loads(json.dumps(origin))
        if path.exists() and os.path.getsize(path):
            if not meta_file(path).exists():
                raise InputError(f"{path} already exists. Remove it, or choose another --out.")
            before = read_versioned(meta_file(path))
            if changed := [k for k, v in self._origin.items() if not _agrees(before.get(k), v)]:
                raise InputError(
                    f"{path} holds results made with another {' and '.join(changed)}. "
                    "Remove it, or choose another --out."
                )

    def __iter__(self) -> Iterator[Result]:
        for number, line in enumerate(self._whole_lines(), start=1):
            try:
                yield dict(json.loads(line))
            except (ValueError, TypeError):
                raise InputError(f"{self.path}, line {number}: not a result.") from None

    def fill(
        self,
        title: str,
        items: Callable[[], Iterable[T]],
        work: Callable[[Iterable[T]], Iterator[Result]],
    ) -> Iterator[Result]:
        """Do the items that have no result, or one with an "error". Returns all their results."""
        total, done = sum(1 for _ in items()), sum(1 for _ in self)
        failed = {place for place, result in enumerate(islice(self, total)) if "error" in result}
        write_versioned(meta_file(self.path), self._origin)
        if done:
            say(f"{self.path} already holds {done - len(failed)} results.")
        if failed:
            again = work(item for place, item in enumerate(items()) if place in failed)
            draft = self.path.parent / f".{self.path.name}.partial"
            with open(draft, "w", encoding="utf-8") as file:
                for place, result in enumerate(self):
                    file.write(json_line(next(again) if place in failed else result))
            os.replace(draft, self.path)
        if done < total:
            with (
                open(self.path, "a", encoding="utf-8", buffering=1) as file,
                progress(title, total, done) as show,
            ):
                file.truncate(sum(map(len, self._whole_lines())))
                for count, result in enumerate(work(islice(items(), done, None)), start=done + 1):
                    file.write(json_line(result))
                    show(count, "")
        return islice(self, total)

    def _whole_lines(self) -> Iterator[bytes]:
        if self.path.exists():
            with open(self.path, "rb") as file:
                yield from (
                    line for line in file if line.endswith(b"\n")
                )  # a kill may cut the last


def _agrees(before: Any, now: Any) -> bool:
    """A setting that did not exist yet is no difference."""
    if isinstance(before, dict) and isinstance(now, dict):
        return all(_agrees(value, now.get(key)) for key, value in before.items())
    return before == now
