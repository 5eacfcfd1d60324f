"""Forest attention in plain XLA, block by block, skipping key blocks that no query can see.

The loops have data-dependent lengths, which JAX cannot differentiate, so the backward pass is
written by hand. In shape suffixes, C counts blocks, S the keys of a block, and Q its queries for
one key-value head.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from gprm_jax.model.blocks.self_attention import ATTENTION

# The score of a masked position. It is finite, so that a fully masked block gives no NaN.
MASKED = -1e30

_einsum = partial(jnp.einsum, preferred_element_type=jnp.float32)

# The state of an online softmax. For each query, it holds the highest score so far, the sum of the
# unnormalised weights, and the weighted sum of the values.
Running = tuple[jax.Array, jax.Array, jax.Array]


def start_softmax(queries: jax.Array) -> Running:
    """Return the initial state of an online softmax for `queries`."""
    zeros = jnp.zeros(queries.shape, jnp.float32)
    return zeros[..., :1] + MASKED, zeros[..., :1], zeros


def extend_softmax(running: Running, scores: jax.Array, values: jax.Array) -> Running:
    """Update an online softmax with one block of scores [..., Q, S] and values [..., S, H]."""
    peak, total, mixed = running
    new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
    weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
    mixed = fade * mixed + _einsum("...qs,...sh->...qh", weights.astype(values.dtype), values)
    return new_peak, fade * total + weights.sum(axis=-1, keepdims=True), mixed


def blockwise_attention(
    q_BTNH: jax.Array, k_BTKH: jax.Array, v_BTKH: jax.Array, end_BT: jax.Array | None, block: int
) -> jax.Array:
    """Compute forest attention, or causal attention without `end_BT`. `block` must divide T."""
    B, T, K, H = k_BTKH.shape
    C = B * T // block
    # Rows laid end to end are still a forest, so the batch is treated as one long row.
    end_BT = jnp.full((B, T), T) if end_BT is None else end_BT
    end_CS = (end_BT + T * jnp.arange(B)[:, None]).reshape(C, block)

    def to_blocks(x_BTNH: jax.Array) -> jax.Array:
        return x_BTNH.reshape(C, block, K, -1, H).transpose(0, 2, 3, 1, 4).reshape(C, K, -1, H)

    out_CKQH = _attend(to_blocks(q_BTNH), to_blocks(k_BTKH), to_blocks(v_BTKH), end_CS)
    return out_CKQH.reshape(C, K, -1, block, H).transpose(0, 3, 1, 2, 4).reshape(q_BTNH.shape)


def visible_blocks(i: jax.Array, end_CS: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the key blocks that query block `i` can see, padded to length C, and their count."""
    C, S = end_CS.shape
    visible_C = (jnp.arange(C) <= i) & (end_CS.max(axis=1) > i * S)
    return jnp.flatnonzero(visible_C, size=C), visible_C.sum()


def _scores(
    q_KQH: jax.Array, k_KSH: jax.Array, end_S: jax.Array, i: jax.Array, j: jax.Array
) -> jax.Array:
    """Return the masked attention scores of query block `i` against key block `j`."""
    S = len(end_S)
    query, key = i * S + jnp.arange(q_KQH.shape[1])[:, None] % S, j * S + jnp.arange(S)
    return jnp.where(
        (key <= query) & (query < end_S), _einsum("kqh,ksh->kqs", q_KQH, k_KSH), MASKED
    )


@jax.custom_vjp
def _attend(q: jax.Array, k: jax.Array, v: jax.Array, end_CS: jax.Array) -> jax.Array:
    return _forward(q, k, v, end_CS)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, end_CS: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        q_KQH = q[i]
        blocks, count = visible_blocks(i, end_CS)

        def key_block(n: jax.Array, running: Running) -> Running:
            j = blocks[n]
            return extend_softmax(running, _scores(q_KQH, k[j], end_CS[j], i, j), v[j])

        peak, total, mixed = jax.lax.fori_loop(0, count, key_block, start_softmax(q_KQH))
        return (mixed / total).astype(q.dtype), peak + jnp.log(total)

    out, log_total = checkpoint_name(jax.lax.map(query_block, jnp.arange(len(q))), ATTENTION)
    return out, (q, k, v, end_CS, out, log_total)


def _backward(saved: tuple[jax.Array, ...], d_out: jax.Array) -> tuple[jax.Array | None, ...]:
    q, k, v, end_CS, out, log_total = saved
    d_mean = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def query_block(
        d_kv: tuple[jax.Array, jax.Array], i: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        q_KQH, d_out_KQH = q[i], d_out[i]
        blocks, count = visible_blocks(i, end_CS)

        def key_block(n: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            dq_KQH, dk, dv = sums
            j = blocks[n]
            p_KQS = jnp.exp(_scores(q_KQH, k[j], end_CS[j], i, j) - log_total[i])
            ds_KQS = (p_KQS * (_einsum("kqh,ksh->kqs", d_out_KQH, v[j]) - d_mean[i])).astype(
                q.dtype
            )
            return (
                dq_KQH + _einsum("kqs,ksh->kqh", ds_KQS, k[j]),
                _add_block(dk, j, _einsum("kqs,kqh->ksh", ds_KQS, q_KQH)),
                _add_block(dv, j, _einsum("kqs,kqh->ksh", p_KQS.astype(q.dtype), d_out_KQH)),
            )

        start = (jnp.zeros(q_KQH.shape, jnp.float32), *d_kv)
        dq_KQH, dk, dv = jax.lax.fori_loop(0, count, key_block, start)
        return (dk, dv), dq_KQH.astype(q.dtype)

    zeros = jnp.zeros(k.shape, jnp.float32)
    (dk, dv), dq = jax.lax.scan(query_block, (zeros, zeros), jnp.arange(len(q)))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None


def _add_block(blocks: jax.Array, j: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[j] + block, j, axis=0)


_attend.defvjp(_forward, _backward)
