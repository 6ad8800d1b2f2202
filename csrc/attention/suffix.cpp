// The suffix match: u[t, c] = Σ_d gain[d, c] x[t + taps − 1 − d, (c + d) mod K].
//
// A task is one head of one sequence. It keeps the latest `taps` rows of x in a ring. Each is
// followed by its own first channels, so that a rolled row is a plain load.
#include "attention/suffix.h"

#include "core/parallel.h"

namespace lengthwise {
namespace {

class Base {
 protected:
  explicit Base(const SuffixMatch& args) : match_(args) {}

  // Reads the gains, and all rows but the last of those that the first output needs.
  void start(Index b, Index head) {
    for (Index d = 0; d < taps_; ++d) match_.gain(d, head).read(gain_[d], K_);
    for (Index n = 0; n + 1 < taps_; ++n) read(b, n, head);
  }

  void read(Index b, Index n, Index head) {
    float* row = ring_[n % taps_];
    match_.x(b, n, head).read(row, K_);
    std::copy_n(row, taps_, row + K_);
  }

  // Calls visit(d, slot) for each tap of the output t.
  template <class Visit>
  void each_tap(Index t, Visit visit) const {
    Index slot = (t + taps_ - 1) % taps_;
    for (Index d = 0; d < taps_; ++d, slot = (slot ? slot : taps_) - 1) visit(d, slot);
  }

  const SuffixMatch& match_;
  const Index taps_ = match_.taps, K_ = match_.K, width_ = padded(K_);
  Buffer gain_{taps_, K_}, ring_{taps_, width_ + taps_}, row_{1, K_};
};

class Forward : Base {
 public:
  explicit Forward(const SuffixMatchForward& args) : Base(args), a_(args) {}

  void run(Index task) {
    const Index b = task / a_.H, head = task % a_.H;
    start(b, head);
    for (Index t = 0; t < a_.T; ++t) {
      read(b, t + taps_ - 1, head);
      for (Index c = 0; c < width_; c += kLanes) {
        Vec u{};
        each_tap(t, [&](Index d, Index s) { u += load(gain_[d] + c) * load(ring_[s] + c + d); });
        store(row_[0] + c, u);
      }
      a_.u(b, t, head).write(row_[0], K_);
    }
  }

 private:
  const SuffixMatchForward& a_;
};

class Backward : Base {
 public:
  explicit Backward(const SuffixMatchBackward& args) : Base(args), a_(args) {}

  void run(Index task) {
    const Index b = task / a_.H, head = task % a_.H;
    start(b, head);
    d_gain_.clear();
    for (Index t = 0; t < a_.T; ++t) {
      read(b, t + taps_ - 1, head);
      a_.du(b, t, head).read(row_[0], K_);
      each_tap(t, [&](Index d, Index slot) {
        float *d_gain = d_gain_[d], *dx = d_ring_[slot] + d;
        const float *x = ring_[slot] + d, *gain = gain_[d], *du = row_[0];
        for (Index c = 0; c < width_; c += kLanes) {
          store(d_gain + c, load(d_gain + c) + load(du + c) * load(x + c));
          store(dx + c, load(dx + c) + load(du + c) * load(gain + c));
        }
      });
      finish(b, t, head);
    }
    for (Index n = a_.T; n + 1 < a_.T + taps_; ++n) finish(b, n, head);
    for (Index d = 0; d < taps_; ++d) a_.d_gain(b, d, head).write(d_gain_[d], K_);
  }

 private:
  // No later output reads the row n.
  void finish(Index b, Index n, Index head) {
    float* dx = d_ring_[n % taps_];
    for (Index c = 0; c < taps_; ++c) dx[c] += dx[K_ + c];
    a_.dx(b, n, head).write(dx, K_);
    std::fill_n(dx, width_ + taps_, 0.f);
  }

  const SuffixMatchBackward& a_;
  Buffer d_gain_{taps_, K_}, d_ring_{taps_, width_ + taps_};
};

}  // namespace

void run(const SuffixMatchForward& args, int threads) {
  run_tasks<Forward>(args, args.B * args.H, threads);
}
void run(const SuffixMatchBackward& args, int threads) {
  run_tasks<Backward>(args, args.B * args.H, threads);
}

}  // namespace lengthwise
