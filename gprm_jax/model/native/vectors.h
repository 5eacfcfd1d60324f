// Portable vector arithmetic, and the inner loops that every kernel is built from.
//
// GCC and Clang map these vector types to AVX-512, AVX2, SSE or NEON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

using Size = int64_t;
using Bfloat16 = uint16_t;

#if defined(__AVX512F__)
constexpr Size LANES = 16;
#elif defined(__AVX2__)
constexpr Size LANES = 8;
#else
constexpr Size LANES = 4;
#endif
// The width of a tile of sums, which fits AVX-512's 32 registers, or else 16.
constexpr Size VECTORS = LANES == 16 ? 4 : 2;

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));

#define UNROLLED _Pragma("GCC unroll 32")
#define INLINED inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

inline Size parts(Size whole, Size part) { return (whole + part - 1) / part; }
inline Size round_up(Size size, Size unit) { return parts(size, unit) * unit; }

template <class Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}
inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }
inline Floats broadcast(float x) { return x - Floats{}; }
inline Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Keeps the compiler from loading a vector again for each instruction that uses it.
inline Floats in_register(Floats vector) {
#ifdef __x86_64__
  asm("" : "+v"(vector));
#endif
  return vector;
}

// Returns e^x for x up to 88, to float32's precision. It is 0 below -87, and keeps a NaN.
inline Floats exponential(Floats x) {
  const float rounder = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
  Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  Floats series = broadcast(1 / 5040.f);
  for (float term : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f})
    series = series * r + term;
  return x < -87.f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// Of each two runs of GAP lanes, swaps the second in `a` with the first in `b`.
template <int GAP, int... I>
INLINED void exchange(Floats& a, Floats& b, std::integer_sequence<int, I...>) {
  const Floats firsts = SHUFFLE(a, b, (I & GAP ? LANES + I - GAP : I)...);
  b = SHUFFLE(a, b, (I & GAP ? LANES + I : I + GAP)...), a = firsts;
}
constexpr auto EACH_LANE = std::make_integer_sequence<int, LANES>{};

// Transposes a square of LANES vectors.
template <int GAP = LANES / 2>
INLINED void flip(Floats* square) {
  UNROLLED for (int i = 0; i < LANES; i++)
    if (!(i & GAP)) exchange<GAP>(square[i], square[i + GAP], EACH_LANE);
  if constexpr (GAP > 1) flip<GAP / 2>(square);
}

// Returns in lane i the sum of the lanes of vector i, for up to LANES vectors.
template <int COUNT, int GAP = LANES / 2>
INLINED Floats sums(const Floats* vectors) {
  if constexpr (GAP == 0) {
    return *vectors;
  } else {
    Floats a = sums<std::min(COUNT, GAP), GAP / 2>(vectors), b = a;
    if constexpr (COUNT > GAP) b = sums<COUNT - GAP, GAP / 2>(vectors + GAP);
    exchange<GAP>(a, b, EACH_LANE);
    return a + b;
  }
}

// Cuts rows `first` to `rows` into tiles of up to MOST, and calls `tile(first row, height)`.
// The height is a compile-time constant, so that the tile's sums can stay in registers.
template <int MOST, class Tile>
inline void in_tiles(Size first, Size rows, Tile tile) {
  for (; first + MOST <= rows; first += MOST) tile(first, std::integral_constant<int, MOST>{});
  if constexpr (MOST > 1) in_tiles<MOST - 1>(first, rows, tile);
}

// A view of a matrix, by the distances between its rows and between its columns.
template <class T>
struct Matrix {
  T* data;
  Size row_step, column_step = 1;

  T& operator()(Size row, Size column = 0) const {
    return data[row * row_step + column * column_step];
  }
  auto rows() const {
    return [*this](Size row) { return data + row * row_step; };
  }
  Matrix from(Size row, Size column = 0) const {
    return {&(*this)(row, column), row_step, column_step};
  }
  Matrix transposed() const { return {data, column_step, row_step}; }
};

// A 32-bit lane holds this many weights. They are widened one part of the lane at a time.
template <class Weight>
constexpr int PER_LANE = 4 / sizeof(Weight);

inline float widened(float weight) { return weight; }
inline float widened(Bfloat16 weight) {
  uint32_t bits = uint32_t{weight} << 16;
  return load<float>(&bits);
}
inline float widened(int8_t weight) { return weight; }
inline Floats widened(const float* weights, int) { return load(weights); }
inline Floats widened(const Bfloat16* weights, int part) {
  return (Floats)(part ? load<Words>(weights) & 0xffff0000 : load<Words>(weights) << 16);
}
inline Floats widened(const int8_t* weights, int part) {
  return __builtin_convertvector((Ints)(load<Words>(weights) << (24 - 8 * part)) >> 24, Floats);
}

