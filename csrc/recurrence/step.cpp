// GLA and the gated delta rule, one token, in place:
//
//   u = v for GLA, and β (v − (exp(g) k) S) for the delta rule
//   S = exp(g) S + kᵀ u        o = scale q S
//
// The time goes into fetching the state, which the delta rule has to visit twice. So a thread takes
// consecutive heads, and fetches the next one's state while it updates this one's. Several streams
// are fetched faster than one, so the rows that are visited together lie far apart.
#include <cmath>

#include "core/kernels.h"
#include "core/parallel.h"

namespace lengthwise {
namespace {

struct Plan {
  const RecurrenceStep& args;
  Index shares;
};

class Worker {
 public:
  explicit Worker(const Plan& plan) : args_(plan.args), shares_(plan.shares) {}

  void run(Index share) {
    const Index end = args_.tasks() * (share + 1) / shares_;
    for (Index task = args_.tasks() * share / shares_; task < end; ++task) {
      ahead_ = args_.beta && task + 1 < end ? state(task + 1).data - state(task).data : 0;
      if (args_.sequences[task / args_.HV].length() > 0) run_head(task);
    }
  }

 private:
  static constexpr int kRows = 4;

  Matrix state(Index task) const {
    return {args_.state(task / args_.HV, task % args_.HV).floats(), args_.state.strides[2]};
  }

  void run_head(Index task) {
    const Index n = task / args_.HV, head = task % args_.HV, K = args_.K, V = args_.V;
    float *q = keys_[0], *k = keys_[1], *decay = keys_[2], *u = values_[0], *out = values_[1];
    args_.q(n, 0, args_.key_head(head)).read(q, K);
    args_.k(n, 0, args_.key_head(head)).read(k, K);
    args_.v(n, 0, head).read(u, V);
    if (args_.per_channel) {
      args_.g(n, 0, head).read(decay, K);
      for (Index c = 0; c < K; c += kLanes) store(decay + c, exp(load(decay + c)));
    } else {
      std::fill_n(decay, K, std::exp(args_.g(n, 0, head).get()));
    }

    if (args_.beta) {
      float* decayed = keys_[3];
      for (Index c = 0; c < K; c += kLanes) store(decayed + c, load(decay + c) * load(k + c));
      visit<false>(state(task), decayed);
      const float beta = args_.beta(n, 0, head).get();
      blend(u, beta, u, -beta, out, padded(V));
    }
    visit<true>(state(task), q);
    scale(out, args_.scale, out, padded(V));
    args_.o(n, 0, head).write(out, V);
  }

  // out = reader S, after the state's update if there is one.
  template <bool Update>
  void visit(Matrix state, const float* reader) {
    std::fill_n(values_[1], padded(args_.V), 0.f);
    for (Index r = 0; r < apart_; ++r) visit_rows<Update, kRows>(state, reader, r);
    for (Index r = kRows * apart_; r < args_.K; ++r) visit_rows<Update, 1>(state, reader, r);
  }

  template <bool Update, int Rows>
  void visit_rows(Matrix state, const float* reader, Index r) {
    const float* u = values_[0];
    float *out = values_[1], *rows[Rows], weights[Rows], k[Rows], decay[Rows];
    for (int i = 0; i < Rows; ++i, r += apart_) {
      rows[i] = state[r], weights[i] = reader[r], k[i] = keys_[1][r], decay[i] = keys_[2][r];
    }
    const Index V = args_.V, ahead = ahead_;
    Index c = 0;
    for (; c + kLine <= V; c += kLine) {
      for (int i = 0; Update && i < Rows; ++i) prefetch(rows[i] + ahead + c);
#pragma GCC unroll 4
      for (Index at = c; at < c + kLine; at += kLanes) {
        const Vec written = load(u + at);
        // Rows are often 4 KB apart, and then a load would wait for the store to an earlier row.
        Vec s[Rows], total = load(out + at);
        for (int i = 0; i < Rows; ++i) s[i] = load(rows[i] + at);
        for (int i = 0; i < Rows; ++i) {
          if (Update) store(rows[i] + at, s[i] = decay[i] * s[i] + k[i] * written);
          total += weights[i] * s[i];
        }
        store(out + at, total);
      }
    }
    for (; c < V; ++c) {
      for (int i = 0; i < Rows; ++i) {
        if (Update) rows[i][c] = decay[i] * rows[i][c] + k[i] * u[c];
        out[c] += weights[i] * rows[i][c];
      }
    }
  }

  const RecurrenceStep& args_;
  const Index shares_;
  const Index apart_ = args_.K / kRows;
  Index ahead_ = 0;            // from this head's state to the one that is fetched
  Buffer keys_{4, args_.K};    // q, k, exp(g) and exp(g) k
  Buffer values_{2, args_.V};  // u and the output
};

}  // namespace

void run(const RecurrenceStep& args, int threads) {
  const Index shares = std::min<Index>(std::max(threads, 1), args.tasks());
  run_tasks<Worker>(Plan{args, shares}, shares, threads);
}

}  // namespace lengthwise
