"""JSON Lines files with one result for each item, written as they come and resumed by a rerun."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gprm_jax.errors import InputError
from gprm_jax.progress import progress
from gprm_jax.seeds import derive_seed
from gprm_jax.storage.files import (
    Path,
    as_path,
    is_remote,
    read_versioned,
    write_versioned,
)
from gprm_jax.storage.fingerprint import formerly
from gprm_jax.storage.lock import exclusive_file
from gprm_jax.storage.matching import Key, Line, lines_of_others, match

log = logging.getLogger(__name__)

T = TypeVar("T")
Result = dict[str, Any]

ENGINES = "engines"  # the key under which a job records its engines' sizes
INPUT_HASH = "input_hash"  # the key under which a result records the item that it belongs to

_JSON_LINES = re.compile(r"\.(jsonl|ndjson)$", re.IGNORECASE)
_OTHER_FORMAT = re.compile(
    r"\.(json|[ct]sv|parquet|pq|arrow|feather|avro|orc|xlsx?|ods|sqlite3?|db|h5|hdf5|pkl|pickle"
    r"|np[yz]|tfrecords?|array_record|ya?ml|toml|xml|html?|md|pdf|gz|bz2|xz|zst|lz4|zip|tar|tgz|7z"
    r"|safetensors|gguf|onnx|pth?)$",
    re.IGNORECASE,
)


def json_line(row: Any) -> str:
    """Return `row` as one line of a JSON Lines file."""
    return json.dumps(row, ensure_ascii=False) + "\n"


def meta_file(out: Path) -> Path:
    """Return the path of the file beside `out` that records how its results were made."""
    return out.parent / f"{out.name}.meta.json"


def replaced_file(out: Path) -> Path:
    """Return the path of the file beside `out` that keeps the results that were taken out of it."""
    return out.parent / f"{out.name}.replaced"


def require_output_file(out: Path) -> None:
    """Raise InputError unless `out` can be a local JSON Lines file, by its kind and its name.

    A file that an earlier job wrote under another format's name is accepted with a warning.
    """
    if out.name == "-":
        raise InputError("--out must name a file. Only the input can be -.")
    if is_remote(out) or out.is_dir():
        raise InputError(f"--out must be a file on this machine, not {out}.")
    require_json_lines_name(out)


def require_json_lines_name(out: Path, endings: str = ".jsonl") -> None:
    """Raise InputError if `out` is named after another format, offering these `endings` instead."""
    if _OTHER_FORMAT.search(out.name):
        if not (out.exists() and meta_file(out).exists()):
            raise InputError(
                f"--out is written as JSON Lines, not as {out.suffix}. End its name in {endings}."
            )
        log.warning(f"{out} holds JSON Lines, in spite of its name.")


def require_output_folder(out: Path) -> None:
    """Raise InputError if `out`, where a folder will be made, is named like a file."""
    if (_OTHER_FORMAT.search(out.name) or _JSON_LINES.search(out.name)) and not out.is_dir():
        raise InputError(
            f"The output is a folder, not a {out.suffix} file. Name {out} without that ending."
        )


def default_output(pattern: str, origin: Any, results: str = "") -> Path:
    """Return the path `pattern` with a hash of `origin` in place of its `{}`.

    If this job was begun under the hash of its former fingerprints, that path is returned instead.
    `results` names the results file inside the path, where the path is a folder.
    """

    def named_by(value: Any) -> Path:
        return as_path(pattern.format(f"{derive_seed(value) % 2**32:08x}"))

    path, former_path = named_by(origin), named_by(formerly(origin))
    former_meta = meta_file(former_path / results)
    if path == former_path or path.exists() or not former_meta.exists():
        return path
    # Another model with the same former fingerprint may have taken the former path over.
    return path if changed_settings(read_versioned(former_meta), origin) else former_path


def read_results(path: Path) -> Iterator[Result]:
    """Yield the results in a file, ignoring blank lines and an unfinished last line."""
    return (result for _, _, result in _parsed_lines(path))


class Identity(NamedTuple):
    """What ties a result to its item.

    `id` and `set` equal the result's fields of those names, and need not be unique. `content` is
    a JSON value with everything in the item that the result depends on.
    """

    id: Any
    content: Any
    set: Any = None

    def key(self) -> Key:
        """Return the name and the hash by which the item's result is found in a file."""
        return Key((str(self.id), str(self.set)), f"{derive_seed(*self):016x}")


