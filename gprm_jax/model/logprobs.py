"""Log-probabilities of a forest's completion tokens, without ever holding [tokens, V] logits.

Each device moves its completion tokens to the front, cuts them into chunks, and computes logits
only for the chunks that hold some, so prompts and padding cost nothing here. The backward pass
loops over tiles of the vocabulary instead, so that it writes each row of the head's gradient once.

In shape suffixes, C counts chunks, S the tokens of a chunk, and U the ids of a vocabulary tile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from gprm_jax.model.attention.blockwise import MASKED
from gprm_jax.model.axes import split
from gprm_jax.model.forest import Forest
from gprm_jax.model.matmul import einsum
from gprm_jax.model.sharding import platform

CHUNK = 256
VOCABULARY_TILE = 8192
# The backward pass is compiled for up to this many token counts, and runs the smallest that fits.
_TOKEN_COUNTS = 8


def completion_logprobs(
    hidden_BTD: jax.Array, head_VD: jax.Array, forest: Forest, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    """Return each completion token's log-probability, and the entropy of its distribution.

    Both arrays are [B, T], with 0 at prompts and padding. The distribution is over the first
    `vocab_size` ids. The entropy carries no gradient.
    """
    # Each device reduces its own shard of the vocabulary, so only per-token sums are exchanged.
    log_total, picked, mean_logit = jax.shard_map(
        partial(_summarise_shard, vocab_size=vocab_size),
        in_specs=(split("BTD"), split("V_"), split("BT")),
        out_specs=split("BTV"),
        check_vma=False,
    )(hidden_BTD, head_VD, forest)
    log_total = jax.reshard(log_total, split("BT_"))
    log_total_BT = jax.nn.logsumexp(log_total, axis=-1)
    entropy_BT = log_total_BT - (jax.nn.softmax(log_total) * mean_logit).sum(axis=-1)
    is_completion_BT = forest.sequence >= 0
    return (
        jnp.where(is_completion_BT, picked.sum(axis=-1) - log_total_BT, 0),
        jnp.where(is_completion_BT, jax.lax.stop_gradient(entropy_BT), 0),
    )


def _summarise_shard(
    hidden_BTD: jax.Array, head_VD: jax.Array, forest: Forest, vocab_size: int
) -> tuple[jax.Array, ...]:
    """Run `_summarise` on one device's completion tokens and its shard of the vocabulary."""
    B, T, D = hidden_BTD.shape
    is_completion = forest.sequence.ravel() >= 0
    places_CS = jnp.flatnonzero(is_completion, size=B * T + -(B * T) % CHUNK).reshape(-1, CHUNK)
    parent = (forest.parent + T * jnp.arange(B)[:, None]).ravel()
    first_id = jax.lax.axis_index("tensor") * len(head_VD)
    summaries = _summarise(
        hidden_BTD.reshape(-1, D)[parent[places_CS]],
        head_VD,
        forest.token.ravel()[places_CS] - first_id,
        jnp.arange(len(head_VD)) + first_id < vocab_size,
        -(-is_completion.sum() // CHUNK),
    )
    rank = jnp.cumsum(is_completion) - 1
    return tuple(summary_CS.ravel()[rank].reshape(B, T, 1) for summary_CS in summaries)


def _chunk_logits(hidden_SD: jax.Array, head_VD: jax.Array, allowed_V: jax.Array) -> jax.Array:
    return jnp.where(allowed_V, einsum("sd,vd->sv", hidden_SD, head_VD), MASKED)


@jax.custom_vjp
def _summarise(*arguments: jax.Array) -> tuple[jax.Array, ...]:
    """Return, for each token, the logits' logsumexp, the target's logit and the expected logit."""
    return _forward(*arguments)[0]


def _forward(*arguments: jax.Array) -> tuple[tuple[jax.Array, ...], tuple[jax.Array, ...]]:
    hidden_CSD, head_VD, target_CS, allowed_V, chunks = arguments

    def visit(c: jax.Array, summaries: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        logits_SV = _chunk_logits(hidden_CSD[c], head_VD, allowed_V)
        peak_S = logits_SV.max(axis=-1)
        weight_SV = jnp.exp(logits_SV - peak_S[:, None])
        total_S = weight_SV.sum(axis=-1)
        is_target_SV = jnp.arange(len(head_VD)) == target_CS[c][:, None]
        chunk = (
            peak_S + jnp.log(total_S),
            jnp.where(is_target_SV, logits_SV, 0).sum(axis=-1),
            (weight_SV * logits_SV).sum(axis=-1) / total_S,
        )
        return tuple(whole.at[c].set(part) for whole, part in zip(summaries, chunk, strict=True))

    def for_first(count: Any) -> tuple[jax.Array, ...]:
        return jax.lax.fori_loop(0, count, visit, (jnp.zeros(target_CS.shape),) * 3)

    # A GPU's host waits at every turn of a loop whose length is data, but only once for a switch.
    on_gpu = platform(jax.sharding.get_abstract_mesh()) == "gpu"
    summaries = _rounded_up(for_first, chunks, len(target_CS)) if on_gpu else for_first(chunks)
    return summaries, (*arguments, summaries[0])


def _backward(
    saved: tuple[jax.Array, ...], cotangents: tuple[jax.Array, ...]
) -> tuple[jax.Array | None, ...]:
    hidden_CSD, head_VD, target_CS, allowed_V, chunks, log_total_CS = saved
    d_log_total_CS, d_picked_CS, _ = cotangents
    (C, _, D), V, dtype = hidden_CSD.shape, len(head_VD), head_VD.dtype
    tiles = -(-V // VOCABULARY_TILE)
    U = min(V, -(-V // (128 * tiles)) * 128)

    def for_first(count: int) -> tuple[jax.Array, jax.Array]:
        """Return the gradients of the hidden states and the head from the first `count` chunks."""
        hidden_TD = hidden_CSD[:count].reshape(-1, D)
        is_used_T1 = jnp.repeat(jnp.arange(count) < chunks, CHUNK)[:, None]
        target_T1, log_total_T1, d_log_total_T1, d_picked_T1 = (
            each_CS[:count].reshape(-1, 1)
            for each_CS in (target_CS, log_total_CS, d_log_total_CS, d_picked_CS)
        )

        def visit(sums: tuple[jax.Array, jax.Array], first: jax.Array) -> tuple[Any, None]:
            d_hidden_TD, d_head_VD = sums
            # The last tile may overlap the one before it, and writes zeros in the overlap. The
            # scan runs in reverse, so the earlier tile then overwrites those zeros.
            start = jnp.minimum(first, V - U)
            id_U = start + jnp.arange(U)
            head_UD, allowed_U = (
                jax.lax.dynamic_slice_in_dim(each, start, U) for each in (head_VD, allowed_V)
            )
            p_TU = jnp.exp(_chunk_logits(hidden_TD, head_UD, allowed_U) - log_total_T1)
            d_logits_TU = p_TU * d_log_total_T1 + (id_U == target_T1) * d_picked_T1
            d_logits_TU = jnp.where(is_used_T1 & (id_U >= first), d_logits_TU, 0).astype(dtype)
            d_head_UD = einsum("tu,td->ud", d_logits_TU, hidden_TD).astype(dtype)
            return (
                d_hidden_TD + einsum("tu,ud->td", d_logits_TU, head_UD),
                jax.lax.dynamic_update_slice_in_dim(d_head_VD, d_head_UD, start, axis=0),
            ), None

        zeros = jnp.zeros(hidden_TD.shape, jnp.float32), jnp.zeros_like(head_VD)
        (d_hidden_TD, d_head_VD), _ = jax.lax.scan(visit, zeros, jnp.arange(0, V, U), reverse=True)
        d_hidden_TD = jnp.pad(d_hidden_TD.astype(dtype), [(0, (C - count) * CHUNK), (0, 0)])
        return d_hidden_TD.reshape(hidden_CSD.shape), d_head_VD

    return *_rounded_up(for_first, chunks, C), None, None, None


def _rounded_up(for_first: Callable[[int], Any], chunks: jax.Array, C: int) -> Any:
    """Call `for_first` with the smallest of a few fixed counts up to `C` that covers `chunks`."""
    stride = -(-C // _TOKEN_COUNTS)
    branches = [partial(for_first, min(count, C)) for count in range(stride, C + stride, stride)]
    return jax.lax.switch((chunks - 1) // stride, branches)


_summarise.defvjp(_forward, _backward)
