"""Log-probabilities of a forest's completion tokens, without ever holding [tokens, V] logits.

Each device moves its completion tokens to the front and visits only the chunks that hold some,
so prompts and padding cost nothing here. C counts chunks and S the tokens of one.
"""

from functools import partial

import jax
import jax.numpy as jnp

from gprm_jax.model.attention.blockwise import MASKED
from gprm_jax.model.forest import Forest
from gprm_jax.model.sharding import split

CHUNK = 256

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)


def completion_logprobs(
    hidden_BTD: jax.Array, head_VD: jax.Array, forest: Forest, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    """Each completion token's log-probability and the entropy it was drawn with; 0 elsewhere.

    The distribution is over the first `vocab_size` ids. The entropy carries no gradient.
    """
    # Each slice of the vocabulary is summarised where it lies, and the summaries are combined.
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
    return jnp.where(allowed_V, _einsum("sd,vd->sv", hidden_SD, head_VD), MASKED)


@jax.custom_vjp
def _summarise(*arguments: jax.Array) -> tuple[jax.Array, ...]:
    """Per token: the log of the summed exponentials, the target's logit, and the mean logit."""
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

    summaries = jax.lax.fori_loop(0, chunks, visit, (jnp.zeros(target_CS.shape),) * 3)
    return summaries, (*arguments, summaries[0])


def _backward(
    saved: tuple[jax.Array, ...], cotangents: tuple[jax.Array, ...]
) -> tuple[jax.Array | None, ...]:
    hidden_CSD, head_VD, target_CS, allowed_V, chunks, log_total_CS = saved
    d_log_total_CS, d_picked_CS, _ = cotangents

    def visit(c: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_hidden_CSD, d_head_VD = sums
        p_SV = jnp.exp(_chunk_logits(hidden_CSD[c], head_VD, allowed_V) - log_total_CS[c][:, None])
        is_target_SV = jnp.arange(len(head_VD)) == target_CS[c][:, None]
        d_logits_SV = p_SV * d_log_total_CS[c][:, None] + is_target_SV * d_picked_CS[c][:, None]
        d_logits_SV = d_logits_SV.astype(head_VD.dtype)
        return (
            d_hidden_CSD.at[c].set(d_logits_SV @ head_VD),
            d_head_VD + _einsum("sv,sd->vd", d_logits_SV, hidden_CSD[c]),
        )

    start = (jnp.zeros_like(hidden_CSD), jnp.zeros(head_VD.shape, jnp.float32))
    d_hidden_CSD, d_head_VD = jax.lax.fori_loop(0, chunks, visit, start)
    return d_hidden_CSD, d_head_VD.astype(head_VD.dtype), None, None, None


_summarise.defvjp(_forward, _backward)
