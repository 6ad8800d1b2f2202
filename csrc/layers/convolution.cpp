// The short causal convolution. A sequence's history and then its real tokens form one stream s:
//
//   zₜ = bias + Σ_w weight_w ⊙ s_{t+w}        yₜ = silu(zₜ)
//
// The last W − 1 rows of the stream are the new history. A task walks one sequence in one block of
// channels, and holds the last W rows in a ring.
#include "core/parallel.h"
#include "layers/layers.h"

namespace lengthwise {
namespace {

constexpr Index kBlock = 256;

Index count_tasks(const Convolution& args) {
  return ceil_div(args.C, kBlock) * Index(args.sequences.size());
}

class Base {
 protected:
  explicit Base(const Convolution& args) : conv_(args) {}

  void start(Index task) {
    const Index N = conv_.sequences.size();
    n_ = task % N;
    sequence_ = &conv_.sequences[n_];
    if (const Index first = task / N * kBlock; first != first_) {
      first_ = first, size_ = std::min(kBlock, conv_.C - first);
      taps_.clear();
      for (Index c = 0; c < size_; ++c) {
        for (Index w = 0; w < W_; ++w) taps_[w][c] = conv_.weight(first + c, 0, w).get();
      }
      if (conv_.bias) conv_.bias(0, 0, 0, first).read(taps_[W_], size_);
    }
    for (Index w = 0; w < W_; ++w) window_[(w + 1) % W_] = ring_[w];
    ring_.clear();
    for (Index w = 0; conv_.history && w + 1 < W_; ++w)
      past(conv_.history, w).read(ring_[w], size_);
  }

  Row past(const Tensor& tensor, Index w) const { return tensor(n_, w, 0, first_); }
  Row token(const Tensor& tensor, Index t) const {
    return tensor(sequence_->batch, sequence_->position(t), 0, first_);
  }

  // Drops the window's oldest row, and reads token t as its newest.
  void advance(Index t) {
    turn(window_);
    token(conv_.x, t).read(window_.back(), size_);
  }

  static void turn(std::vector<float*>& rows) {
    for (size_t w = 1; w < rows.size(); ++w) std::swap(rows[w - 1], rows[w]);
  }

  Vec convolve(Index c) const {
    Vec z = load(taps_[W_] + c);
    for (Index w = 0; w < W_; ++w) z += load(taps_[w] + c) * load(window_[w] + c);
    return z;
  }

  const Convolution& conv_;
  const Index W_ = conv_.W;
  Index n_ = 0, first_ = -1, size_ = 0;
  const Sequence* sequence_ = nullptr;
  Buffer taps_{W_ + 1, kBlock}, ring_{W_, kBlock}, spare_{2, kBlock};
  std::vector<float*> window_ = std::vector<float*>(W_);  // the ring's rows, oldest first
};

class Forward : Base {
 public:
  explicit Forward(const ConvolutionForward& args) : Base(args), args_(args) {}

  void run(Index task) {
    start(task);
    for (Index t = 0; t < sequence_->length(); ++t) {
      advance(t);
      token(args_.y, t).fill(spare_[0], size_, [&](float* y) {
        for (Index c = 0; c < size_; c += kLanes) store(y + c, convolve(c));
        for (Index c = 0; c < size_; c += kLanes) store(y + c, silu(load(y + c)));
      });
    }
    for (Index w = 1; w < W_; ++w) past(args_.final, w - 1).write(window_[w], size_);
  }

 private:
  const ConvolutionForward& args_;
};

// A second ring gathers the gradient of each row of the stream until it leaves the window.
class Backward : Base {
 public:
  explicit Backward(const ConvolutionBackward& args) : Base(args), args_(args) {}

  void run(Index task) {
    start(task);
    for (Buffer* buffer : {&d_ring_, &d_taps_, &recent_}) buffer->clear();
    for (Index w = 0; w < W_; ++w) d_window_[w] = d_ring_[w];
    const Index length = sequence_->length();
    for (Index t = 0; t < length; ++t) {
      advance(t);
      scatter(token(args_.dy, t).borrow(spare_[0], size_));
      retire(t);
      if (t % 64 == 63 || t + 1 == length) gather_taps();
    }
    for (Index w = 0; w + 1 < W_; ++w) {
      if (args_.d_final) {
        add(d_window_[0], 1.f, past(args_.d_final, w).borrow(spare_[0], size_), padded(size_));
      }
      retire(length + w);
    }
    for (Index w = 0; w <= W_; ++w) past(args_.d_weights, w).write(d_taps_[w], size_);
  }

 private:
  void scatter(const float* dy) {
    const Index width = padded(size_);
    float* dz = spare_[1];
    for (Index c = 0; c < width; c += kLanes) store(dz + c, convolve(c));
    for (Index c = 0; c < width; c += kLanes) {
      const Vec z = load(dz + c);
      store(dz + c, load(dy + c) * silu_slope(z, sigmoid(z)));
    }
    for (Index w = 0; w < W_; ++w) {
      float *d_row = d_window_[w], *d_tap = recent_[w];
      const float *row = window_[w], *tap = taps_[w];
      for (Index c = 0; c < width; c += kLanes) {
        const Vec d = load(dz + c);
        store(d_row + c, load(d_row + c) + d * load(tap + c));
        store(d_tap + c, load(d_tap + c) + d * load(row + c));
      }
    }
    add(recent_[W_], 1.f, dz, width);
  }

  // Writes the gradient of this row of the stream, which is the window's oldest.
  void retire(Index row) {
    if (row >= W_ - 1) {
      token(args_.dx, row - (W_ - 1)).write(d_window_[0], size_);
    } else if (args_.d_history) {
      past(args_.d_history, row).write(d_window_[0], size_);
    }
    std::fill_n(d_window_[0], padded(size_), 0.f);
    turn(d_window_);
  }

  // Summed one token at a time, a long sequence's gradients would drift.
  void gather_taps() {
    for (Index w = 0; w <= W_; ++w) add(d_taps_[w], 1.f, recent_[w], padded(size_));
    recent_.clear();
  }

  const ConvolutionBackward& args_;
  Buffer d_ring_{W_, kBlock}, d_taps_{W_ + 1, kBlock}, recent_{W_ + 1, kBlock};
  std::vector<float*> d_window_ = std::vector<float*>(W_);
};

}  // namespace

void run(const ConvolutionForward& args, int threads) {
  run_tasks<Forward>(args, count_tasks(args), threads);
}
void run(const ConvolutionBackward& args, int threads) {
  run_tasks<Backward>(args, count_tasks(args), threads);
}

}  // namespace lengthwise
