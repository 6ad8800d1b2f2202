// Multiply-adds in registers and nothing else: the ceiling that the benchmarks compare with.
#include "core/kernels.h"
#include "core/parallel.h"

namespace lengthwise {
namespace {

constexpr int kChains = 12;  // enough independent ones to hide the latency
constexpr Index kRounds = 1 << 14, kTaskFlops = 2 * kLanes * kChains * kRounds;

class Worker {
 public:
  explicit Worker(const FmaLimit&) {}

  void run(Index) {
    Vec values[kChains + 2];
    std::fill_n(values, kChains + 2, splat(0.5f));
    hide(values);
    const Vec factor = values[kChains], term = values[kChains + 1];
    Vec chains[kChains];
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) chains[i] = values[i];
    for (Index round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
      for (Vec& x : chains) x = x * factor + term;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) values[i] = chains[i];
    hide(values);
  }

 private:
  // For all the compiler knows, this reads and changes the values. So it cannot drop the loop.
  static void hide(Vec* values) { asm volatile("" : : "r"(values) : "memory"); }
};

}  // namespace

void run(const FmaLimit& args, int threads) {
  run_tasks<Worker>(args, ceil_div(args.flops, kTaskFlops), threads);
}

}  // namespace lengthwise
