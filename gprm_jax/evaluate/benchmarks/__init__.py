"""The benchmarks of `gprm eval`. Runs are scored on the one named `traces`.

To add one, write a module in this package whose `BENCHMARK` is an instance of a `Benchmark`
subclass, and add the module's name to `BenchmarkName`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from gprm_jax.evaluate.benchmarks.benchmark import Benchmark

BenchmarkName = Literal["processbench", "prmbench", "agenterrorbench", "traces"]


def open_benchmark(name: str) -> "Benchmark":
    """Import and return a benchmark. The import is lazy so that `gprm --help` avoids JAX."""
    return import_module(f"{__name__}.{name}").BENCHMARK
