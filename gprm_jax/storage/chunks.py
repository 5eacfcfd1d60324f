"""Long jobs in numbered chunks, shared between hosts and committed one by one."""

from collections.abc import Callable, Sequence
from typing import Any

from gprm_jax import hosts, preemption
from gprm_jax.console import progress
from gprm_jax.errors import Preempted
from gprm_jax.storage.files import Path, read_versioned, write_versioned

CHUNKS = "chunks"


def run_in_chunks(
    title: str,
    folder: Path,
    items: int,
    chunk_size: int,
    work: Callable[[Sequence[int]], list[Any]],
) -> list[Any]:
    """One JSON result for each index below `items`. Committed chunks are not done again."""
    results: list[Any] = []
    with progress(title, items) as show:
        for number, start in enumerate(range(0, items, chunk_size)):
            path = folder / CHUNKS / f"{number:05}.json"
            if hosts.on_leader(path.exists):
                results += read_versioned(path)["results"]
            else:
                indices = range(start, min(start + chunk_size, items))
                shares = hosts.gather(work(hosts.own_share(indices)))
                chunk = [shares[i % len(shares)][i // len(shares)] for i in range(len(indices))]
                if hosts.is_leader():
                    write_versioned(path, {"results": chunk})
                if preemption.requested():
                    raise Preempted
                results += chunk
            show(len(results), "")
    return results


def has_chunks(folder: Path) -> bool:
    return (folder / CHUNKS / "00000.json").exists()