// Copies column c of the rows at `from(r)` to the row at `to(c)`, widened to float32.
template <class From, class To>
inline void transpose(Size rows, Size columns, From from, To to) {
  using Number = std::remove_pointer_t<decltype(from(0))>;
  constexpr Size PARTS = PER_LANE<Number>, STRETCH = PARTS * LANES;
  const Size height = rows / LANES * LANES, width = columns / STRETCH * STRETCH;  // in squares
  for (Size r = 0; r < height; r += LANES)
    for (Size c = 0; c < width; c += STRETCH) {
      Floats square[LANES];
      UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from(r + i) + c);
      flip(square);
      UNROLLED for (int i = 0; i < LANES; i++)
        UNROLLED for (int part = 0; part < PARTS; part++)
          store(to(c + i * PARTS + part) + r, widened(reinterpret_cast<Number*>(square + i), part));
    }
  for (Size r = 0; r < rows; r++)
    for (Size c = r < height ? width : 0; c < columns; c++) to(c)[r] = widened(from(r)[c]);
}

// Adds a × b to c, or with `replace` stores it there. `a` is [rows, depth] in any layout. The rows
// of `b` and `c` are contiguous, and are used up to the next multiple of LANES columns.
inline void product(Matrix<float> a, Matrix<float> b, Matrix<float> c, Size rows, Size depth,
                    Size columns, bool replace = false) {
  in_tiles<VECTORS>(0, parts(columns, LANES), [=](Size vector, auto width) {
    in_tiles<width == 3 ? 8 : 6>(0, rows, [=](Size row, auto height) {
      constexpr int ROWS = decltype(height)::value, COUNT = decltype(width)::value;
      Floats sum[ROWS][COUNT] = {}, line[COUNT];
      const float *left = &a(row), *right = &b(0) + vector * LANES;
      _Pragma("GCC unroll 4")
      for (Size d = 0; d < depth; d++, left += a.column_step, right += b.row_step) {
        UNROLLED for (int v = 0; v < COUNT; v++) line[v] = load(right + v * LANES);
        UNROLLED for (int r = 0; r < ROWS; r++) {
          Floats factor = broadcast(left[r * a.row_step]);
          UNROLLED for (int v = 0; v < COUNT; v++) sum[r][v] += factor * line[v];
        }
      }
      UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < COUNT; v++) {
          float* to = &c(row + r) + (vector + v) * LANES;
          store(to, replace ? sum[r][v] : sum[r][v] + load(to));
        }
    });
  });
}

constexpr Size STREAMS = 8;  // a core reads this many runs of memory a third faster than one

// Brings memory into the cache a little at a time, so that reading it overlaps with arithmetic.
struct Prefetcher {
  uintptr_t at;
  Size gap, lines, steps, due = 0;

  // Fetches STREAMS runs of `bytes` each, which start `gap` apart, evenly over `steps` advances.
  Prefetcher(const void* from, Size gap, Size bytes, Size steps)
      : at(reinterpret_cast<uintptr_t>(from)), gap(gap), lines(parts(bytes, 64)), steps(steps) {}
  Prefetcher(const void* from, Size bytes, Size steps)
      : Prefetcher(from, bytes / STREAMS, bytes / STREAMS, steps) {}
  void advance() {
    for (due += lines; due > 0; due -= steps, at += 64)
      UNROLLED for (Size run = 0; run < STREAMS; run++)
        __builtin_prefetch(reinterpret_cast<const void*>(at + run * gap));
  }
};

// Stores the dot products of ROWS rows of `x` with `count` rows of `w`, at most COUNT, in `y`.
//
// `depth` is a multiple of a vector of weights, and within each such stretch `x` is in the order in
// which `widened` yields them. `prefetcher` advances once for each stretch.
template <int ROWS, int COUNT, class Weight>
inline void dots(Matrix<float> x, Matrix<Weight> w, Matrix<float> y, Size count, Size depth,
                 Prefetcher& prefetcher) {
  Floats sum[ROWS * COUNT] = {};
  Prefetcher ahead = prefetcher;  // a copy stays in registers
  const Weight* weights[COUNT];
  UNROLLED for (int c = 0; c < COUNT; c++) weights[c] = &w(std::min<Size>(c, count - 1));
  for (Size d = 0; d < depth; d += PER_LANE<Weight> * LANES) {
    ahead.advance();
    UNROLLED for (int part = 0; part < PER_LANE<Weight>; part++) {
      Floats factors[COUNT];
      UNROLLED for (int c = 0; c < COUNT; c++)
        factors[c] = in_register(widened(weights[c] + d, part));
      UNROLLED for (int r = 0; r < ROWS; r++) {
        Floats inputs = in_register(load(&x(r) + d + part * LANES));
        UNROLLED for (int c = 0; c < COUNT; c++) sum[r * COUNT + c] += inputs * factors[c];
      }
    }
  }
  prefetcher = ahead;
  constexpr int WHOLE = ROWS * COUNT / LANES, REST = ROWS * COUNT % LANES;
  float found[(WHOLE + 1) * LANES];
  UNROLLED for (int i = 0; i < WHOLE; i++) store(found + i * LANES, sums<LANES>(sum + i * LANES));
  if constexpr (REST > 0) store(found + WHOLE * LANES, sums<REST>(sum + WHOLE * LANES));
  UNROLLED for (int c = 0; c < COUNT; c++)
    if (c < count) UNROLLED for (int r = 0; r < ROWS; r++) y(r, c) = found[r * COUNT + c];
}
