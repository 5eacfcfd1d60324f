// Attention over a paged KV cache [pages, page size, 2K, H], laid out as `attention/paged.py` says.
#pragma once

#include "attention.h"

constexpr Size SEGMENT = 128;  // the keys of a decoding row that one thread takes at a time

struct Cache {
  float* pages;
  const int32_t *table, *length;
  Size page_size, table_width, token_size;

  // Returns where a row's token has its first head's key, then that head's value, and so on.
  float* at(Size row, Size position) const {
    const Size page = table[row * table_width + position / page_size];
    return pages + (page * page_size + position % page_size) * token_size;
  }
};

inline void attend_in_blocks(ffi::ThreadPool& pool, Shape s, float* q, Cache cache, float* out) {
  const Size blocks = s.query_blocks();
  parallel_for(pool, s.K * s.B * blocks, [&](Size item) {
    const Size head = item / blocks / s.B, row = item / blocks % s.B;
    if (!cache.length[row]) return;
    const QueryBlock queries(s, row, head, item % blocks, cache.length[row] - s.T);
    const Size last = queries.position[queries.count - 1];
    auto refill = [&, j = Size{0}](KeyBlock& keys) mutable {
      for (keys.count = 0; j <= last && keys.count < KEYS; j++) {
        const float* key = cache.at(row, j) + 2 * head * s.H;
        keys.add(key, key + s.H, j, INT32_MAX);
      }
      return keys.count > 0;
    };
    attend(queries, q, refill, out);
  });
}

// Attends from one token's heads to the keys from `first` on, reading the pages in place. Row n of
// `found` gets head n's weighted sum of values, its highest score and the sum of its weights.
// Meanwhile it fetches `next_segment`, the page that this thread is likely to need next.
inline void attend_to_segment(Shape s, Matrix<float> q, Cache cache, Size row, Size first,
                              Matrix<float> found, const float* next_segment) {
  const Size count = std::min(SEGMENT, cache.length[row] - first);
  const Size token_bytes = cache.token_size * sizeof(float);
  Scratch weights(s.N, SEGMENT, MASKED);
  auto each_page = [&](auto visit) {
    for (Size j = 0, keys; j < count; j += keys) {
      keys = std::min(count - j, cache.page_size - (first + j) % cache.page_size);
      visit(j, keys, Matrix<float>{cache.at(row, first + j), cache.token_size});
    }
  };
  each_page([&](Size j, Size keys, Matrix<float> page) {
    const Size later = std::min(count - j - keys, cache.page_size);
    Prefetcher ahead(cache.at(row, first + std::min(j + keys, count - 1)), later * token_bytes,
                     parts(keys, 4) * s.K * parts(s.G, 3) * s.H / LANES);
    for (Size key = 0; key < keys; key += 4)
      for (Size head = 0; head < s.K; head++)
        in_tiles<3>(head * s.G, (head + 1) * s.G, [&](Size n, auto height) {
          dots<height, 4>(q.from(n), page.from(key, 2 * head * s.H), weights.from(n, j + key),
                          keys - key, s.H, ahead);
        });
  });
  Prefetcher ahead(next_segment, std::min(cache.page_size, SEGMENT) * token_bytes,
                   s.N + parts(count, cache.page_size) * s.K);
  for (Size n = 0; n < s.N; n++, ahead.advance()) {
    float* scores = &weights(n);
    Floats highest = broadcast(MASKED), sum = {};
    for (Size j = 0; j < count; j += LANES) highest = maximum(highest, load(scores + j));
    float peak = MASKED;
    for (Size lane = 0; lane < LANES; lane++) peak = std::max<float>(peak, highest[lane]);
    for (Size j = 0; j < count; j += LANES) {
      Floats weight = exponential(load(scores + j) - peak);
      store(scores + j, weight), sum += weight;
    }
    found(n, s.H) = peak, found(n, s.H + 1) = sums<1>(&sum)[0];
  }
  each_page([&](Size j, Size keys, Matrix<float> page) {
    for (Size head = 0; head < s.K; head++, ahead.advance())
      product(weights.from(head * s.G, j), page.from(0, (2 * head + 1) * s.H),
              found.from(head * s.G), s.G, keys, s.H, j == 0);
  });
}

