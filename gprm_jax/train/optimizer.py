"""AdamW with gradient clipping, and its learning-rate schedule, both built with Optax."""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from gprm_jax.model.weights import Weights
from gprm_jax.train.programs import Arrays
from gprm_jax.train.settings import TrainSettings


def schedule(settings: TrainSettings, steps: int) -> optax.Schedule:
    """Return the learning-rate schedule: linear warm-up, then cosine decay.

    The schedule takes the training step, counted from 1. It does not count optimiser updates, since
    a GRPO training step may make several updates or none.
    """
    peak, warmup = settings.learning_rate, settings.warmup_steps
    rise = optax.linear_schedule(0, peak, max(1, warmup))
    decay = optax.cosine_decay_schedule(peak, max(1, steps - 1 - warmup), settings.final_rate_share)
    return jax.jit(optax.join_schedules([rise, decay], [warmup + 1]))


class Hyperparameters(NamedTuple):
    """The optimiser's hyperparameters, traced by JAX so that all stages share one compilation."""

    learning_rate: float
    b1: float
    b2: float
    weight_decay: float
    max_grad_norm: float

    @classmethod
    def of(cls, settings: TrainSettings, learning_rate: float) -> Self:
        betas = settings.adam_b1, settings.adam_b2
        return cls(learning_rate, *betas, settings.weight_decay, settings.max_grad_norm)


def optimizer(given: Hyperparameters) -> optax.GradientTransformation:
    """Return AdamW after global-norm clipping. Norm weights and biases get no weight decay."""

    def clipped(gradient: Any, _: Any) -> Any:
        # Optax's clipping divides every element, and XLA then writes out a copy of the gradient.
        factor = given.max_grad_norm / jnp.maximum(optax.tree.norm(gradient), given.max_grad_norm)
        return optax.tree.scale(factor, gradient)

    return optax.chain(
        optax.stateless(clipped),
        optax.adamw(
            given.learning_rate, given.b1, given.b2, weight_decay=given.weight_decay, mask=_decayed
        ),
    )


def _decayed(weights: Weights) -> dict[str, bool]:
    return {name: not name.endswith(("norm.weight", "bias")) for name in weights}


@jax.jit
def initial_state(trainable: Weights, given: Hyperparameters) -> optax.OptState:
    """Return the optimiser's state before any update, sharded as the weights are."""
    return optimizer(given).init(trainable)


@partial(jax.jit, donate_argnames=("trainable", "state"))
def apply_gradient(
    trainable: Weights, state: optax.OptState, gradient: Weights, given: Hyperparameters
) -> tuple[Weights, optax.OptState, Arrays]:
    """Make one update, and return the weights, the state, and the gradient and weight norms."""
    updates, state = optimizer(given).update(gradient, state, trainable)
    updated = optax.apply_updates(trainable, updates)
    norms = {"grad_norm": optax.tree.norm(gradient), "weight_norm": optax.tree.norm(updated)}
    return updated, state, norms
