"""GPRM, a generative process reward model, in JAX. The names below are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gprm_jax.errors import GprmError, InputError
    from gprm_jax.judge.judge import Judge
    from gprm_jax.judge.trace import Judgment, Trace
    from gprm_jax.model.loading import load_model

__all__ = ["GprmError", "InputError", "Judge", "Judgment", "Trace", "load_model"]

# Importing JAX takes seconds, and `gprm --help` should not wait for it.
_HOMES = {
    "GprmError": "errors",
    "InputError": "errors",
    "Judge": "judge.judge",
    "Judgment": "judge.trace",
    "Trace": "judge.trace",
    "load_model": "model.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