// Decoding has too few queries to fill a block, and perhaps fewer rows than there are threads.
inline void attend_in_segments(ffi::ThreadPool& pool, Shape s, float* q, Cache cache, float* out) {
  // Rows take turns at each segment, so a prefix that they share comes from memory once.
  std::vector<std::pair<Size, Size>> items;
  std::vector<Size> start(s.B + 1);  // of each row's segments in `found`
  for (Size row = 0; row < s.B; row++) {
    for (Size j = 0; j < cache.length[row]; j += SEGMENT) items.emplace_back(j / SEGMENT, row);
    start[row + 1] = items.size();
  }
  std::sort(items.begin(), items.end());
  Scratch found(items.size() * s.N, s.H + 16);
  std::vector<std::atomic<Size>> ended(s.B);
  const Size threads = pool.num_threads(), last = items.size() - 1;
  parallel_for(pool, items.size(), [&](Size item) {
    const auto [segment, row] = items[item];
    const auto [next, next_row] = items[std::min(item + threads, last)];
    attend_to_segment(s, {q + row * s.N * s.H, s.H}, cache, row, segment * SEGMENT,
                      found.from((start[row] + segment) * s.N), cache.at(next_row, next * SEGMENT));
    const Size segments = start[row + 1] - start[row];
    if (++ended[row] < segments) return;
    for (Size n = 0; n < s.N; n++) {  // whoever ends a row's last segment joins them all, in order
      const Matrix<float> each{&found(start[row] * s.N + n), s.N * found.row_step};
      float peak = MASKED, total = 0, *mixed = out + (row * s.N + n) * s.H;
      for (Size i = 0; i < segments; i++) peak = std::max(peak, each(i, s.H));
      for (Size i = 0; i < segments; i++) {
        const float fade = std::exp(each(i, s.H) - peak), *values = &each(i);
        for (Size h = 0; h < s.H; h++) mixed[h] += fade * values[h];
        total += fade * each(i, s.H + 1);
      }
      for (Size h = 0; h < s.H; h++) mixed[h] /= total;
    }
  });
}

// Stores each row's last T keys and values in `pages`, whose buffer is that of the cache passed in,
// and then attends. A row of length 0 is empty: it stores nothing, and gives zeros.
inline ffi::Error paged(ffi::ThreadPool pool, Heads q, Heads k, Heads v, Heads,
                        ffi::BufferR1<ffi::S32> length, Table table, Output out, Output pages) {
  const Shape s(q.dimensions(), k.dimensions()[2]);
  const Size page_count = pages->dimensions()[0], page_size = pages->dimensions()[1];
  const Size width = table.dimensions()[1];
  const Cache cache{pages->typed_data(), table.typed_data(), length.typed_data(),
                    page_size,           width,              2 * s.K * s.H};
  for (Size row = 0; row < s.B; row++) {
    const Size end = cache.length[row];
    const int32_t* held = cache.table + row * width;
    auto is_outside = [&](Size page) { return page < 0 || page >= page_count; };
    if (end && (end < s.T || end > width * page_size ||
                std::any_of(held, held + parts(end, page_size), is_outside)))
      return ffi::Error::InvalidArgument("A row's length or page table points outside the cache.");
    for (Size t = 0; end && t < s.T; t++)
      for (Size head = 0; head < s.K; head++) {
        const Size from = ((row * s.T + t) * s.K + head) * s.H;
        float* to = cache.at(row, end - s.T + t) + 2 * head * s.H;
        std::copy_n(k.typed_data() + from, s.H, to);
        std::copy_n(v.typed_data() + from, s.H, to + s.H);
      }
  }
  std::fill_n(out->typed_data(), out->element_count(), 0.f);
  auto kernel = s.T == 1 && s.H % LANES == 0 ? attend_in_segments : attend_in_blocks;
  kernel(pool, s, q.typed_data(), cache, out->typed_data());
  return ffi::Error::Success();
}
