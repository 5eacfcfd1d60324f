"""The jitted functions of a training step: log-probabilities, loss and gradient accumulation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from gprm_jax.model.attention import Kernel, forest_attention
from gprm_jax.model.blocks.block import Kept
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.decoder import Decoder, matmul_precision
from gprm_jax.model.forest import Forest
from gprm_jax.model.logprobs import completion_logprobs
from gprm_jax.model.weights import Weights

Arrays = dict[str, jax.Array]

# Maps log-probabilities, entropies and `MicroBatch.values` to "loss" and metrics, all per token.
TokenLoss = Callable[[jax.Array, jax.Array, Arrays], Arrays]


class MicroBatch(NamedTuple):
    """A fixed number of packed rows, with the per-token inputs of the loss."""

    forest: Forest
    values: dict[str, Any]  # [B, T] each: whatever the loss needs for each token


@dataclass(frozen=True)
class TrainingPrograms:
    """The jitted training functions for one model, mesh and loss.

    An instance is a static argument of its own methods, so equal instances share compilations.
    """

    config: ModelConfig
    mesh: Mesh
    dtype: str
    loss: TokenLoss
    vocab_size: int
    kept: Kept | None = ()  # the activations that remat saves; None turns remat off
    kernel: Kernel | None = None

    @partial(jax.jit, static_argnums=0)
    def logprobs(self, weights: Weights, forest: Forest) -> tuple[jax.Array, jax.Array]:
        """Return the log-probability and the entropy at each completion token, both [B, T]."""
        model = Decoder(self.config, weights, self.mesh, self.dtype)
        attend = forest_attention(forest.end, self.mesh, self.kernel)
        with matmul_precision(self.dtype):
            hidden_BTD = model.scanned(forest.token, forest.position, attend, self.kept)
            return completion_logprobs(hidden_BTD, model.head(), forest, self.vocab_size)

    @partial(jax.jit, static_argnums=0)
    def measure(self, weights: Weights, batch: MicroBatch) -> tuple[Arrays, jax.Array]:
        """Return the loss and metrics summed over completion tokens, and the log-probabilities."""
        logprob_BT, entropy_BT = self.logprobs(weights, batch.forest)
        per_token = self.loss(logprob_BT, entropy_BT, batch.values)
        counted_BT = batch.forest.sequence >= 0
        sums = {k: jnp.where(counted_BT, v, 0).sum(dtype=jnp.float32) for k, v in per_token.items()}
        return sums, logprob_BT

    @partial(jax.jit, static_argnums=0, donate_argnames="gradient")
    def accumulate(
        self,
        trainable: Weights,
        frozen: Weights,
        gradient: Weights,
        batch: MicroBatch,
        scale: float,
    ) -> tuple[Weights, tuple[Arrays, jax.Array]]:
        """Add the gradient of `scale` times the summed loss to `gradient`, which is donated.

        Returns the accumulated gradient and the result of `measure`.
        """

        def scaled_loss(trainable: Weights) -> tuple[jax.Array, tuple[Arrays, jax.Array]]:
            sums, logprob_BT = self.measure(frozen | trainable, batch)
            return scale * sums["loss"], (sums, logprob_BT)

        with matmul_precision(self.dtype):
            part, measured = jax.grad(scaled_loss, has_aux=True)(trainable)
        return optax.tree.add(gradient, part), measured


@jax.jit
def zeros_like(trainable: Weights) -> Weights:
    """Return a gradient accumulator of zeros in the shape of the trainable weights."""
    return optax.tree.zeros_like(trainable)