class ResultFile:
    """A resumable JSON Lines file that holds one result for each item, in the items' order.

    `origin` describes everything that the results depend on, such as the model and the input. An
    existing file that was made with another origin is refused. Each result is stored with a hash
    of its item, so lines may be deleted, repeated or moved between two runs. If `path` is only a
    local copy, messages name the `original`.
    """

    def __init__(self, path: Path, origin: dict[str, Any], original: Path | None = None) -> None:
        self.path, self._origin, self._name = path, origin, original or path
        if path.exists() and os.path.getsize(path):
            if not meta_file(path).exists():
                raise InputError(
                    f"{self._name} already exists. Remove it, or choose another --out."
                )
            if changed := changed_settings(read_versioned(meta_file(path)), origin):
                raise InputError(
                    f"{self._name} holds results made with another {' and '.join(changed)}. "
                    "Remove it, or choose another --out."
                )

    def fill(
        self,
        title: str,
        items: Callable[[], Iterable[T]],
        work: Callable[[Iterable[T]], Iterator[Result]],
        identify: Callable[[T], Identity] = lambda item: Identity(None, repr(item)),
        *,
        is_sample: bool = False,
        revise: Callable[[int, Result], Result | None] = lambda _, result: result,
    ) -> Iterator[Result]:
        """Compute the results that are missing or hold an "error", and return the items' results.

        An error that is marked "no_verdict" is final, since asking again would flatter a judge.
        `items` must return the same items on every call, and `work` must yield one result for each
        item that it is given, in order. `title` labels the progress bar. If the items are only a
        sample of the input, other items' results stay at the end of the file. A result without a
        hash goes to `revise` with its item's index. That returns it as it should be today, or None
        if it must be computed again.
        """
        with exclusive_file(self.path):
            keys, lines = [identify(item).key() for item in items()], self._lines()
            before = read_versioned(meta_file(self.path)) if lines else {}
            kept = {ENGINES: before[ENGINES]} if ENGINES in before else {}
            write_versioned(meta_file(self.path), self._origin | kept)
            if not keys:  # as in a shard that has no rows
                self.path.touch()
            missing, revised = self._review(match(keys, lines), revise)
            if revised:
                hashed = (row | {INPUT_HASH: keys[place].hash} for place, row in revised.items())
                _append(self.path, hashed, "Updating", 0, len(revised))
            if lines:
                log.info(f"{self._name} already holds {len(keys) - len(missing)} results.")
            if missing:
                due = (item for place, item in enumerate(items()) if place in missing)
                rows = (
                    result | {INPUT_HASH: keys[place].hash}
                    for result, place in zip(work(due), sorted(missing), strict=True)
                )
                _append(self.path, rows, title, len(keys) - len(missing), len(keys))
            self._put_in_order(keys, is_sample)
        return (
            {name: value for name, value in result.items() if name != INPUT_HASH}
            for _, result in zip(keys, read_results(self.path), strict=False)
        )

    def _lines(self) -> list[Line]:
        """Return the key and the place of every line in the file."""
        return [
            Line(
                Key((str(row.get("id")), str(row.get("set"))), row.get(INPUT_HASH)),
                offset,
                "error" in row and not row.get("no_verdict"),
                hash(text),
            )
            for offset, text, row in _parsed_lines(self.path)
        ]

    def _review(
        self, found: Sequence[Line | None], revise: Callable[[int, Result], Result | None]
    ) -> tuple[set[int], dict[int, Result]]:
        """Return the indices of the items with no usable line, and the results that are revised."""
        usable = {place: line for place, line in enumerate(found) if line and not line.has_failed}
        unhashed = {place: line for place, line in usable.items() if not line.key.hash}
        unfit, revised = set(), {}
        for place, text in zip(unhashed, self._texts(unhashed.values()), strict=True):
            stored = json.loads(text)
            result = revise(place, stored)
            if result is None:
                unfit.add(place)
            elif result != stored:
                revised[place] = result
        if unfit:
            log.warning(
                f"{len(unfit)} results in {self._name} are made again: an earlier version may have "
                "read their rows differently."
            )
        return (set(range(len(found))) - usable.keys()) | unfit, revised

    def _put_in_order(self, keys: Sequence[Key], is_sample: bool) -> None:
        """Rewrite the file in the order of `keys`, and move lines of no item out of it."""
        lines = self._lines()
        wanted = [line for line in match(keys, lines) if line]
        if len(wanted) < len(keys):
            raise InputError(f"The input of {self._name} changed while it was read.")
        if is_sample:
            wanted += lines_of_others(keys, lines)
        if wanted == lines:
            return
        stays = {line.text_hash for line in wanted}
        if spare := [line for line in lines if not (line.has_failed or line.text_hash in stays)]:
            with open(replaced_file(self.path), "ab") as file:
                file.writelines(self._texts(spare))
            aside = replaced_file(self._name)
            log.info(
                f"{len(spare)} results that were replaced or belong to no row are now in {aside}."
            )
        self._replace_lines(self._texts(wanted))

    def annotate(
        self, items: Callable[[], Iterable[T]], fields: Callable[[T | None, Result], Result]
    ) -> None:
        """Bring further `fields` of a filled file's results up to date, computing none again.

        The results that follow those of a sample's `items` have None as their item.
        """

        def lines() -> Iterator[tuple[bytes, bool]]:
            remaining = iter(items())
            for _, text, result in _parsed_lines(self.path):
                new = result | fields(next(remaining, None), result)
                yield (text, False) if new == result else (_encoded(new), True)

        with exclusive_file(self.path):
            if any(is_changed for _, is_changed in lines()):
                self._replace_lines(text for text, _ in lines())

    def _replace_lines(self, lines: Iterable[bytes]) -> None:
        draft = self.path.parent / f".{self.path.name}.partial"
        with open(draft, "wb") as file:
            file.writelines(lines)
        os.replace(draft, self.path)

    def _texts(self, lines: Iterable[Line]) -> Iterator[bytes]:
        """Yield the text of each line, without opening the file if there are none."""
        if lines := list(lines):
            with open(self.path, "rb") as file:
                for line in lines:
                    file.seek(line.offset)
                    yield file.readline()


