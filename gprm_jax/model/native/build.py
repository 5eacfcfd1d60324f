"""Compiling the C++ kernels on first use, for this processor and the installed jaxlib."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import jax
import jaxlib

from gprm_jax.compilation import cache_folder
from gprm_jax.errors import summarise

log = logging.getLogger(__name__)

_SOURCES = Path(__file__).parent
_ARITHMETIC = "-fno-fast-math -ffp-contract=fast"
_KERNELS = (
    "empty",
    "multiply_float32",
    "multiply_bfloat16",
    "multiply_int8",
    "matmul",
    "paged",
    "forest_forward",
    "forest_backward",
)


@cache
def fault() -> str | None:
    """Build the kernels if need be and register them. Return why that failed, or None."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            library = ctypes.CDLL(str(_built(cache_folder("native") or Path(scratch))))
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line]
        reason = f"{error.cmd[0]} failed ({lines[0] if lines else f'status {error.returncode}'})"
    except FileNotFoundError as error:
        reason = f"there is no C++ compiler ({error.filename}). Install g++ or clang++, or set CXX"
    except (OSError, ValueError) as error:
        reason = f"they cannot be built or loaded ({summarise(error)})"
    else:
        for name in (f"gprm_{kernel}" for kernel in _KERNELS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
        return None
    log.info(f"The slower XLA path runs in place of the native CPU kernels: {reason}.")
    return reason


def _compiler() -> list[str]:
    """Return the compiler's command, in which our flags come after the user's and so prevail.

    CXXFLAGS may be meant for other builds. Conda's name an old processor, and with -ffast-math the
    kernels' exponential is wrong.
    """
    program, flags = os.environ.get("CXX") or "c++", os.environ.get("CXXFLAGS", "")
    tuning = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    return shlex.split(f"{program} -O3 {flags} -std=c++17 {tuning} {_ARITHMETIC}")


def _built(folder: Path) -> Path:
    """Return the kernels' library in `folder`, compiling it unless it is there."""
    compiler = _compiler()
    # The predefined macros name the compiler's version and the processor's instruction sets.
    macros = sorted(_run(*compiler, "-dM", "-E", "-x", "c++", os.devnull).splitlines())
    sources = [file.read_bytes() for file in sorted(_SOURCES.glob("*.[ch]*"))]
    key = hashlib.sha256(repr([sources, jaxlib.__version__, compiler, macros]).encode())
    library = folder / f"{key.hexdigest()[:24]}.so"
    if not library.exists():
        log.info("Compiling the CPU kernels, which is needed only once.")
        # Processes that build at once each rename a whole library into place.
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            options = ["-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
            _run(*compiler, *options, _SOURCES / "kernels.cc", "-o", Path(draft, library.name))
            Path(draft, library.name).replace(library)
    return library


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
