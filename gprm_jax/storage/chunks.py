"""Resumable work in numbered chunks, each split between the hosts and saved when it is done."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gprm_jax import hosts, preemption
from gprm_jax.errors import Preempted
from gprm_jax.progress import progress
from gprm_jax.storage.files import Path, read_versioned, write_versioned

CHUNKS = "chunks"


def run_in_chunks(
    title: str,
    folder: Path,
    items: int,
    chunk_size: int,
    work: Callable[[Sequence[int]], list[Any]],
) -> Callable[[], Iterator[Any]]:
    """Compute a JSON result for each index below `items`, and return a function that reads them.

    All hosts call this, and `work` is given one host's indices of one chunk. Chunks that are
    already saved in `folder` are not computed again.
    """
    starts = range(0, items, chunk_size)
    paths = [folder / CHUNKS / f"{number:05}.json" for number in range(len(starts))]
    with progress(title, items) as show:
        for path, start in zip(paths, starts, strict=True):
            indices = range(start, min(start + chunk_size, items))
            if not hosts.on_leader(path.exists):
                shares = hosts.gather(work(hosts.own_share(indices)))
                chunk = [shares[i % len(shares)][i // len(shares)] for i in range(len(indices))]
                if hosts.is_leader():
                    write_versioned(path, {"results": chunk})
                if preemption.requested():
                    raise Preempted
            show(indices.stop, "")
    return lambda: (result for path in paths for result in read_versioned(path)["results"])


def has_chunks(folder: Path) -> bool:
    """Return whether `run_in_chunks` has saved at least one chunk in `folder`."""
    return (folder / CHUNKS / "00000.json").exists()
