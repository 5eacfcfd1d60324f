"""How the processes of one job meet. With a single process, every call is local."""

import itertools
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax._src import distributed

from gprm_jax.errors import GprmError, InputError, Unavailable

T = TypeVar("T")

# A slow host is waited for. A dead one misses its heartbeats, which ends every process.
PATIENCE_SECONDS = 7 * 24 * 3600
HEARTBEAT_TIMEOUT_SECONDS = 100
_LEAVING_SECONDS = 60

_meetings = itertools.count()


def join() -> None:
    """Join the job's other hosts: those of a Cloud TPU slice, or as the environment names them."""
    options: dict[str, Any] = {}
    if address := os.environ.get("JAX_COORDINATOR_ADDRESS"):
        try:
            count, index = (
                int(os.environ[f"JAX_{key}"]) for key in ("NUM_PROCESSES", "PROCESS_ID")
            )
        except (KeyError, ValueError):
            raise InputError(
                "JAX_COORDINATOR_ADDRESS needs JAX_NUM_PROCESSES and JAX_PROCESS_ID as well."
            ) from None
        options = {
            "num_processes": count,
            "process_id": index,
            "coordinator_bind_address": os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", address),
            "cluster_detection_method": "deactivate",
        }
    # SIGTERM is ours to handle, in the same way for one host as for many.
    jax.config.update("jax_enable_preemption_service", False)
    timeout = int(os.environ.get("GPRM_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT_SECONDS))
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=timeout, **options)
    except ValueError:
        raise InputError(
            "--distributed found no Cloud TPU slice. Elsewhere, set JAX_COORDINATOR_ADDRESS, "
            "JAX_NUM_PROCESSES and JAX_PROCESS_ID."
        ) from None


def leave_after_failure(status: int) -> None:
    """If only this host failed, end it now: JAX would wait for the others, and they for it."""
    if client := distributed.global_state.client:
        try:
            client.wait_at_barrier("gprm-leaving", _LEAVING_SECONDS * 1000)
        except RuntimeError:
            sys.stdout.flush()
            os._exit(status)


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
    if client is None:
        raise InputError(
            "This slice has several hosts. Run the command with --distributed on each."
        )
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
            outcome = {"error": str(error), "status": error.exit_status}
    outcome = gather(outcome)[0]
    if "error" in outcome:
        kinds = {kind.exit_status: kind for kind in (InputError, Unavailable)}
        raise kinds.get(outcome["status"], GprmError)(outcome["error"])
    return outcome["result"]
