// The weight that causal attention puts on the earlier tokens which equal each query's target:
//
//   lₜ = log Σₛ exp(qₜ·kₛ)      Pₜₛ = exp(qₜ·kₛ − lₜ)      shareₜ = Σₛ Pₜₛ [idₛ = targetₜ]
//   dSₜₛ = Pₜₛ (dlₜ + d shareₜ ([idₛ = targetₜ] − shareₜ))
//
// A task is one head of one sequence. As in attention.h, a column of scores belongs to a query.
#include "attention/copying.h"

#include <cmath>

#include "core/parallel.h"

namespace lengthwise {
namespace {

constexpr Index kStrip = 32;

class Base {
 protected:
  explicit Base(const Copying& args) : c_(args) {}

  void start(Index task) {
    b_ = task / c_.H, head_ = task % c_.H;
    for (Index s = 0; s < c_.S; ++s) c_.k(b_, s, head_).read(k_[s], c_.K);
  }

  // Scores the queries from `first` on against `keys_`, the keys that any of them sees.
  Index score(Index first) {
    const Index count = std::min(kStrip, c_.T - first), past = c_.S - c_.T;
    q_.clear();
    for (Index i = 0; i < count; ++i) {
      c_.q(b_, first + i, head_).read(q_[i], c_.K);
      targets_[i / kLanes][i % kLanes] = c_.targets[b_ * c_.T + first + i];
    }
    transpose(q_columns_, q_, kStrip, K_);
    const Span queries{past + first, past + first + count};
    keys_ = {std::max<Index>(0, queries.first - c_.window + 1) / kLine * kLine, queries.end};
    product(scores_, k_.from_row(keys_.first), q_columns_,
            {padded(keys_.size()), padded(count), c_.K});
    hide(scores_, keys_.first, padded(keys_.size()), queries, c_.window);
    return count;
  }

  // Which of the queries from `column` on have the key in this row as their target.
  IntVec matches(Index row, Index column) const {
    return targets_[column / kLanes] == c_.ids[b_ * c_.S + keys_.first + row];
  }

  const Copying& c_;
  const Index K_ = padded(c_.K);
  Index b_ = 0, head_ = 0;
  Span keys_{};
  IntVec targets_[kStrip / kLanes] = {};
  Buffer k_{padded(c_.S), K_}, q_{kStrip, K_}, q_columns_{K_, kStrip};
  Buffer scores_{padded(std::min(c_.S, c_.window + kStrip + kLine)), kStrip};
};

class Forward : Base {
 public:
  explicit Forward(const CopyingForward& args) : Base(args) {}

  void run(Index task) {
    start(task);
    for (Index first = 0; first < c_.T; first += kStrip) {
      const Index count = score(first);
      for (Index c = 0; c < count; c += kLanes) {
        Vec highest = splat(kHidden), mass{}, matching{};
        for (Index i = 0; i < keys_.size(); ++i) {
          const Vec x = load(scores_[i] + c);
          highest = x > highest ? x : highest;
        }
        for (Index i = 0; i < keys_.size(); ++i) {
          const Vec weight = exp(load(scores_[i] + c) - highest);
          mass += weight;
          matching += matches(i, c) ? weight : Vec{};
        }
        for (Index j = 0; j < std::min<Index>(kLanes, count - c); ++j) {
          c_.log_sum(b_, first + c + j, head_).set(highest[j] + std::log(mass[j]));
          c_.share(b_, first + c + j, head_).set(matching[j] / mass[j]);
        }
      }
    }
  }
};

class Backward : Base {
 public:
  explicit Backward(const CopyingBackward& args) : Base(args), a_(args) {}

  void run(Index task) {
    start(task);
    dk_.clear();
    for (Index first = 0; first < a_.T; first += kStrip) {
      const Index count = score(first);
      differentiate(first, count);
      const Matrix k = k_.from_row(keys_.first), dk = dk_.from_row(keys_.first);
      product(dk, Matrix(scores_), q_, {padded(keys_.size()), K_, count}, Plus{dk});
      product(q_, Transposed{scores_}, k, {padded(count), K_, keys_.size()});
      for (Index i = 0; i < count; ++i) a_.dq(b_, first + i, head_).write(q_[i], a_.K);
    }
    for (Index s = 0; s < a_.S; ++s) a_.dk(b_, s, head_).write(dk_[s], a_.K);
  }

 private:
  // Replaces the scores by their gradients.
  void differentiate(Index first, Index count) {
    for (Index c = 0; c < count; c += kLanes) {
      Vec log_sum{}, d_share{}, base{};
      for (Index j = 0; j < std::min<Index>(kLanes, count - c); ++j) {
        const auto own = [&](const Tensor& x) { return x(b_, first + c + j, head_).get(); };
        log_sum[j] = own(a_.log_sum), d_share[j] = own(a_.d_share);
        base[j] = own(a_.d_log_sum) - d_share[j] * own(a_.share);
      }
      for (Index i = 0; i < keys_.size(); ++i) {
        const Vec weight = exp(load(scores_[i] + c) - log_sum);
        store(scores_[i] + c, weight * (matches(i, c) ? base + d_share : base));
      }
      for (Index i = keys_.size(); i < padded(keys_.size()); ++i) store(scores_[i] + c, Vec{});
    }
  }

  const CopyingBackward& a_;
  Buffer dk_{padded(c_.S), K_};
};

}  // namespace

void run(const CopyingForward& args, int threads) {
  run_tasks<Forward>(args, args.B * args.H, threads);
}
void run(const CopyingBackward& args, int threads) {
  run_tasks<Backward>(args, args.B * args.H, threads);
}

}  // namespace lengthwise
