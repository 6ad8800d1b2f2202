// The cross-entropy of each row of logits and, in their place, its gradient:
//
//   nats = log Σ exp(z) − z_target        dz = share (softmax(z) − onehot(target))
#include <cmath>

#include "core/parallel.h"
#include "layers/layers.h"

namespace lengthwise {
namespace {

class Worker {
 public:
  explicit Worker(const CrossEntropy& args) : args_(args) {}

  void run(Index task) {
    for (Index row = args_.begin(task), end = args_.end(task); row < end; ++row) run_row(row);
  }

 private:
  void run_row(Index row) {
    float *spare = rows_[0], *powers = rows_[1];
    const float* z = args_.logits(row).borrow(spare, D_);
    std::fill(spare + D_, spare + width_, -INFINITY);

    Vec largest[kLine / kLanes];
    for (Vec& x : largest) x = splat(-INFINITY);
    for (Index c = 0; c < width_; c += kLine) {
      for (int j = 0; j < kLine / kLanes; ++j) {
        const Vec x = load(z + c + j * kLanes);
        largest[j] = x > largest[j] ? x : largest[j];
      }
    }
    float top = -INFINITY;
    for (int j = 0; j < kLine; ++j) top = std::max(top, largest[j / kLanes][j % kLanes]);

    double total = 0;  // of blocks, or a large vocabulary's small terms would be rounded away
    for (Index first = 0; first < width_; first += kBlock) {
      Vec block{};
      for (Index c = first, end = std::min(width_, first + kBlock); c < end; c += kLanes) {
        const Vec power = exp(load(z + c) - top);
        store(powers + c, power);
        block += power;
      }
      total += sum(block);
    }
    const Index target = args_.targets[row];
    args_.nats(0, 0, 0, row).set(std::log(total) + (top - z[target]));
    if (!args_.differentiate) return;

    const float share = args_.shares(0, 0, 0, row).get();
    powers[target] = powers[target] - total;
    args_.logits(row).fill(spare, D_, [&](float* dz) { scale(dz, share / total, powers, width_); });
  }

  static constexpr Index kBlock = 512;
  const CrossEntropy& args_;
  const Index D_ = args_.D, width_ = padded(D_);
  Buffer rows_{2, D_};
};

}  // namespace

void run(const CrossEntropy& args, int threads) { run_tasks<Worker>(args, args.tasks(), threads); }

}  // namespace lengthwise
