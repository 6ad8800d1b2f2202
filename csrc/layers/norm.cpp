// The RMS norm and its gated form, a row at a time:
//
//   r = (share Σ x² + eps)^−½        y = r x ⊙ weight ⊙ silu(gate)
//   e = dy ⊙ weight ⊙ silu(gate)     dx = r (e − share r² (e·x) x)
#include <cmath>

#include "core/parallel.h"
#include "layers/layers.h"

namespace lengthwise {
namespace {

class Base {
 protected:
  explicit Base(const Norm& args) : norm_(args) {
    if (args.weight) {
      args.weight(0).read(weight_[0], D_);
    } else {
      std::fill_n(weight_[0], width_, 1.f);
    }
  }

  void read(Index row) {
    x_ = norm_.x(row).borrow(inputs_[0], D_);
    if (norm_.gate) gate_ = norm_.gate(row).borrow(inputs_[1], D_);
    r_ = 1.f / std::sqrt(norm_.share * dot(x_, x_, width_) + norm_.eps);
  }

  const Norm& norm_;
  const Index D_ = norm_.D, width_ = padded(D_);
  Buffer weight_{1, D_}, inputs_{2, D_}, spare_{3, D_};
  const float *x_ = nullptr, *gate_ = nullptr;
  float r_ = 0;
};

class Forward : Base {
 public:
  explicit Forward(const NormForward& args) : Base(args), args_(args) {}

  void run(Index task) {
    for (Index row = args_.begin(task), end = args_.end(task); row < end; ++row) {
      read(row);
      args_.y(row).fill(spare_[0], D_, [&, r = r_](float* y) {
        for (Index c = 0; c < width_; c += kLanes) {
          const Vec normed = r * load(x_ + c) * load(weight_[0] + c);
          store(y + c, gate_ ? normed * silu(load(gate_ + c)) : normed);
        }
      });
    }
  }

 private:
  const NormForward& args_;
};

class Backward : Base {
 public:
  explicit Backward(const NormBackward& args) : Base(args), args_(args) {}

  void run(Index task) {
    d_weight_.clear();
    for (Index row = args_.begin(task), end = args_.end(task); row < end; ++row) {
      read(row);
      const float r = r_, *dy = args_.dy(row).borrow(spare_[0], D_);
      float *e = spare_[1], *d_gate = spare_[2];
      for (Index c = 0; c < width_; c += kLanes) {
        const Vec normed = r * load(x_ + c), weight = load(weight_[0] + c);
        Vec d = load(dy + c);
        if (gate_) {
          const Vec gate = load(gate_ + c), s = sigmoid(gate);
          store(d_gate + c, d * normed * weight * silu_slope(gate, s));
          d *= gate * s;
        }
        store(d_weight_[0] + c, load(d_weight_[0] + c) + d * normed);
        store(e + c, d * weight);
      }
      if (gate_) args_.d_gate(row).write(d_gate, D_);
      const float along = args_.share * r * (r * dot(e, x_, width_));
      args_.dx(row).fill(e, D_, [&](float* dx) { blend(dx, r, e, -r * along, x_, width_); });
    }
    if (args_.d_weight) args_.d_weight(task).write(d_weight_[0], D_);
  }

 private:
  const NormBackward& args_;
  Buffer d_weight_{1, D_};
};

}  // namespace

void run(const NormForward& args, int threads) { run_tasks<Forward>(args, args.tasks(), threads); }
void run(const NormBackward& args, int threads) {
  run_tasks<Backward>(args, args.tasks(), threads);
}

}  // namespace lengthwise
