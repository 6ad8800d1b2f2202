// The recurrence of an LSTM. The caller has multiplied the inputs by their weights, which gave z:
//
//   (i, f, g, o) = (σ, σ, tanh, σ)(z + bias + h₋₁ weightᵀ)      c = f c₋₁ + i g      h = o tanh(c)
//
// A task steps kLine sequences together, so that each step is one matmul.
#include "core/parallel.h"
#include "core/product.h"
#include "layers/layers.h"

namespace lengthwise {
namespace {

constexpr int kGates = 4;

inline Vec tanh(Vec x) {
  // Near 0, the quotient would keep only its absolute precision.
  const Vec square = x * x, e = exp(2.f * x);
  const Vec series = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
  return square < 0.01f ? series : 1.f - 2.f / (e + 1.f);
}

class Base {
 protected:
  explicit Base(const Lstm& args) : lstm_(args) {
    for (Index gate = 0; gate < kGates; ++gate) {
      for (Index c = 0; c < D_; ++c) args.weight(gate, c).read(weight_[gate * width_ + c], D_);
    }
  }

  Index rows(Index task) const { return std::min<Index>(kLine, lstm_.B - task * kLine); }

  const Lstm& lstm_;
  const Index D_ = lstm_.D, width_ = padded(D_);
  Buffer weight_{kGates * width_, D_}, hidden_{kLine, D_}, cell_{kLine, D_};
  Buffer gates_{kLine, kGates * width_}, spare_{kGates + 3, D_};
};

class Forward : Base {
 public:
  explicit Forward(const LstmForward& args) : Base(args), a_(args) {
    transpose(columns_, weight_, kGates * width_, width_);
    for (Index gate = 0; gate < kGates; ++gate) args.bias(gate).read(bias_[gate], D_);
  }

  void run(Index task) {
    const Index first = task * kLine;
    for (Index r = 0; r < rows(task); ++r) {
      a_.hidden(first + r, 0).read(hidden_[r], D_);
      a_.cell(first + r, 0).read(cell_[r], D_);
    }
    for (Index t = 0; t < a_.T; ++t) {
      product(gates_, Matrix(hidden_), columns_, {kLine, kGates * width_, D_});
      for (Index r = 0; r < rows(task); ++r) step(r, first + r, t);
    }
  }

 private:
  void step(Index r, Index b, Index t) {
    for (Index gate = 0; gate < kGates; ++gate) {
      const float* z = a_.gates(b, t, gate).borrow(spare_[0], D_);
      float* own = gates_[r] + gate * width_;
      for (Index c = 0; c < width_; c += kLanes) {
        const Vec x = load(z + c) + load(bias_[gate] + c) + load(own + c);
        store(own + c, gate == 2 ? tanh(x) : sigmoid(x));
      }
      a_.gates(b, t, gate).write(own, D_);
    }
    const float *i = gates_[r], *f = i + width_, *g = f + width_, *o = g + width_;
    for (Index c = 0; c < width_; c += kLanes) {
      const Vec cell = load(f + c) * load(cell_[r] + c) + load(i + c) * load(g + c);
      store(cell_[r] + c, cell);
      store(hidden_[r] + c, load(o + c) * tanh(cell));
    }
    a_.cell(b, t + 1).write(cell_[r], D_);
    a_.hidden(b, t + 1).write(hidden_[r], D_);
  }

  const LstmForward& a_;
  Buffer columns_{width_, kGates * width_}, bias_{kGates, D_};
};

// `hidden_`, `cell_` and `gates_` are gradients here.
class Backward : Base {
 public:
  explicit Backward(const LstmBackward& args) : Base(args), a_(args) {}

  void run(Index task) {
    const Index first = task * kLine;
    hidden_.clear();
    for (Index r = 0; r < rows(task); ++r) a_.d_cell(first + r).read(cell_[r], D_);
    for (Index t = a_.T - 1; t >= 0; --t) {
      for (Index r = 0; r < rows(task); ++r) step(r, first + r, t);
      product(hidden_, Matrix(gates_), weight_, {kLine, width_, kGates * width_});
    }
    for (Index r = 0; r < rows(task); ++r) {
      a_.d_hidden(first + r).write(hidden_[r], D_);
      a_.d_cell(first + r).write(cell_[r], D_);
    }
  }

 private:
  void step(Index r, Index b, Index t) {
    const auto gate = [&](Index n) { return a_.gates(b, t, n).borrow(spare_[n], D_); };
    const float *is = gate(0), *fs = gate(1), *gs = gate(2), *os = gate(3);
    const float* before = a_.cell(b, t).borrow(spare_[kGates], D_);
    const float* after = a_.cell(b, t + 1).borrow(spare_[kGates + 1], D_);
    const float* dy = a_.dy(b, t).borrow(spare_[kGates + 2], D_);
    float* dz = gates_[r];
    for (Index c = 0; c < width_; c += kLanes) {
      const Vec i = load(is + c), f = load(fs + c), g = load(gs + c), o = load(os + c);
      const Vec squashed = tanh(load(after + c)), dh = load(dy + c) + load(hidden_[r] + c);
      const Vec dc = load(cell_[r] + c) + dh * o * (1.f - squashed * squashed);
      store(dz + c, dc * g * i * (1.f - i));
      store(dz + width_ + c, dc * load(before + c) * f * (1.f - f));
      store(dz + 2 * width_ + c, dc * i * (1.f - g * g));
      store(dz + 3 * width_ + c, dh * squashed * o * (1.f - o));
      store(cell_[r] + c, dc * f);
    }
    for (Index n = 0; n < kGates; ++n) a_.d_gates(b, t, n).write(dz + n * width_, D_);
  }

  const LstmBackward& a_;
};

}  // namespace

void run(const LstmForward& args, int threads) {
  run_tasks<Forward>(args, ceil_div(args.B, kLine), threads);
}
void run(const LstmBackward& args, int threads) {
  run_tasks<Backward>(args, ceil_div(args.B, kLine), threads);
}

}  // namespace lengthwise
