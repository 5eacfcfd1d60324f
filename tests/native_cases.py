"""Checks the native kernels against dense NumPy on seeded random shapes, and prints their hash.

It is a script, because the number of threads and a sanitizer are chosen when a process starts.
"""

import hashlib
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

from gprm_jax.model import native
from gprm_jax.model.attention.native import native_attention
from gprm_jax.model.forest import Example, pack

digest = hashlib.sha256()
# Head size, query heads for each key-value head, and key-value heads. The first two are Qwen3's and
# SmolLM2's, and the rest fit no vector.
HEADS = [(128, 4, 2), (64, 3, 3), (32, 7, 1), (6, 1, 2), (40, 5, 1), (1, 2, 3)]


def check(found, expected):
    digest.update(np.asarray(found).tobytes())
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def dense(q_TNH, k_SKH, v_SKH, visible_TS, d_out_TNH=None):
    """Return attention in float64, and with `d_out_TNH` its three gradients too."""
    (S, K, H), N = k_SKH.shape, q_TNH.shape[1]
    q, k, v = (
        np.repeat(np.float64(x), N // x.shape[1], 1).swapaxes(0, 1) for x in (q_TNH, k_SKH, v_SKH)
    )
    scores = np.where(visible_TS, q @ k.mT, -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    if d_out_TNH is None:
        return (p @ v).swapaxes(0, 1)
    d_out = d_out_TNH.swapaxes(0, 1)
    d_p = d_out @ v.mT
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True))
    dk, dv = (x.reshape(K, -1, S, H).sum(1) for x in (d_scores.mT @ q, p.mT @ d_out))
    return [x.swapaxes(0, 1) for x in (p @ v, d_scores @ k, dk, dv)]


def check_matmul(rng, dtype, B, T):
    inputs = rng.choice([1, 7, 64, 100, 577, 1040])
    spread = np.float32(64 if dtype == "int8" else 1)
    weights = [normal(rng, rng.integers(1, 130), inputs) * spread for _ in range(2)]
    weights = [weight.clip(-128, 127).astype(dtype) for weight in weights]
    x = normal(rng, B, T, inputs) / np.float32(inputs**0.5) / spread
    empty_share = rng.choice([0, 0.25, 1], p=[0.3, 0.6, 0.1])
    length = np.int32(rng.random(B) >= empty_share)
    for found, weight in zip(jax.jit(native.multiply)(x, weights, length), weights, strict=True):
        check(found, (length > 0)[:, None, None] * (x @ np.float64(weight).T))


def check_einsum(rng, subscripts, **size):
    """Check a product and its two gradients, which between them transpose either operand."""
    size = {letter: rng.choice([1, 5, 16, 48, 131, 300, 790]) for letter in "tio"} | size
    left, right, out = subscripts.replace("->", ",").split(",")
    a, b, d = (normal(rng, *map(size.get, each)) / 8 for each in (left, right, out))

    @jax.jit
    def with_gradients(a, b):
        product, backward = jax.vjp(partial(native.einsum, subscripts), a, b)
        return product, *backward(d)

    product, d_a, d_b = with_gradients(a, b)
    for found, first, second, letters in [
        (product, a, b, subscripts),
        (d_a, d, b, f"{out},{right}->{left}"),
        (d_b, d, a, f"{out},{left}->{right}"),
    ]:
        check(found, np.einsum(letters, np.float64(first), second, optimize=True))


def check_paged(rng, H, G, K, is_decoding):
    size, B = rng.choice([1, 3, 16, 64]), rng.integers(1, 7)
    T, width = 1 if is_decoding else size, 300 // size + 2
    # Rows are empty or ragged, share any number of the first row's pages, and end on their own.
    table = rng.permutation(B * width).reshape(B, width).astype(np.int32)
    held = rng.integers(1, width + 1, size=B) * (rng.random(B) < 0.8)
    for row in range(1, B):
        shared = rng.integers(max(1, min(held[0], held[row])))
        table[row, :shared] = table[0, :shared]
    length = np.maximum(0, held * size - rng.integers(size - T + 1, size=B))
    q = normal(rng, B, T, G * K, H) * np.float32(2 * H**-0.5)
    k, v, pages = (
        normal(rng, B, T, K, H),
        normal(rng, B, T, K, H),
        normal(rng, B * width, size, 2 * K, H),
    )
    is_held = np.zeros(pages.shape[:2], bool)
    places = [(table[b, np.arange(n) // size], np.arange(n) % size) for b, n in enumerate(length)]
    for place in places:
        is_held[place] = True
    pages[~is_held] = np.nan  # whatever no row holds must not be read
    mixed, written = jax.jit(native.paged_attention)(q, k, v, pages, length, table)
    expected, pages = np.zeros(q.shape), pages.copy()
    for row in np.flatnonzero(length):
        page, offset = places[row]
        pages[page[-T:], offset[-T:]] = np.stack([k[row], v[row]], 2).reshape(T, 2 * K, H)
        kv, visible = pages[page, offset], np.tri(T, length[row], length[row] - T, dtype=bool)
        expected[row] = dense(q[row], kv[:, 0::2], kv[:, 1::2], visible)
    check(mixed, expected)
    np.testing.assert_array_equal(written, pages)


def check_forest(rng, H, G, K, is_causal):
    T = rng.integers(2, 200)

    def some():
        return [int(rng.integers(2))] * rng.integers(1, T // 2 + 1)

    end = pack([Example(some(), some()) for _ in range(8)], T).end[: rng.integers(1, 4)]
    end = np.full_like(end, T) if is_causal else end
    q, k, v, d_out = (normal(rng, len(end), T, heads, H) for heads in (G * K, K, K, G * K))
    q *= np.float32(H**-0.5)

    @jax.jit
    def with_gradients(*qkv):
        out, backward = jax.vjp(
            lambda *qkv: native_attention(*qkv, None if is_causal else end), *qkv
        )
        return out, *backward(d_out)

    found, query = with_gradients(q, k, v), np.arange(T)[:, None]
    for row in range(len(end)):
        visible = (query >= query.T) & (query < end[row])
        for ours, theirs in zip(
            found, dense(q[row], k[row], v[row], visible, d_out[row]), strict=True
        ):
            check(np.asarray(ours)[row], theirs)


if __name__ == "__main__":
    assert native.fault() is None, native.fault()
    for seed in range(int(sys.argv[1])):
        rng, heads = np.random.default_rng(seed), HEADS[seed % len(HEADS)]
        for dtype in ("float32", "bfloat16", "int8"):
            check_matmul(rng, dtype, rng.integers(1, 14), 1)
            check_matmul(rng, dtype, rng.integers(1, 9), rng.integers(2, 20))
        check_matmul(rng, "bfloat16", 20, 16)  # more rows than one thread takes at a time
        check_einsum(rng, ["ti,oi->to", "it,oi->to", "io,it->to"][seed % 3])
        check_paged(rng, *heads, is_decoding=True)
        check_paged(rng, *heads, is_decoding=False)
        check_forest(rng, *heads, is_causal=seed % 5 == 4)
    # These rows are cut by the number of threads, and the last is alone in its tile.
    check_einsum(np.random.default_rng(0), "ti,oi->to", t=4099, i=64, o=8)
    threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    print(sum("XLAEigen" in name for name in threads), digest.hexdigest())
