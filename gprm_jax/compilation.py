"""Process-wide set-up for compiled programs: JAX's persistent cache, and a guard against forks."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from gprm_jax.errors import GprmError

_owner_process: int | None = None  # id of the process that first opened a local model
_HALTING_PLATFORM = "tpu"
_LARGE_PROGRAM_SECONDS = 0.5
_jax_cache_key = compilation_cache.get_cache_key


def cache_whole_slice_programs_only() -> None:
    """Keep every program that runs on only some of a TPU slice's chips out of the persistent cache.

    Such a program can halt the TPU when it is read back (https://github.com/jax-ml/jax/issues/38004),
    and on several hosts the engine is one. JAX's settings can stop only the writing, and only on
    one thread. A program without a key is neither written nor read, wherever it is compiled.
    """
    compilation_cache.get_cache_key = _cache_key


def _cache_key(module: Any, devices: Any, *rest: Any, **options: Any) -> Any:
    chips = list(getattr(devices, "flat", devices))  # an array or a DeviceList, by JAX's version
    if chips[0].platform == _HALTING_PLATFORM and len(chips) < chips[0].client.device_count():
        return None
    return _jax_cache_key(module, devices, *rest, **options)


def keep_compiled_programs() -> None:
    """Give JAX's compilation cache a folder, unless the user has chosen one or turned it off."""
    cache_whole_slice_programs_only()
    config = jax.config.values
    if (
        config["jax_compilation_cache_dir"] is not None
        or not config["jax_enable_compilation_cache"]
    ):
        return
    if jax.process_count() > 1:  # only the leader writes the cache, so it needs a shared folder
        return
    if folder := cache_folder("compiled"):
        jax.config.update("jax_compilation_cache_dir", str(folder))


@cache
def free_memory_after_compiling() -> None:
    """Have glibc return the compiler's scratch memory, which it would keep, to the system."""

    def trim(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > _LARGE_PROGRAM_SECONDS:
            ctypes.CDLL(None).malloc_trim(0)

    if platform.libc_ver()[0] == "glibc":
        jax.monitoring.register_event_duration_secs_listener(trim)


def cache_folder(name: str) -> Path | None:
    """Return a private folder in the user's cache, or None if there is no writable home folder."""
    with suppress(OSError, RuntimeError):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := caches / "gprm-jax" / name).mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None


def refuse_forked_child() -> None:
    """Raise if this process was forked from the one that first opened a local model.

    A fork inherits JAX's state without its threads, so a compiled program would hang there.
    """
    global _owner_process
    _owner_process = _owner_process or os.getpid()
    if _owner_process != os.getpid():
        raise GprmError(
            "A local model cannot be used in a process that was forked after one was loaded. "
            'Start workers with the "spawn" method, or use threads.'
        )
