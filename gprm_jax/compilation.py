"""Compiled programs, kept on disk for the next process."""

import os
from contextlib import suppress
from pathlib import Path

import jax


def keep_compiled_programs() -> None:
    """Give JAX's persistent cache a folder, unless the user has chosen one or turned it off."""
    config = jax.config.values
    if (
        config["jax_compilation_cache_dir"] is not None
        or not config["jax_enable_compilation_cache"]
    ):
        return
    if jax.process_count() > 1:  # only the first host writes, so the folder must be a shared one
        return
    with suppress(OSError, RuntimeError):  # without a home to write in, programs are compiled anew
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := caches / "gprm-jax" / "compiled").mkdir(0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
