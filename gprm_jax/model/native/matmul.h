// The products y = x × wᵀ, which read the weights where they lie.
//
// XLA repacks a whole weight on every call, which for few rows costs more than the product does.
#pragma once

#include "threads.h"

constexpr Size FEW_ROWS = 10 * VECTORS;  // up to these, `dots` is faster than `product`
constexpr Size OUTPUTS = 48;             // the rows of a weight that one thread takes at a time
constexpr Size LARGE_OUTPUTS = 128;      // the same in training, where x does not fit the cache
constexpr Size DEPTH = 768;              // the inputs taken at a time, which stay in the cache

// A stretch of one weight's rows, and the columns of its result that they give.
template <class Weight>
struct Stripe {
  Matrix<Weight> w;
  Matrix<float> y;
  Size outputs;
};

template <class Weight>
void add_stripes(Stripe<Weight> whole, Size width, std::vector<Stripe<Weight>>& stripes) {
  for (Size o = 0; o < whole.outputs; o += width)
    stripes.push_back({whole.w.from(o), whole.y.from(0, o), std::min(width, whole.outputs - o)});
}

// Takes dot products in tiles of 4 rows by VECTORS outputs, as fast as memory delivers the weights.
template <class Weight>
void multiply_few(ffi::ThreadPool& pool, Matrix<float> x, Size inputs,
                  const std::vector<Size>& rows, const std::vector<Stripe<Weight>>& stripes) {
  constexpr Size PARTS = PER_LANE<Weight>, STRETCH = PARTS * LANES;
  const Size count = rows.size(), depth = inputs / STRETCH * STRETCH;
  const Size threads = pool.num_threads();
  Scratch ordered(count, depth + 16);
  for (Size r = 0; r < count; r++)
    for (Size d = 0; d < depth; d += STRETCH) {
      const float* __restrict from = &x(rows[r]) + d;
      float* __restrict to = &ordered(r) + d;
      for (Size lane = 0; lane < LANES; lane++)
        for (Size part = 0; part < PARTS; part++)
          to[part * LANES + lane] = from[lane * PARTS + part];
    }
  parallel_for(pool, stripes.size(), [&](Size item) {
    const Stripe<Weight> s = stripes[item];
    float memory[FEW_ROWS * OUTPUTS];
    const Matrix<float> found{memory, OUTPUTS}, left = ordered;
    // The stripe is cut into STREAMS runs of rows, and each turn takes one row of every run. The
    // last turn fetches from the stripe that this thread is likely to take next.
    const Size run = parts(s.outputs, STREAMS), bytes = inputs * sizeof(Weight);
    for (Size turn = 0; turn < run; turn++) {
      Prefetcher ahead(&s.w(turn + 1 < run ? turn + 1 : threads * OUTPUTS), run * bytes, bytes,
                       STREAMS / VECTORS * parts(count, 4) * depth / STRETCH);
      for (Size o = turn; o < s.outputs; o += VECTORS * run)
        in_tiles<4>(0, count, [&](Size r, auto height) {
          const Matrix<Weight> w{&s.w(o), run * inputs};
          dots<height, VECTORS>(left.from(r), w, {&found(r, o), OUTPUTS, run},
                                parts(s.outputs - o, run), depth, ahead);
        });
    }
    for (Size r = 0; r < count; r++) {
      for (Size d = depth; d < inputs; d++)  // the inputs that fill no vector
        for (Size o = 0; o < s.outputs; o++) found(r, o) += x(rows[r], d) * widened(s.w(o, d));
      std::copy_n(&found(r), s.outputs, &s.y(rows[r]));
    }
  });
}

