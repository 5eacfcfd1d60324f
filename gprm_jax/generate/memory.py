"""Whether a model and its cache fit the devices, asked before the weights are fetched."""

import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from gprm_jax.console import warn
from gprm_jax.errors import GprmError
from gprm_jax.generate.engine.engine import EngineSettings
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.sharding import platform
from gprm_jax.model.weights import weight_specs

_USABLE_SHARE = 0.9  # the rest is for activations and compiled code
_SMALLEST_CACHE = 2048


def fitted(sizes: EngineSettings, config: ModelConfig, mesh: Mesh, dtype: str) -> EngineSettings:
    """A cache of the default size is halved until it fits. One that was asked for never is."""
    if (free := free_bytes(mesh)) is None:
        return sizes
    size = np.dtype(dtype).itemsize / mesh.shape["tensor"]
    weights = size * sum(math.prod(spec.shape) for spec in weight_specs(config).values())
    per_token = size * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    room = int((_USABLE_SHARE * free - weights) / per_token)
    if sizes.cache_tokens <= room:
        return sizes
    situation = (
        f"In {dtype} the weights take {weights / 2**30:.1f} GiB and the cache "
        f"{sizes.cache_tokens * per_token / 2**30:.1f} GiB on each "
        f"{mesh.devices.flat[0].device_kind}, which has {free / 2**30:.1f} GiB free."
    )
    if room < min(_SMALLEST_CACHE, sizes.cache_tokens):
        half = 'dtype="bfloat16", ' * (dtype == "float32")
        raise GprmError(f"It does not fit. {situation} Use {half}more memory, or an endpoint.")
    if "cache_tokens" in sizes.model_fields_set:
        raise GprmError(f"The cache does not fit. {situation} Lower cache_tokens to {room}.")
    tokens = 2 ** int(math.log2(room))
    warn(f"{situation} The cache, and so the longest prompt, is cut to {tokens:,} tokens.")
    return sizes.model_copy(update={"cache_tokens": tokens})


def free_bytes(mesh: Mesh) -> float | None:
    """On each device, or None where that cannot be told."""
    if platform(mesh) != "cpu":
        stats = mesh.devices.flat[0].memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None
    limits = []
    with suppress(OSError):
        found = re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
        limits += [1024 * int(kibibytes) for kibibytes in found]
    with suppress(OSError, ValueError):  # a container's own limit, unless that is "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits) / mesh.size if limits else None