def _append(path: Path, rows: Iterable[Any], title: str, done: int, total: int) -> None:
    """Write each row as it comes, after the file's last complete line, with a progress bar."""
    with open(path, "ab") as file, progress(title, total, done) as show:
        file.truncate(sum(map(len, _whole_lines(path))))
        for count, row in enumerate(rows, start=done + 1):
            file.write(_encoded(row))
            file.flush()
            show(count, "")


def _encoded(row: Any) -> bytes:
    """Return a row's line in UTF-8, in which a lone surrogate becomes its JSON escape."""
    return json_line(row).encode(errors="backslashreplace")


def _whole_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's complete lines, without a last line that a killed job left unfinished."""
    if path.exists():
        with open(path, "rb") as file:
            yield from (line for line in file if line.endswith(b"\n"))


def _parsed_lines(path: Path) -> Iterator[tuple[int, bytes, Result]]:
    """Yield the offset, the text and the result of each complete line that is not blank."""
    offset = 0
    for number, line in enumerate(_whole_lines(path), start=1):
        if line.strip():
            try:
                result = dict(json.loads(line))
            except (ValueError, TypeError):
                raise InputError(f"{path}, line {number}: not a result.") from None
            yield offset, line, result
        offset += len(line)


def changed_settings(before: dict[str, Any], origin: dict[str, Any]) -> list[str]:
    """Return the keys of `origin` whose stored values differ, allowing for former fingerprints."""
    now, former = json.loads(json.dumps([origin, formerly(origin)]))  # tuples become lists
    return [
        key
        for key in origin
        if not (_agrees(before.get(key), now[key]) or _agrees(before.get(key), former[key]))
    ]


def _agrees(before: Any, now: Any) -> bool:
    """Return whether a stored setting equals the current one, ignoring keys added since."""
    if isinstance(before, dict) and isinstance(now, dict):
        return all(_agrees(value, now.get(key)) for key, value in before.items())
    return before == now
