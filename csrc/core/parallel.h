// Runs independent tasks on threads. No two tasks write the same element, so results do not depend
// on which thread takes which task.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <mutex>
#include <vector>

#include "core/simd.h"

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

namespace lengthwise {

// Strong decay makes subnormal numbers, which x86 processors multiply many times more slowly.
class FlushSubnormals {
#if defined(__SSE__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushInputsAndResults); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  const unsigned saved_ = _mm_getcsr();
#endif
};

// Each thread builds one Worker(args), which owns its working memory, and calls run(task) on it.
template <class Worker, class Args>
void run_tasks(const Args& args, Index tasks, int threads) {
  std::atomic<Index> next{0};
  std::exception_ptr failure;
  std::mutex failure_lock;
  const auto work = [&] {
    try {
      Index task = next++;
      if (task >= tasks) return;
      [[maybe_unused]] const FlushSubnormals flush;
      for (Worker worker(args); task < tasks; task = next++) worker.run(task);
    } catch (...) {
      const std::lock_guard<std::mutex> lock(failure_lock);
      failure = std::current_exception();
    }
  };
  if (threads <= 1 || tasks <= 1) {
    work();
  } else {
#if defined(_OPENMP)
    // Always the full team: libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
    work();
#else
    std::vector<std::future<void> > others;
    for (Index i = 1; i < std::min<Index>(threads, tasks); ++i) {
      others.push_back(std::async(std::launch::async, work));
    }
    work();
#endif
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace lengthwise
