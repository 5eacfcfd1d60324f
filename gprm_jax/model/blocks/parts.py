"""The projection and the normalisation that blocks are made of."""

import jax
import jax.numpy as jnp

from gprm_jax.model.blocks.block import Context, Specs, Weights, WeightSpec, under
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.flax_nnx import nnx
from gprm_jax.model.quantization import variable


class Linear(nnx.Module):
    """A projection with an optional bias and LoRA adapter."""

    @staticmethod
    def specs(name: str, matrix: WeightSpec, has_bias: bool, config: ModelConfig) -> Specs:
        """Return the weights of a projection by the [output, input] `matrix`."""
        (outputs, inputs), letters = matrix.shape, matrix.dimensions
        specs = {f"{name}.weight": matrix}
        if has_bias:
            specs[f"{name}.bias"] = WeightSpec((outputs,), letters[0].replace("D", "_"))
        if config.lora and name in config.lora.targets:
            rank = config.lora.rank
            specs[f"{name}.lora_A.weight"] = WeightSpec((rank, inputs), f"R{letters[1]}")
            specs[f"{name}.lora_B.weight"] = WeightSpec((outputs, rank), f"{letters[0]}R")
        return specs

    def __init__(self, name: str, weights: Weights, specs: Specs, config: ModelConfig) -> None:
        """Wrap the projection `name`, given the weights and specs of the block that it is in."""
        self.dimensions, own = specs[f"{name}.weight"].dimensions, under(weights, name)
        self.weight = variable(own["weight"])
        self.bias = nnx.Param(own["bias"]) if "bias" in own else None
        is_adapted = "lora_A.weight" in own
        self.lora_A = nnx.Param(own["lora_A.weight"]) if is_adapted else None
        self.lora_B = nnx.Param(own["lora_B.weight"]) if is_adapted else None
        self.lora_scale = config.lora.scale if config.lora else 0

    def __call__(self, x_BTI: jax.Array, context: Context) -> jax.Array:
        return project(x_BTI, context, self)[0]

    def finish(self, x_BTI: jax.Array, y_BTO: jax.Array, context: Context) -> jax.Array:
        """Add the bias and the adapter's output to `y_BTO`, the product with the main weight."""
        if self.bias is not None:
            y_BTO += self.bias.get_value().astype(y_BTO.dtype)
        if self.lora_A is not None and self.lora_B is not None:
            outputs, inputs = self.dimensions[0], self.dimensions[1]
            [low_BTR] = context.multiply(x_BTI, [self.lora_A.get_value()], f"R{inputs}")
            low_BTR *= self.lora_scale
            y_BTO += context.multiply(low_BTR, [self.lora_B.get_value()], f"{outputs}R")[0]
        return y_BTO


def project(x_BTI: jax.Array, context: Context, *linears: Linear) -> list[jax.Array]:
    """Apply projections that are sharded alike to one input, which a CPU does in one call."""
    weights = [linear.weight.get_value() for linear in linears]
    products = context.multiply(x_BTI, weights, linears[0].dimensions)
    return [each.finish(x_BTI, y, context) for each, y in zip(linears, products, strict=True)]


class RMSNorm(nnx.Module):
    """Root-mean-square normalisation over the last axis, computed in float32."""

    @staticmethod
    def specs(name: str, size: int) -> Specs:
        """Return a norm's weight. `name` must end in "norm" for it to start at 1 and not decay."""
        return {f"{name}.weight": WeightSpec((size,), "_")}

    def __init__(self, name: str, weights: Weights, config: ModelConfig) -> None:
        self.epsilon = config.rms_norm_eps
        self.weight = nnx.Param(weights[f"{name}.weight"])

    def __call__(self, x: jax.Array) -> jax.Array:
        # A CPU takes the gradient's sums many times as fast if batch and time are one axis, and if
        # an explicit broadcast makes the weight's gradient one sum over all other axes.
        wide = jax.lax.collapse(x, 0, min(2, x.ndim - 1)).astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        weight = self.weight.get_value().astype(x.dtype).astype(jnp.float32)
        wide *= jnp.broadcast_to(weight, wide.shape, out_sharding=jax.typeof(wide).sharding)
        return jnp.reshape(wide.astype(x.dtype), x.shape, out_sharding=jax.typeof(x).sharding)
