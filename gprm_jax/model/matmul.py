"""The products of activations and weights, by XLA or by the native CPU kernel."""

from collections.abc import Callable, Sequence
from functools import partial
from platform import machine
from typing import Any

import jax
import jax.numpy as jnp

from gprm_jax.model import native
from gprm_jax.model.axes import platform, split
from gprm_jax.model.quantization import Quantized, layout, scaled, widened

# (activations [B, T, I], weights [O, I] each, the weights' dimension letters) -> [B, T, O] each
Multiply = Callable[..., Sequence[jax.Array]]
Matrices = Sequence[jax.Array | Quantized]

_FEW_TOKENS = 64


def multiply(
    x_BTI: jax.Array, weights_OI: Matrices, dimensions: str, dtype: Any = None
) -> list[jax.Array]:
    """Return `x_BTI @ weight.T` for each of the weights, which are sharded alike."""
    letters = dimensions.replace("D", "_")

    def product(weight_OI: jax.Array | Quantized) -> jax.Array:
        if isinstance(weight_OI, Quantized):
            gathered = jax.reshard(weight_OI, layout(weight_OI, letters))
            return scaled(product(widened(gathered.values, x_BTI)), gathered.scale)
        # Cast before FSDP's all-gather, so that in bfloat16 only half the bytes cross the network.
        gathered = jax.reshard(weight_OI.astype(x_BTI.dtype), split(letters))
        return _product(x_BTI, gathered, dimensions[0], dtype)

    return list(map(product, weights_OI))


def multiply_packed(
    x_BTI: jax.Array, weights_OI: Matrices, dimensions: str, dtype: Any = None
) -> list[jax.Array]:
    """Return the products of `multiply` for packed rows, by the native kernel where it suits."""
    if not _suits_native(x_BTI) or isinstance(weights_OI[0], Quantized):
        return multiply(x_BTI, weights_OI, dimensions, dtype)
    x_BI, *whole = jax.reshard([jax.lax.collapse(x_BTI, 0, 2), *weights_OI], split("__"))
    products = (native.einsum("bi,oi->bo", x_BI, weight.astype(x_BI.dtype)) for weight in whole)
    placement = split(f"BT{dimensions[0].replace('D', '_')}")
    return [jnp.reshape(y, (*x_BTI.shape[:2], -1), out_sharding=placement) for y in products]


def einsum(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the float32 product of two matrices, inside a `shard_map`."""
    if _suits_native(a):
        return native.einsum(subscripts, a, b)
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _suits_native(x: jax.Array) -> bool:
    """Tell whether `x` is float32 on one x86-64 device, for which the kernel's tiles are tuned."""
    mesh = jax.sharding.get_abstract_mesh()
    case = x.dtype, mesh.size, platform(mesh), machine()
    return case == ("float32", 1, "cpu", "x86_64") and not native.fault()


@partial(jax.jit, static_argnames=("dimensions", "dtype"))  # JAX traces it once for all layers
def multiply_natively(
    length_B: jax.Array,
    x_BTI: jax.Array,
    weights_OI: Matrices,
    dimensions: str,
    dtype: Any = None,
) -> Sequence[jax.Array]:
    """Multiply on a CPU in float32, without a gradient. The rows whose length is 0 give 0."""
    letters = dimensions.replace("D", "_")

    def on_shard(x_BTI: jax.Array, weights_OI: Any, length_B: jax.Array) -> Sequence[jax.Array]:
        if isinstance(weights_OI[0], Quantized):
            products = native.multiply(x_BTI, [each.values for each in weights_OI], length_B)
            products = list(map(scaled, products, (each.scale for each in weights_OI)))
        else:
            products = native.multiply(x_BTI, weights_OI, length_B)
        # XLA would run a sum over one device too, as a copy.
        is_partial = split(letters)[1] and jax.lax.axis_size("tensor") > 1
        return jax.lax.psum(products, "tensor") if is_partial else products

    layouts = split(f"BT{letters[1]}"), [layout(w, letters) for w in weights_OI], split("B")
    sharded = jax.shard_map(on_shard, out_specs=split(f"BT{letters[0]}"), check_vma=False)
    return sharded(*map(jax.reshard, (x_BTI, list(weights_OI), length_B), layouts))


@partial(jax.jit, static_argnames=("output", "dtype"))
def _product(x_BTI: jax.Array, weight_OI: jax.Array, output: str, dtype: Any) -> jax.Array:
    """Return `x_BTI @ weight_OI.T`, with O sharded as the dimension letter `output` is."""
    B, T, _ = x_BTI.shape
    dot = partial(jnp.einsum, preferred_element_type=dtype)

    def plain(x_BI: jax.Array) -> jax.Array:
        return dot("bi,oi->bo", x_BI, weight_OI, out_sharding=split(f"B{output}"))

    def weight_first(x_BI: jax.Array) -> jax.Array:
        # A CPU repacks the second operand on each call, so the large weight goes first. The
        # optimisation barrier keeps XLA from swapping the operands back.
        y_OB = dot("oi,bi->ob", weight_OI, x_BI, out_sharding=split(f"{output}B"))
        return jax.lax.optimization_barrier(y_OB).T

    x_BI = jax.lax.collapse(x_BTI, 0, 2)
    y_BO = (
        jax.lax.platform_dependent(x_BI, cpu=weight_first, default=plain)
        if B * T <= _FEW_TOKENS
        else plain(x_BI)
    )
    return jnp.reshape(y_BO, (B, T, -1), out_sharding=split(f"BT{output}"))
