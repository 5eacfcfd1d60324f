// Sharing a kernel's work between the threads of XLA's pool.
#pragma once

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "vectors.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Calls `work(i)` for each i below `count`. Kernels order their sums by shape alone, and no two items
// write to one place, so results do not depend on the number of threads.
template <class Work>
void parallel_for(ffi::ThreadPool& pool, Size count, const Work& work) {
  struct Progress {
    std::atomic<Size> begun{0}, ended{0};
  };
  auto progress = std::make_shared<Progress>();
  // The caller works too, and waits only for items that have begun, since every thread of the pool
  // may be a caller. A task that starts after the caller has returned finds no item left.
  auto take_items = [progress, count, &work] {
    for (Size i; (i = progress->begun++) < count; progress->ended++) work(i);
  };
  for (Size helpers = std::min(pool.num_threads(), count); helpers > 1; helpers--)
    pool.Schedule(decltype(take_items)(take_items));
  take_items();
  for (int spins = 0; progress->ended < count; spins++)
    if (spins > 20000) std::this_thread::yield();
}

// Uninitialised memory for a matrix that starts on a cache line.
class Scratch : public Matrix<float> {
 public:
  Scratch(Size rows, Size columns)
      : Matrix{nullptr, columns}, memory_(new float[rows * columns + 15]) {
    data = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), 64));
  }
  Scratch(Size rows, Size columns, float value) : Scratch(rows, columns) {
    std::fill_n(data, rows * columns, value);
  }

 private:
  std::unique_ptr<float[]> memory_;
};
