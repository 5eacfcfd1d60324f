"""Token sampling on the devices. Every setting is an array, so changing one never recompiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_BLOCK = 128  # the consecutive ids that the first stage of a draw chooses as one


class Sampling(NamedTuple):
    """Sampling settings, as arrays with one value for each batch row."""

    seed: Any  # [B, 2] uint32
    sample: Any  # which of its request's n samples the row is
    temperature: Any
    top_k: Any
    top_p: Any


def choose(
    logits_BV: jax.Array, sampling: Sampling, position_B: jax.Array, forced_B: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each batch row's next token and its log-probability.

    A row that scores a given continuation has its next token in `forced_B`. Every other row has a
    negative number there, and is decoded greedily or sampled.
    """
    is_greedy_B = sampling.temperature == 0
    scaled_BV = logits_BV / jnp.where(is_greedy_B, 1, sampling.temperature)[:, None]
    logprobs_BV = jax.nn.log_softmax(scaled_BV)

    def draw() -> jax.Array:
        truncates = jnp.any((sampling.top_k > 0) | (sampling.top_p < 1))
        kept_BV = jax.lax.cond(truncates, _truncate, lambda same, _: same, logprobs_BV, sampling)
        return jax.vmap(_draw_one)(kept_BV, sampling.seed, sampling.sample, position_B)

    best_B = _argmax(logits_BV)
    drawn_B = jax.lax.cond(is_greedy_B.all(), lambda: best_B, draw)
    token_B = jnp.where(forced_B >= 0, forced_B, jnp.where(is_greedy_B, best_B, drawn_B))
    return token_B, jnp.take_along_axis(logprobs_BV, token_B[:, None], axis=-1)[:, 0]


def _argmax(scores_BV: jax.Array) -> jax.Array:
    """Return the first place of each row's maximum, four times as fast on a CPU as `argmax`."""
    V, is_lower_BV = scores_BV.shape[1], scores_BV < scores_BV.max(axis=-1, keepdims=True)
    return jnp.where(is_lower_BV, V, jnp.arange(V, dtype=jnp.float32)).min(axis=-1).astype(int)


def _draw_one(
    logprobs_V: jax.Array, seed: jax.Array, sample: jax.Array, position: jax.Array
) -> jax.Array:
    """Draw a block of ids and then an id within it, which takes far fewer random numbers than V."""
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    outer, inner = jax.random.split(jax.random.fold_in(jax.random.fold_in(key, sample), position))
    padded = jnp.pad(logprobs_V, (0, -len(logprobs_V) % _BLOCK), constant_values=-jnp.inf)
    blocks = padded.reshape(-1, _BLOCK)
    block = jax.random.categorical(outer, jnp.log(jnp.exp(blocks).sum(axis=1)))
    return block * _BLOCK + jax.random.categorical(inner, blocks[block])


def _truncate(logprobs_BV: jax.Array, sampling: Sampling) -> jax.Array:
    """Mask the tokens outside top-k, then outside top-p. Tokens tied at a boundary all stay."""
    p_BV = jnp.exp(logprobs_BV)
    in_top_k_BV = _fewest(p_BV, lambda kept: kept.sum(axis=-1) >= sampling.top_k)
    in_top_k_BV |= (sampling.top_k == 0)[:, None]
    p_BV *= in_top_k_BV
    wanted_B = sampling.top_p * p_BV.sum(axis=-1)
    in_top_p_BV = _fewest(p_BV, lambda kept: (p_BV * kept).sum(axis=-1) >= wanted_B)
    in_top_p_BV |= (sampling.top_p == 1)[:, None]
    return jnp.where(in_top_k_BV & in_top_p_BV, logprobs_BV, -jnp.inf)


def _fewest(p_BV: jax.Array, are_enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Return a mask of the smallest set of most likely tokens that satisfies `are_enough`.

    Sorting is slow on a TPU. Non-negative floats order as their bits do, so the probability
    threshold is found one bit at a time.
    """
    bits_BV = jax.lax.bitcast_convert_type(p_BV, jnp.int32)

    def try_bit(i: jax.Array, threshold_B: jax.Array) -> jax.Array:
        raised_B = threshold_B | (1 << (30 - i))
        return jnp.where(are_enough(bits_BV >= raised_B[:, None]), raised_B, threshold_B)

    return bits_BV >= jax.lax.fori_loop(0, 31, try_bit, jnp.zeros(len(p_BV), jnp.int32))[:, None]
