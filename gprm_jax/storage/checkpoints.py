"""Numbered Orbax checkpoints. One counts only once its commit marker is written."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint.experimental.v1 as ocp

from gprm_jax import hosts
from gprm_jax.errors import GprmError, InputError, Unavailable
from gprm_jax.storage.files import (
    Path,
    bytes_in,
    check_version,
    entries,
    read_json,
    remove,
    write_versioned,
)

MARKER = "commit.json"

# Falling back on these would lead to a sound checkpoint being written over.
_NOT_DAMAGE = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED|Too many open files|"
    r"\b(Permission|Connection\w*|Timeout|Http|Memory)Error\b"
)

# Named groups of named arrays, such as {"weights": {...}, "optimizer": {...}}.
Groups = dict[str, dict[str, Any]]


class DamagedCheckpoint(InputError):
    def __init__(self, checkpoint: Path, reason: object) -> None:
        super().__init__(
            f"The checkpoint {checkpoint} is damaged ({' '.join(str(reason).split())[:200]})."
        )
        self.checkpoint = checkpoint


def committed_steps(folder: Path) -> list[int]:
    return sorted(
        int(e.name) for e in entries(folder) if e.name.isdigit() and (e / MARKER).exists()
    )


def discard(checkpoint: Path) -> None:
    remove(checkpoint / MARKER)  # first, so that a half-deleted checkpoint never counts
    remove(checkpoint)


def describe(checkpoint: Path) -> Groups:
    """The dtype and checksum of each array."""
    return _read_marker(checkpoint)["arrays"]


def _read_marker(checkpoint: Path) -> dict[str, Any]:
    try:
        marker = read_json(checkpoint / MARKER)
    except InputError as error:
        raise DamagedCheckpoint(checkpoint, error) from None
    check_version(marker.get("format_version"), checkpoint)
    return marker


def restore(checkpoint: Path, wanted: Groups) -> Groups:
    """Read whole groups straight into the shardings of `wanted`, and verify their checksums."""
    marker = _read_marker(checkpoint)
    groups, problem = {}, None
    try:
        # Orbax would notice too, but the reads that it then abandons print tracebacks.
        if short := [g for g in wanted if bytes_in(checkpoint / g) < marker["bytes"][g]]:
            problem = f"part of {short[0]} is missing"
        else:
            # Ctrl-C reaches only the main thread, where Orbax would report it as damage.
            with ThreadPoolExecutor(max_workers=1) as reader:
                groups = reader.submit(_load, checkpoint, wanted).result()
    except Exception as error:  # Orbax and TensorStore report damage with many types
        if "RESOURCE_EXHAUSTED" in str(error):
            raise
        problem = repr(error)
    problems = list(filter(None, hosts.gather(problem)))
    if passing := next(filter(_NOT_DAMAGE.search, problems), None):
        raise Unavailable(f"{checkpoint} could not be read ({passing[:200]}). Nothing was changed.")
    if problems:
        raise DamagedCheckpoint(checkpoint, problems[0])
    for group, checksums in jax.device_get(_checksums(groups)).items():
        for name, checksum in checksums.items():
            if checksum != marker["arrays"][group][name]["checksum"]:
                raise DamagedCheckpoint(checkpoint, f"wrong values in {name}")
    return groups


def _load(checkpoint: Path, wanted: Groups) -> Groups:
    # Each host reads on its own. Orbax's closing barrier would wait for one that has met damage.
    alone = ocp.Context()
    alone.multiprocessing.primary_host = jax.process_index()
    alone.multiprocessing.active_processes = {jax.process_index()}
    alone.multiprocessing.barrier_sync_key_prefix = f"host-{jax.process_index()}"
    with alone:
        return ocp.load_checkpointables(checkpoint, wanted)


class CheckpointWriter:
    """Saves in the background, and keeps the newest `keep` checkpoints."""

    def __init__(self, folder: Path, keep: int = 1) -> None:
        self.folder = folder
        self.keep = keep
        self._pending: Future[None] | None = None

    def save(self, step: int, groups: Groups) -> None:
        """Return once the arrays are copied off the devices, so that they may be donated."""
        self.wait()
        checkpoint = self.folder / str(step)
        checksums = jax.device_get(_checksums(groups))
        arrays = jax.tree.map(
            lambda array, checksum: {"dtype": array.dtype.name, "checksum": int(checksum)},
            groups,
            checksums,
        )
        hosts.on_leader(lambda: self._clear_from(step))
        saving = ocp.save_checkpointables_async(checkpoint, groups)

        def commit() -> None:
            saving.result()
            if hosts.is_leader():
                sizes = {group: bytes_in(checkpoint / group) for group in arrays}
                marker = {"step": step, "arrays": arrays, "bytes": sizes}
                write_versioned(checkpoint / MARKER, marker)
                for old in committed_steps(self.folder)[: -self.keep]:
                    discard(self.folder / str(old))

        committer = ThreadPoolExecutor(max_workers=1)
        self._pending = committer.submit(commit)
        committer.shutdown(wait=False)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        error = pending.exception() if pending else None
        if error:
            raise GprmError(f"A checkpoint could not be saved in {self.folder}: {error}") from error

    def _clear_from(self, step: int) -> None:
        """Remove what a killed save left, and damaged checkpoints that are being redone."""
        self.folder.mkdir(parents=True, exist_ok=True)
        earlier = {str(saved) for saved in committed_steps(self.folder) if saved < step}
        for entry in entries(self.folder):
            if entry.name[0].isdigit() and entry.name not in earlier and entry.is_dir():
                discard(entry)


@jax.jit
def _checksums(groups: Groups) -> Groups:
    """Wrapping sums of the bit patterns: the same on any mesh."""

    def checksum(array: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
        return bits.sum(dtype=jnp.uint32)

    return jax.tree.map(checksum, groups)
