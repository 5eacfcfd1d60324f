"""C++ kernels for a CPU, which compute in float32 on one device's share of an array.

`fault()` must have returned None before any of them is compiled into a program. Forest attention
is called from `attention/native.py`.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from gprm_jax.model.native.build import fault

__all__ = ["einsum", "empty", "fault", "floats", "multiply", "paged_attention"]


@partial(jax.jit, static_argnums=(0, 1))
def empty(shape: tuple[int, ...], placement: NamedSharding) -> jax.Array:
    """Return an uninitialised array, which takes up memory only as it is written."""
    kernel = jax.ffi.ffi_call("gprm_empty", floats(*placement.shard_shape(shape)))
    mesh, spec = placement.mesh, placement.spec
    return jax.shard_map(kernel, mesh=mesh, in_specs=(), out_specs=spec, check_vma=False)()


def multiply(
    x_BTI: jax.Array, weights_OI: Sequence[jax.Array], length_B: jax.Array
) -> Sequence[jax.Array]:
    """Return `x_BTI @ weight.T` for each weight. Empty rows give 0.

    The weights have one dtype: float32, bfloat16 or int8.
    """
    results = [floats(*x_BTI.shape[:2], len(weight)) for weight in weights_OI]
    kernel = jax.ffi.ffi_call(f"gprm_multiply_{weights_OI[0].dtype.name}", results)
    return kernel(x_BTI, length_B.astype(jnp.int32), *weights_OI)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the product of two matrices that are not empty, such as "ti,oi->to"."""
    left, right, out = re.split(",|->", subscripts)
    row, column = out[0], out[1]
    if row in right:
        left, right, a, b = right, left, b, a
    result = floats(a.shape[left.index(row)], b.shape[right.index(column)])
    kernel = jax.ffi.ffi_call("gprm_matmul", result, vmap_method="sequential")
    return kernel(a, b, a_transposed=left[1] == row, b_transposed=right[0] == column)


def _einsum_gradients(subscripts: str, saved: Any, d: jax.Array) -> tuple[jax.Array, jax.Array]:
    (left, right, out), (a, b) = re.split(",|->", subscripts), saved
    return einsum(f"{out},{right}->{left}", d, b), einsum(f"{out},{left}->{right}", d, a)


einsum.defvjp(lambda subscripts, *pair: (einsum(subscripts, *pair), pair), _einsum_gradients)


def paged_attention(
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKH: jax.Array,
    pages: jax.Array,
    length_B: jax.Array,
    table_BP: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Write the keys and values to a layer's `pages`, and return the attention and the pages."""
    results = floats(*q_BTNH.shape), floats(*pages.shape)
    kernel = jax.ffi.ffi_call("gprm_paged", results, input_output_aliases={3: 1})
    mixed, pages = kernel(q_BTNH, k_BTKH, v_BTKH, pages, length_B.astype(jnp.int32), table_BP)
    return mixed, pages


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
