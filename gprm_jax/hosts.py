"""How the processes of one job meet. With a single process, every call is local."""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax._src import distributed

from gprm_jax.errors import GprmError, InputError

T = TypeVar("T")

# A slow host is waited for. A dead one misses its heartbeats, which ends every process.
PATIENCE_SECONDS = 7 * 24 * 3600

_meetings = itertools.count()


def is_leader() -> bool:
    """Whether this host writes the files that all hosts share."""
    return jax.process_index() == 0


def own_share(items: Sequence[T]) -> Sequence[T]:
    return items[jax.process_index() :: jax.process_count()]


def gather(value: T) -> list[T]:
    """Wait for all hosts and return the JSON value that each one brought, in host order."""
    if jax.process_count() == 1:
        return [value]
    # Device collectives give up on a late host after minutes; the coordination service waits.
    client = distributed.global_state.client
    assert client is not None
    meeting = next(_meetings)
    client.key_value_set(f"gprm/{meeting}/{jax.process_index()}", json.dumps(value))
    client.wait_at_barrier(f"gprm-{meeting}", PATIENCE_SECONDS * 1000)
    brought = dict(client.key_value_dir_get(f"gprm/{meeting}/"))
    if is_leader() and meeting:
        client.key_value_delete(f"gprm/{meeting - 1}/")
    return [json.loads(brought[f"gprm/{meeting}/{host}"]) for host in range(jax.process_count())]


def add_up(counts: dict[str, float]) -> dict[str, float]:
    everyone = gather(counts)
    return {key: sum(host[key] for host in everyone) for key in counts}


def on_leader(work: Callable[[], T]) -> T:
    """Run `work` on the leader. Every host gets its JSON result, or raises its error."""
    if jax.process_count() == 1:
        return work()
    outcome: dict[str, Any] = {}
    if is_leader():
        try:
            outcome = {"result": work()}
        except GprmError as error:
            outcome = {"error": str(error), "bad_input": isinstance(error, InputError)}
    outcome = gather(outcome)[0]
    if "error" in outcome:
        raise (InputError if outcome["bad_input"] else GprmError)(outcome["error"])
    return outcome["result"]