// Copies a stripe's wᵀ into the cache, where it stays while the `count` rows of x pass by. A weight
// may be contiguous along either axis.
template <class Weight>
void multiply_many(ffi::ThreadPool& pool, Matrix<float> x, Size inputs, Size count,
                   const std::vector<Stripe<Weight>>& stripes) {
  // Each thread should get 8 items, if their rows still repay the copy. Rows are cut only between
  // bands, so that a row lies in the same tile, and rounds alike, on any number of threads.
  constexpr Size BAND = 24, FEWEST = 11 * BAND;
  const Size threads = std::max<Size>(1, pool.num_threads()), across = stripes.size();
  const Size height = std::max(FEWEST, round_up(parts(count, parts(8 * threads, across)), BAND));
  const Size step = round_up(parts(inputs, parts(inputs, DEPTH)), PER_LANE<Weight> * LANES);
  parallel_for(pool, parts(count, height) * across, [&](Size item) {
    const Stripe<Weight> s = stripes[item % across];
    const Size first = item / across * height, rows = std::min(height, count - first);
    const bool is_ragged = s.outputs % LANES;  // so that `product` would write beyond the stripe
    const bool by_rows = s.w.column_step == 1;
    const Size width = round_up(s.outputs, LANES);
    Scratch transposed(step, width), padded(is_ragged * rows, width);
    const Matrix<float> y = s.y.from(first), found = is_ragged ? padded : y;
    // This fetches the stripe that the thread is likely to take next.
    Prefetcher ahead(&s.w(threads * width), by_rows * width * inputs * sizeof(Weight),
                     parts(inputs, step) * parts(rows, BAND));
    for (Size d = 0; d < inputs; d += step) {
      const Size depth = std::min(step, inputs - d);
      auto output = [&](Size o) { return &s.w(std::min(o, s.outputs - 1), d); };
      if (by_rows) transpose(width, depth, output, transposed.rows());
      for (Size i = 0; !by_rows && i < depth; i++) {
        for (Size o = 0; o < width; o += 16) __builtin_prefetch(&s.w(o, d + i + 8));
        std::fill_n(&transposed(i), is_ragged * width, 0.f);
        std::copy_n(&s.w(0, d + i), s.outputs, &transposed(i));
      }
      for (Size r = 0; r < rows; r += BAND, ahead.advance())
        product(x.from(first + r, d), transposed, found.from(r), std::min(BAND, rows - r), depth,
                s.outputs, d == 0);
    }
    for (Size r = 0; is_ragged && r < rows; r++) std::copy_n(&found(r), s.outputs, &y(r));
  });
}

// Stores a × b in `c`. Either may be given transposed, as the gradients of a product need.
inline ffi::Error matmul(ffi::ThreadPool pool, ffi::BufferR2<ffi::F32> a, ffi::BufferR2<ffi::F32> b,
                         ffi::ResultBuffer<ffi::F32> c, bool a_transposed, bool b_transposed) {
  const Size M = c->dimensions()[0], N = c->dimensions()[1], K = a.dimensions()[!a_transposed];
  if (!M || !N || !K) return ffi::Error::InvalidArgument("A matrix to multiply is empty.");
  const Matrix<float> given{a.typed_data(), a.dimensions()[1]};
  const Matrix<float> w{b.typed_data(), b.dimensions()[1]};
  Scratch flipped(a_transposed * M, round_up(K, 16) | 16);  // an odd number of cache lines apart
  parallel_for(pool, a_transposed * parts(M, 64), [&](Size item) {
    const Size m = 64 * item;
    transpose(K, std::min<Size>(64, M - m), given.from(0, m).rows(), flipped.from(m).rows());
  });
  std::vector<Stripe<float>> stripes;
  add_stripes({b_transposed ? w : w.transposed(), {c->typed_data(), N}, N}, LARGE_OUTPUTS, stripes);
  multiply_many(pool, a_transposed ? flipped : given, K, M, stripes);
  return ffi::Error::Success();
}

// Multiplies x [B, T, I] by each weight [O, I]. Rows of length 0 give zeros.
template <ffi::DataType DTYPE>
ffi::Error multiply(ffi::ThreadPool pool, ffi::BufferR3<ffi::F32> x, ffi::BufferR1<ffi::S32> length,
                    ffi::RemainingArgs weights, ffi::RemainingRets results) {
  using Weight = ffi::NativeType<DTYPE>;
  const Size B = x.dimensions()[0], T = x.dimensions()[1], I = x.dimensions()[2];
  std::vector<Size> rows;
  for (Size row = 0; row < B * T; row++)
    if (length.typed_data()[row / T]) rows.push_back(row);
  std::vector<Stripe<Weight>> stripes;
  for (size_t i = 0; i < weights.size(); i++) {
    auto weight = weights.get<ffi::BufferR2<DTYPE>>(i);
    if (weight.has_error()) return weight.error();
    const Size O = weight->dimensions()[0];
    float* y = (*results.get<ffi::Buffer<ffi::F32>>(i))->typed_data();
    add_stripes({{weight->typed_data(), I}, {y, O}, O}, OUTPUTS, stripes);
  }
  const Matrix<float> x_RI{x.typed_data(), I};
  if (Size(rows.size()) > FEW_ROWS) multiply_many(pool, x_RI, I, rows.back() + 1, stripes);
  else if (!rows.empty()) multiply_few(pool, x_RI, I, rows, stripes);
  for (Size row = 0; row < B * T; row++)
    if (!length.typed_data()[row / T])
      for (const Stripe<Weight>& s : stripes) std::fill_n(&s.y(row), s.outputs, 0.f);
  return ffi::Error::Success();
}
