"""The product of activations and a weight, laid out so that the compiler copies neither."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gprm_jax.model.axes import split

_FEW_TOKENS = 64


@partial(jax.jit, static_argnames=("output", "dtype"))  # JAX traces it once for all layers
def multiply(x_BTI: jax.Array, weight_OI: jax.Array, output: str, dtype: Any = None) -> jax.Array:
    """Return `x_BTI @ weight_OI.T`, with O sharded as the dimension letter `output` is."""
    B, T, _ = x_BTI.shape
    einsum = partial(jnp.einsum, preferred_element_type=dtype)

    def plain(x_BI: jax.Array) -> jax.Array:
        return einsum("bi,oi->bo", x_BI, weight_OI, out_sharding=split(f"B{output}"))

    def weight_first(x_BI: jax.Array) -> jax.Array:
        # A CPU repacks the second operand on each call, so the large weight goes first. The
        # optimisation barrier keeps XLA from swapping the operands back.
        y_OB = einsum("oi,bi->ob", weight_OI, x_BI, out_sharding=split(f"{output}B"))
        return jax.lax.optimization_barrier(y_OB).T

    x_BI = jax.lax.collapse(x_BTI, 0, 2)
    y_BO = (
        jax.lax.platform_dependent(x_BI, cpu=weight_first, default=plain)
        if B * T <= _FEW_TOKENS
        else plain(x_BI)
    )
    return jnp.reshape(y_BO, (B, T, -1), out_sharding=split(f"BT{output}"))
