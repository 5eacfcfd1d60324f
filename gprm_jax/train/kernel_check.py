"""A check of the training attention kernels against the XLA path, before a run relies on one."""

import logging
from functools import cache, partial
from itertools import pairwise
from typing import get_args

import jax
import numpy as np
from jax.sharding import Mesh

from gprm_jax import hosts
from gprm_jax.errors import summarise
from gprm_jax.model.attention import Kernel, forest_attention
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.decoder import matmul_precision
from gprm_jax.model.forest import Example, pack
from gprm_jax.model.sharding import decoding_mesh, platform, sharding
from gprm_jax.train.settings import TrainSettings

log = logging.getLogger(__name__)

# The error allowed, relative to a result's largest value. Rounding to bfloat16 causes about 0.01.
_TOLERANCE = 0.05


def choose_kernel(config: ModelConfig, mesh: Mesh, dtype: str, settings: TrainSettings) -> Kernel:
    """Return the kernel asked for, or else the fastest that works. All hosts call this together."""
    if settings.attention != "auto":
        return settings.attention
    if platform(mesh) != "tpu":
        return "blockwise"
    for kernel, slower in pairwise(get_args(Kernel)):
        faults = hosts.gather(kernel_fault(kernel, config, dtype, settings.row_length))
        if not any(faults):
            return kernel
        log.warning(
            f"The {kernel} attention kernel {next(filter(None, faults))}, so {slower} is used."
        )
    return "blockwise"


@cache
def kernel_fault(kernel: Kernel, config: ModelConfig, dtype: str, row_length: int) -> str | None:
    """Describe what is wrong with a kernel's output or gradients, or return None if nothing is.

    The kernel runs on one of this host's chips, and is compared with the blockwise XLA path.
    """
    expected = _attend("blockwise", config, dtype, row_length)
    try:
        found = _attend(kernel, config, dtype, row_length)
    except Exception as error:  # Pallas, Mosaic and XLA each raise their own exception types
        return f"cannot run here ({summarise(error)})"
    for name, ours, theirs in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
        if not (gap := np.abs(ours - theirs).max() / np.abs(theirs).max()) <= _TOLERANCE:
            return f"differs from the XLA path by {gap:.0%} in its {name}"
    return None


def _attend(kernel: Kernel, config: ModelConfig, dtype: str, T: int) -> list[np.ndarray]:
    """Return a kernel's output and its q, k and v gradients on one packed row of random inputs.

    The row holds two token trees and some padding, whose boundaries fall inside the kernel's
    blocks.
    """
    mesh, rng = decoding_mesh(config, jax.local_devices()[:1]), np.random.default_rng(0)
    part = max(1, T // 9)
    branches = [Example([tree] * part, [0] * part * n) for tree, n in [(1, 1), (1, 3), (2, 2)]]
    end_BT = pack([each for each in branches if each.length <= T], T).end[:1]

    def heads(count: int, scale: float = 1) -> jax.Array:
        values = scale * rng.standard_normal((1, T, count, config.head_dim), np.float32)
        return jax.device_put(values.astype(dtype), sharding(mesh, "BTNH"))

    N, K = config.num_attention_heads, config.num_key_value_heads
    arrays = heads(N, scale=config.head_dim**-0.5), heads(K), heads(K), heads(N)
    with jax.set_mesh(mesh), matmul_precision(dtype):
        end = jax.device_put(end_BT, sharding(mesh, "BT"))
        results = jax.jit(partial(_with_gradients, mesh, kernel))(end, *arrays)
    return [np.asarray(result, np.float32) for result in results]


def _with_gradients(
    mesh: Mesh, kernel: Kernel, end_BT: jax.Array, *arrays: jax.Array
) -> tuple[jax.Array, ...]:
    *qkv, d_out = arrays
    out, backward = jax.vjp(forest_attention(end_BT, mesh, kernel), *qkv)
    return out, *backward(d_out)
