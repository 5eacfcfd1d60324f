// The products y = x × wᵀ of one batch with several weights, which are read where they lie.
//
// XLA repacks a weight on every call, which for few rows costs more than the product does.
#pragma once

#include "threads.h"

constexpr Size FEW_ROWS = 10 * VECTORS;  // up to these, `dots` is faster than `product`
constexpr Size OUTPUTS = 48;             // the rows of a weight that one thread takes at a time
constexpr Size DEPTH = 768;              // the inputs taken at a time, which stay in the cache

// A stretch of one weight's rows, and the columns of its result that they give.
template <class Weight>
struct Stripe {
  Matrix<Weight> w;
  Matrix<float> y;
  Size outputs;
};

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

// Computes yᵀ = w × xᵀ, so that only the activations are transposed, in panels of WIDE rows.
template <class Weight>
void multiply_many(ffi::ThreadPool& pool, Matrix<float> x, Size inputs,
                   const std::vector<Size>& rows, const std::vector<Stripe<Weight>>& stripes) {
  const Size count = rows.size(), panels = parts(count, WIDE);
  Scratch transposed(panels * inputs, WIDE);
  parallel_for(pool, panels, [&](Size panel) {
    auto row = [&](Size r) { return &x(rows[std::min(panel * WIDE + r, count - 1)]); };
    const Size held = std::min(WIDE, round_up(count, LANES) - panel * WIDE);
    transpose(held, inputs, row, transposed.from(panel * inputs).rows());
  });
  const Size step = round_up(parts(inputs, parts(inputs, DEPTH)), 16), threads = pool.num_threads();
  parallel_for(pool, stripes.size(), [&](Size item) {
    const Stripe<Weight> s = stripes[item];
    // Rows that are an odd number of cache lines apart do not collide in the cache.
    Scratch wide(OUTPUTS, step | 16), found(panels * OUTPUTS, WIDE);
    const Size tiles = parts(inputs, step) * panels * OUTPUTS / TALL;
    Prefetcher ahead(&s.w(threads * OUTPUTS), OUTPUTS * inputs * sizeof(Weight), tiles);
    for (Size d = 0; d < inputs; d += step) {
      const Size depth = std::min(step, inputs - d);
      for (Size o = 0; o < s.outputs; o++)
        std::transform(&s.w(o, d), &s.w(o, d + depth), &wide(o), [](auto w) { return widened(w); });
      for (Size p = 0; p < panels; p++) {
        const Size held = std::min(WIDE, count - p * WIDE);
        const Size height = d + depth < inputs ? 0 : held;  // to store
        auto row = [&](Size r) { return &s.y(rows[p * WIDE + r]); };
        for (Size o = 0; o < s.outputs; o += TALL) {
          ahead.advance();
          if (o % 16 < TALL)  // once for each cache line of the results
            for (Size r = 0; r < height; r++) __builtin_prefetch(row(r) + o, 1);
          product(wide.from(o), transposed.from(p * inputs + d), found.from(p * OUTPUTS + o),
                  std::min(TALL, s.outputs - o), depth, held, d == 0);
        }
        transpose(s.outputs, height, found.from(p * OUTPUTS).rows(), row);
      }
    }
  });
}

// Multiplies x [B, T, I] by each weight [O, I]. Rows of length 0 are skipped, and give zeros.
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
    Matrix<Weight> w{weight->typed_data(), I};
    Matrix<float> y{(*results.get<ffi::Buffer<ffi::F32>>(i))->typed_data(), O};
    for (Size o = 0; o < O; o += OUTPUTS)
      stripes.push_back({w.from(o), y.from(0, o), std::min(OUTPUTS, O - o)});
    for (Size b = 0; b < B; b++)
      if (!length.typed_data()[b]) std::fill_n(&y(b * T), T * O, 0.f);
  }
  auto kernel = Size(rows.size()) <= FEW_ROWS ? multiply_few<Weight> : multiply_many<Weight>;
  if (!rows.empty()) kernel(pool, {x.typed_data(), I}, I, rows, stripes);
  return ffi::Error::Success();
}
