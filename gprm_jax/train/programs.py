"""What a loss declares, and the jitted functions that score a batch and take its gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from gprm_jax.model.attention import TPU_BLOCK, Kernel, forest_attention
from gprm_jax.model.axes import split
from gprm_jax.model.blocks.block import Kept
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.decoder import Decoder, matmul_precision
from gprm_jax.model.forest import Forest
from gprm_jax.model.logprobs import completion_logprobs
from gprm_jax.model.weights import Weights

Arrays = dict[str, jax.Array]
Scored = tuple[jax.Array, jax.Array]  # each token's score and entropy

# The head that gives each completion token its score. The language-model head's score is the
# token's log-probability, and a scalar head's is the log-odds of "correct" at that token.
Readout = Literal["language", "scalar"]
# Maps scores, entropies and `MicroBatch.values` to "loss" and metrics, all per token.
TokenLoss = Callable[[jax.Array, jax.Array, Arrays], Arrays]


@dataclass(frozen=True)
class Loss:
    """An objective's loss and its requirements, as read by training, remat and `gprm plan`."""

    per_token: TokenLoss
    readout: Readout
    inputs: tuple[str, ...] = ()  # the [B, T] arrays that `per_token` finds in a micro-batch
    uses_reference: bool = False  # whether a frozen copy of the starting weights is kept
    is_on_samples: bool = False  # if true, the softmax covers only tokenizer ids, as in sampling
    updates: int = 1  # optimiser updates per training step
    extra_forward_passes: int = 0  # passes over the batch without a gradient, per training step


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
    loss: Loss
    vocab_size: int
    kept: Kept = ()  # the activations that remat saves
    kernel: Kernel | None = None
    block: int = TPU_BLOCK

    @partial(jax.jit, static_argnums=0)
    def read_out(self, weights: Weights, forest: Forest) -> tuple[jax.Array, jax.Array]:
        """Return each completion token's score and entropy, both [B, T] with 0 elsewhere."""
        return self._forward(weights, forest)[0]

    @partial(jax.jit, static_argnums=0)
    def expert_load(self, weights: Weights, forest: Forest) -> jax.Array:
        """Return each expert's choices and summed probability [2, E], as if nothing were shared."""
        return self._forward(weights, forest)[1]

    @partial(jax.jit, static_argnums=0)
    def measure(self, weights: Weights, batch: MicroBatch) -> tuple[Arrays, jax.Array]:
        """Return the loss and metrics summed over completion tokens, and the scores."""
        return self._summed(self.read_out(weights, batch.forest), batch)

    @partial(jax.jit, static_argnums=0, donate_argnames="gradient")
    def accumulate(
        self,
        trainable: Weights,
        frozen: Weights,
        gradient: Weights,
        batch: MicroBatch,
        scale: float,
        slope_E: np.ndarray | None = None,
    ) -> tuple[Weights, tuple[Arrays, jax.Array]]:
        """Add the gradient of `scale` times the summed loss to `gradient`, which is donated.

        `slope_E` is the derivative of any load-balancing loss by each expert's summed probability.
        Returns the accumulated gradient and the result of `measure`.
        """

        def scaled_loss(trainable: Weights) -> tuple[jax.Array, tuple[Arrays, jax.Array]]:
            scored, load_2E = self._forward(frozen | trainable, batch.forest)
            sums, score_BT = self._summed(scored, batch)
            balancing = 0 if slope_E is None else (slope_E * load_2E[1]).sum()
            return scale * sums["loss"] + balancing, (sums, score_BT)

        with matmul_precision(self.dtype):
            part, measured = jax.grad(scaled_loss, has_aux=True)(trainable)
        return optax.tree.add(gradient, part), measured

    @partial(jax.jit, static_argnums=0)
    def _forward(self, weights: Weights, forest: Forest) -> tuple[Scored, Any]:
        model = Decoder(self.config, weights, self.mesh, self.dtype)
        attend = forest_attention(forest.end, self.mesh, self.kernel, self.block)
        count = jax.shard_map(_examples_through, out_specs=split("BT"))
        count_BT = count(forest) if self.config.balancing_weight else None
        with matmul_precision(self.dtype):
            hidden_BTD, load_2E = model.scanned_with_load(
                forest.token, forest.position, attend, self.kept, count_BT
            )
            if self.loss.readout == "scalar":
                return _completion_log_odds(model.log_odds(hidden_BTD), forest), load_2E
            return completion_logprobs(hidden_BTD, model.head(), forest, self.vocab_size), load_2E

    def _summed(self, scored: Scored, batch: MicroBatch) -> tuple[Arrays, jax.Array]:
        score_BT, entropy_BT = scored
        per_token = self.loss.per_token(score_BT, entropy_BT, batch.values)
        counted_BT = batch.forest.sequence >= 0
        sums = {k: jnp.where(counted_BT, v, 0).sum(dtype=jnp.float32) for k, v in per_token.items()}
        return sums, score_BT


def _examples_through(forest: Forest) -> jax.Array:
    """Count the examples that hold each token: those that end in its subtree. Padding has none."""
    is_last_BT = (forest.sequence >= 0) & (forest.end == jnp.arange(forest.end.shape[1]) + 1)
    ended_BT = jnp.cumsum(is_last_BT, axis=1)
    return jnp.take_along_axis(ended_BT, forest.end - 1, axis=1) - ended_BT + is_last_BT


def _completion_log_odds(odds_BT: jax.Array, forest: Forest) -> tuple[jax.Array, jax.Array]:
    entropy_BT = jax.lax.stop_gradient(jax.nn.softplus(odds_BT) - odds_BT * jax.nn.sigmoid(odds_BT))
    is_completion_BT = forest.sequence >= 0
    return jnp.where(is_completion_BT, odds_BT, 0), jnp.where(is_completion_BT, entropy_BT, 0)


@jax.jit
def zeros_like(trainable: Weights) -> Weights:
    """Return a gradient accumulator of zeros in the shape of the trainable weights."""
    return optax.tree.zeros_like(trainable)
