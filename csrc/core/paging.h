// What keeps the kernels from waiting on memory.
#pragma once

#include <algorithm>

#include "core/simd.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace lengthwise {

// The first touch of fresh memory is several times faster on huge pages.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const auto end = (address + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Into the second-level cache. The first has too few buffers for so many requests, and they would
// hold up the loads that the arithmetic is waiting for.
inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Memory that a thread will soon need. A head's tokens lie pages apart, where the processor does
// not look ahead, and asking for a whole chunk at once would stall it. So each tile of a product
// asks for a little. The queue is only a hint: what does not fit is dropped.
class PrefetchQueue {
 public:
  // Not inlined, or the compiler would look the thread's address up again for every tile.
  [[gnu::noinline]] static PrefetchQueue& own() {
    static thread_local PrefetchQueue queue;
    return queue;
  }

  void clear() { next_ = end_ = 0; }

  void add(const char* data, Index bytes) {
    for (Index at = 0; at < bytes && end_ < kCapacity; at += kPiece) pieces_[end_++] = data + at;
  }

  void fetch(int pieces) {
    for (const int stop = std::min(next_ + pieces, end_); next_ < stop; ++next_) {
      prefetch(pieces_[next_]);
      prefetch(pieces_[next_] + kPiece / 2);
    }
  }

 private:
  static constexpr int kPiece = 128, kCapacity = 2048;
  int next_, end_;
  const char* pieces_[kCapacity];
};

}  // namespace lengthwise
