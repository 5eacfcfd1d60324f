// Attention of a block of queries to blocks of keys, which the paged and forest kernels share.
//
// A query is one head at one token. A block's queries share a key-value head, and lie along the
// lanes of the vectors, so the softmax needs no sum across lanes and any head size works.
#pragma once

#include <cmath>

#include "threads.h"

using Heads = ffi::BufferR4<ffi::F32>;
using Table = ffi::BufferR2<ffi::S32>;
using Output = ffi::ResultBuffer<ffi::F32>;

constexpr Size QUERIES = 64, KEYS = 48;  // in a block
constexpr float MASKED = -1e30f;  // it is finite, so that a fully masked block gives no NaN

// The sizes of queries [B, T, N, H] that have K key-value heads.
struct Shape {
  Size B, T, N, H, K, G;

  Shape(ffi::Span<const int64_t> q, Size K) : B(q[0]), T(q[1]), N(q[2]), H(q[3]), K(K), G(N / K) {}
  Size query_blocks() const { return parts(T * G, QUERIES); }  // of one row and key-value head
};

struct QueryBlock {
  Size H, count, columns;     // `columns` is `count`, padded for `product`
  Size index[QUERIES];        // each query's place among all B × T × N
  int32_t position[QUERIES];  // its token's place among the keys

  QueryBlock(Shape s, Size row, Size head, Size block, Size first_position)
      : H(s.H), count(std::min(QUERIES, s.T * s.G - block * QUERIES)),
        columns(round_up(count, LANES)) {
    for (Size i = 0; i < columns; i++) {  // padding repeats the last query
      Size query = block * QUERIES + std::min(i, count - 1), token = query / s.G;
      index[i] = (row * s.T + token) * s.N + head * s.G + query % s.G;
      position[i] = first_position + token;
    }
  }
  // Returns a function that finds a query's vector in an array [B, T, N, H].
  auto in(float* array) const {
    return [this, array](Size i) { return array + index[i] * H; };
  }
  void read(float* array, Matrix<float> to_HQ) const {
    transpose(columns, H, in(array), to_HQ.rows());
  }
  void write(Matrix<float> from_HQ, float* array) const {
    transpose(H, count, from_HQ.rows(), in(array));
  }
};

// Copies of keys and values, side by side. In place, their distances would collide in the cache.
struct KeyBlock {
  Size H, count = 0;
  Scratch k, v;
  int32_t first[KEYS], end[KEYS];  // the queries at these positions see the key

  explicit KeyBlock(Size H) : H(H), k(KEYS, H + 16), v(KEYS, H + 16) {}
  void add(const float* key, const float* value, int32_t position, int32_t seen_until) {
    std::copy_n(key, H, &k(count)), std::copy_n(value, H, &v(count));
    first[count] = position, end[count++] = seen_until;
  }
  // Returns one key's scores, masked for the queries that do not see it.
  Floats masked(Size key, Floats scores, Ints position) const {
    return (position >= first[key]) & (position < end[key]) ? scores : broadcast(MASKED);
  }
};

// Writes the queries' attention to `out`, and their scores' logsumexp to any `log_total`.
// `refill(keys)` puts the next keys in a block, and returns false when there are no more.
template <class Refill>
void attend(const QueryBlock& queries, float* q, Refill refill, float* out,
            float* log_total = nullptr) {
  const Size H = queries.H, columns = queries.columns;
  KeyBlock keys(H);
  Scratch q_HQ(H, QUERIES), weights(KEYS, QUERIES), mixed_HQ(H, QUERIES, 0);
  Scratch peak(1, QUERIES, MASKED), total(1, QUERIES, 0);
  queries.read(q, q_HQ);
  while (refill(keys)) {
    product(keys.k, q_HQ, weights, keys.count, H, columns, true);
    for (Size i = 0; i < columns; i += LANES) {
      float *scores = &weights(0, i), *mixed = &mixed_HQ(0, i);
      const Ints position = load<Ints>(queries.position + i);
      Floats highest = load(&peak(0, i)), sum = {};
      for (Size key = 0; key < keys.count; key++) {
        Floats score = keys.masked(key, load(scores + key * QUERIES), position);
        store(scores + key * QUERIES, score), highest = maximum(highest, score);
      }
      for (Size key = 0; key < keys.count; key++) {
        Floats weight = exponential(load(scores + key * QUERIES) - highest);
        store(scores + key * QUERIES, weight), sum += weight;
      }
      const Floats fade = exponential(load(&peak(0, i)) - highest);
      store(&peak(0, i), highest), store(&total(0, i), load(&total(0, i)) * fade + sum);
      for (Size h = 0; h < H; h++) store(mixed + h * QUERIES, load(mixed + h * QUERIES) * fade);
    }
    product(keys.v.transposed(), weights, mixed_HQ, H, keys.count, columns);
  }
  for (Size h = 0; h < H; h++)
    for (Size i = 0; i < columns; i += LANES)
      store(&mixed_HQ(h, i), load(&mixed_HQ(h, i)) / load(&total(0, i)));
  queries.write(mixed_HQ, out);
  for (Size i = 0; log_total && i < queries.count; i++)
    log_total[queries.index[i]] = peak(0, i) + std::log(total(0, i));
}
