// The activation of the MLP: y = silu(gate) ⊙ up.
#include "core/parallel.h"
#include "layers/layers.h"

namespace lengthwise {
namespace {

template <class Args>
class Worker {
 public:
  explicit Worker(const Args& args) : args_(args) {}

  void run(Index task) {
    for (Index row = args_.begin(task), end = args_.end(task); row < end; ++row) {
      run_row(args_, row, args_.gate(row).borrow(spare_[0], D_),
              args_.up(row).borrow(spare_[1], D_));
    }
  }

 private:
  void run_row(const SwigluForward& args, Index row, const float* gate, const float* up) {
    args.y(row).fill(spare_[2], D_, [&](float* y) {
      for (Index c = 0; c < D_; c += kLanes) store(y + c, silu(load(gate + c)) * load(up + c));
    });
  }

  void run_row(const SwigluBackward& args, Index row, const float* gate, const float* up) {
    const float* dy = args.dy(row).borrow(spare_[2], D_);
    args.d_gate(row).fill(spare_[3], D_, [&](float* d_gate) {
      args.d_up(row).fill(spare_[4], D_, [&](float* d_up) {
        for (Index c = 0; c < D_; c += kLanes) {
          const Vec x = load(gate + c), s = sigmoid(x), d = load(dy + c);
          store(d_gate + c, d * load(up + c) * silu_slope(x, s));
          store(d_up + c, d * x * s);
        }
      });
    });
  }

  const Args& args_;
  const Index D_ = args_.D;
  Buffer spare_{5, D_};
};

}  // namespace

void run(const SwigluForward& args, int threads) {
  run_tasks<Worker<SwigluForward>>(args, args.tasks(), threads);
}
void run(const SwigluBackward& args, int threads) {
  run_tasks<Worker<SwigluBackward>>(args, args.tasks(), threads);
}

}  // namespace lengthwise
