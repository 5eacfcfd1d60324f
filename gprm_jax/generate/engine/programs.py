"""The engine's two compiled programs, prefill and decode, over a paged KV cache.

A row's page table lists the pages that hold its positions, in order. Rows and pages are split
between replicas, and a table holds page numbers of its own replica. P is the table's length.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from gprm_jax.generate.engine.pages import SPARE_PAGE
from gprm_jax.generate.engine.sampling import Sampling, choose
from gprm_jax.model.attention import Attend
from gprm_jax.model.attention.blockwise import MASKED, Running, extend_softmax, start_softmax
from gprm_jax.model.config import ModelConfig
from gprm_jax.model.decoder import Decoder, matmul_precision
from gprm_jax.model.sharding import sharding, split

PAGES_PER_BLOCK = 4

# For each layer, keys and values of shape [pages, K, page size, H].
Cache = list[tuple[Any, Any]]

_PAGES = split("BK__")
_per_replica = partial(jax.shard_map, check_vma=False)


class Chunks(NamedTuple):
    """Prompt tokens, one page to a row."""

    token: Any  # [B, page size]
    start: Any  # [B]
    table: Any  # [B, P]


class Slots(NamedTuple):
    """Sequences being extended, one to a row."""

    token: Any  # [B] the newest token, not yet in the cache
    position: Any  # [B] its position
    remaining: Any  # [B] tokens still allowed; 0 in an empty slot
    table: Any  # [B, P]
    fork: Any  # [B, 2] a page to copy first, and where to
    forced: Any  # [B, steps] tokens to score instead of sampling, or -1
    sampling: Sampling


def cache_layout(config: ModelConfig, mesh: Mesh, dtype: str, pages: int, page_size: int) -> Cache:
    shape = (mesh.shape["data"] * pages, config.num_key_value_heads, page_size, config.head_dim)
    half = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, "BK__"))
    return [(half, half)] * config.num_hidden_layers


@partial(jax.jit, donate_argnames="cache")
def prefill(model: Decoder, cache: Cache, chunks: Chunks) -> Cache:
    """Rows of one prompt may share a call: each layer writes all rows before any attends."""
    position_BT = chunks.start[:, None] + jnp.arange(chunks.token.shape[1])
    with matmul_precision(model.dtype):
        return _forward(model, cache, chunks.token, position_BT, chunks.table)[1]


@partial(jax.jit, donate_argnames="cache", static_argnames=("vocab_size", "stop_ids"))
def decode(
    model: Decoder, cache: Cache, slots: Slots, vocab_size: int, stop_ids: tuple[int, ...]
) -> tuple[Cache, jax.Array, jax.Array]:
    """Several tokens for each slot, -1 once it has finished, and their log-probabilities."""
    steps = slots.forced.shape[1]
    sample = _per_replica(choose, out_specs=split("B"))

    def unfinished(state: tuple[Any, ...]) -> jax.Array:
        step, _, _, live_B, _, _ = state
        return (step < steps) & live_B.any()

    def one_token(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, cache, token_B, live_B, tokens, logprobs = state
        position_B = jnp.where(live_B, slots.position + step, 0)
        table_BP = jnp.where(live_B[:, None], slots.table, SPARE_PAGE)
        hidden, cache = _forward(model, cache, token_B[:, None], position_B[:, None], table_BP)
        # Rows of the head beyond the tokenizer's size are padding, and must never be sampled.
        logits_BV = jax.reshard(model.logits(hidden)[:, 0], split("B_"))[:, :vocab_size]
        forced_B = jax.lax.dynamic_index_in_dim(slots.forced, step, axis=1, keepdims=False)
        token_B, logprob_B = sample(logits_BV, slots.sampling, position_B, forced_B)
        now = jnp.arange(steps) == step
        tokens = jnp.where(now & live_B[:, None], token_B[:, None], tokens)
        logprobs = jnp.where(now, logprob_B[:, None], logprobs)
        stopped_B = (token_B[:, None] == jnp.array(stop_ids)).any(axis=1) & (forced_B < 0)
        live_B &= ~stopped_B & (step + 1 < slots.remaining)
        return step + 1, cache, token_B, live_B, tokens, logprobs

    cache = _per_replica(_fork_pages, out_specs=_PAGES)(cache, slots.fork)
    nothing = jnp.full_like(slots.forced, -1)
    start = (0, cache, slots.token, slots.remaining > 0, nothing, nothing.astype(jnp.float32))
    with matmul_precision(model.dtype):
        _, cache, _, _, tokens, logprobs = jax.lax.while_loop(unfinished, one_token, start)
    return cache, tokens, logprobs


def _fork_pages(cache: Cache, fork_B2: jax.Array) -> Cache:
    return jax.tree.map(lambda pages: pages.at[fork_B2[:, 1]].set(pages[fork_B2[:, 0]]), cache)


def _forward(
    model: Decoder, cache: Cache, token_BT: jax.Array, position_BT: jax.Array, table_BP: jax.Array
) -> tuple[jax.Array, Cache]:
    cache = list(cache)
    paged = _per_replica(_paged_attention, out_specs=(split("BTNH"), _PAGES))

    def attend_in(layer: int) -> Attend:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            mixed, cache[layer] = paged(q, k, v, cache[layer], position_BT, table_BP)
            return mixed

        return attend

    return model.unrolled(token_BT, position_BT, attend_in), cache


@jax.jit  # so that all layers share one trace
def _paged_attention(
    q_BTNH: jax.Array,
    k_BTKH: jax.Array,
    v_BTKH: jax.Array,
    pages: tuple[jax.Array, jax.Array],
    position_BT: jax.Array,
    table_BP: jax.Array,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    B, T, K, H = k_BTKH.shape
    page_size = pages[0].shape[2]
    page_BT = jnp.take_along_axis(table_BP, position_BT // page_size, axis=1)
    place = (page_BT[..., None], jnp.arange(K), position_BT[..., None] % page_size)
    keys, values = pages[0].at[place].set(k_BTKH), pages[1].at[place].set(v_BTKH)

    q_BKQH = q_BTNH.reshape(B, T, K, -1, H).transpose(0, 2, 3, 1, 4).reshape(B, K, -1, H)
    position_BQ = jnp.tile(position_BT, (1, q_BKQH.shape[2] // T))
    S = PAGES_PER_BLOCK * page_size

    def key_block(n: jax.Array, running: Running) -> Running:
        block = jax.lax.dynamic_slice_in_dim(table_BP, n * PAGES_PER_BLOCK, PAGES_PER_BLOCK, axis=1)
        where = (block[:, None], jnp.arange(K)[:, None])
        k_BKSH, v_BKSH = (half[where].reshape(B, K, S, H) for half in (keys, values))
        scores = jnp.einsum("bkqh,bksh->bkqs", q_BKQH, k_BKSH, preferred_element_type=jnp.float32)
        visible = n * S + jnp.arange(S) <= position_BQ[:, None, :, None]
        return extend_softmax(running, jnp.where(visible, scores, MASKED), v_BKSH)

    blocks = position_BT.max() // S + 1
    _, total, mixed = jax.lax.fori_loop(0, blocks, key_block, start_softmax(q_BKQH))
    mixed = (mixed / total).astype(q_BTNH.dtype).reshape(B, K, -1, T, H)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(q_BTNH.shape), (keys, values)
